"""Measures the memory that tensors hold, on any device."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainboost_kit.kernels.ops import IMPLEMENTATIONS

if TYPE_CHECKING:
    from transformers import Trainer


class MemoryTracker(TorchDispatchMode):
    """Counts the bytes of every tensor that is made while it is active, for as long as that tensor lives."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def reset_peak(self) -> None:
        self.peak_bytes = self.live_bytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            if func._schema.name in IMPLEMENTATIONS:
                return IMPLEMENTATIONS[func._schema.name](*args)
            # Inside an op, composite functions arrive whole, and would hide their temporaries.
            if func.namespace == "aten" and (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                return parts
        result = self._run(func, args, kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.device.type != "meta":
                self._count(tensor.untyped_storage())
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages.add(storage)
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size: int) -> None:
        self.live_bytes -= size


def training_peak(trainer: "Trainer") -> int:
    """Train, and give the most bytes that tensors held, with the weights."""
    with MemoryTracker() as tracker:
        for tensor in (*trainer.model.parameters(), *trainer.model.buffers()):
            tracker._count(tensor.untyped_storage())
        trainer.train()
    return tracker.peak_bytes


def activation_peak(
    model: torch.nn.Module, step: Callable[[], object], warm_up: Callable[[], object] | None = None
) -> int:
    """The most bytes that `step` holds beside the weights and their gradients, which it or `warm_up` first makes."""
    (warm_up or step)()
    with MemoryTracker() as tracker:
        for tensor in (*model.parameters(), *model.buffers(), *(each.grad for each in model.parameters())):
            if tensor is not None:
                tracker._count(tensor.untyped_storage())
        before = tracker.live_bytes
        step()
    return tracker.peak_bytes - before
