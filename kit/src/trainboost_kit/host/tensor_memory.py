"""Measures the memory that tensors hold, real or fake."""

import weakref
from typing import Any

from torch import Tag, Tensor, UntypedStorage

from trainboost_kit.compat.torch import FakeTensor, TorchDispatchMode, is_traceable_wrapper_subclass, tree_leaves


class StorageCounter(TorchDispatchMode):
    """Counts the bytes of every tensor that an op returns while it is active, for as long as that tensor lives."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self._storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Tag.data_dependent_output in func.tags and isinstance(args[0], FakeTensor):
            return True  # as from `.item()`: a fake tensor has no values, so each is taken to be 1
        return self.count(func(*args, **kwargs or {}))

    def count(self, tensors: Any) -> Any:
        """Counts the tensors in a nested structure, and returns it. A wrapper subclass has no memory of its own."""
        for tensor in tree_leaves(tensors):
            has_memory = isinstance(tensor, Tensor) and not tensor.is_meta and not is_traceable_wrapper_subclass(tensor)
            if has_memory and (storage := tensor.untyped_storage()) not in self._storages:
                self._storages.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return tensors

    def _add(self, size: int) -> None:
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
