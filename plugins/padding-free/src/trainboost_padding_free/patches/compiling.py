"""Keeps a compiled model, or its compiled layers, on the same graphs from one flat batch to the next."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainboost_kit.compat.dynamo import maybe_mark_dynamic
from trainboost_kit.compat.torch import CALL_OVERRIDE
from trainboost_kit.compat.transformers import CHECKPOINT_FUNCTION
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.patches.interface import CURRENT, attend_as_stock, attend_by_document


def prepare(layout: Layout, flat: dict[str, Any], layers: list[nn.Module], is_compiled: bool) -> None:
    """Say which sizes will change, so that the first graph serves them all."""
    maybe_mark_dynamic(layout.spans.host_table, 0)
    if is_compiled:
        for name in flat.keys() & {"input_ids", "inputs_embeds", "position_ids", "attention_mask"}:
            maybe_mark_dynamic(flat[name], 1)
        for indices in (layout.sources, layout.scored):
            if indices is not None:
                maybe_mark_dynamic(indices, 0)
    for layer in layers:
        checkpoint = layer.__dict__.get(CHECKPOINT_FUNCTION)
        if checkpoint and getattr(layer, CALL_OVERRIDE) and not isinstance(checkpoint, _Checkpoint):
            layer.__dict__[CHECKPOINT_FUNCTION] = _Checkpoint(checkpoint)


class _Checkpoint:
    """Older transformers checkpoint a compiled layer from outside, so its recomputation needs our attention too."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, function: Callable[..., Any], *args: Tensor, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (first := CURRENT.mask) is None:
            return self.checkpoint(function, *args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            if CURRENT.mask is first:
                return function(*args, **kwargs)
            mask = attend_by_document(first.config, first.layout)
            try:
                return function(*args, **kwargs)
            finally:
                attend_as_stock(mask)

        return self.checkpoint(run, *args, **kwargs)
