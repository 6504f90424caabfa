"""The bytes that tensors hold in a training step: its activations, with the weights, gradients and optimizer."""

from dataclasses import replace

from trainboost_kit.contracts.capabilities import MemoryEffect
from trainboost_kit.contracts.graphs import pool_bytes
from trainboost_kit.host.memory import MIB
from trainboost_kit.models.activations import Estimate
from trainboost_kit.models.call_bound import CallBound, CallShape
from trainboost_kit.models.footprint import FLOAT, Footprint, Step

_STREAMING_BUFFERS = 320 * MIB  # with the tokenizer and the data, which a budget counts too


class StepMemory:
    def __init__(self, footprint: Footprint, step: Step) -> None:
        self.footprint, self.step, self.activations = footprint, step, Estimate(footprint, step)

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
            estimate, needs, kept = self.activations, self.activations.whole, self.kept()
            if step.offloads and not step.is_on_cpu:  # the layer at work, and one that is being copied
                kept = min(kept, 2 * (estimate.layer_input if step.checkpointing else needs.saved))
            frozen = step.has_frozen_pass * (3 * estimate.layer_input + max(estimate.frozen_pass(), step.other_pass))
            scratch = estimate.likely_scratch()
            last_layer = step.checkpointing * estimate.recomputed + scratch + footprint.head_gradient
            passes = [
                earlier + tower_saved + kept + max(frozen, needs.head, last_layer),
                gradients + estimate.recomputed + scratch,  # the first layer's backward
                gradients + self._embeddings_backward(),
                gradients + tower_saved + tower_scratch,
            ]
        return self.weights() + held + max(generating, updating, *passes)

    def graph_pool(self, device_bytes: int) -> int:
        """What captured graphs would hold beside the peak. They recompute nothing, and pad a pass to its bucket."""
        step, estimate = self.step, self.activations
        if MemoryEffect.GRAPH_POOL not in step.effects or step.is_on_cpu or step.is_streamed or step.shards > 1:
            return 0
        gradients = self.footprint.trained * (step.weight_size if self.footprint.peft_config is None else FLOAT)
        return pool_bytes((estimate.saved + estimate.whole.scratch) * 9 // 8, gradients, device_bytes)

    def at_rest(self) -> int:
        """The part of the peak that is held before the first step."""
        footprint, step = self.footprint, self.step
        adapters = 0 if footprint.peft_config is None else footprint.trained * FLOAT
        weights = _STREAMING_BUFFERS if step.is_streamed else StepMemory(footprint, replace(step, shards=1)).weights()
        return (weights + adapters) // step.shards + step.other_models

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

    def kept(self) -> int:
        """What all the layers hold for backward, with no budget."""
        return self.activations.layer_inputs if self.step.checkpointing else self.activations.saved

    def _embeddings_backward(self) -> int:
        """Their new gradient is a temporary if there is an old one. If tied, so are the two that are summed to it."""
        copies = self.step.accumulates + 2 * self.footprint.is_tied
        return copies * self.footprint.head_gradient // FLOAT * self.step.weight_size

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
        sampling = 10 * FLOAT * self.step.rollouts * footprint.vocab
        return tokens and cache + max(self.activations.layer_scratch(tokens), sampling)

    def _streamed_call(self) -> int:
        step, bounds = self.step, CallBound(self.footprint, holds_scores=not self.footprint.has_sdpa)
        calls = [CallShape(step.rows, step.length, head=step.head, scored=step.length, graph="recomputed")]
        calls += [CallShape(step.rollouts, step.length, caching=step.length)] if step.rollouts else []
        is_int16 = self.activations.method == "int16"
        return max(bounds.bound(call, step.weight_size, step.packed_bits is not None, is_int16) for call in calls)
