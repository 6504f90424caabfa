"""The bytes that tensors hold in a training step, from the model's shapes and the plugins' `memory_effects`."""

from trainboost_kit.contracts.capabilities import MemoryEffect
from trainboost_kit.host.memory import FUSED_HEAD_BYTES, MIB, trainer_head_bytes
from trainboost_kit.models.call_bound import CallBound, CallShape
from trainboost_kit.models.footprint import FLOAT, Footprint, Step
from trainboost_kit.models.widths import LayerWidths

_STREAMING_BUFFERS = 320 * MIB  # with the tokenizer and the data, which a budget counts too


class StepMemory:
    def __init__(self, footprint: Footprint, step: Step) -> None:
        self.footprint, self.step, self.tokens = footprint, step, step.rows * step.length

    def peak(self, activations: int | None = None) -> int:
        """The step's likely peak, or an upper bound if it is streamed. A budget's peak goes in `activations`."""
        footprint, step, is_full = self.footprint, self.step, self.footprint.peft_config is None
        trained = footprint.trained * (step.weight_size if is_full else FLOAT) // step.shards
        gradients = trained * (2 if step.replicas > 1 else 1)  # DDP's buckets hold a copy
        held = (0 if is_full else trained) + step.optimizer.state // step.shards + step.other_models
        held += trained * (step.shards if is_full else 1) if step.copies_trained else 0
        tower_saved, tower_scratch = self._tower()
        if step.is_streamed:
            return _STREAMING_BUFFERS + held + gradients + self._streamed_call() + tower_saved + tower_scratch
        earlier = gradients if step.accumulates else gradients - trained  # those that exist before backward
        generating = earlier + max(self._rollouts(), step.other_pass)
        updating = gradients + step.optimizer.scratch // step.shards
        if activations is not None:
            passes = [gradients + activations + max(tower_scratch, step.other_pass * step.has_frozen_pass)]
        else:
            layer, scratch = self._largest_layer(), self._most_scratch(self.tokens) + footprint.head_gradient
            saved, layer_input = self.saved_in_all(), self.tokens * footprint.hidden * step.weight_size
            if step.offloads and not step.is_on_cpu:  # the layer at work, and one that is being copied
                saved = min(saved, 2 * (layer_input if step.checkpointing else layer))
            frozen = max(self.frozen_pass(), step.other_pass) if step.has_frozen_pass else 0
            passes = [
                earlier + tower_saved + saved + 3 * layer_input + max(self.loss(footprint.head_gradient), frozen),
                earlier + tower_saved + saved + step.checkpointing * layer + scratch,  # the last layer's backward
                gradients + layer + scratch + footprint.head_gradient,  # the first layer's
                gradients + tower_saved + tower_scratch,
            ]
        return self.weights() + held + max(generating, updating, *passes)

    def weights(self) -> int:
        footprint, step = self.footprint, self.step
        matrix = step.weight_size if step.packed_bits is None else step.packed_bits / 8
        whole = (footprint.weights - footprint.matrix_weights) * step.weight_size + footprint.matrix_weights * matrix
        if step.shards == 1:
            return int(whole)
        # The embeddings and the head are gathered for the whole step, and layers two at a time.
        layers = [layer.weights for layer in footprint.layers]
        gathered = (footprint.weights - sum(layers)) * step.weight_size + 2 * max(layers) * matrix
        return int(whole / step.shards + gathered * (2 if footprint.peft_config is None else 1))

    def saved_in_all(self) -> int:
        """What all the layers save for backward."""
        if self.step.checkpointing:
            return len(self.footprint.layers) * self.tokens * self.footprint.hidden * self.step.weight_size
        return sum(self.saved(layer, self.step.length, self.step.rows) for layer in self.footprint.layers)

    def saved(self, layer: LayerWidths, length: int, rows: int = 1) -> int:
        """What one layer's forward saves for its backward."""
        footprint, step, product = self.footprint, self.step, self.step.product_size
        outputs, inputs = zip((0, 0), *layer.saved_sides(), strict=True)
        drops, is_dora = (bool(getattr(footprint.peft_config, name, False)) for name in ("lora_dropout", "use_dora"))
        # Each product's output, which the next op saves; attention's; and the input of any further norm.
        each = (sum(outputs) + layer.ranks + footprint.queries * (4 + 3 * footprint.qk_norms) // 4) * product
        each += (2 * (step.weight_size - product) + max(0, footprint.norms - 2) * product) * footprint.hidden
        each += drops * layer.adapted_inputs
        is_lean = step.effects >= {MemoryEffect.LEAN_LAYERS, MemoryEffect.LEAN_ATTENTION} and footprint.has_rms_norms
        if not is_lean or is_dora or (footprint.has_experts and MemoryEffect.LEAN_EXPERTS not in step.effects):
            each += (footprint.norms * footprint.hidden + 2 * max(inputs) + layer.adapted_inputs * (1 + drops)) * FLOAT
            each += sum(inputs) * product * (footprint.peft_config is None) + is_dora * 2 * sum(outputs) * FLOAT
        if layer.is_recurrent:  # a scan's output and its gated norm's
            each += 2 * product * max((side for _, side in layer.mixer().saved_sides()), default=0)
        is_our_attention = MemoryEffect.LEAN_ATTENTION in step.effects and footprint.model.is_backend_compatible()
        if not (footprint.has_sdpa or is_our_attention):  # eager attention saves its scores
            each += 3 * footprint.heads * length * FLOAT
        casts = layer.weights * product if step.weight_size > product and step.packed_bits is None else 0
        return rows * length * each + casts

    def scratch(self, layer: LayerWidths, tokens: int) -> int:
        """The temporaries of one layer's backward."""
        widest = max((inputs for _, inputs in layer.saved_sides()), default=0)
        dense = 0 if self.step.packed_bits is None else layer.largest
        return (tokens * (4 * widest + 2 * self.footprint.hidden) + dense) * self.step.product_size

    def loss(self, gradient: int, logit_bytes: int = FUSED_HEAD_BYTES) -> int:
        """What the LM head and the loss hold. `gradient` is the bytes of the head's own, if it trains."""
        if not self.footprint.has_lm_head:
            return 0
        vocab, hidden = self.footprint.vocab, self.footprint.hidden
        tokens, product = self.tokens, self.step.product_size
        cast = vocab * hidden * product if self.step.weight_size > product else 0
        if self.step.head == "loss":  # the logits, their softmax, and the gradients of both
            return 5 * tokens * vocab * FLOAT + 2 * gradient + cast
        if self.step.head == "trainer":
            logits = trainer_head_bytes(tokens, vocab, self.footprint.has_softcap)
            return logits + 2 * tokens * hidden * FLOAT + 2 * gradient + cast
        most = max(1, max(logit_bytes, gradient // FLOAT * product) // (vocab * product))
        chunk = -(-tokens // -(-tokens // most))
        return gradient + (tokens + 2 * chunk) * hidden * FLOAT + max(chunk * vocab * product + cast, gradient)

    def frozen_pass(self) -> int:
        """What a pass with no gradient takes: one layer at a time, and then the head."""
        return max(self.loss(0), self._most_scratch(self.tokens))

    def _largest_layer(self) -> int:
        return max(self.saved(layer, self.step.length, self.step.rows) for layer in self.footprint.layers)

    def _most_scratch(self, tokens: int) -> int:
        return max(self.scratch(layer, tokens) for layer in self.footprint.layers)

    def _tower(self) -> tuple[int, int]:
        """What a vision tower saves for backward, and one of its layers' temporaries. Few of them are fused."""
        size, saved, scratch = self.step.rows * self.step.patches * self.step.product_size, 0, 0
        for layer, is_trained in self.footprint.tower:
            whole, narrowest = sum(map(sum, layer.all_sides())), min(map(min, layer.all_sides()), default=0)
            saved += is_trained * (narrowest if self.step.checkpointing else whole)
            scratch = max(scratch, whole)
        return size * saved, size * scratch

    def _rollouts(self) -> int:
        """The KV cache, with no prefix shared, beside the prompts' pass or the sampling."""
        footprint, tokens = self.footprint, self.step.rollouts * self.step.length
        cache = tokens * len(footprint.layers) * footprint.cache_width * self.step.weight_size
        return tokens and cache + max(self._most_scratch(tokens), 10 * FLOAT * self.step.rollouts * footprint.vocab)

    def _streamed_call(self) -> int:
        step, bounds = self.step, CallBound(self.footprint, holds_scores=not self.footprint.has_sdpa)
        calls = [CallShape(step.rows, step.length, head=step.head, scored=step.length, graph="recomputed")]
        calls += [CallShape(step.rollouts, step.length, caching=step.length)] if step.rollouts else []
        return max(bounds.bound(call, step.weight_size, step.packed_bits is not None) for call in calls)
