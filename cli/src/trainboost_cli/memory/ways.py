"""The ways to train a job, and the memory that each takes."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Any

from trl import ModelConfig

from trainboost_cli.memory import fitting
from trainboost_kit.contracts.capabilities import MemoryEffect
from trainboost_kit.models.activations import Estimate
from trainboost_kit.models.footprint import Footprint, Step

_LONGEST = 1 << 25


@dataclass(frozen=True)
class Way:
    name: str
    step: Step
    footprint: Footprint
    obstacle: str = ""
    """Why it can't be chosen, even if it fits."""
    is_budgeted: bool = False
    stated_budget: int | None = None

    def budget(self, memory: int) -> int:
        """For activations: the user's, or all that there is room for."""
        return self.stated_budget or fitting.room_for_activations(self.footprint, self.step, memory)

    def peak(self, memory: int) -> int:
        activations = Estimate(self.footprint, self.step).peak(self.budget(memory)) if self.is_budgeted else None
        return self.footprint.peak(self.step, activations)

    def need(self, memory: int) -> int:
        return fitting.needed_memory(self.peak(memory), "cpu" if self.step.is_on_cpu else "gpu", self.step.is_streamed)

    def fits(self, memory: int) -> bool:
        is_enough = not self.stated_budget or Estimate(self.footprint, self.step).least <= self.stated_budget
        return is_enough and self.need(memory) <= memory

    def at_length(self, length: int) -> "Way":
        return replace(self, step=replace(self.step, length=length))

    def longest(self, memory: int) -> int:
        return bisect_right(range(1, _LONGEST), False, key=lambda length: not self.at_length(length).fits(memory))

    def beyond_the_device(self, memory: int) -> str:
        """The host memory or disk that it takes, if any, as the end of a sentence."""
        step, size = self.step, 0
        if self.is_budgeted:
            size = Estimate(self.footprint, step).offloaded(self.budget(memory))
        elif step.offloads and not step.is_on_cpu:
            size = self.footprint.kept_in_all(step)
        return f", with {size / 1e9:.1f} GB of {'scratch disk' if step.is_on_cpu else 'host memory'}" if size else ""


def list_ways(
    steps: dict[bool, Step], footprints: dict[bool, Footprint], devices: int, model: ModelConfig, allow_4bit: bool
) -> list[Way]:
    """Ordered by the work that each adds: decoding, gathering, recomputing some or all, reading from disk.

    `steps` and `footprints` are by whether there is an adapter.
    """
    step, frozen = steps[model.use_peft], "" if model.use_peft else "needs --use_peft"
    forms = {"quantised" if step.packed_bits else "dense": (step, footprints[model.use_peft], "")}
    if not step.packed_bits:
        obstacle = frozen or ("" if allow_4bit else "needs --allow_4bit")
        forms["4-bit"] = replace(steps[True], packed_bits=fitting.NF4_BITS), footprints[True], obstacle
    ways = []
    for saving in ("", ", budgeted", ", checkpointed"):
        for is_sharded in (False, True):
            for form, (each, footprint, obstacle) in forms.items():
                spread: Any = {"shards": max(2, devices)} if is_sharded else {"replicas": devices}
                name = form + (", sharded" if is_sharded else "") + saving
                lacking = "needs --devices 2" if is_sharded and devices == 1 else ""
                each = replace(each, checkpointing="checkpointed" in saving, **spread)
                ways.append(Way(name, each, footprint, lacking or obstacle, "budgeted" in saving))
    unreadable = "can't go with --load_in_4bit or 8bit" if model.load_in_4bit or model.load_in_8bit else ""
    streamed = replace(steps[True], checkpointing=True, effects=steps[True].effects | {MemoryEffect.WEIGHTS_ON_DISK})
    return [*ways, Way("streamed", streamed, footprints[True], frozen or unreadable)]
