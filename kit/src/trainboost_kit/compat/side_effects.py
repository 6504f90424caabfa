"""torch.compile's private names, for traced code that keeps state in Python objects."""

import torch
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._guards import CompileContext

with_side_effects = _disable_side_effect_safety_checks_for_current_subtracer
"""Calls a function that changes an object. Inside a checkpoint, that would otherwise break the graph."""


@torch.compiler.assume_constant_result
def current_compile_id() -> str:
    """It differs on each side of a graph break."""
    return str(CompileContext.current_compile_id())
