"""What a step's activations need under a budget. The long-context plugin and `trainboost plan` both use it."""

from typing import NamedTuple

from trainboost.errors import ConfigurationError
from trainboost_kit.contracts.capabilities import MemoryEffect
from trainboost_kit.host.memory import FUSED_HEAD_BYTES, SCORE_BYTES, format_size
from trainboost_kit.kernels.chooser import forced_backend
from trainboost_kit.models.footprint import FLOAT, Footprint, Step
from trainboost_kit.models.step_memory import StepMemory
from trainboost_kit.models.widths import LayerWidths

_LEAST_TILE, _MOST_TILE, _TILES = 64, 2048, 16
_SCAN_STATE_BYTES = 1 << 30  # on a GPU


class Needs(NamedTuple):
    """In bytes. What the finished layers save must leave the `reserve` free, for the layer at work or the head."""

    saved: int = 0
    """What the largest layer saves for its backward."""
    scratch: int = 0
    """The temporaries of that backward."""
    head: int = 0
    tile: int | None = None
    """The tokens that an MLP takes at a time, if not all."""
    logit_bytes: int = FUSED_HEAD_BYTES

    @property
    def reserve(self) -> int:
        return max(self.head, self.saved + self.scratch)


class Estimate:
    """For a `step` whose layers see only `tokens` of its positions, by default all."""

    def __init__(self, footprint: Footprint, step: Step, tokens: int | None = None) -> None:
        self._footprint, self._step, self._memory = footprint, step, StepMemory(footprint, step)
        self.tokens = tokens = tokens or step.rows * step.length
        self.layer_input = tokens * footprint.hidden * step.weight_size
        self.layer_inputs = len(footprint.layers) * self.layer_input
        self.whole, self.tiled = self._needs(None), self._needs(min(_MOST_TILE, max(_LEAST_TILE, -(-tokens // _TILES))))
        saved = sum(self._memory.saved(layer, tokens) for layer in footprint.layers)
        self.everything = saved + max(self.whole.head, self.whole.scratch)
        """The peak if nothing is recomputed."""
        # On a GPU, a layer's input is still being copied while the next layer runs, and so may attention's output be.
        self.input_in_flight = 0 if step.is_on_cpu else self.layer_input
        self.attention_in_flight = 0 if step.is_on_cpu else tokens * footprint.queries * step.product_size
        self.least = min(self.layer_inputs + self.whole.reserve, self.tiled.reserve + self.input_in_flight)
        """The smallest budget that works."""

    def needs(self, budget: int) -> Needs:
        """Tiles are used only if recomputing every layer is not enough."""
        return self.whole if self.layer_inputs + self.whole.reserve <= budget else self.tiled

    def offloaded(self, budget: int) -> int:
        """The least that must leave the device."""
        excess = self.layer_inputs + self.needs(budget).reserve - budget
        return min(self.layer_inputs, excess + self.input_in_flight) if excess > 0 else 0

    def peak(self, budget: int) -> int:
        whole = self.whole
        if budget >= self.everything:
            return self.everything
        if budget >= 2 * self.layer_inputs + whole.saved + whole.reserve:  # backward frees a layer before it recomputes
            return budget - whole.reserve + max(whole.head, whole.scratch, whole.saved + whole.scratch // 2)
        return max(budget, self.least)

    def describe(self, budget: int) -> str:
        if self.everything <= budget:
            return "everything is kept"
        if self.needs(budget).tile is None:
            count, freed = len(self._footprint.layers), max(1, self.whole.saved - 2 * self.layer_input)
            return f"about {min(count, -(-(self.everything - budget) // freed))} of {count} layers are recomputed"
        place = "a scratch file" if self._step.is_on_cpu else "host memory"
        moved = f", and {format_size(size)} of their inputs go to {place}" if (size := self.offloaded(budget)) else ""
        return f"layers are recomputed in tiles{moved}"

    def _needs(self, tile: int | None) -> Needs:
        footprint, step, memory, tokens = self._footprint, self._step, self._memory, self.tokens
        saved = scratch = 0
        for layer in footprint.layers:
            own, busy = memory.saved(layer, tokens), self._mixer_scratch(layer)
            if tile and layer.tiled:  # each MLP's input is saved, and the residual before it
                own = self._mixer_saved(layer.mixer()) + (1 + layer.tiled_modules) * self.layer_input
                one_tile = memory.saved(layer, tile) + memory.scratch(layer, tile)
                busy = max(busy - 2 * self.layer_input, 2 * layer.tiled_modules * self.layer_input + one_tile)
            else:
                busy = max(busy, memory.scratch(layer, tokens))
            saved, scratch = max(saved, own), max(scratch, busy)
        # The embeddings, the rotary tables and the tokens' indices last through the pass.
        lasting = self.layer_input + tokens * (2 * FLOAT * footprint.queries // footprint.heads) + 64 * memory.tokens
        lasting += (3 if tile else 2) * footprint.layer_gradients + footprint.head_gradient
        if MemoryEffect.LEAN_ATTENTION not in step.effects:
            lasting += (3 + 2 * step.product_size) * step.rows * step.length**2  # stock's masks
        tiled_logits = max(2 * self.layer_input, _LEAST_TILE * footprint.vocab * FLOAT)
        logits = min(FUSED_HEAD_BYTES, tiled_logits) if tile else FUSED_HEAD_BYTES
        # The last layer's output and the padded states, beside the loss or beside its gradient.
        padded = memory.tokens * footprint.hidden
        loss = max(memory.loss(footprint.head_gradient, logits), padded * (2 * FLOAT + step.weight_size))
        head = self.layer_input + padded * step.weight_size + loss
        return Needs(saved, scratch + lasting, head + lasting, tile, logits)

    def _mixer_saved(self, mixer: LayerWidths) -> int:
        """Other than in four plain projections, the widest output is split or gated, and so saved about twice."""
        outputs = [each for each, _ in mixer.saved_sides()]
        is_plain = mixer.is_recurrent or (len(outputs) == 4 and self._footprint.queries in outputs[:1])
        extra = 0 if is_plain else max(outputs, default=0) * self._step.product_size
        if MemoryEffect.LEAN_LAYERS not in self._step.effects:  # stock's norms and RoPE save their intermediates
            extra += 2 * FLOAT * (self._footprint.queries + self._footprint.hidden)
        return self._memory.saved(mixer, self.tokens) + self.tokens * (extra + FLOAT * (self._footprint.heads + 4))

    def _mixer_scratch(self, layer: LayerWidths) -> int:
        """The gradients inside attention or a scan, and that of the residual around it."""
        footprint, step, tokens = self._footprint, self._step, self.tokens
        widths = sum(outputs for outputs, _ in layer.mixer().saved_sides())
        each = (widths + footprint.queries - footprint.hidden) * step.product_size + footprint.hidden * step.weight_size
        # Each head first gets gradients of its own, for the keys and values that it shares.
        each += 2 * FLOAT * max(footprint.queries * step.is_on_cpu, footprint.scan_keys * layer.is_recurrent)
        if layer.is_recurrent:
            on_gpu = tokens * FLOAT * widths + min(_SCAN_STATE_BYTES, 16 * tokens * widths)
            return tokens * each + (0 if step.is_on_cpu else on_gpu)
        if forced_backend() != "reference" and not (step.is_on_cpu and footprint.has_unusual_attention):
            return tokens * each
        scores = min(SCORE_BYTES, FLOAT * footprint.heads * min(256, step.length) * step.length)
        return tokens * (each + 4 * FLOAT * footprint.queries) + 6 * scores


def budget_error(budget: int, tokens: int, least: int) -> ConfigurationError:
    return ConfigurationError(
        f"An activation budget of {format_size(budget)} is too small for a batch of {tokens:,} tokens. The least that "
        f"works is {format_size(least)}: raise the budget to that, or use fewer or shorter rows."
    )
