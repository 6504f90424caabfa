"""Runs a backbone on a flat batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.compat.dynamo import maybe_mark_dynamic, skip
from trainboost_kit.contracts import recurrent
from trainboost_kit.contracts.context import ForwardContext
from trainboost_kit.contracts.recurrent import Segments
from trainboost_kit.patching.threads import THREAD
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.ops.prefix_cache import PrefixCache
from trainboost_padding_free.ops.prompt_pool import PromptPool
from trainboost_padding_free.patches.interface import attend_by_document

Cache = PrefixCache | PromptPool | None


def make_context(
    layout: Layout, segments: Segments | None = None, cache: Cache = None, is_compiled: bool = False
) -> ForwardContext:
    spans = layout.spans
    maybe_mark_dynamic(spans.host_table, 0)  # so that one graph of a compiled layer serves every batch
    return ForwardContext(
        spans, attend_by_document, layout.sources, layout.scored, segments, cache, spans.bucket, is_compiled
    )


def complete_inputs(inputs: dict[str, Any], context: ForwardContext) -> dict[str, Any]:
    """With a mask, transformers doesn't look for packed rows, which would make it wait for the device."""
    positions: Tensor = inputs["position_ids"]
    options = {"attention_mask": positions.new_ones(positions.shape[-2:], dtype=torch.bool), "use_cache": False}
    return inputs | options | ({} if context.segments is None else {recurrent.KEYWORD: context.segments})


def mark_dynamic(context: ForwardContext, inputs: dict[str, Any]) -> None:
    """For a compiled backbone: say which sizes will change, so that its first graph serves them all."""
    for name in inputs.keys() & {"input_ids", "inputs_embeds", "position_ids", "attention_mask"}:
        maybe_mark_dynamic(inputs[name], 1)
    for indices in (context.sources, context.scored):
        if indices is not None:
            maybe_mark_dynamic(indices, 0)


@skip  # a context manager's frames would be compiled too
def run_in_context(forward: Callable[..., Any], context: ForwardContext, inputs: dict[str, Any]) -> Any:
    """The model's mask functions find the context in this thread, and hand it to the layers."""
    outer, THREAD.context = THREAD.context, context
    try:
        return _run(forward, inputs)
    finally:
        THREAD.context, THREAD.layer_context = outer, None  # an error may have come before the last MLP


def _run(forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    """torch.compile limits each frame's graphs, and transformers' decorators share a frame, so this adds one."""
    return forward(**inputs)
