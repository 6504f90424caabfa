"""Variable-length attention from libraries, in one launch: FlashAttention-2, and where that can't run, CUTLASS's.

torch's ops are called directly. Its `varlen_attn` wraps the same one in Python, and before 2.12 takes no grouped heads.
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.compat.flash_attn import varlen_backward
from trainboost_kit.compat.torch import (
    efficient_attention,
    efficient_attention_backward,
    flash_attention,
    flash_attention_backward,
)
from trainboost_padding_free.ops.backend import Kind, from_library
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import KEY_STARTS, QUERY_STARTS, Spans

Attention = Callable[[Tensor, Tensor, Tensor, Spans, Settings], Tensor]

_FROM_BOTTOM_RIGHT = 2  # the causal mask in which a document's last query sees its last key


def _bounds(spans: Spans, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    # Told of one query at most, FlashAttention would lay its log-sums out for decoding.
    starts = spans.section(QUERY_STARTS, device), spans.section(KEY_STARTS, device)
    return *starts, max(2, spans.most_queries), spans.most_keys


def _window(settings: Settings) -> dict[str, int]:
    return {"window_size_left": settings.window - 1 if settings.window else -1, "window_size_right": 0}


@cache
def unused_seed(device: torch.device) -> Tensor:
    """The backward ops ask for the dropout's state even without dropout."""
    with torch.inference_mode(False):
        return torch.empty(2, dtype=torch.long, device=device)


def _flash_takes(kind: Kind) -> bool:
    fits = kind.width == kind.value_width <= 256 and kind.width % 8 == 0
    return fits and kind.is_half_on_gpu and not kind.is_before_ampere


def _torch_forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings
) -> tuple[Tensor, Tensor]:
    arguments = query, key, value, *_bounds(spans, query.device), settings.dropout, True, False
    return flash_attention.default(*arguments, scale=settings.scale, **_window(settings))[:2]


def _torch_backward(
    grad: Tensor, out: Tensor, log_total: Tensor, query: Tensor, *others: Any
) -> tuple[Tensor, Tensor, Tensor]:
    key, value, spans, settings = others
    tensors, seed = (grad, query, key, value, out, log_total.view(query.shape[1], -1)), unused_seed(query.device)
    arguments = *tensors, *_bounds(spans, query.device), 0.0, True, seed, seed
    return flash_attention_backward.default(*arguments, scale=settings.scale, **_window(settings))


@cache
def _has_flash_attn() -> bool:
    return find_spec("flash_attn") is not None


def _flash_attn(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings, **options: Any) -> Any:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(
        *(query, key, value, *_bounds(spans, query.device)),
        dropout_p=settings.dropout,
        softmax_scale=settings.scale,
        causal=True,
        window_size=tuple(_window(settings).values()),
        softcap=settings.softcap or 0.0,
        **options,
    )


def _flash_attn_backward(
    grad: Tensor, out: Tensor, log_total: Tensor, query: Tensor, *others: Any
) -> tuple[Tensor, Tensor, Tensor]:
    key, value, spans, settings = others
    gradients = [x.new_empty(x.shape) for x in (query, key, value)]
    varlen_backward(
        *(grad, query, key, value, out, log_total.view(query.shape[1], -1), *gradients, *_bounds(spans, query.device)),
        dropout_p=0.0,
        softmax_scale=settings.scale,
        causal=True,
        **_window(settings),
        softcap=settings.softcap or 0.0,
        alibi_slopes=None,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    return gradients[0], gradients[1], gradients[2]


def _efficient_takes(kind: Kind) -> bool:
    if kind.device.type != "cuda" or kind.capped or kind.width % 8 or kind.value_width % 8:
        return False
    probe = torch.empty(1, 1, 8, kind.width, dtype=kind.dtype, device=kind.device)
    cuda = torch.backends.cuda
    return torch.version.hip is None and cuda.can_use_efficient_attention(
        cuda.SDPAParams(probe, probe, probe, None, 0.0, True, False)
    )


def _efficient_inputs(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    group = query.shape[1] // key.shape[1]
    return [query[None], *(x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2)[None] for x in (key, value))]


def _padded_places(spans: Spans, device: torch.device) -> tuple[Tensor, int]:
    """This kernel keeps log-sums as `[documents, heads, length]`. Gives each query's place, and that length."""
    if (name := ("padded places", device)) not in spans.memo:
        length, starts = -(-spans.most_queries // 32) * 32, spans.starts(device, torch.long)[0]
        tokens = torch.arange(spans.queries, device=device)
        documents = torch.bucketize(tokens, starts[1:], right=True)
        spans.memo[name] = tokens - starts[documents] + documents * length, length
    return spans.memo[name]


def _efficient_forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings
) -> tuple[Tensor, Tensor]:
    bounds = *_bounds(spans, query.device)[:2], spans.most_queries, spans.most_keys
    arguments = *_efficient_inputs(query, key, value), None, *bounds, 0.0, _FROM_BOTTOM_RIGHT, True
    out, padded, *_ = efficient_attention(*arguments, scale=settings.scale, window_size=settings.window)
    return out[0], padded.transpose(0, 1).flatten(1).index_select(1, _padded_places(spans, query.device)[0])


def _efficient_backward(
    grad: Tensor, out: Tensor, log_total: Tensor, query: Tensor, *others: Any
) -> tuple[Tensor, Tensor, Tensor]:
    key, value, spans, settings = others
    (places, length), heads, seed = _padded_places(spans, query.device), query.shape[1], unused_seed(query.device)
    padded = log_total.new_full((heads, len(spans.query_lengths) * length), torch.inf)
    padded = padded.index_copy_(1, places, log_total.view(heads, -1)).view(heads, -1, length).transpose(0, 1)
    grad_query, *repeated, _ = efficient_attention_backward(
        *(grad[None], *_efficient_inputs(query, key, value), None, out[None], *_bounds(spans, query.device)[:2]),
        *(spans.most_queries, spans.most_keys, padded.contiguous(), 0.0, seed, seed, _FROM_BOTTOM_RIGHT, False),
        scale=settings.scale,
        window_size=settings.window,
    )
    return grad_query[0], *(each[0].unflatten(1, (key.shape[1], -1)).sum(2) for each in repeated)


TORCH_VARLEN = from_library(
    "torch varlen", lambda kind: _flash_takes(kind) and not kind.capped, _torch_forward, _torch_backward
)
FLASH_ATTN = from_library(
    "flash-attn",
    lambda kind: _flash_takes(kind) and _has_flash_attn(),
    lambda *args: _flash_attn(*args, return_attn_probs=True)[:2],
    _flash_attn_backward,
)
EFFICIENT = from_library("torch efficient", _efficient_takes, _efficient_forward, _efficient_backward)

WITH_DROPOUT: dict[str, Attention] = {
    FLASH_ATTN.name: _flash_attn,
    TORCH_VARLEN.name: lambda *args: _torch_forward(*args)[0],
}
"""These take gathered keys, and leave the gradient to the library's own autograd, which keeps the dropout's state."""
