"""What a step's activations need under a budget. The plugin that keeps to it and `trainboost plan` share these sums."""

from dataclasses import replace
from typing import NamedTuple

from trainboost.errors import ConfigurationError
from trainboost_kit.contracts.capabilities import MemoryEffect
from trainboost_kit.host.memory import FUSED_HEAD_BYTES, SCORE_BYTES, format_size
from trainboost_kit.kernels.backends import forced_backend
from trainboost_kit.models.footprint import Footprint, Step
from trainboost_kit.models.widths import LayerWidths

_FLOAT = 4
_LEAST_TILE, _MOST_TILE, _TILES = 64, 2048, 16
_SCAN_STATE_BYTES = 1 << 30  # on a GPU


class Needs(NamedTuple):
    """In bytes. Between layers, what is kept for backward must leave the `reserve` free."""

    boundary: int
    """One layer's input."""
    kept: int
    """What the largest layer keeps for its backward."""
    scratch: int
    """What that takes besides."""
    head: int
    tile: int | None
    """The tokens that an MLP takes at a time, if not all."""
    logit_bytes: int

    @property
    def reserve(self) -> int:
        return max(self.head, self.kept + self.scratch)


class Estimate:
    """For a `step` whose layers see only `tokens` of its positions, by default all."""

    def __init__(self, footprint: Footprint, step: Step, tokens: int | None = None) -> None:
        self._footprint, self._step = footprint, replace(step, checkpointing=False)
        self._tokens = tokens or step.rows * step.length
        tile = min(_MOST_TILE, max(_LEAST_TILE, -(-self._tokens // _TILES)))
        self.whole, self.tiled = self._needs(None), self._needs(tile)
        self.boundaries = len(footprint.layers) * self.whole.boundary
        self.everything = sum(self._kept(each) for each in footprint.layers) + max(self.whole.head, self.whole.scratch)
        """The peak if everything is kept."""
        # On a GPU, a layer's input is on its way while the next runs, and so may its attention's output be.
        self.in_flight = 0 if step.is_on_cpu else self.whole.boundary
        self.memo_in_flight = 0 if step.is_on_cpu else self._tokens * footprint.queries * step.product_size
        self.least = min(self.boundaries + self.whole.reserve, self.tiled.reserve + self.in_flight)

    def needs(self, budget: int) -> Needs:
        """Tiles are used only if recomputing every layer is not enough."""
        return self.whole if self.boundaries + self.whole.reserve <= budget else self.tiled

    def offloaded(self, budget: int) -> int:
        """The least that must leave the device."""
        excess = self.boundaries + self.needs(budget).reserve - budget
        return min(self.boundaries, excess + self.in_flight) if excess > 0 else 0

    def peak(self, budget: int) -> int:
        whole = self.whole
        if budget >= self.everything:
            return self.everything
        if budget >= 2 * self.boundaries + whole.kept + whole.reserve:  # whole layers go before any is recomputed
            return budget - whole.reserve + max(whole.head, whole.scratch, whole.kept + whole.scratch // 2)
        return max(budget, self.least)

    def describe(self, budget: int) -> str:
        if self.everything <= budget:
            return "everything is kept"
        if self.needs(budget).tile is None:
            count, spare = len(self._footprint.layers), self.whole.kept - 2 * self.whole.boundary
            return (
                f"about {min(count, -(-(self.everything - budget) // max(1, spare)))} of {count} layers are recomputed"
            )
        place = "a scratch file" if self._step.is_on_cpu else "host memory"
        moved = f", and {format_size(size)} of their inputs go to {place}" if (size := self.offloaded(budget)) else ""
        return f"layers are recomputed in tiles{moved}"

    def check(self, budget: int) -> None:
        if budget < self.least:
            raise budget_error(budget, self._tokens, self.least)

    def _flat(self, tokens: int) -> Step:
        return replace(self._step, rows=1, length=tokens)

    def _kept(self, layer: LayerWidths) -> int:
        return self._footprint.kept(layer, self._flat(self._tokens))

    def _mixer_kept(self, mixer: LayerWidths) -> int:
        """Other than four plain projections, the widest is split or gated, and so kept about twice."""
        outputs = [each for each, _ in mixer.kept_sides()]
        is_plain = mixer.is_recurrent or (len(outputs) == 4 and self._footprint.queries in outputs[:1])
        extra = 0 if is_plain else max(outputs, default=0) * self._step.product_size
        if MemoryEffect.LEAN_LAYERS not in self._step.effects:  # stock's norms and rotation keep their steps
            extra += 2 * _FLOAT * (self._footprint.queries + self._footprint.hidden)
        return self._kept(mixer) + self._tokens * (extra + _FLOAT * (self._footprint.heads + 4))

    def _needs(self, tile: int | None) -> Needs:
        footprint, step, tokens = self._footprint, self._step, self._tokens
        vector, positions = footprint.hidden * step.weight_size, step.rows * step.length
        kept = scratch = 0
        for layer in footprint.layers:
            own, busy = self._kept(layer), self._mixer_scratch(layer)
            if tile and layer.tiled:  # the MLP's input is kept, and the sum before it
                own = self._mixer_kept(layer.without_tiled()) + (1 + layer.tiled_modules) * tokens * vector
                part = footprint.kept(layer, self._flat(tile)) + footprint.scratch(layer, self._flat(tile))
                busy = max(busy - 2 * tokens * vector, 2 * layer.tiled_modules * tokens * vector + part)
            else:
                busy = max(busy, footprint.scratch(layer, self._flat(tokens)))
            kept, scratch = max(kept, own), max(scratch, busy)
        # The embeddings, the rotary tables and the tokens' indices last through the pass.
        lasting = tokens * (vector + 2 * _FLOAT * footprint.queries // footprint.heads) + 64 * positions
        lasting += (3 if tile else 2) * footprint.layer_gradients + footprint.head_gradient
        if MemoryEffect.LEAN_ATTENTION not in step.effects:
            lasting += (3 + 2 * step.product_size) * step.rows * step.length**2  # stock's masks
        logits = (
            min(FUSED_HEAD_BYTES, max(2 * tokens * vector, _LEAST_TILE * footprint.vocab * _FLOAT))
            if tile
            else FUSED_HEAD_BYTES
        )
        loss = (
            footprint.loss_bytes(replace(step, logit_bytes=logits), footprint.head_gradient)
            if footprint.has_lm_head
            else 0
        )
        # The last layer's output and the padded states, beside the loss or beside its gradient.
        head = (tokens + positions) * vector + max(loss, positions * (2 * _FLOAT * footprint.hidden + vector))
        return Needs(tokens * vector, kept, scratch + lasting, head + lasting, tile, logits)

    def _mixer_scratch(self, layer: LayerWidths) -> int:
        """The gradients in attention or a scan, and that of the sum around it."""
        footprint, step, tokens = self._footprint, self._step, self._tokens
        widths = sum(outputs for outputs, _ in layer.without_tiled().kept_sides())
        each = (widths + footprint.queries) * step.product_size + footprint.hidden * (
            step.weight_size - step.product_size
        )
        # Each head first gets gradients of its own, for the keys and values that it shares.
        each += 2 * _FLOAT * max(footprint.queries * step.is_on_cpu, footprint.scan_keys * layer.is_recurrent)
        if layer.is_recurrent:
            each += 0 if step.is_on_cpu else _FLOAT * widths
            return tokens * each + (0 if step.is_on_cpu else min(_SCAN_STATE_BYTES, 16 * tokens * widths))
        if forced_backend() != "reference" and not (step.is_on_cpu and footprint.has_unusual_attention):
            return tokens * each
        scores = min(SCORE_BYTES, _FLOAT * footprint.heads * min(256, step.length) * step.length)
        return tokens * (each + 4 * _FLOAT * footprint.queries) + 6 * scores


def budget_error(budget: int, tokens: int, least: int) -> ConfigurationError:
    return ConfigurationError(
        f"An activation budget of {format_size(budget)} is too small for a batch of {tokens:,} tokens. The least that "
        f"works is {format_size(least)}: raise the budget to that, or use fewer or shorter rows."
    )
