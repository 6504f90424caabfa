"""Enforces the budget: refuses work that won't fit, and gives what is left over to resident weights.

What the process holds is measured, and only what a call is about to allocate is estimated.
"""

from collections.abc import Sequence
from weakref import WeakSet

import psutil
import torch

from trainboost.allocator import return_freed_memory, trim_heap
from trainboost_kit.host.buffers import has_pool, idle_bytes, release_buffers
from trainboost_kit.host.memory import MIB, OverBudgetError, format_size, free_memory
from trainboost_kit.kernels.tensors import uses_int16
from trainboost_streaming.ops.reader import BlockReader
from trainboost_streaming.ops.stored import StoredBytes

# A first call also takes what no tensor accounts for: library code, BLAS workspace, Python objects.
FIRST_CALL_BYTES = 64 * MIB
# The int16 product's scratch. A very deep product may add as much again, which the allowance above covers.
_INT16_BYTES, _INT16_THREAD_BYTES = 16 * MIB, 2 * MIB
_MMAP_THRESHOLD = 128 << 10
_SHARE_OF_FREE = 0.8
_JITTER = 16 * MIB  # how far two runs of one job may differ; added to the figure in a refusal


class MemoryMeter:
    """Memory in use above the idle process, which is the process as it was when this was made."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._idle_host = self._process.memory_info().rss
        self._idle_device = 0
        self.device = torch.device("cpu")
        self.budgets: WeakSet[Budget] = WeakSet()
        """One for each model. They share the limit."""

    def watch(self, device: torch.device) -> None:
        if device.type == "cpu" and not has_pool():
            return_freed_memory(_MMAP_THRESHOLD)
        if device.type != "cpu" and device != self.device:  # a second model shares the first one's budget
            self._idle_device = torch.accelerator.memory_allocated(device)
        self.device = device

    def used(self) -> int:
        if self.device.type == "cpu":
            return max(0, self._process.memory_info().rss - self._idle_host)
        return max(0, torch.accelerator.memory_allocated(self.device) - self._idle_device)

    def automatic_limit(self) -> int:
        return self.used() + int(_SHARE_OF_FREE * free_memory(self.device))


class Budget:
    def __init__(
        self,
        limit: int,
        meter: MemoryMeter,
        reader: BlockReader,
        required: Sequence[StoredBytes],
        optional: Sequence[StoredBytes],
    ) -> None:
        """`required` weights must be resident. `optional` ones are, in this order, while there is room."""
        self.limit, self._meter, self._reader = limit, meter, reader
        self._required, self._optional = required, optional
        self._largest_accepted = self._scratch = 0
        self.start_job()
        for other in meter.budgets:
            other._choose_resident(0)
        meter.budgets.add(self)

    def start_job(self) -> None:
        """Forget earlier calls. Until then, room is kept for the largest, since its backward may not have run yet."""
        self._largest_call = self._largest_need = 0

    def expect_products(self, dtype: torch.dtype) -> None:
        """Keep room for their scratch, which may grow in any call."""
        if uses_int16(dtype, self._reader.device):
            self._scratch = _INT16_BYTES + _INT16_THREAD_BYTES * torch.get_num_threads()

    def room(self) -> int:
        """The most that a call may allocate, once the optional weights have made way."""
        _return_free_pages()
        resident = sum(each.size for each in (*self._required, *self._optional) if each.resident is not None)
        required = sum(each.size for each in self._required)
        allowance = FIRST_CALL_BYTES // (4 if self._largest_accepted else 1)
        return self.limit - max(0, self._meter.used() - resident) - required - allowance - self._scratch

    def plan(self, size: int, description: str) -> None:
        """Make room for a call that holds up to `size` bytes, or refuse it."""
        if size <= self._largest_call:
            return
        need = self.limit - self.room() + size
        if need > self.limit and size > self._largest_accepted:
            cure = "lower resident_layers, " if self._required else ""
            raise OverBudgetError(
                f"A memory_budget of {format_size(self.limit)} is too small for {description}. The least that would "
                f"do is {format_size(need + _JITTER)}. Raise it, {cure}or use fewer or shorter rows."
            )
        self._largest_call, self._largest_need = size, max(self._largest_need, need)
        self._largest_accepted = max(self._largest_accepted, size)
        self._reader.make_room = self._make_room  # only now, so that a first refusal gives the whole job's need
        # What is spare in this call, another model's call may need.
        self._choose_resident(self.limit - self._largest_need if len(self._meter.budgets) == 1 else 0)

    def _make_room(self, size: int) -> None:
        """Evict resident weights until `size` more bytes fit, in case the process has outgrown the estimate."""
        if self._meter.used() + max(0, size - idle_bytes()) + _JITTER <= self.limit:
            return
        _return_free_pages()
        if self._meter.used() + size + _JITTER <= self.limit:
            return
        for stored in reversed(self._optional):
            if stored.resident is not None and self._meter.used() + size + FIRST_CALL_BYTES > self.limit:
                stored.resident = None
                _return_free_pages()
                self._largest_need += stored.size
        if (need := self._meter.used() + size) > self.limit:
            raise OverBudgetError(
                f"The process needs {format_size(need)} or more, which is over its memory_budget of "
                f"{format_size(self.limit)}. Raise the budget, or use fewer or shorter rows."
            )

    def _choose_resident(self, spare: int) -> None:
        """Load the required weights and as many optional ones as fit in `spare` bytes, and evict the others."""
        chosen = list(self._required)
        for stored in self._optional:
            if stored.size <= spare:
                chosen.append(stored)
                spare -= stored.size
            else:
                stored.resident = None
        for stored in chosen:
            if stored.resident is None:
                self._reader.make_resident(stored)


def _return_free_pages() -> None:
    release_buffers()
    trim_heap()
