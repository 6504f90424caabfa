"""Our attention and mask functions, in the form of transformers' own.

The "mask" that the layers get is the batch's `ForwardContext`, and never a tensor.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from trainboost_kit.contracts.attention import applies_softcap
from trainboost_kit.contracts.context import ForwardContext
from trainboost_kit.patching.patches import LeaveStock
from trainboost_kit.patching.threads import THREAD
from trainboost_kit.patching.watchers import is_user_code
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.ops.attention import attend
from trainboost_padding_free.ops.reference import under_mask
from trainboost_padding_free.padded import Padded, flatten
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

_NAME = "trainboost_documents"
# Tensors among attention's keyword arguments that no implementation reads once it has a mask.
IGNORED_BY_ATTENTION = {"position_ids", "cache_position", "labels", "shift_labels", "num_items_in_batch"}


def choose_mask(config: Any) -> str | None:
    return None if THREAD.context is None else _NAME


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **kwargs: Any) -> ForwardContext:
    # Qwen2-MoE makes a mask of size 0, and gives it to no layer. A compiled model's masks were checked on first use.
    is_checked = local_size != 0 and not torch.compiler.is_compiling() and mask_function is not causal_mask_function
    if is_checked and (kwargs.get("use_vmap") or not _is_causal(mask_function, local_size, kwargs)):
        raise LeaveStock("its mask is neither causal nor a sliding window")
    return THREAD.context if local_size is None else replace(THREAD.context, window=local_size)


def _is_causal(function: Callable[..., Tensor], window: int | None, call: dict[str, Any]) -> bool:
    """Chunked attention has a `local_size` too, so this asks the function itself."""
    reach, device = window or 1 << 20, "cpu"
    query = torch.tensor([[reach], [reach + 1], [3 * reach + 2]], device=device)
    distance, last = torch.tensor([-1, 0, 1, reach - 1, reach], device=device), 4 * reach
    if "blockwise" in str([each.cell_contents for each in function.__closure__ or ()]):
        # This function looks up whether each token belongs to a picture, so its indices must be in range.
        last, device = call["q_length"] - 1, call["device"]
        query, distance = torch.arange(last + 1, device=device)[:, None], distance.to(device)
    key = (query - distance).clamp(0, last)
    return bool((function(0, 0, query, key) == ((query >= key) & (query - key < (window or last + 1)))).all())


def attend_by_document(
    implementation: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: ForwardContext,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    extras = [name for name, extra in kwargs.items() if isinstance(extra, Tensor) and name not in IGNORED_BY_ATTENTION]
    if extras or not getattr(module, "is_causal", True):
        raise LeaveStock("its attention is not causal, or has a bias or mask of its own")
    if attention_mask.window == 0:
        raise LeaveStock("its sliding window is empty")
    if softcap is not None and not applies_softcap(implementation):
        softcap = None
    scale = float(query.shape[-1] ** -0.5 if scaling is None else scaling)
    settings = Settings(scale, attention_mask.window, None if softcap is None else float(softcap), s_aux, dropout)
    if (cache := attention_mask.cache) is not None:
        if cache.is_decoding:
            return cache.attend(query, key, value, settings), None
        key, value = cache.store_prompts(key, value)
    if (rows := len(query)) > 1:  # packed rows that keep the caller's shape
        query, key, value = (each.transpose(0, 1).flatten(1, 2)[None] for each in (query, key, value))
    out = attend(query, key, value, attention_mask.documents, settings)
    for queries, keys, mask in attention_mask.blocks:
        queries, keys, mask = queries.to(out.device), keys.to(out.device), mask.to(out.device)
        found = under_mask(query[:, :, queries], key[:, :, keys], value[:, :, keys], mask, settings)
        out = out.index_copy(1, queries, found.transpose(1, 2).to(out.dtype))
    return out if rows == 1 else out[0].unflatten(0, (rows, -1)), None


def attend_padded(
    queries: Layout,
    keys: Layout,
    spans: Spans,
    implementation: str,
    stock: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    """For tensors in stock's shape. Each row runs alone, unless its mask or options need the `stock` function."""
    bias, scaling, is_causal = kwargs.get("position_bias"), kwargs.get("scaling"), kwargs.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_causal = bool(is_causal) and (attention_mask is not None or implementation == "sdpa")
    extras = {name for name, extra in kwargs.items() if isinstance(extra, Tensor) or (name == "softcap" and extra)}
    if (
        implementation in ("sdpa", "eager")
        and not is_user_code(stock)
        and extras <= {"position_bias", *IGNORED_BY_ATTENTION}
        and (query.shape[::2], key.shape[::2]) == (queries.shape, keys.shape)
        and (bias is None or bias.shape == (1, query.shape[1], query.shape[2], key.shape[2]))
        and _hides_only_padding(attention_mask, queries, keys, is_causal)
    ):
        pairs = (query, queries), (key, keys), (value, keys)
        query, key, value = (flatten(each.transpose(1, 2), layout).transpose(1, 2) for each, layout in pairs)
        settings = Settings(
            float(query.shape[-1] ** -0.5 if scaling is None else scaling),
            dropout=kwargs.get("dropout", 0.0),
            is_causal=is_causal,
            bias=None if bias is None else bias.squeeze(0),
        )
        return Padded(attend(query, key, value, spans, settings), queries), None
    query, key, value = (each.value() if isinstance(each, Padded) else each for each in (query, key, value))
    return stock(module, query, key, value, attention_mask, **kwargs)


def _hides_only_padding(mask: Any, queries: Layout, keys: Layout, is_causal: bool) -> bool:
    """Whether each computed query sees just its row's computed keys, or if causal, those up to itself."""
    if is_causal and queries is not keys:
        return False
    if mask is None:
        return is_causal or keys.is_whole
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return False
    seen = torch.ones(keys.shape[1], keys.shape[1], dtype=torch.bool).tril() if is_causal else keys.kept[:, None, None]
    if mask.is_floating_point():
        wrong = torch.where(seen, mask != 0, mask > torch.finfo(mask.dtype).min)
    else:
        wrong = mask != seen
    return not (wrong & queries.kept[:, None, :, None]).any()


AttentionMaskInterface.register(_NAME, _mask)
