"""What every attention back end is: a forward and a backward function that keep only the output and its log-sums."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

Forward = Callable[[Tensor, Tensor, Tensor, Spans, Settings], tuple[Tensor, Tensor]]
Backward = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Spans, Settings], tuple[Tensor, Tensor, Tensor]]


class Kind(NamedTuple):
    """All about a layer that decides which back ends can serve it, and how fast they are."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    width: int
    value_width: int
    window: int | None
    capped: bool
    has_sinks: bool
    has_dropout: bool

    @property
    def is_half_on_gpu(self) -> bool:
        return self.device.type == "cuda" and self.dtype.itemsize == 2

    @property
    def is_before_ampere(self) -> bool:
        return torch.version.hip is None and torch.cuda.get_device_capability(self.device)[0] < 8


class Backend(NamedTuple):
    """Tensors are `[tokens, heads, width]`. See `blockwise` for the functions' definitions."""

    name: str
    takes: Callable[[Kind], bool]
    forward: Forward
    backward: Backward


def from_library(name: str, takes: Callable[[Kind], bool], forward: Forward, backward: Backward) -> Backend:
    """For functions that know nothing of shared keys or sinks."""

    def any_forward(
        query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings
    ) -> tuple[Tensor, Tensor]:
        out, log_total = forward(query, spans.gather(key), spans.gather(value), spans, settings)
        if settings.sinks is not None:  # it only adds to the total, and the gradient's formula holds as it is
            without = log_total.view(query.shape[1], -1)
            log_total = torch.logaddexp(without, settings.sinks.float()[:, None])
            out.mul_((without - log_total).exp_().T[..., None])
        return out, log_total.view(-1)

    def any_backward(
        grad: Tensor,
        out: Tensor,
        log_total: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        spans: Spans,
        settings: Settings,
    ) -> tuple[Tensor, Tensor, Tensor]:
        return backward(grad, out, log_total, query, spans.gather(key), spans.gather(value), spans, settings)

    return Backend(name, takes, any_forward, any_backward)
