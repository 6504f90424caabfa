"""Activation checkpointing that is decided after the layer has run.

torch's must be chosen before the call. Choosing later lets a budget count the bytes that were really saved.
"""

import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trainboost.errors import TrainboostError
from trainboost_kit.compat.torch import version_of
from trainboost_kit.contracts.recomputation import Tensors, remembering
from trainboost_kit.patching.patches import is_plain_tensor
from trainboost_long_context.ops.forward_state import ForwardState
from trainboost_long_context.ops.offload import Offloaded, Store

_DIFFERS = "A layer changes its input, or runs differently a second time, so it can't be recomputed. Drop the budget."


class _Saved:
    """What autograd holds in place of a tensor. A checkpoint lasts as long as any of these."""

    def __init__(self, checkpoint: "LayerCheckpoint", tensor: Tensor, is_activation: bool) -> None:
        self.checkpoint, self.is_activation, self.form = checkpoint, is_activation, (tensor.shape, tensor.dtype)
        self.tensor: Tensor | None = tensor.detach() if is_activation else tensor


class _StopRecomputing(Exception):
    """All that backward needs has been recomputed, so the rest of the layer is skipped."""


class LayerCheckpoint:
    """One call of a layer. `persistent` has the addresses of storages that outlive it, such as the weights'."""

    def __init__(
        self, function: Callable[[Tensor], Any], persistent: Collection[int], on_recompute: Callable[..., None]
    ) -> None:
        self._function, self._persistent, self._on_recompute = function, persistent, on_recompute
        self._saved: list[weakref.ref[_Saved]] = []
        self._input: list[Tensor | Offloaded] = []
        self._attention: list[list[Tensor | Offloaded]] = []
        """Results that ops asked to have `remembered`: attention's outputs."""
        self.has_activations, self.size = True, 0
        """`size` is the bytes that it holds on the device."""

    def run(self, x: Tensor) -> Any:
        self._state, self._needs_gradient, self._input = ForwardState(x.device), x.requires_grad, [x.detach()]
        version = version_of(x)
        with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack), remembering(self._remember):
            output = self._function(x)
        if version_of(x) != version:
            raise TrainboostError(_DIFFERS)
        self._count()
        return output

    @property
    def has_attention(self) -> bool:
        return any(isinstance(each, Tensor) for outputs in self._attention for each in outputs)

    @property
    def has_input(self) -> bool:
        return any(isinstance(each, Tensor) for each in self._input)

    def drop_activations(self) -> None:
        """Keep only the input and attention's output."""
        for saved in self._live():
            saved.tensor = None if saved.is_activation else saved.tensor
        self.has_activations = False
        self._count()

    def drop_attention(self) -> None:
        self._attention = []
        self._count()

    def offload(self, store: Store) -> None:
        for kept in (self._input, *self._attention):
            kept[:] = [store.put(each) if isinstance(each, Tensor) else each for each in kept]
        self._count()

    def prefetch(self) -> None:
        for each in (each for kept in (self._input, *self._attention) for each in kept):
            if not isinstance(each, Tensor):
                each.prefetch()

    def recompute(self) -> None:
        """Runs the layer again, and gives each dropped tensor back to autograd."""
        waiting, attention, total = iter(enumerate(self._saved, 1)), self._attention, len(self._saved)
        # Gemma 4's layers store tensors in their arguments, so to hold those any longer would make a reference cycle.
        function = vars(self).pop("_function")
        x = _fetched(self._input)[0].detach().requires_grad_(self._needs_gradient)

        def pack(tensor: Tensor) -> None:
            count, reference = next(waiting)
            if (saved := reference()) is not None and saved.tensor is None:
                if saved.form != (tensor.shape, tensor.dtype):
                    raise TrainboostError(_DIFFERS)
                saved.tensor = tensor.detach()
            if count == total:
                raise _StopRecomputing

        def recall(compute: Callable[[], Tensors]) -> Tensors:
            return tuple(each.detach() for each in _fetched(attention.pop(0))) if attention else compute()

        self._input, self._attention = [], []
        self._on_recompute(self)
        with (
            suppress(_StopRecomputing),
            self._state.restore(),
            torch.autograd.graph.saved_tensors_hooks(pack, _unpack),
            remembering(recall),
        ):
            function(x)
            raise TrainboostError(_DIFFERS)

    def _pack(self, tensor: Tensor) -> _Saved:
        is_activation = is_plain_tensor(tensor) and tensor.untyped_storage().data_ptr() not in self._persistent
        saved = _Saved(self, tensor, is_activation)
        self._saved.append(weakref.ref(saved))
        return saved

    def _remember(self, compute: Callable[[], Tensors]) -> Tensors:
        results = compute()
        self._attention.append([each.detach() for each in results])
        return results

    def _live(self) -> list[_Saved]:
        return [saved for reference in self._saved if (saved := reference()) is not None]

    def _count(self) -> None:
        held = [*self._input, *(each for outputs in self._attention for each in outputs)]
        tensors = [*held, *(saved.tensor for saved in self._live() if saved.is_activation)]
        storages = (each.untyped_storage() for each in tensors if isinstance(each, Tensor))
        self.size = sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def _unpack(saved: _Saved) -> Tensor:
    if saved.tensor is None:
        saved.checkpoint.recompute()
    assert saved.tensor is not None
    return saved.tensor


def _fetched(kept: list[Tensor | Offloaded]) -> list[Tensor]:
    return [each if isinstance(each, Tensor) else each.fetch() for each in kept]
