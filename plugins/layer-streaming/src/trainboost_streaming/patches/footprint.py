"""An upper estimate of the memory that one call allocates, from the widths of the model's weights."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from trainboost_kit.contracts.experts import WEIGHTS, find_experts, is_gated
from trainboost_kit.host.memory import FUSED_HEAD_BYTES, trainer_head_bytes
from trainboost_streaming.patches import attention

_FLOAT = 4  # norms, adapters and losses compute in float32, whatever the weights are

Head = Literal["logits", "loss", "fused", "trainer"]
"""Plain logits; logits and the model's loss; the fused-ops plugin's scores; or those of TRL's chunked head."""


@dataclass(frozen=True)
class Work:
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

    def __str__(self) -> str:
        tokens = self.cached + max(self.length, self.caching)
        return f"{'training on ' * (self.graph != 'none')}{self.rows:,} x {tokens:,} tokens"


class Footprint:
    """Made before any adapter wraps the layers."""

    def __init__(self, model: Any, layers: list[nn.Module], holds_scores: bool) -> None:
        config = model.config.get_text_config()
        self._layers, self._holds_scores, self._model = len(layers), holds_scores, model
        self._vocab, self._hidden = config.vocab_size, config.hidden_size
        self._heads = getattr(config, "num_attention_heads", None) or 1
        self._cache_width = _cache_width(config, self._heads)
        top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k", None) or 1
        sides = [_sides(layer, top_k) for layer in layers]
        self._inputs = max(sum(inputs for _, inputs in each) for each in sides)
        self._outputs = max(sum(outputs for outputs, _ in each) for each in sides)
        self._widest = max((max(pair) for each in sides for pair in each), default=self._hidden)
        self._largest = max((outputs * inputs for layer in layers for outputs, inputs in _sides(layer, 1)), default=0)
        self._has_experts = bool(find_experts(model))
        # A scan that isn't fused holds every token's state.
        self._state_width = self._widest * (getattr(config, "state_size", 0) or getattr(config, "mamba_d_state", 0))

    def bytes_for(self, work: Work) -> int:
        tokens, itemsize = work.rows * work.length, self._model.dtype.itemsize
        keys = work.cached + max(work.length, work.caching)
        held = work.rows * work.caching * self._layers * self._cache_width * itemsize
        held += 3 * work.rows * work.length * keys  # masks, and the making of one
        held += tokens * self._hidden * _FLOAT * (3 + self._layers * (work.keeps_states or work.graph != "none"))
        layer = _FLOAT * tokens * (self._layer_width(work) + 4 * self._state_width) + self._attention_bytes(work, keys)
        if work.graph == "kept":
            return held + self._layers * layer + self._whole_weight_bytes(work) + self._head_bytes(work)
        return held + max(layer + self._whole_weight_bytes(work), self._head_bytes(work))

    def churn_for(self, work: Work) -> int:
        """What is allocated between one product and the next, whether or not it is freed again."""
        return max(_FLOAT * work.rows * work.length * self._layer_width(work), self._head_bytes(work)) // 2

    def _layer_width(self, work: Work) -> int:
        if work.graph == "none":
            return 4 * self._widest + 4 * self._hidden
        drops = any(isinstance(each, nn.Dropout) and each.p > 0 for each in self._model.modules())
        return (
            self._inputs * (3 if drops else 1) + self._outputs * (3 if self._has_variants() else 1) + 4 * self._widest
        )

    def _attention_bytes(self, work: Work, keys: int) -> int:
        scores = _FLOAT * work.rows * self._heads * work.length * keys
        if not self._holds_scores:
            scores = min(scores, max(attention.SCORE_BYTES, scores // work.length))
        # The cache is copied as it grows, and its heads are repeated for the queries.
        copies = work.rows * keys * max(self._cache_width, 2 * self._hidden) * _FLOAT
        return copies + scores * (4 if work.graph == "none" else 6)

    def _whole_weight_bytes(self, work: Work) -> int:
        """For code that needs one matrix in one piece: dequantising, the MoE plugin, DoRA."""
        if self._has_variants():
            return 4 * _FLOAT * self._largest
        if getattr(self._model, "is_quantized", False):
            return (2 * _FLOAT + 1 if self._has_experts else _FLOAT + 1) * self._largest
        return 2 * _FLOAT * self._largest if self._has_experts and work.graph != "none" else 0

    def _head_bytes(self, work: Work) -> int:
        positions = work.rows * work.scored
        logits, hidden = _FLOAT * positions * self._vocab, 4 * _FLOAT * positions * self._hidden
        if work.head == "fused":
            return hidden + min(logits, FUSED_HEAD_BYTES) * (1 if self._model.dtype.itemsize == _FLOAT else 3)
        if work.head == "trainer":
            return hidden + trainer_head_bytes(positions, self._vocab)
        sampling = 10 * _FLOAT * work.rows * self._vocab
        return hidden + sampling + logits * (4 if work.head == "loss" else 3)

    def _has_variants(self) -> bool:
        return any(vars(each).get("lora_variant") for each in self._model.modules())


def _sides(layer: nn.Module, top_k: int) -> list[tuple[int, int]]:
    """The outputs and inputs of each product that a token goes through."""
    sides: list[Any] = []
    for module in layer.modules():
        if hasattr(module, "in_features"):
            sides.append((module.out_features, module.in_features))
        elif hasattr(module, "is_transposed"):
            weights = (getattr(module, name) for name in WEIGHTS) if is_gated(module) else module.parameters()
            shapes = [each.shape[1:][:: -1 if module.is_transposed else 1] for each in weights if each.ndim == 3]
            sides += [(top_k * outputs, top_k * inputs) for outputs, inputs in shapes]
        elif not isinstance(module, nn.ParameterList | nn.Embedding):
            shapes = [each.shape for each in module.parameters(recurse=False) if each.ndim > 1]
            sides += [(shape[:-1].numel(), shape[-1]) for shape in shapes]
    return sides


def _cache_width(config: Any, heads: int) -> int:
    """Keys and values of one token in one layer."""
    if getattr(config, "qk_nope_head_dim", None):
        return heads * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_dim
