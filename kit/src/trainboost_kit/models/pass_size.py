"""How large a pass of merged microbatches may be. Training and plans both ask here, so they find the same."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

from trainboost_kit.host.memory import MIB, SLACK
from trainboost_kit.models.activations import Estimate
from trainboost_kit.models.footprint import Footprint, Step
from trainboost_kit.models.step_memory import StepMemory

# Far enough apart that a rerun, with a little more or less memory free, finds the same one.
_SIZES = sorted((base << power for base in (64, 96) for power in range(11)), reverse=True)
_PADDINGS = (8, 4, 2, 1)
"""Positions, padding included, for each token."""

_CPU_TOKENS = 2048  # matrix products are at full speed by then
_GPU_VALUES = 1 << 25  # tokens x width at which a layer's kernels take several times as long as their launches
_MARGIN = {"cpu": 1.0, "gpu": 0.25}
"""The share of a pass's memory that must stay free beside it. Linux kills without warning; a GPU only raises."""
_FIRST_STEP_BYTES = 256 * MIB  # library code and workspaces, which no tensor accounts for
_STREAMED_MARGIN = 16 * MIB  # its estimate is an upper bound, so this covers only how far two runs differ


class PassSize(NamedTuple):
    """The most that one pass may hold. With no tokens, nothing is merged."""

    tokens: int = 0
    """Those that the layers see."""
    positions: int = 0
    """Rows times their padded length."""

    def holds(self, tokens: int, positions: int) -> bool:
        return tokens <= self.tokens and positions <= self.positions

    def within(self, tokens: int) -> "PassSize":
        """The largest of the usual sizes with at most so many tokens, and no more padding than this."""
        fewer = next((each for each in _SIZES if each <= min(tokens, self.tokens)), 0)
        return PassSize(fewer, fewer and self.positions * fewer // self.tokens)


@dataclass(frozen=True)
class PassLimits:
    """What limits the passes of a `step`, whose own rows and length don't matter."""

    footprint: Footprint
    step: Step
    room: int
    """The bytes that are free before the first step: on the device, or in a streamed model's budget."""
    activation_budget: int | None = None
    frozen: Sequence[Footprint] = ()
    """Other models that score each pass."""
    batches: int = 1
    """How many ranks' passes one device runs at once."""

    def largest(self) -> PassSize:
        """The largest of a few sizes that both gains and fits."""
        gaining = (tokens for tokens in _SIZES if tokens <= self._gaining_tokens())
        sizes = (PassSize(tokens, padding * tokens) for tokens in gaining for padding in _PADDINGS)
        return next(filter(self.fits, sizes), PassSize())

    def fits(self, size: PassSize, margin: float = 1.0) -> bool:
        """With this share of the usual `margin`."""
        memory, device = self._memory(size), "cpu" if self.step.is_on_cpu else "gpu"
        # Within this, an activation budget recomputes nothing for the sake of merging.
        activations = memory.kept() + memory.activations.whole.reserve + memory.activations.graph_pool
        if self.activation_budget is not None and activations > self.activation_budget:
            return False
        growth = memory.peak() - memory.at_rest()
        if self.step.is_streamed:
            return growth + margin * _STREAMED_MARGIN <= self.room
        return SLACK[device] * (growth + margin * _MARGIN[device] * activations) + _FIRST_STEP_BYTES <= self.room

    def _memory(self, size: PassSize) -> StepMemory:
        """Of the worst such pass, whose rows are as long as they can be."""
        tokens = size.tokens * self.batches
        step = replace(self.step, rows=ceil(size.positions / size.tokens) * self.batches, length=size.tokens)
        others = [Estimate(each, step, tokens).frozen_pass() for each in self.frozen]
        step = replace(step, other_pass=max([step.other_pass, *others]), rollouts=0)
        return StepMemory(self.footprint, step, tokens)

    def _gaining_tokens(self) -> int:
        tokens = _CPU_TOKENS if self.step.is_on_cpu else max(4096, _GPU_VALUES // self.footprint.hidden)
        # Each pass reads or gathers the weights again, and an expert gets only a part of a pass's tokens.
        gains_longer = self.step.is_streamed or self.step.shards > 1 or self.footprint.has_experts
        return tokens * (4 if gains_longer else 1)
