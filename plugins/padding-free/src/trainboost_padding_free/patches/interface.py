"""Our entries in transformers' attention and mask interfaces.

A model's config names them only while a flat batch runs, so generation, saving and every other call see the stock
implementation. The "mask" that the layers get is a description of the documents, and never a tensor.
"""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from trainboost_kit.compat.transformers import attention_name, set_attention_name
from trainboost_kit.contracts.attention import applies_softcap
from trainboost_kit.patching.patches import LeaveStock
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.ops.attention import attend
from trainboost_padding_free.ops.prefix_cache import PrefixCache
from trainboost_padding_free.ops.reference import under_mask
from trainboost_padding_free.settings import Settings

NAME = "trainboost_documents"
# Tensors among attention's keyword arguments that no implementation reads once it has a mask.
IGNORED_BY_ATTENTION = {"position_ids", "cache_position", "labels", "shift_labels", "num_items_in_batch"}


@dataclass(frozen=True)
class DocumentMask:
    layout: Layout
    stock_implementation: str
    window: int | None = None
    config: Any = None
    flat_config: Any = None
    """A copy of the config that always names our attention."""
    cache: PrefixCache | None = None
    """In a rollout. After the prefill, the layers get one new token for each row, and not the layout's tokens."""
    blocks: tuple["MaskedBlock", ...] = ()

    def __getitem__(self, index: tuple[slice, ...]) -> "DocumentMask":
        """Gemma 4 cuts its masks down to the positions whose logits are wanted, which here are all."""
        if any(each.start or each.stop is not None for each in index):
            raise LeaveStock("the model slices its attention mask")
        return self


class MaskedBlock(NamedTuple):
    """Flat tokens that attend under a mask of their own, such as those of a picture, which all see each other."""

    queries: Tensor
    keys: Tensor
    mask: Tensor


class _Current(threading.local):
    """Not a `ContextVar`, which torch.compile can't read."""

    def __init__(self) -> None:
        self.mask: DocumentMask | None = None


CURRENT = _Current()


def attend_by_document(config: PreTrainedConfig, layout: Layout, cache: PrefixCache | None = None) -> DocumentMask:
    """Use our attention until `attend_as_stock`. A context manager's frames would be compiled, so this isn't one."""
    stock = attention_name(config)
    set_attention_name(config, NAME)
    CURRENT.mask = DocumentMask(layout, stock, None, config, copy.copy(config), cache)
    return CURRENT.mask


def attend_as_stock(mask: DocumentMask) -> None:
    set_attention_name(mask.config, mask.stock_implementation)
    CURRENT.mask = None


def find_mask(args: tuple[Any, ...], kwargs: dict[str, Any]) -> DocumentMask | None:
    for value in (*kwargs.values(), *args):
        if type(value) is DocumentMask:
            return value
    return None


class RecomputeHooks:
    """Checkpointing runs a layer again after the config names stock attention again, so these swap in a copy."""

    def __init__(self, attention: nn.Module) -> None:
        self._config: Any = None
        attention.register_forward_pre_hook(self._use_flat_config, with_kwargs=True)
        attention.register_forward_hook(self._restore_config, always_call=True)

    def _use_flat_config(self, attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._restore_config(attention)  # Ctrl-C skips even an `always_call` hook
        if attention_name(attention.config) != NAME and (mask := find_mask(args, kwargs)) is not None:
            self._config, attention.config = attention.config, mask.flat_config

    def _restore_config(self, attention: Any, *unused: Any) -> None:
        if self._config is not None:
            attention.config, self._config = self._config, None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **kwargs: Any) -> DocumentMask:
    # Qwen2-MoE makes a mask of size 0, and gives it to no layer. A compiled model's masks were checked on first use.
    is_checked = local_size != 0 and not torch.compiler.is_compiling()
    if is_checked and (kwargs.get("use_vmap") or not _is_causal(mask_function, local_size, kwargs)):
        raise LeaveStock("its mask is neither causal nor a sliding window")
    mask = CURRENT.mask
    assert mask is not None
    return DocumentMask(mask.layout, mask.stock_implementation, local_size, mask.config, mask.flat_config, mask.cache)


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


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: DocumentMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    extras = [name for name, extra in kwargs.items() if isinstance(extra, Tensor) and name not in IGNORED_BY_ATTENTION]
    if extras or not isinstance(attention_mask, DocumentMask) or not getattr(module, "is_causal", True):
        raise LeaveStock("its attention is not causal, or has a bias or mask of its own")
    if attention_mask.window == 0:
        raise LeaveStock("its sliding window is empty")
    if softcap is not None and not applies_softcap(attention_mask.stock_implementation):
        softcap = None
    scale = float(query.shape[-1] ** -0.5 if scaling is None else scaling)
    settings = Settings(scale, attention_mask.window, None if softcap is None else float(softcap), s_aux, dropout)
    if (cache := attention_mask.cache) is not None:
        if cache.steps:
            return cache.attend(query, key, value, settings), None
        cache.store_prompts(key, value)
    if (rows := len(query)) > 1:  # packed rows that keep the caller's shape
        query, key, value = (each.transpose(0, 1).flatten(1, 2)[None] for each in (query, key, value))
    out = attend(query, key, value, attention_mask.layout.spans, settings)
    for queries, keys, mask in attention_mask.blocks:
        queries, keys, mask = queries.to(out.device), keys.to(out.device), mask.to(out.device)
        found = under_mask(query[:, :, queries], key[:, :, keys], value[:, :, keys], mask, settings)
        out = out.index_copy(1, queries, found.transpose(1, 2).to(out.dtype))
    return out if rows == 1 else out[0].unflatten(0, (rows, -1)), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
