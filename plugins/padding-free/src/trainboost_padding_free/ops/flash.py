"""Variable-length attention from libraries, in one launch: FlashAttention-2, and where that can't run, CUTLASS's.

torch's ops are called directly. Its `varlen_attn` wraps the same one in Python, and before 2.12 takes no grouped heads.
"""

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
from trainboost_padding_free.ops.backend import LayerSpec, from_library
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import KEY_STARTS, QUERY_STARTS, Spans

_FROM_BOTTOM_RIGHT = 2  # the causal mask in which a document's last query sees its last key


def _bounds(spans: Spans, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    # With a maximum of one query, FlashAttention would use its decoding layout for the log-sum-exps.
    starts = spans.section(QUERY_STARTS, device), spans.section(KEY_STARTS, device)
    return *starts, max(2, spans.max_queries), spans.max_keys


def _window(settings: Settings) -> dict[str, int]:
    return {"window_size_left": settings.window - 1 if settings.window else -1, "window_size_right": 0}


@cache
def unused_seed(device: torch.device) -> Tensor:
    """The backward ops ask for the dropout's state even without dropout."""
    with torch.inference_mode(False):
        return torch.empty(2, dtype=torch.long, device=device)


def _flash_supports(spec: LayerSpec) -> bool:
    fits = spec.width == spec.value_width <= 256 and spec.width % 8 == 0
    return fits and spec.is_half_on_cuda and spec.is_half_from_ampere


def _torch_forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings
) -> tuple[Tensor, Tensor]:
    arguments = query, key, value, *_bounds(spans, query.device), settings.dropout, True, False
    return flash_attention.default(*arguments, scale=settings.scale, **_window(settings))[:2]


def _torch_backward(
    grad: Tensor, out: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    tensors, seed = (grad, query, key, value, out, lse.view(query.shape[1], -1)), unused_seed(query.device)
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
    grad: Tensor, out: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = [x.new_empty(x.shape) for x in (query, key, value)]
    varlen_backward(
        *(grad, query, key, value, out, lse.view(query.shape[1], -1), *gradients, *_bounds(spans, query.device)),
        dropout_p=0.0,
        softmax_scale=settings.scale,
        causal=True,
        **_window(settings),
        softcap=settings.softcap or 0.0,
        alibi_slopes=None,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    return gradients[0], gradients[1], gradients[2]


def _efficient_supports(spec: LayerSpec) -> bool:
    if spec.device.type != "cuda" or spec.has_softcap or spec.width % 8 or spec.value_width % 8:
        return False
    probe = torch.empty(1, 1, 8, spec.width, dtype=spec.dtype, device=spec.device)
    cuda = torch.backends.cuda
    return torch.version.hip is None and cuda.can_use_efficient_attention(
        cuda.SDPAParams(probe, probe, probe, None, 0.0, True, False)
    )


def _efficient_inputs(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    group = query.shape[1] // key.shape[1]
    return [query[None], *(x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2)[None] for x in (key, value))]


def _padded_places(spans: Spans, device: torch.device) -> tuple[Tensor, int]:
    """This kernel keeps log-sum-exps as `[documents, heads, length]`. Returns each query's index, and that length."""
    if (name := ("padded places", device)) not in spans.memo:
        length, starts = -(-spans.max_queries // 32) * 32, spans.starts(device, torch.long)[0]
        tokens = torch.arange(spans.queries, device=device)
        documents = torch.bucketize(tokens, starts[1:], right=True)
        spans.memo[name] = tokens - starts[documents] + documents * length, length
    return spans.memo[name]


def _efficient_forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings
) -> tuple[Tensor, Tensor]:
    bounds = *_bounds(spans, query.device)[:2], spans.max_queries, spans.max_keys
    arguments = *_efficient_inputs(query, key, value), None, *bounds, 0.0, _FROM_BOTTOM_RIGHT, True
    out, padded, *_ = efficient_attention(*arguments, scale=settings.scale, window_size=settings.window)
    return out[0], padded.transpose(0, 1).flatten(1).index_select(1, _padded_places(spans, query.device)[0])


def _efficient_backward(
    grad: Tensor, out: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    (places, length), heads, seed = _padded_places(spans, query.device), query.shape[1], unused_seed(query.device)
    padded = lse.new_full((heads, len(spans.query_lengths) * length), torch.inf)
    padded = padded.index_copy_(1, places, lse.view(heads, -1)).view(heads, -1, length).transpose(0, 1)
    grad_query, *repeated, _ = efficient_attention_backward(
        *(grad[None], *_efficient_inputs(query, key, value), None, out[None], *_bounds(spans, query.device)[:2]),
        *(spans.max_queries, spans.max_keys, padded.contiguous(), 0.0, seed, seed, _FROM_BOTTOM_RIGHT, False),
        scale=settings.scale,
        window_size=settings.window,
    )
    return grad_query[0], *(each[0].unflatten(1, (key.shape[1], -1)).sum(2) for each in repeated)


TORCH_VARLEN = from_library(
    "torch varlen",
    lambda spec: _flash_supports(spec) and not spec.has_softcap,
    _torch_forward,
    _torch_backward,
    with_dropout=lambda *args: _torch_forward(*args)[0],
)
FLASH_ATTN = from_library(
    "flash-attn",
    lambda spec: _flash_supports(spec) and _has_flash_attn(),
    lambda *args: _flash_attn(*args, return_attn_probs=True)[:2],
    _flash_attn_backward,
    with_dropout=_flash_attn,
)
EFFICIENT = from_library("torch efficient", _efficient_supports, _efficient_forward, _efficient_backward)
