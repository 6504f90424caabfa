"""Lets traced code change an object from inside a checkpoint, where torch.compile otherwise breaks the graph.

The compiled code makes the change once, after its graph, and never in a recomputation.
"""

from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

with_side_effects = _disable_side_effect_safety_checks_for_current_subtracer
