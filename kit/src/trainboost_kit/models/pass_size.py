"""How many tokens a pass of merged microbatches may hold. Training and plans both ask here, so they find the same."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainboost_kit.host.memory import MIB, SLACK
from trainboost_kit.models.activations import Estimate
from trainboost_kit.models.footprint import Footprint, Step
from trainboost_kit.models.step_memory import StepMemory

# Far enough apart that a rerun, with a little more or less memory free, finds the same one.
_SIZES = sorted((base << power for base in (64, 96) for power in range(11)), reverse=True)

_CPU_TOKENS = 2048  # matrix products are at full speed by then
_GPU_VALUES = 1 << 25  # tokens x width at which a layer's kernels take several times as long as their launches
_MARGIN = {"cpu": 1.0, "gpu": 0.25}
"""The share of a pass's memory that must stay free beside it. Linux kills without warning; a GPU only raises."""
_FIRST_STEP_BYTES = 256 * MIB  # library code and workspaces, which no tensor accounts for
_STREAMED_MARGIN = 16 * MIB  # its estimate is an upper bound, so this covers only how far two runs differ


def sizes_up_to(tokens: int) -> list[int]:
    """The sizes that a cap may take, largest first. The last is 0, at which nothing is merged."""
    return [*(size for size in _SIZES if size <= tokens), 0]


def packed_step(step: Step, tokens: int, teachers: Sequence[Footprint]) -> Step:
    """With a merged pass in place of its batch: one packed row, which the teachers score too."""
    step = replace(step, rows=1, length=tokens)
    return replace(step, other_pass=max([step.other_pass, *(Estimate(each, step).frozen_pass() for each in teachers)]))


@dataclass(frozen=True)
class PassLimits:
    """What limits the passes of a `step`, whose own rows and length don't matter."""

    footprint: Footprint
    step: Step
    room: int
    """The bytes that are free before the first step: on the device, or in a streamed model's budget."""
    activation_budget: int | None = None
    teachers: Sequence[Footprint] = ()
    batches: int = 1
    """How many ranks' passes one device may run at once."""

    def largest(self) -> int:
        """The most tokens that both gain and fit."""
        return next(size for size in sizes_up_to(self._gaining_tokens()) if not size or self.fits(size))

    def fits(self, tokens: int, margin: float = 1.0) -> bool:
        """With this share of the usual `margin`."""
        step = packed_step(replace(self.step, rollouts=0), tokens * self.batches, self.teachers)
        memory = StepMemory(self.footprint, step)
        # Within this, an activation budget recomputes nothing for the sake of merging.
        activations = memory.kept() + memory.activations.whole.reserve
        if self.activation_budget is not None and activations > self.activation_budget:
            return False
        growth, device = memory.peak() - memory.at_rest(), "cpu" if step.is_on_cpu else "gpu"
        if step.is_streamed:
            return growth + margin * _STREAMED_MARGIN <= self.room
        need = SLACK[device] * (growth + margin * _MARGIN[device] * activations) + _FIRST_STEP_BYTES
        return need + memory.graph_pool(self.room + memory.at_rest()) <= self.room

    def _gaining_tokens(self) -> int:
        tokens = _CPU_TOKENS if self.step.is_on_cpu else max(4096, _GPU_VALUES // self.footprint.hidden)
        # Each pass reads or gathers the weights again, and an expert gets only a part of a pass's tokens.
        gains_longer = self.step.is_streamed or self.step.shards > 1 or self.footprint.has_experts
        return tokens * (4 if gains_longer else 1)
