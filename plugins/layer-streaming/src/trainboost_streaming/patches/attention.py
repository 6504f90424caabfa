"""Runs a model's own attention on a block of queries at a time, wherever it would hold all the scores at once."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from trainboost import PatchRecord, TrainboostError
from trainboost_kit.compat.transformers import attention_name
from trainboost_kit.contracts.attention import route_attention, routed_forward, stock_attention, wrap_attention
from trainboost_kit.host.memory import SCORE_BYTES
from trainboost_kit.kernels.tensors import product_dtype
from trainboost_kit.models.structure import attention_layers, decoder_layers
from trainboost_kit.patching.probing import evaluating
from trainboost_kit.patching.threads import THREAD, PerThread, in_this_thread
from trainboost_streaming.ops.mask import CompactMask, as_floats

_WRAPPED = ("sdpa", "eager")  # flash and flex attention hold no scores
_COMPACT_MASK, _BLOCKS = "trainboost_compact", "_trainboost_blocks"
_PROBED_TOKENS, _PROBED_QUERIES = 12, 5


class _EarlyExit(Exception):
    """Ends a forward pass early. Its argument is a layer's output."""


class _Blocks:
    """One model's attention."""

    is_stock = PerThread(False)
    queries = PerThread(0)
    """In a block of the comparison with stock."""

    def __init__(self, config: Any, record: PatchRecord) -> None:
        self._config, self.record = config, record

    @property
    def is_on(self) -> bool:
        return bool(self.record.patched) and not self.is_stock

    def choose_mask(self, config: Any) -> str | None:
        is_ours = THREAD.context is None and self.is_on and config is self._config
        return _COMPACT_MASK if is_ours and attention_name(config) == "eager" else None

    def __call__(self, name: str, stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on or name not in _WRAPPED:
            return stock(module, *args, **kwargs)
        self.record.calls += 1
        return (_sdpa if name == "sdpa" else _eager)(partial(stock, module), self.queries, module, *args, **kwargs)


def patch_attention(model: PreTrainedModel, record: PatchRecord) -> None:
    config = model.config.get_text_config()
    stock = attention_name(config)
    layers = attention_layers(model)
    if stock not in _WRAPPED:
        return
    if not layers or not all(stock_attention(stock, each) for each in layers.values()):
        record.left[""] = (
            "its layers don't use transformers' attention interface, so the budget counts all their scores"
        )
        return
    if getattr(config, "reorder_and_upcast_attn", False):
        record.left[""] = "it has an attention of its own, so the budget counts all its scores"
        return
    blocks = _Blocks(config, record)
    route_attention(model, layers, blocks.choose_mask)
    for module in layers.values():
        wrap_attention(module, blocks)
    vars(model)[_BLOCKS], record.patched = blocks, list(layers)


def compare_with_stock(model: PreTrainedModel, backbone: nn.Module, record: PatchRecord) -> None:
    """Run a few tokens both ways, as far as the first layer of each kind. If they differ, the patch is switched off."""
    if not record.patched:
        return
    config, blocks = model.config.get_text_config(), vars(model)[_BLOCKS]
    route_attention(model, attention_layers(model), blocks.choose_mask)  # a forward may have been replaced since
    layers = list(decoder_layers(model).values())
    if "input_ids" not in signature(type(backbone).forward).parameters:  # a bare stack of layers
        backbone = model.base_model
    types = getattr(config, "layer_types", None) or ()
    kinds = [(type(layer), *types[at : at + 1]) for at, layer in enumerate(layers)]
    run = partial(_output_of, layers[max(map(kinds.index, kinds))], backbone, config.vocab_size, model.device)
    with in_this_thread(blocks, "is_stock", True):
        expected, calls = run(), record.calls
    try:
        with in_this_thread(blocks, "queries", _PROBED_QUERIES):
            actual = run()
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        if isinstance(error, TrainboostError | torch.OutOfMemoryError):
            raise
        actual = torch.full_like(expected, torch.inf)
    finally:
        record.calls = calls
    is_16_bit = product_dtype(model.get_input_embeddings().weight).itemsize == 2
    if not (actual - expected).norm() <= (0.1 if is_16_bit else 1e-2 if expected.is_cuda else 1e-3) * expected.norm():
        record.patched = []
        record.left[""] = "blocks of queries change its outputs, so the budget counts all its scores"


def _output_of(layer: nn.Module, backbone: nn.Module, vocabulary: int, device: torch.device) -> Tensor:
    """That layer's output on two rows, one of them padded. Later layers don't run, so their weights aren't read."""

    def stop(layer: nn.Module, args: Any, output: Any) -> None:
        if get_ident() == thread:
            raise _EarlyExit(output if isinstance(output, Tensor) else output[0])

    steps = torch.arange(_PROBED_TOKENS, device=device)
    ids = (2 + 7 * torch.stack([steps, steps.flip(0)])) % vocabulary
    mask = torch.stack([steps < _PROBED_TOKENS, steps < _PROBED_TOKENS - 3]).long()
    thread = get_ident()
    with evaluating(backbone), layer.register_forward_hook(stop):
        try:
            output = routed_forward(backbone)(input_ids=ids, attention_mask=mask, use_cache=False)[0]
        except _EarlyExit as early_exit:
            (output,) = early_exit.args
    return output.float()


def _sdpa(
    attend: Any, step: int, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    holds_scores = key.shape[-1] != value.shape[-1] or not _has_fused_kernel(query, kwargs.get("dropout"))
    if not (holds_scores or step) and attention_mask is None and kwargs.get("position_bias") is None:
        return attend(query, key, value, None, **kwargs)
    # A fused kernel holds no scores, but it converts the mask to floats.
    step = step or _queries_in_block(query, key, heads=query.shape[1] if holds_scores else 1)
    return _in_blocks(attend, module, query, key, value, attention_mask, step, kwargs)


def _has_fused_kernel(query: Tensor, dropout: float | None) -> bool:
    """Whether SDPA is sure to use a fused kernel. On a GPU, only flash attention takes grouped heads."""
    if query.is_cpu:
        return not dropout
    is_recent = query.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(query.device) >= (8, 0)
    return is_recent and query.dtype.itemsize == 2 and query.shape[-1] <= 128


def _eager(
    stock: Any, step: int, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
        if isinstance(attention_mask, CompactMask) and mask.dtype == torch.bool:
            mask = as_floats(mask, attention_mask.dtype)
        elif attention_mask is None:  # eager attention then hides nothing, causal or not
            mask = None
        return stock(query, key, value, mask, **kwargs)

    held = attention_mask.held if isinstance(attention_mask, CompactMask) else attention_mask
    CompactMask.conversions += held is not None and held is attention_mask  # the model has made its own float mask
    step = step or _queries_in_block(query, key, heads=query.shape[1])
    return _in_blocks(attend, module, query, key, value, held, step, kwargs)


def _queries_in_block(query: Tensor, key: Tensor, heads: int) -> int:
    return max(1, SCORE_BYTES // (4 * len(query) * heads * key.shape[2]))


def _in_blocks(
    attend: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    step: int,
    kwargs: dict[str, Any],
) -> Any:
    length, keys = query.shape[2], key.shape[2]
    if step >= length or kwargs.get("output_attentions", module.config.output_attentions):
        return attend(query, key, value, mask, **kwargs)
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]

    def block(rows: slice, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        def cut(each: Any) -> Any:
            has_rows = isinstance(each, Tensor) and each.ndim == 4 and each.shape[2] == length
            return each[:, :, rows] if has_rows else each

        own = cut(mask)
        if mask is None and is_causal:  # SDPA's flag would count from the block's first query
            steps = torch.arange(keys, device=query.device)
            own = (steps[:length][rows, None] >= steps)[None, None]
        return attend(query[:, :, rows], key, value, own, **{name: cut(each) for name, each in kwargs.items()})[0]

    run = partial(checkpoint, block, use_reentrant=False) if torch.is_grad_enabled() else block
    return torch.cat([run(slice(at, at + step), query, key, value) for at in range(0, length, step)], 1), None


def _eager_mask(*args: Any, dtype: torch.dtype = torch.float32, **kwargs: Any) -> Tensor | None:
    allowed = sdpa_mask(*args, **{**kwargs, "allow_is_causal_skip": False})
    return None if allowed is None else CompactMask(allowed, dtype)


AttentionMaskInterface.register(_COMPACT_MASK, _eager_mask)
