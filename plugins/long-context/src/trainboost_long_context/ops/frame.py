"""One call of a layer, whose saved tensors can be given up afterwards, and are then recomputed for backward.

torch's checkpointing must be chosen before the call. Choosing later lets a budget count what was really kept.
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
from trainboost_long_context.ops.offload import Offloaded, Store
from trainboost_long_context.ops.replay import Replay

_DIFFERS = "A layer ran differently when it was recomputed, so it can't train under an activation budget. Remove that."


class _Saved:
    """What autograd holds in place of a tensor. A frame lasts as long as any of these."""

    def __init__(self, frame: "Frame", tensor: Tensor, is_activation: bool) -> None:
        self.frame, self.is_activation, self.form = frame, is_activation, (tensor.shape, tensor.dtype)
        self.tensor: Tensor | None = tensor.detach() if is_activation else tensor


class _Done(Exception):
    """All that backward needs has been recomputed, so the rest of the layer is skipped."""


class Frame:
    """`lasting` has the addresses of storages that are no activations of this call, such as the weights'."""

    def __init__(
        self, function: Callable[[Tensor], Any], lasting: Collection[int], on_recompute: Callable[..., None]
    ) -> None:
        self._function, self._lasting, self._on_recompute = function, lasting, on_recompute
        self._saved: list[weakref.ref[_Saved]] = []
        self._input: list[Tensor | Offloaded] = []
        self._memos: list[list[Tensor | Offloaded]] = []
        self.is_whole, self.size = True, 0
        """`size` is the bytes that it holds on the device."""

    def run(self, x: Tensor) -> Any:
        self._replay, self._needs_gradient, self._input = Replay(x.device), x.requires_grad, [x.detach()]
        version = version_of(x)
        with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack), remembering(self._note):
            output = self._function(x)
        if version_of(x) != version:
            raise TrainboostError(_DIFFERS)
        self._count()
        return output

    @property
    def has_memos(self) -> bool:
        return any(isinstance(each, Tensor) for memo in self._memos for each in memo)

    @property
    def has_input(self) -> bool:
        return any(isinstance(each, Tensor) for each in self._input)

    def release(self) -> None:
        """Keep only the input and attention's output."""
        for saved in self._live():
            saved.tensor = None if saved.is_activation else saved.tensor
        self.is_whole = False
        self._count()

    def forget_memos(self) -> None:
        self._memos = []
        self._count()

    def offload(self, store: Store) -> None:
        for kept in (self._input, *self._memos):
            kept[:] = [store.put(each) if isinstance(each, Tensor) else each for each in kept]
        self._count()

    def prefetch(self) -> None:
        for each in (each for kept in (self._input, *self._memos) for each in kept):
            if not isinstance(each, Tensor):
                each.prefetch()

    def recompute(self) -> None:
        """A layer may leave tensors in its arguments, as Gemma 4's do, so their graph must not lead back to those."""
        waiting, memos, total = iter(enumerate(self._saved, 1)), self._memos, len(self._saved)
        function = vars(self).pop("_function")
        x = _fetched(self._input)[0].detach().requires_grad_(self._needs_gradient)

        def pack(tensor: Tensor) -> None:
            count, reference = next(waiting)
            if (saved := reference()) is not None and saved.tensor is None:
                if saved.form != (tensor.shape, tensor.dtype):
                    raise TrainboostError(_DIFFERS)
                saved.tensor = tensor.detach()
            if count == total:
                raise _Done

        def recall(compute: Callable[[], Tensors]) -> Tensors:
            return tuple(each.detach() for each in _fetched(memos.pop(0))) if memos else compute()

        self._input, self._memos = [], []
        self._on_recompute(self)
        with (
            suppress(_Done),
            self._replay.again(),
            torch.autograd.graph.saved_tensors_hooks(pack, _unpack),
            remembering(recall),
        ):
            function(x)
            raise TrainboostError(_DIFFERS)

    def _pack(self, tensor: Tensor) -> _Saved:
        is_activation = is_plain_tensor(tensor) and tensor.untyped_storage().data_ptr() not in self._lasting
        saved = _Saved(self, tensor, is_activation)
        self._saved.append(weakref.ref(saved))
        return saved

    def _note(self, compute: Callable[[], Tensors]) -> Tensors:
        results = compute()
        self._memos.append([each.detach() for each in results])
        return results

    def _live(self) -> list[_Saved]:
        return [saved for reference in self._saved if (saved := reference()) is not None]

    def _count(self) -> None:
        held = [*self._input, *(each for memo in self._memos for each in memo)]
        tensors = [*held, *(saved.tensor for saved in self._live() if saved.is_activation)]
        storages = (each.untyped_storage() for each in tensors if isinstance(each, Tensor))
        self.size = sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def _unpack(saved: _Saved) -> Tensor:
    if saved.tensor is None:
        saved.frame.recompute()
    assert saved.tensor is not None
    return saved.tensor


def _fetched(kept: list[Tensor | Offloaded]) -> list[Tensor]:
    return [each if isinstance(each, Tensor) else each.fetch() for each in kept]
