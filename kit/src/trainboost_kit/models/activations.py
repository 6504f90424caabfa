"""The one set of formulas for a step's activations. Plans and the long-context plugin's budget both use it."""

from typing import NamedTuple

from trainboost_kit.contracts.capabilities import MemoryEffect
from trainboost_kit.host.memory import FUSED_HEAD_BYTES, SCORE_BYTES, OverBudgetError, format_size, trainer_head_bytes
from trainboost_kit.kernels import cpu
from trainboost_kit.kernels.chooser import forced_backend
from trainboost_kit.models.footprint import FLOAT, Footprint, Step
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
    gradients: int = 0
    """Weights' new gradients, until they are added to the old."""
    tile: int | None = None
    """The tokens that an MLP takes at a time, if not all."""
    logit_bytes: int = FUSED_HEAD_BYTES

    @property
    def reserve(self) -> int:
        return max(self.head, self.saved + self.scratch) + self.gradients


class Estimate:
    """For a `step` whose layers see only `tokens` of its positions, by default all. `stays_flat`: its head too."""

    def __init__(self, footprint: Footprint, step: Step, tokens: int | None = None, stays_flat: bool = False) -> None:
        self.footprint, self.step, self.positions = footprint, step, step.rows * step.length
        self.tokens = tokens = tokens or self.positions
        self._head_rows = tokens if stays_flat else self.positions
        is_patched = step.effects >= {MemoryEffect.LEAN_LAYERS, MemoryEffect.LEAN_ATTENTION} and footprint.has_rms_norms
        self._is_lean = is_patched and not getattr(footprint.peft_config, "use_dora", False)
        # How a CPU multiplies 16 bits. Without instructions for them, our products read float32 weights as they are.
        self.method = cpu.bfloat16_method() if step.is_on_cpu and step.product_size < FLOAT else "native"
        self.layer_input = tokens * footprint.hidden * step.weight_size
        self.layer_inputs = len(footprint.layers) * self.layer_input
        self.whole, self.tiled = self._needs(None), self._needs(min(_MOST_TILE, max(_LEAST_TILE, -(-tokens // _TILES))))
        self.recomputed = max(1, self.whole.saved - 2 * self.layer_input)
        """What checkpointing the largest layer frees, until its backward."""
        self.saved = sum(self._saved(layer, tokens) for layer in footprint.layers)
        self.everything = self.saved + max(self.whole.head, self.whole.scratch) + self.whole.gradients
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
            working = max(whole.head, whole.scratch, whole.saved + whole.scratch // 2) + whole.gradients
            return budget - whole.reserve + working
        return max(budget, self.least)

    def describe(self, budget: int) -> str:
        if self.everything <= budget:
            return "everything is kept"
        if self.needs(budget).tile is None:
            count, needed = len(self.footprint.layers), -(-(self.everything - budget) // self.recomputed)
            return f"about {min(count, needed)} of {count} layers are recomputed"
        place = "a scratch file" if self.step.is_on_cpu else "host memory"
        moved = f", and {format_size(size)} of their inputs go to {place}" if (size := self.offloaded(budget)) else ""
        return f"layers are recomputed in tiles{moved}"

    def frozen_pass(self) -> int:
        """What a pass with no gradient takes: one layer at a time, and then the head."""
        return max(self._loss(0), self.layer_scratch(self.tokens))

    def layer_scratch(self, tokens: int) -> int:
        return max(self._scratch(layer, tokens) for layer in self.footprint.distinct_layers)

    def likely_scratch(self) -> int:
        """`whole.scratch` is a bound, which allows for an MLP that isn't fused."""
        return self._needs(None, is_fused=self._is_lean and not self.footprint.has_experts).scratch

    def _needs(self, tile: int | None, is_fused: bool = False) -> Needs:
        footprint, step, tokens = self.footprint, self.step, self.tokens
        saved = scratch = 0
        for layer in footprint.distinct_layers:
            own, busy = self._saved(layer, tokens), self._mixer_scratch(layer)
            if tile and layer.tiled:  # each MLP's input is saved, and the residual before it
                own = self._mixer_saved(layer.mixer()) + (1 + layer.tiled_modules) * self.layer_input
                one_tile = self._saved(layer, tile) + self._scratch(layer, tile)
                busy = max(busy - 2 * self.layer_input, 2 * layer.tiled_modules * self.layer_input + one_tile)
            else:
                busy = max(busy, self._scratch(layer, tokens, is_fused))
            saved, scratch = max(saved, own), max(scratch, busy)
        # The embeddings, the rotary tables and the tokens' indices last through the pass.
        lasting = self.layer_input + tokens * (2 * FLOAT * footprint.queries // footprint.heads) + 64 * self.positions
        if MemoryEffect.LEAN_ATTENTION not in step.effects:
            lasting += (3 + 2 * step.product_size) * step.rows * step.length**2  # stock's masks
        tiled_logits = max(2 * self.layer_input, _LEAST_TILE * footprint.vocab * FLOAT)
        logits = min(FUSED_HEAD_BYTES, tiled_logits) if tile else FUSED_HEAD_BYTES
        # The last layer's output and the padded states, beside the loss or beside its gradient.
        padded = self._head_rows * footprint.hidden
        loss = max(self._loss(footprint.head_gradient, logits), padded * (2 * FLOAT + step.weight_size))
        head = self.layer_input + padded * step.weight_size + loss
        gradients = (3 if tile else 2) * footprint.layer_gradients + footprint.head_gradient
        return Needs(saved, scratch + lasting, head + lasting, gradients, tile, logits)

    def _saved(self, layer: LayerWidths, tokens: int) -> int:
        """What one layer's forward saves for its backward."""
        footprint, step, product = self.footprint, self.step, self.step.product_size
        outputs, inputs = zip((0, 0), *layer.saved_sides(), strict=True)
        drops, is_dora = (bool(getattr(footprint.peft_config, name, False)) for name in ("lora_dropout", "use_dora"))
        # Each product's output, which the next op saves; attention's; and the input of any further norm.
        each = (sum(outputs) + layer.ranks + footprint.queries * (4 + 3 * footprint.qk_norms) // 4) * product
        each += (2 * (step.weight_size - product) + max(0, footprint.norms - 2) * product) * footprint.hidden
        each += drops * layer.adapted_inputs
        if not self._is_lean or (footprint.has_experts and MemoryEffect.LEAN_EXPERTS not in step.effects):
            each += (footprint.norms * footprint.hidden + 2 * max(inputs) + layer.adapted_inputs * (1 + drops)) * FLOAT
            each += sum(inputs) * product * (footprint.peft_config is None) + is_dora * 2 * sum(outputs) * FLOAT
        if layer.is_recurrent:  # a scan's output and its gated norm's
            each += 2 * product * max((side for _, side in layer.mixer().saved_sides()), default=0)
        is_our_attention = MemoryEffect.LEAN_ATTENTION in step.effects and footprint.model.is_backend_compatible()
        if not (footprint.has_sdpa or is_our_attention):  # eager attention saves its scores
            each += 3 * footprint.heads * step.length * FLOAT
        is_cast = step.weight_size > product and (self.method == "native" or not self._is_lean)
        return tokens * each + (layer.weights * product if is_cast and step.packed_bits is None else 0)

    def _scratch(self, layer: LayerWidths, tokens: int, is_fused: bool = False) -> int:
        """The temporaries of one layer's backward. A fused MLP holds three wide ones, and stock's holds four."""
        widest = max((inputs for _, inputs in layer.saved_sides()), default=0)
        dense = 0 if self.step.packed_bits is None else layer.largest
        each = 3 * (widest + self.footprint.hidden) if is_fused else 4 * widest + 2 * self.footprint.hidden
        return (tokens * each + dense) * self.step.product_size

    def _loss(self, gradient: int, logit_bytes: int = FUSED_HEAD_BYTES) -> int:
        """What the LM head and the loss hold. `gradient` is the bytes of the head's own, if it trains."""
        if not self.footprint.has_lm_head:
            return 0
        vocab, hidden = self.footprint.vocab, self.footprint.hidden
        tokens, product = self._head_rows, self.step.product_size
        cast = vocab * hidden * product if self.step.weight_size > product else 0
        if self.step.head == "loss":  # the logits, their softmax, and the gradients of both
            return 5 * tokens * vocab * FLOAT + 2 * gradient + cast
        if self.step.head == "trainer":
            logits = trainer_head_bytes(tokens, vocab, self.footprint.has_softcap)
            return logits + 2 * tokens * hidden * FLOAT + 2 * gradient + cast
        most = max(1, max(logit_bytes, gradient // FLOAT * product) // (vocab * product))
        chunk = -(-tokens // -(-tokens // most))
        logits = chunk * vocab * product + (cast if self.method == "native" else 0)
        if self.method == "float32":  # each product runs on float32 copies
            logits += (chunk + hidden) * vocab * FLOAT
        # int16 adds to the float32 gradient in place, so its only copy is the one that backward returns.
        copy = gradient // FLOAT * self.step.weight_size if self.method == "int16" else gradient
        return gradient + (tokens + 2 * chunk) * hidden * FLOAT + max(logits, copy)

    def _mixer_saved(self, mixer: LayerWidths) -> int:
        """Other than in four plain projections, the widest output is split or gated, and so saved about twice."""
        outputs = [each for each, _ in mixer.saved_sides()]
        is_plain = mixer.is_recurrent or (len(outputs) == 4 and self.footprint.queries in outputs[:1])
        extra = 0 if is_plain else max(outputs, default=0) * self.step.product_size
        if MemoryEffect.LEAN_LAYERS not in self.step.effects:  # stock's norms and RoPE save their intermediates
            extra += 2 * FLOAT * (self.footprint.queries + self.footprint.hidden)
        return self._saved(mixer, self.tokens) + self.tokens * (extra + FLOAT * (self.footprint.heads + 4))

    def _mixer_scratch(self, layer: LayerWidths) -> int:
        """The gradients inside attention or a scan, and that of the residual around it."""
        footprint, step, tokens = self.footprint, self.step, self.tokens
        widths = sum(outputs for outputs, _ in layer.mixer().saved_sides())
        each = (widths + footprint.queries - footprint.hidden) * step.product_size + footprint.hidden * step.weight_size
        # Each head first gets gradients of its own, for the keys and values that it shares.
        each += 2 * FLOAT * max(footprint.queries * step.is_on_cpu, footprint.scan_keys * layer.is_recurrent)
        if layer.is_recurrent:
            on_gpu = tokens * FLOAT * widths + min(_SCAN_STATE_BYTES, 16 * tokens * widths)
            return tokens * each + (0 if step.is_on_cpu else on_gpu)
        if forced_backend() != "reference":
            return tokens * each
        scores = min(SCORE_BYTES, FLOAT * footprint.heads * min(256, step.length) * step.length)
        return tokens * (each + 4 * FLOAT * footprint.queries) + 6 * scores


def budget_error(budget: int, tokens: int, least: int) -> OverBudgetError:
    return OverBudgetError(
        f"An activation budget of {format_size(budget)} is too small for a batch of {tokens:,} tokens. The least that "
        f"works is {format_size(least)}: raise the budget to that, or use fewer or shorter rows."
    )
