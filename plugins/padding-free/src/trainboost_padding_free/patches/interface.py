"""Our entries in transformers' attention and mask interfaces.

A model's config names them only while a flat batch runs, so generation, saving and every other call see the stock
implementation. The "mask" that the layers get is a description of the documents, and never a tensor.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from trainboost import PatchRecord
from trainboost.kit.patching import LeaveStock
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.ops.attention import attend
from trainboost_padding_free.ops.reference import Settings

NAME = "trainboost_documents"
# Tensors that reach attention, but that no implementation of it reads once it has a mask.
BYSTANDERS = {"position_ids", "cache_position", "labels", "shift_labels", "num_items_in_batch"}


@dataclass(frozen=True)
class DocumentMask:
    layout: Layout
    record: PatchRecord
    stock_implementation: str
    window: int | None = None


_CURRENT: ContextVar[DocumentMask] = ContextVar("documents")


@contextmanager
def attending_by_document(config: Any, layout: Layout, record: PatchRecord) -> Iterator[None]:
    stock = config._attn_implementation
    token = _CURRENT.set(DocumentMask(layout, record, stock))
    config._attn_implementation_internal = NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = stock
        _CURRENT.reset(token)


def find_mask(args: tuple[Any, ...], kwargs: dict[str, Any]) -> DocumentMask | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, DocumentMask)), None)


class Recomputation:
    """Checkpointing runs a layer again after the config has its stock name back. So the layer borrows a copy."""

    def __init__(self, attention: nn.Module) -> None:
        self._config: Any = None
        attention.register_forward_pre_hook(self._lend, with_kwargs=True)
        attention.register_forward_hook(self._take_back, always_call=True)

    def _lend(self, attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._take_back(attention)  # Ctrl-C skips even an `always_call` hook
        if attention.config._attn_implementation != NAME and find_mask(args, kwargs):
            self._config, attention.config = attention.config, copy.copy(attention.config)
            attention.config._attn_implementation_internal = NAME

    def _take_back(self, attention: Any, *unused: Any) -> None:
        if self._config is not None:
            attention.config, self._config = self._config, None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **kwargs: Any) -> DocumentMask:
    if local_size == 0:  # Qwen2-MoE makes such a mask, and gives it to no layer
        return replace(_CURRENT.get(), window=0)
    # Chunked attention has a `local_size` too, so ask the function itself.
    reach = local_size or 1 << 20
    query = torch.tensor([[reach], [reach + 1], [3 * reach + 2]], device="cpu")
    distance = torch.tensor([-1, 0, 1, reach - 1, reach], device="cpu")
    expected = (distance >= 0) & (distance < (local_size or reach + 1))
    if kwargs.get("use_vmap") or not (mask_function(0, 0, query, query - distance) == expected).all():
        raise LeaveStock("its mask is neither causal nor a sliding window")
    return replace(_CURRENT.get(), window=local_size)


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
    extras = [name for name, extra in kwargs.items() if isinstance(extra, Tensor) and name not in BYSTANDERS]
    if extras or not isinstance(attention_mask, DocumentMask) or not getattr(module, "is_causal", True):
        raise LeaveStock("its attention is not causal, or has a bias or mask of its own")
    if attention_mask.window == 0:
        raise LeaveStock("its sliding window is empty")
    layout = attention_mask.layout
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if layout.key_sources is not None:
        key, value = (x.index_select(0, layout.key_sources.to(x.device)) for x in (key, value))
    if attention_mask.stock_implementation == "sdpa":
        softcap = None  # older transformers let SDPA ignore it; newer ones refuse the pair
    scale = float(query.shape[-1] ** -0.5 if scaling is None else scaling)
    settings = Settings(scale, attention_mask.window, None if softcap is None else float(softcap), s_aux, dropout)
    out, attention_mask.record.backend = attend(query, key, value, layout.spans, settings)
    return out[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
