"""Measures the memory that tensors hold, on any device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

from trainboost_kit.compat.torch import without_dispatch_modes
from trainboost_kit.host.tensor_memory import StorageCounter
from trainboost_kit.kernels import tensors
from trainboost_kit.kernels.tensors import IMPLEMENTATIONS

if TYPE_CHECKING:
    from transformers import Trainer


class MemoryTracker(StorageCounter):
    """It also counts the temporaries inside our ops, and inside torch's composite functions."""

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
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return super().__torch_dispatch__(func, (), args, kwargs)


def _keeping_int16() -> AbstractContextManager[object]:
    """Under any dispatch mode `matmul` would widen its operands, and so hold copies that a real step doesn't."""
    stock = tensors._suits_int16

    def suits(*args: Any) -> bool:
        with without_dispatch_modes():
            return stock(*args)

    return patch.object(tensors, "_suits_int16", suits)


def training_peak(trainer: "Trainer") -> int:
    """Train, and give the most bytes that tensors held, with the weights."""
    with _keeping_int16(), MemoryTracker() as tracker:
        tracker.count([*trainer.model.parameters(), *trainer.model.buffers()])
        trainer.train()
    return tracker.peak_bytes


def activation_peak(
    model: torch.nn.Module, step: Callable[[], object], warm_up: Callable[[], object] | None = None
) -> int:
    """The most bytes that `step` holds beside the weights and their gradients, which it or `warm_up` first makes."""
    (warm_up or step)()
    with _keeping_int16(), MemoryTracker() as tracker:
        tracker.count([*model.parameters(), *model.buffers(), *(each.grad for each in model.parameters())])
        before = tracker.live_bytes
        step()
    return tracker.peak_bytes - before
