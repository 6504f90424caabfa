"""The ways to train a job, and the memory that each takes."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Any, Self

from trl import ModelConfig

from trainboost_kit.contracts.capabilities import MemoryEffect
from trainboost_kit.host.memory import MIB, SLACK
from trainboost_kit.models.activations import Estimate
from trainboost_kit.models.footprint import Footprint, Step
from trainboost_kit.models.pass_size import PassLimits, packed_step
from trainboost_kit.models.step_memory import StepMemory

NF4_BITS = 4.5
PROCESS_BYTES = 1 << 30
"""What a process holds beside its tensors: its libraries, or its GPU context."""
_LONGEST = 1 << 25


@dataclass(frozen=True)
class Way:
    """In its methods, `memory` is the bytes that one device has."""

    footprint: Footprint
    step: Step
    row_picture_bytes: int = 0
    """The host memory that decoded pictures take, for each row of a batch."""
    name: str = ""
    obstacle: str = ""
    """Why it can't be chosen, even if it fits."""
    is_budgeted: bool = False
    stated_budget: int | None = None
    microbatches: int = 1
    """Those of a step, if they can be merged."""
    shortest_row: int = 1
    teachers: tuple[Footprint, ...] = ()
    unshared: tuple[int, int] | None = None
    """For turn trees, the step's rows and length if no plugin shares their prefixes."""

    @cached_property
    def tensors(self) -> StepMemory:
        return StepMemory(self.footprint, self.step)

    @property
    def estimate(self) -> Estimate:
        return self.tensors.activations

    @property
    def picture_bytes(self) -> int:
        return max(self.step.rows, self.step.rollouts) * self.row_picture_bytes

    def with_step(self, **changes: Any) -> Self:
        if self.unshared and MemoryEffect.SHARED_PREFIXES not in changes.get("effects", self.step.effects):
            step = replace(self.step, rows=self.unshared[0], length=self.unshared[1])
            return replace(self, step=replace(step, **changes), unshared=None)
        return replace(self, step=replace(self.step, **changes))

    def budget(self, memory: int) -> int:
        """For activations: the user's, or else the largest that fits, in whole MiB."""
        others = self.tensors.peak(activations=memory) - memory
        return self.stated_budget or (int((memory - self._beside_tensors) / self._slack) - others) // MIB * MIB

    def peak(self, memory: int) -> int:
        return self.tensors.peak(self.estimate.peak(self.budget(memory)) if self.is_budgeted else None)

    def need(self, memory: int) -> int:
        return int(self.peak(memory) * self._slack) + self._beside_tensors

    def fits(self, memory: int) -> bool:
        return (not self.stated_budget or self.estimate.least <= self.stated_budget) and self.need(memory) <= memory

    def cap(self, memory: int) -> int:
        """The most tokens that training will merge into one pass."""
        if self.microbatches == 1 or MemoryEffect.MERGED_PASSES not in self.step.effects:
            return 0
        room = memory - self._beside_tensors - self.tensors.at_rest()
        budget = self.budget(memory) if self.is_budgeted else None
        return PassLimits(self.footprint, self.step, room, budget, self.teachers).largest()

    def merged(self, memory: int) -> Self:
        """With the merged pass that takes the most memory, if a pass can be larger than a microbatch."""
        step, cap = self.step, self.cap(memory)
        microbatch, together = step.rows * step.length, max(1, cap // (step.rows * self.shortest_row))
        passes = ceil(self.microbatches / together)
        if (tokens := min(cap, microbatch * ceil(self.microbatches / passes))) <= microbatch:
            return self
        first = self._packed(tokens, accumulates=False)
        if not (left := microbatch * self.microbatches - tokens):
            return first
        # A later pass runs beside the first one's gradients. It can be as large, unless all rows have one length.
        later = self._packed(min(tokens, left) if self.shortest_row == step.length else tokens, accumulates=True)
        return max(first, later, key=lambda way: way.peak(memory))

    def _packed(self, tokens: int, accumulates: bool) -> Self:
        return replace(self, step=packed_step(replace(self.step, accumulates=accumulates), tokens, self.teachers))

    def graph_pool(self, memory: int) -> int:
        """Graphs take at most half of what the job leaves free, and nothing under a budget."""
        spare = 0 if self.is_budgeted else max(0, memory - self.need(memory))
        return min(self.tensors.graph_pool(memory), spare // 2)

    def with_spare_memory(self, memory: int) -> tuple[int, int]:
        """The peak and the need with merged passes and graphs, which never make a job too large."""
        merged = self.merged(memory)
        pool = merged.graph_pool(memory)
        return merged.peak(memory) + pool, min(merged.need(memory) + pool, max(memory, self.need(memory)))

    def longest(self, memory: int) -> int:
        return bisect_right(range(1, _LONGEST), False, key=lambda each: not self.with_step(length=each).fits(memory))

    def describe_offloading(self, memory: int) -> str:
        """The host memory or disk that it takes, if any, as the end of a sentence."""
        step, size = self.step, 0
        if self.is_budgeted:
            size = self.estimate.offloaded(self.budget(memory))
        elif step.offloads and not step.is_on_cpu:
            size = self.tensors.kept()
        return f", with {size / 1e9:.1f} GB of {'scratch disk' if step.is_on_cpu else 'host memory'}" if size else ""

    @property
    def _slack(self) -> float:
        """A streamed step's peak is an upper bound already."""
        return 1 if self.step.is_streamed else SLACK["cpu" if self.step.is_on_cpu else "gpu"]

    @property
    def _beside_tensors(self) -> int:
        return PROCESS_BYTES + (self.picture_bytes if self.step.is_on_cpu else 0)


def list_ways(asked: Way, adapted: Way, devices: int, model: ModelConfig, allow_4bit: bool) -> list[Way]:
    """Ordered by the work that each adds: decoding, gathering, recomputing some or all, reading from disk.

    4-bit and streamed weights are frozen, so they start from `adapted`: the same job, with an adapter.
    """
    frozen = "" if model.use_peft else "needs --use_peft"
    forms = {"quantised" if asked.step.packed_bits else "dense": (asked, "")}
    if not asked.step.packed_bits:
        forms["4-bit"] = adapted.with_step(packed_bits=NF4_BITS), frozen or ("" if allow_4bit else "needs --allow_4bit")
    ways = []
    for saving in ("", ", budgeted", ", checkpointed"):
        for is_sharded in (False, True):
            for form, (way, obstacle) in forms.items():
                spread = {"shards": max(2, devices)} if is_sharded else {"replicas": devices}
                name = form + (", sharded" if is_sharded else "") + saving
                lacking = "needs --devices 2" if is_sharded and devices == 1 else ""
                way = way.with_step(checkpointing="checkpointed" in saving, **spread)
                ways.append(replace(way, name=name, obstacle=lacking or obstacle, is_budgeted="budgeted" in saving))
    unreadable = "can't go with --load_in_4bit or 8bit" if model.load_in_4bit or model.load_in_8bit else ""
    streamed = adapted.with_step(checkpointing=True, effects=adapted.step.effects | {MemoryEffect.WEIGHTS_ON_DISK})
    return [*ways, replace(streamed, name="streamed", obstacle=frozen or unreadable)]
