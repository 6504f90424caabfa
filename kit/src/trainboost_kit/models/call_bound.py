"""An upper bound on what one call of a model allocates. Streaming needs one, since its budget is a hard limit."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from trainboost_kit.contracts.context import most_copied_keys
from trainboost_kit.host.memory import FUSED_HEAD_BYTES, SCORE_BYTES, trainer_head_bytes
from trainboost_kit.models.footprint import FLOAT, Footprint, Head

_PLAN_BYTES = 256  # the indices and scores of each of the caller's positions


@dataclass(frozen=True)
class CallShape:
    """The size of one call of the model, or of a whole `generate`."""

    rows: int
    length: int
    """Tokens in each row that go through the layers."""
    cached: int = 0
    """Tokens in each row that the KV cache holds already."""
    caching: int = 0
    """Tokens in each row that the KV cache gains."""
    head: Head = "logits"
    scored: int = 1
    """Positions in each row that reach the head."""
    graph: Literal["none", "recomputed", "kept"] = "none"
    keeps_states: bool = False
    """Whether the caller asks for every layer's output."""
    flattened: int = 0
    """The caller's positions, if the layers get only the distinct ones: as one row of `length`, with no mask."""

    def __str__(self) -> str:
        size = f"{self.rows:,} x {self.cached + max(self.length, self.caching):,} tokens"
        return size if self.graph == "none" else f"training on {size}"


class CallBound:
    """`holds_scores` says that attention holds all its scores at once. `itemsize` is that of the model's dtype."""

    def __init__(self, footprint: Footprint, holds_scores: bool) -> None:
        self._footprint, self.holds_scores, self.has_float_masks = footprint, holds_scores, False
        sides = [layer.all_sides() for layer in footprint.layers]
        self._inputs = max(sum(inputs for _, inputs in each) for each in sides)
        self._outputs = max(sum(outputs for outputs, _ in each) for each in sides)
        self._widest = max((max(pair) for each in sides for pair in each), default=footprint.hidden)

    def bound(self, call: CallShape, itemsize: int, is_quantized: bool, is_int16: bool = False) -> int:
        """The most that a call holds at once, with any plugins or none. int16 products make no float32 copies."""
        footprint, tokens, keys = self._footprint, call.rows * call.length, call.cached + max(call.length, call.caching)
        count = len(footprint.layers)
        held = call.rows * call.caching * count * footprint.cache_width * itemsize
        # Up to two masks, and the temporary from which one is made.
        masks = (1 + 2 * (itemsize if self.has_float_masks else 1)) * tokens * keys
        held += _PLAN_BYTES * call.flattened if call.flattened else masks
        held += tokens * footprint.hidden * FLOAT * (3 + count * (call.keeps_states or call.graph != "none"))
        scan = 4 * self._widest * footprint.state_size  # a scan that isn't fused holds every token's state
        layer = FLOAT * tokens * (self._layer_width(call) + scan) + self._attention(call, keys)
        whole, head = self._whole_weight(call, is_quantized), self._head(call, itemsize < FLOAT and not is_int16)
        return held + (count * layer + whole + head if call.graph == "kept" else max(layer + whole, head))

    def _layer_width(self, call: CallShape) -> int:
        if call.graph == "none":
            return 4 * self._widest + 4 * self._footprint.hidden
        drops = any(isinstance(each, nn.Dropout) and each.p > 0 for each in self._footprint.model.modules())
        inputs, outputs = self._inputs * (3 if drops else 1), self._outputs * (3 if self._has_lora_variant() else 1)
        return inputs + outputs + 4 * self._widest

    def _attention(self, call: CallShape, keys: int) -> int:
        scores = FLOAT * call.rows * self._footprint.heads * call.length * keys
        if not self.holds_scores:
            scores = min(scores, max(SCORE_BYTES, scores // call.length))
        # The cache is copied as it grows, and its heads are repeated for the queries.
        copies = call.rows * keys * max(self._footprint.cache_width, 2 * self._footprint.hidden) * FLOAT
        copies += 2 * min(call.flattened, most_copied_keys(keys)) * self._footprint.cache_width * FLOAT
        return copies + scores * (4 if call.graph == "none" else 6)

    def _whole_weight(self, call: CallShape, is_quantized: bool) -> int:
        """For code that needs one matrix in one piece: dequantising, grouped experts, DoRA."""
        largest, has_experts = max(layer.largest for layer in self._footprint.layers), self._footprint.has_experts
        if self._has_lora_variant():
            return 4 * FLOAT * largest
        if is_quantized:
            return (2 * FLOAT + 1 if has_experts else FLOAT + 1) * largest
        return 2 * FLOAT * largest if has_experts and call.graph != "none" else 0

    def _head(self, call: CallShape, may_widen: bool) -> int:
        footprint, positions = self._footprint, call.rows * call.scored
        logits, hidden = FLOAT * positions * footprint.vocab, 4 * FLOAT * positions * footprint.hidden
        if call.head == "fused":
            return hidden + min(logits, FUSED_HEAD_BYTES) * (3 if may_widen else 1)
        if call.head == "trainer":
            return hidden + trainer_head_bytes(positions, footprint.vocab, footprint.has_softcap)
        sampling = 10 * FLOAT * call.rows * footprint.vocab
        return hidden + sampling + logits * (4 if call.head == "loss" else 3)

    def _has_lora_variant(self) -> bool:
        return any(vars(each).get("lora_variant") for each in self._footprint.model.modules())
