"""Runs linear layers that read one input as one op: query, key and value, or gate and up."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainboost_fused_ops.ops.version import version
from trainboost_kit.compat.side_effects import with_side_effects
from trainboost_kit.patching.patches import Patch, has_hooks, running_patch
from trainboost_kit.patching.threads import THREAD

Run = Callable[[Tensor], Sequence[Tensor] | None]
"""Gives each layer's output, or None if this input must go to each layer alone."""


class ProjectionPatch(Patch):
    """The patch of a linear layer that can run together with others of its kind."""

    def plan_run(self, layers: Sequence[Any]) -> Run | None:
        raise NotImplementedError

    def shared_output(self, x: Tensor) -> Tensor | None:
        """Its output, if the attention layer that this thread is running computes it with the others'."""
        shared = THREAD.shared_input
        return None if shared is None else shared.take(self, x)


class Together(NamedTuple):
    patches: tuple[Patch, ...]
    run: Run


def projection_patches(layers: Sequence[nn.Module]) -> tuple[Any, ...]:
    """Their patches, if those are of one kind and a call runs nothing else. A block may then skip the calls."""
    patches = tuple([running_patch(layer) for layer in layers])
    is_one_kind = all(isinstance(each, ProjectionPatch) and type(each) is type(patches[0]) for each in patches)
    return patches if is_one_kind and not any(map(has_hooks, layers)) else ()


def plan_together(layers: Sequence[Any]) -> Together | None:
    patches = projection_patches(layers)
    if not patches or any(layer.in_features != layers[0].in_features for layer in layers):
        return None
    run = patches[0].plan_run(layers)
    return None if run is None else Together(patches, run)


class _SharedInput:
    """For one call of an attention layer. The first projection computes them all, and the others take their result.

    A projection that turns out to have another input computes its own.
    """

    def __init__(self, layers: Together) -> None:
        self._patches, self._run = layers
        self._input: Tensor | None = None
        self._state: tuple[object, bool] | None = None
        self._outputs: list[Tensor | None] = []

    def take(self, patch: Patch, x: Tensor) -> Tensor | None:
        if patch not in self._patches:
            return None
        state = version(x), torch.is_grad_enabled()
        if self._input is None:
            self._input, self._state, self._outputs = x, state, list(self._run(x) or ())
        if not (self._outputs and x is self._input and state == self._state):
            return None
        index = self._patches.index(patch)
        out, self._outputs[index] = self._outputs[index], None
        return out


def share_input(layers: Together | None) -> None:
    """From now on, this thread's calls of these layers share their work. None ends that."""
    with_side_effects(_share, None if layers is None else _SharedInput(layers))


def _share(shared_input: _SharedInput | None) -> None:
    THREAD.shared_input = shared_input
