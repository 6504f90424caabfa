"""Variable-length flash attention on a GPU: flash-attn's if it is installed, and torch's own otherwise."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from trainboost.kit.ops import widen
from trainboost_padding_free.layout import Spans
from trainboost_padding_free.ops.reference import Settings, per_document

Attention = Callable[[Tensor, Tensor, Tensor, Spans, Settings], Tensor]


def _flash_attn(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(
        query,
        key,
        value,
        *_bounds(spans, query.device),
        dropout_p=settings.dropout,
        softmax_scale=settings.scale,
        causal=True,
        window_size=(settings.window - 1, 0) if settings.window else (-1, -1),
        softcap=settings.softcap or 0.0,
    )


def _torch_varlen(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    bounds, window = _bounds(spans, query.device), (settings.window - 1 if settings.window else -1, 0)
    if _takes_grouped_heads(varlen_attn):
        out = varlen_attn(query, key, value, *bounds, scale=settings.scale, window_size=window, enable_gqa=True)
    else:
        key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
        out = varlen_attn(query, key, value, *bounds, scale=settings.scale, window_size=window)
    assert isinstance(out, Tensor)
    return out


@cache
def _takes_grouped_heads(function: Callable[..., object]) -> bool:
    return "enable_gqa" in inspect.signature(function).parameters


def _bounds(spans: Spans, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    queries, keys = spans.starts(device, torch.int32)
    return queries, keys, max(spans.query_lengths), max(spans.key_lengths)


def find_flash(query: Tensor, key: Tensor, settings: Settings) -> tuple[str, Attention] | None:
    """A flash attention that takes these settings and has passed its first-use check, and its name."""
    if settings.sinks is not None or query.dtype.itemsize != 2:
        return None
    # A short window, so that the check's small documents exceed it.
    trial = replace(settings, window=settings.window and 9, dropout=0.0)
    shape = query.device, query.dtype, query.shape[1], key.shape[1], query.shape[2]
    if _has_flash_attn() and _passes_check(_flash_attn, trial, *shape):
        return "flash-attn", _flash_attn
    if settings.softcap is None and not settings.dropout and _passes_check(_torch_varlen, trial, *shape):
        return "torch varlen", _torch_varlen
    return None


@cache
def _has_flash_attn() -> bool:
    return find_spec("flash_attn") is not None


@cache
def _passes_check(
    attention: Attention,
    settings: Settings,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    key_heads: int,
    width: int,
) -> bool:
    spans, generator = Spans([19, 1, 7], [19, 1, 30]), torch.Generator().manual_seed(0)
    try:
        # Outside any checkpoint's hooks, which would count the check's tensors as the layer's.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        ):
            shapes = (27, heads), (27, heads), (50, key_heads), (50, key_heads)
            upstream, *inputs = (
                torch.randn(*shape, width, generator=generator, device="cpu").to(device, dtype).requires_grad_()
                for shape in shapes
            )
            actual = attention(inputs[0], inputs[1], inputs[2], spans, settings)
            expected = per_document(widen(inputs[0]), widen(inputs[1]), widen(inputs[2]), spans, settings)
            results = [(out, *torch.autograd.grad(out, inputs, upstream.to(out))) for out in (actual, expected)]
            for ours, theirs in zip(*results, strict=True):
                error = (widen(ours) - theirs).norm() / widen(theirs).norm()
                if not error <= 2 * torch.finfo(dtype).eps:
                    raise ArithmeticError(f"its result is off by {error:.1e}")
    except Exception as error:
        warnings.warn(f"Flash attention ({attention.__name__}) failed its first-use check ({error}).", stacklevel=2)
        return False
    return True
