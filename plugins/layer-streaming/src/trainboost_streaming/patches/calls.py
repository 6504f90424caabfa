"""Reads from a call's arguments how much work it asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trainboost_kit.contracts.head import IGNORE_INDEX, fused_head, trainer_forward
from trainboost_kit.models.call_bound import CallShape
from trainboost_kit.models.footprint import Head
from trainboost_kit.outputs.readers import readers_of

_DEFAULT_NEW_TOKENS = 20  # transformers' own


def describe_forward(
    model: PreTrainedModel, request: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> CallShape | None:
    """`args` and `kwargs` are the backbone's, and `request` the keywords of the model's call around it."""
    inputs = _inputs(args, kwargs)
    if inputs is None:
        return None
    rows, length = inputs.shape[:2]
    cache = _first(kwargs, "cache", "past_key_values")
    config = model.config.get_text_config()
    caches = getattr(config, "use_cache", False) if kwargs.get("use_cache") is None else kwargs["use_cache"]
    kept = request.get("logits_to_keep", 0)
    call = CallShape(
        rows,
        length,
        cached=int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") else 0,
        caching=length if caches or cache is not None else 0,
        head=_head(model, request),
        scored=len(kept) if isinstance(kept, Tensor) else min(kept or length, length),
        keeps_states=bool(kwargs.get("output_hidden_states", config.output_hidden_states)),
    )
    if call.scored == 1 and (readers := readers_of(model)) and readers.trusted_batch is not None:
        # A merged pass of the layers alone: its microbatches then run the head, one at a time. A head that could be
        # fused would have been merged too, unless there is a balancing loss.
        can_fuse = fused_head(model) and (torch.is_grad_enabled() or trainer_forward(model))
        return replace(call, head="fused" if can_fuse and kwargs.get("output_router_logits") else "loss", scored=length)
    return _as_flattened(call, model, kwargs)


def _as_flattened(call: CallShape, model: PreTrainedModel, kwargs: Mapping[str, Any]) -> CallShape:
    """Rows whose shared prefixes are computed once, up to the head, count only their distinct tokens."""
    readers = readers_of(model)
    if readers is None or (own := readers.call) is None or readers.predict_flat is None:
        return call
    # It is known already if these layers lie inside a larger backbone, as beside a vision tower.
    flat = own.flat if own.has_reached_backbone else readers.predict_flat(own, dict(kwargs))
    if flat is None:
        return call
    scored = max(flat.tokens, int((_first(own.kwargs, "shift_labels", "labels") != IGNORE_INDEX).sum()))
    return CallShape(1, flat.tokens, head="fused", scored=scored, flattened=len(flat.places))


def describe_generation(model: PreTrainedModel, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallShape | None:
    """The whole of a `generate` call, to its last token."""
    inputs = _inputs(args, kwargs)
    if inputs is None:
        return None
    sources = [kwargs, *(vars(each) for each in (*args[1:2], kwargs.get("generation_config")) if each is not None)]

    def setting(name: str) -> Any:
        found = (source.get(name) for source in (*sources, vars(model.generation_config)))
        return next((value for value in found if value is not None), None)

    rows, length = len(inputs) * max(setting("num_beams") or 1, setting("num_return_sequences") or 1), inputs.shape[1]
    new = setting("max_new_tokens") or (setting("max_length") or length + _DEFAULT_NEW_TOKENS) - length
    total = length + max(new, 0)
    if setting("use_cache") is False:
        return CallShape(rows, total)
    return CallShape(rows, min(length, setting("prefill_chunk_size") or length), caching=total)


def _inputs(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    inputs = _first({**kwargs, "first": args[0] if args else None}, "first", "inputs", "input_ids", "inputs_embeds")
    return inputs if isinstance(inputs, Tensor) and inputs.ndim > 1 and inputs.numel() else None


def _first(kwargs: Mapping[str, Any], *names: str) -> Any:
    return next((kwargs[name] for name in names if kwargs.get(name) is not None), None)


def _head(model: PreTrainedModel, request: Mapping[str, Any]) -> Head:
    if _first(request, "labels", "shift_labels") is None:
        return "logits"
    if (head := fused_head(model)) is not None and head.is_scoring:
        return "fused"
    return "trainer" if request.get("fused_lm_head") else "loss"
