"""An attention back end: a forward and a backward function, which keep only the output and each row's log-sum-exp."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_kit.kernels.devices import describe
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

Forward = Callable[..., tuple[Tensor, Tensor]]
"""Takes the query, key, value, `Spans` and `Settings`, and gives the output and the log-sum-exps."""
Backward = Callable[..., tuple[Tensor, Tensor, Tensor]]
"""Takes the output's gradient, the forward function's two results, and then its arguments.

If a bias needs a gradient, the last argument is a tensor to add that to.
"""


class LayerSpec(NamedTuple):
    """The properties of a layer that decide which back ends can serve it, and how fast they are."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    width: int
    value_width: int
    window: int | None
    has_softcap: bool
    has_sinks: bool
    has_dropout: bool
    is_causal: bool = True
    has_bias: bool = False

    @property
    def is_half_on_cuda(self) -> bool:
        return self.device.type == "cuda" and self.dtype.itemsize == 2

    @property
    def is_half_from_ampere(self) -> bool:
        """Whether FlashAttention's and Triton's products run on tensor cores."""
        return self.dtype.itemsize == 2 and not describe(self.device).is_before_ampere


@dataclass(frozen=True, eq=False)
class AttentionBackend:
    """Tensors are `[tokens, heads, width]`. `blockwise` defines the two functions."""

    name: str
    supports: Callable[[LayerSpec], bool]
    forward: Forward
    backward: Backward
    is_library: bool = False
    """A library's results are compared with the reference's before use. Our own kernels check themselves."""
    sums_shared_keys: bool = False
    """Whether `backward` gives one gradient for a shared key, and not one for each document."""
    with_dropout: Callable[..., Tensor] | None = None
    """A forward function on gathered keys, whose own autograd node keeps the dropout's state."""

    def __str__(self) -> str:
        return f"The attention back end '{self.name}'"


def from_library(
    name: str, supports: Callable[[LayerSpec], bool], forward: Forward, backward: Backward, with_dropout: Any = None
) -> AttentionBackend:
    """Adds shared keys and sinks to a library's functions."""

    def full_forward(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> Any:
        out, lse = forward(query, spans.gather(key), spans.gather(value), spans, settings)
        if settings.sinks is not None:  # a sink only adds to the softmax's denominator, so backward needs no change
            without_sinks = lse.view(query.shape[1], -1)
            lse = torch.logaddexp(without_sinks, settings.sinks.float()[:, None])
            out.mul_((without_sinks - lse).exp_().T[..., None])
        return out, lse.view(-1)

    def full_backward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
        *others, key, value, spans, settings = args
        return backward(*others, spans.gather(key), spans.gather(value), spans, settings)

    return AttentionBackend(name, supports, full_forward, full_backward, is_library=True, with_dropout=with_dropout)
