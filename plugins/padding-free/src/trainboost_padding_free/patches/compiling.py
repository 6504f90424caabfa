"""Keeps a compiled model, or its compiled layers, on the same graphs from one flat batch to the next."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.decorators import skip
from torch._dynamo.symbolic_convert import InstructionTranslator

from trainboost_padding_free.layout import Layout
from trainboost_padding_free.patches.interface import CURRENT, attend_as_stock, attend_by_document

in_python = skip
"""As `torch.compiler.disable(recursive=False)`, which asks the compiler again on every call."""


@torch.compiler.assume_constant_result
def needs_one_graph() -> bool:
    """Under `fullgraph=True` or torch.export."""
    return torch.compiler.is_exporting() or InstructionTranslator.current_tx().one_graph


def prepare(layout: Layout, flat: dict[str, Any], layers: list[nn.Module], is_compiled: bool) -> None:
    """Say which sizes will change, so that the first graph serves them all."""
    torch._dynamo.maybe_mark_dynamic(layout.spans.host_table, 0)
    if is_compiled:
        for name in flat.keys() & {"input_ids", "inputs_embeds", "position_ids", "attention_mask"}:
            torch._dynamo.maybe_mark_dynamic(flat[name], 1)
        for indices in (layout.sources, layout.scored):
            if indices is not None:
                torch._dynamo.maybe_mark_dynamic(indices, 0)
    for layer in layers:
        checkpoint = layer.__dict__.get("_gradient_checkpointing_func")
        if checkpoint and layer._compiled_call_impl and not isinstance(checkpoint, _Checkpoint):
            layer.__dict__["_gradient_checkpointing_func"] = _Checkpoint(checkpoint)


class _Checkpoint:
    """Older transformers checkpoint a compiled layer from outside. Its graph expects the config's first name."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, function: Callable[..., Any], *args: Tensor, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (first := CURRENT.mask) is None:
            return self.checkpoint(function, *args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            if CURRENT.mask is first:
                return function(*args, **kwargs)
            mask = attend_by_document(first.config, first.layout, first.record)
            try:
                return function(*args, **kwargs)
            finally:
                attend_as_stock(mask)

        return self.checkpoint(run, *args, **kwargs)
