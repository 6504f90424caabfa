"""Gives a vision tower's attention to our CPU kernel, on a CPU where torch's would have to widen bfloat16."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from trainboost_kit.contracts.attention import route_attention, routed_globals, wrap_attention
from trainboost_kit.kernels.backends import runs_native
from trainboost_kit.kernels.tensors import product_dtype, uses_int16
from trainboost_padding_free.native import LIBRARY
from trainboost_padding_free.ops.attention import attend
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

_CHANGES_SCORES = ("position_bias", "softcap", "s_aux")


def patch_tower_attention(tower: nn.Module) -> None:
    layers = {name: each for name, each in tower.named_modules() if routed_globals(type(each).forward)}
    for layer in layers.values():
        wrap_attention(layer, _attend)
    if layers:
        route_attention(tower, layers, _stock_mask)


def _stock_mask(config: Any) -> None:
    return None


def _attend(name: str, stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    if (
        stock is not sdpa_attention_forward
        or torch.compiler.is_compiling()
        or len(args) < 3
        or not _is_plain(module, *args, **kwargs)
    ):
        return stock(module, *args, **kwargs)
    pictures, _, patches, width = args[0].shape
    query, key, value = (each.transpose(0, 1).flatten(1, 2)[None] for each in args[:3])
    spans, scale = Spans([patches] * pictures, [patches] * pictures), kwargs.get("scaling") or width**-0.5
    out = attend(query, key, value, spans, Settings(float(scale), is_causal=False), "native")
    return out[0].unflatten(0, (pictures, patches)), None


def _is_plain(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, *rest: Any, **kwargs: Any
) -> bool:
    """Whether every patch sees every other, with no dropout."""
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    has_extras = rest or kwargs.get("dropout") or any(kwargs.get(name) is not None for name in _CHANGES_SCORES)
    if is_causal or has_extras or attention_mask is not None or not query.shape == key.shape == value.shape:
        return False
    dtype = product_dtype(value)
    return query.numel() > 0 and uses_int16(dtype, query.device) and runs_native(LIBRARY, query.device, {dtype})
