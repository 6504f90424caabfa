"""Enforces the budget: refuses work that won't fit, and gives what is left over to resident weights.

What the process holds is measured, and only what a call is about to allocate is estimated.
"""

from collections.abc import Sequence
from weakref import WeakSet

import psutil
import torch

from trainboost import ConfigurationError
from trainboost_kit.host.allocator import grow_heap, return_freed_memory, trim_heap
from trainboost_kit.host.memory import MIB, format_size, free_memory
from trainboost_streaming.ops.reader import BlockReader
from trainboost_streaming.ops.stored import StoredBytes

# A first call also takes what no tensor accounts for: library code, BLAS workspace, Python objects.
FIRST_CALL_BYTES = 64 * MIB
_LEAST_RETURNED = 128 << 10
_SHARE_OF_FREE = 0.8
_JITTER = 16 * MIB  # between two runs of one job, so that the figure in a refusal serves the next run


class Gauge:
    """Memory in use above the idle process, which is the process as it was when this was made."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._idle_host = self._process.memory_info().rss
        self._idle_device = 0
        self.device = torch.device("cpu")
        self.budgets: WeakSet[Budget] = WeakSet()
        """One for each model. They share the limit."""

    def watch(self, device: torch.device) -> None:
        if device.type == "cpu":
            return_freed_memory(_LEAST_RETURNED)
        elif device != self.device:  # a second model shares the first one's budget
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
        gauge: Gauge,
        reader: BlockReader,
        required: Sequence[StoredBytes],
        optional: Sequence[StoredBytes],
    ) -> None:
        """`required` weights must be resident. `optional` ones are, in this order, while there is room."""
        self.limit, self._gauge, self._reader = limit, gauge, reader
        self._required, self._optional = required, optional
        self._largest_accepted = self._heap_slack = 0
        self._headroom = _JITTER
        self.start_job()
        for other in gauge.budgets:
            other._settle(0)
        gauge.budgets.add(self)

    def start_job(self) -> None:
        """Forget the calls so far. Otherwise room stays free for the largest, whose backward may be yet to come."""
        self._largest_call = self._largest_need = 0

    def plan(self, size: int, description: str, churn: int = 0) -> None:
        """Get ready for a call that holds up to `size` bytes. In training, it allocates `churn` between products."""
        if size <= self._largest_call:
            return
        trim_heap()
        resident = sum(each.size for each in (*self._required, *self._optional) if each.resident is not None)
        required = sum(each.size for each in self._required)
        allowance = FIRST_CALL_BYTES // (4 if self._largest_accepted else 1)
        need = max(0, self._gauge.used() - resident) + required + size + allowance
        if need > self.limit and size > self._largest_accepted:
            cure = "lower resident_layers, " if required else ""
            raise ConfigurationError(
                f"A memory_budget of {format_size(self.limit)} is too small for {description}. The least that would "
                f"do is {format_size(need + _JITTER)}. Raise it, {cure}or use fewer or shorter rows."
            )
        self._largest_call, self._largest_need = size, max(self._largest_need, need)
        self._largest_accepted = max(self._largest_accepted, size)
        self._reader.make_room = self._make_room  # not before, so that a first refusal names the least for the job
        spare = self.limit - self._largest_need
        # A CPU's training step gains more from reusing its activations' pages than from resident weights.
        if 0 < churn <= spare and self._gauge.device.type == "cpu" and not self._heap_slack:
            slack = min(spare, size)
            self._heap_slack = slack if grow_heap(2 * slack) else 0  # about half of it will be in use
        self._headroom = max(self._headroom, churn if self._heap_slack else 0)
        # What is spare in this call, another model's call may need.
        self._settle(spare - self._heap_slack if len(self._gauge.budgets) == 1 else 0)

    def _make_room(self, size: int) -> None:
        """The safety net under the estimate, and under whatever else the process allocates."""
        if self._gauge.used() + size + self._headroom <= self.limit:
            return
        trim_heap()
        if self._gauge.used() + size + _JITTER <= self.limit:
            return
        for stored in reversed(self._optional):
            if stored.resident is not None and self._gauge.used() + size + FIRST_CALL_BYTES > self.limit:
                stored.resident = None
                self._largest_need += stored.size
        if (need := self._gauge.used() + size) > self.limit:
            raise ConfigurationError(
                f"The process needs {format_size(need)} or more, which is over its memory_budget of "
                f"{format_size(self.limit)}. Raise the budget, or use fewer or shorter rows."
            )

    def _settle(self, spare: int) -> None:
        chosen = list(self._required)
        for stored in self._optional:
            if stored.size <= spare:
                chosen.append(stored)
                spare -= stored.size
            else:
                stored.resident = None
        for stored in chosen:
            if stored.resident is None:
                self._reader.keep(stored)
