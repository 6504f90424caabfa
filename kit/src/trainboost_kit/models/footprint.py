"""Estimates tensor memory from a model's shapes: a training step's likely peak, and an upper bound for any one call.

A plan compares steps, and so needs the first. A budget is a promise, and so needs the second.
"""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from trainboost_kit.compat.transformers import supports_sdpa
from trainboost_kit.contracts.capabilities import MemoryEffect
from trainboost_kit.host.memory import FUSED_HEAD_BYTES, MIB, SCORE_BYTES, trainer_head_bytes
from trainboost_kit.models.loading import skeleton
from trainboost_kit.models.structure import (
    decoder_layers,
    experts_per_token,
    has_experts,
    layer_configs,
    repeated_layers,
)
from trainboost_kit.models.widths import LayerWidths, cache_width, count_weights

if TYPE_CHECKING:
    from peft import PeftConfig

_FLOAT = 4  # norms, adapters and losses compute in float32, whatever the weights are
_STREAMING_BUFFERS = 320 * MIB  # with the tokenizer and the data, which a budget counts too
_LEAN = frozenset({MemoryEffect.LEAN_LAYERS, MemoryEffect.LEAN_ATTENTION})

Head = Literal["logits", "loss", "fused", "trainer"]
"""Plain logits; logits and the model's loss; a `FusedHead`'s scores; or those of TRL's chunked head."""


@dataclass(frozen=True)
class Step:
    """A training step, on one device."""

    rows: int
    length: int
    weight_size: int = _FLOAT
    """Bytes of one dense weight."""
    product_size: int = _FLOAT
    """Bytes of one value in a matrix product."""
    optimizer: str = "adamw_torch_fused"
    accumulates: bool = False
    effects: frozenset[str] = _LEAN | {MemoryEffect.LEAN_EXPERTS, MemoryEffect.CHUNKED_HEAD}
    """The plugins' `memory_effects`. By default, those of the plugins that are on by default."""
    needs_logits: bool = False
    checkpointing: bool = False
    packed_bits: float | None = None
    """Bits that a quantised weight takes, with its scales."""
    shards: int = 1
    replicas: int = 1
    has_frozen_pass: bool = False
    """Whether a reference or a teacher scores the batch while its graph is held."""
    copies_trained: bool = False
    """Whether the reference is a whole copy of what trains, on each device."""
    rollouts: int = 0
    """Rows that are generated at once, each up to `length`."""
    other_models: int = 0
    """Bytes that teachers and reward models hold throughout."""
    other_pass: int = 0
    """Bytes that a pass of one of those takes."""
    patches: int = 0
    """The tokens that a vision tower gets for each row."""
    is_on_cpu: bool = False
    offloads: bool = False
    """Whether TRL moves what is kept for backward to the host."""
    logit_bytes: int = FUSED_HEAD_BYTES

    @property
    def is_streamed(self) -> bool:
        return MemoryEffect.WEIGHTS_ON_DISK in self.effects

    @property
    def head(self) -> Head:
        return "loss" if self.needs_logits else "fused" if MemoryEffect.CHUNKED_HEAD in self.effects else "trainer"


@dataclass(frozen=True)
class Call:
    """One call of the model, or a whole `generate`."""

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
        size = f"{self.rows:,} x {self.cached + max(self.length, self.caching):,} tokens"
        return size if self.graph == "none" else f"training on {size}"


class Footprint:
    """Make it before any adapter wraps the layers. `holds_scores` says that attention holds all its scores at once."""

    def __init__(self, model: PreTrainedModel, holds_scores: bool) -> None:
        config, self._modules = model.config.get_text_config(), nn.ModuleList(decoder_layers(model).values())
        self._model, self.holds_scores, self._top_k = model, holds_scores, experts_per_token(config) or 1
        self.layers = [LayerWidths.of(layer, self._top_k) for layer in self._modules]
        self._weights, self._matrices = count_weights(model), count_weights(self._modules, 2)
        self._outside = self._weights - count_weights(self._modules)
        self.vocab = config.vocab_size
        self.hidden = getattr(config, "hidden_size", None) or model.get_output_embeddings().in_features
        self.has_lm_head = model.get_output_embeddings() is not None
        self._has_softcap = bool(getattr(config, "final_logit_softcapping", None))
        shapes = [_attention_shape(each, self.hidden) for each in layer_configs(config)]
        self.heads, self.queries, self._cache_width = map(max, zip(*shapes, strict=True))
        has_sinks = any(name.endswith("sinks") for name, _ in self._modules.named_parameters())
        self.has_unusual_attention = has_sinks or bool(_first_of(config, "attention_dropout", "v_head_dim"))
        """Whether it has what the CPU's kernel leaves to the reference."""
        self.scan_keys = _first_of(config, "linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")
        self.scan_keys *= _first_of(config, "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads", "num_heads")
        self._has_experts, self.has_float_masks = has_experts(config), False
        self._has_rms_norms = any("RMSNorm" in type(each).__name__ for each in self._modules.modules())
        self._head_norms = sum(name.endswith(("q_norm", "k_norm")) for name, _ in self._modules[-1].named_modules())
        self._norms = sum("norm" in name.lower() for name, _ in self._modules[-1].named_children())
        sides = [layer.all_sides() for layer in self.layers]
        self._inputs = max(sum(inputs for _, inputs in each) for each in sides)
        self._outputs = max(sum(outputs for outputs, _ in each) for each in sides)
        self._widest = max((max(pair) for each in sides for pair in each), default=self.hidden)
        # A scan that isn't fused holds every token's state.
        self._state_width = self._widest * (getattr(config, "state_size", 0) or getattr(config, "mamba_d_state", 0))
        self._peft_config: PeftConfig | None = None
        others = [each for each in repeated_layers(model) if each not in set(self._modules)]
        self._tower = {each: LayerWidths.of(each, 1).all_sides() for each in others}

    @classmethod
    def of_job(
        cls,
        config: PreTrainedConfig,
        peft_config: "PeftConfig | None" = None,
        trust_remote_code: bool = False,
        as_saved: bool = False,
    ) -> Self:
        """From a model with no weights. Raises PEFT's error if the adapters don't fit it."""
        return cls._of_skeleton(
            partial(skeleton, trust_remote_code=trust_remote_code, as_saved=as_saved), config, peft_config
        )

    @classmethod
    def of_model(cls, model: PreTrainedModel) -> Self:
        """Of a loaded one, which may be adapted, quantised or sharded."""
        adapter = next(iter(getattr(model, "peft_config", {}).values()), None)
        kind = next(
            each for each in type(model).__mro__ if not each.__module__.startswith("torch.")
        )  # FSDP subclasses it
        return cls._of_skeleton(kind, model.config, adapter)

    @classmethod
    def _of_skeleton(
        cls, build: Callable[[Any], Any], config: PreTrainedConfig, peft_config: "PeftConfig | None"
    ) -> Self:
        config = copy.deepcopy(config)
        vars(config).pop("quantization_config", None)
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            model = build(config)
            footprint = cls(model, holds_scores=not supports_sdpa(model))
            if peft_config is not None:
                from peft import get_peft_model

                get_peft_model(model, copy.deepcopy(peft_config))
                for module, layer in zip(footprint._modules, footprint.layers, strict=True):
                    layer.add_adapters(module, footprint._top_k)
        footprint._peft_config = peft_config
        return footprint

    def peak(self, step: Step, activations: int | None = None) -> int:
        """The largest of the loss, the first and last layer's backward, and the update. If streamed, the `bound`.

        `activations` is the most that they hold, where a budget decides that.
        """
        is_full = self._peft_config is None
        trained = _count_trained(self._model) * (step.weight_size if is_full else _FLOAT) // step.shards
        gradients = trained * (2 if step.replicas > 1 else 1)  # DDP's buckets hold a copy
        held = (0 if is_full else trained) + int(_states(step.optimizer) * trained)
        held += step.other_models + (trained * (step.shards if is_full else 1) if step.copies_trained else 0)
        if step.is_streamed:
            calls = [Call(step.rows, step.length, head=step.head, scored=step.length, graph="recomputed")]
            calls += [Call(step.rollouts, step.length, caching=step.length)] if step.rollouts else []
            bound = max(self.bound(call, step.weight_size, step.packed_bits is not None) for call in calls)
            return _STREAMING_BUFFERS + held + gradients + bound + sum(self._tower_bytes(step))
        early = gradients if step.accumulates else gradients - trained
        layers = [self.kept(layer, step) for layer in self.layers]
        boundary = step.rows * step.length * self.hidden * step.weight_size
        kept = self.kept_in_all(step)
        if step.offloads and not step.is_on_cpu:  # one layer's are on their way
            kept = min(kept, 2 * (boundary if step.checkpointing else max(layers)))
        scratch = max(self.scratch(layer, step) for layer in self.layers)
        tower_kept, tower_busy = self._tower_bytes(step)
        kept += tower_kept
        head_gradient = self.head_gradient
        loss = self.loss_bytes(step, head_gradient) if self.has_lm_head else 0
        frozen = max(self.frozen_pass(step), step.other_pass) if step.has_frozen_pass else 0
        # Unless it is fused, Adam takes the root of its second moments into new tensors.
        update = 0 if step.optimizer in ("adamw_torch_fused", "sgd") else trained
        if activations is not None:
            beside = max(tower_busy, step.other_pass * step.has_frozen_pass)
            busy = (
                gradients + activations + beside,
                early + max(self._rollout_bytes(step), step.other_pass),
                gradients + update,
            )
            return self.weight_bytes(step) + held + max(busy)
        phases = (
            early + kept + 3 * boundary + max(loss, frozen),
            early + max(self._rollout_bytes(step), step.other_pass),
            early + kept + step.checkpointing * max(layers) + scratch + head_gradient,
            gradients + max(layers) + scratch + 2 * head_gradient,
            gradients + update,
            gradients + tower_kept + tower_busy,
        )
        return self.weight_bytes(step) + held + max(phases)

    @property
    def head_gradient(self) -> int:
        end = self._model.get_output_embeddings() or self._model.get_input_embeddings()
        return self.vocab * self.hidden * _FLOAT if _count_trained(end) else 0

    @property
    def layer_gradients(self) -> int:
        return _FLOAT * max(map(_count_trained, self._modules))

    def kept_in_all(self, step: Step) -> int:
        if step.checkpointing:
            return len(self.layers) * step.rows * step.length * self.hidden * step.weight_size
        return sum(self.kept(layer, step) for layer in self.layers)

    def _tower_bytes(self, step: Step) -> tuple[int, int]:
        """What a vision tower keeps for backward, and what one of its layers takes besides. Few of them are fused."""
        size, kept, busy = step.rows * step.patches * step.product_size, 0, 0
        for layer, sides in self._tower.items():
            whole, narrowest = sum(map(sum, sides)), min(map(min, sides), default=0)
            kept += (narrowest if step.checkpointing else whole) * bool(_count_trained(layer))
            busy = max(busy, whole)
        return size * kept, size * busy

    def frozen_pass(self, step: Step) -> int:
        """What a pass with no gradient takes: one layer at a time, and then the head."""
        head = self.loss_bytes(step, 0) if self.has_lm_head else 0
        return max(head, *(self.scratch(layer, step) for layer in self.layers))

    def _rollout_bytes(self, step: Step) -> int:
        """The cache, with no prefix shared, beside the prompts' pass or the sampling."""
        cache = step.rollouts * step.length * len(self.layers) * self._cache_width * step.weight_size
        prefill = max(self.scratch(layer, replace(step, rows=step.rollouts)) for layer in self.layers)
        return cache + max(prefill, 10 * _FLOAT * step.rollouts * self.vocab) if step.rollouts else 0

    def weight_bytes(self, step: Step) -> int:
        matrix = step.weight_size if step.packed_bits is None else step.packed_bits / 8
        whole = (self._weights - self._matrices) * step.weight_size + self._matrices * matrix
        if step.shards == 1:
            return int(whole)
        # The embeddings and the head are gathered for the whole step, and layers two at a time.
        gathered = self._outside * step.weight_size + 2 * max(layer.weights for layer in self.layers) * matrix
        return int(whole / step.shards + gathered * (2 if self._peft_config is None else 1))

    def kept(self, layer: LayerWidths, step: Step) -> int:
        """What a layer's forward leaves for its backward."""
        outputs, inputs = zip((0, 0), *layer.kept_sides(), strict=True)
        drops, is_dora = (bool(getattr(self._peft_config, name, False)) for name in ("lora_dropout", "use_dora"))
        product = step.product_size
        # Each product's output, which the next op keeps; attention's; and the input of any further norm.
        each = (sum(outputs) + self.queries + layer.ranks + self._head_norms * self.queries * 3 // 4) * product
        each += (2 * (step.weight_size - product) + max(0, self._norms - 2) * product) * self.hidden
        each += drops * layer.adapted_inputs
        is_lean = step.effects >= (_LEAN | {MemoryEffect.LEAN_EXPERTS} if self._has_experts else _LEAN)
        if not is_lean or not self._has_rms_norms or is_dora:
            each += (self._norms * self.hidden + 2 * max(inputs) + layer.adapted_inputs * (1 + drops)) * _FLOAT
            each += sum(inputs) * product * (self._peft_config is None) + is_dora * 2 * sum(outputs) * _FLOAT
        # A scan's output and its gated norm's are kept too.
        each += layer.is_recurrent * 2 * product * max((0, *(side for _, side in layer.without_tiled().kept_sides())))
        if self.holds_scores and not (
            self._model.is_backend_compatible() and MemoryEffect.LEAN_ATTENTION in step.effects
        ):
            each += 3 * self.heads * step.length * _FLOAT
        casts = layer.weights * product if step.weight_size > product and step.packed_bits is None else 0
        return step.rows * step.length * each + casts

    def scratch(self, layer: LayerWidths, step: Step) -> int:
        """What its backward takes besides."""
        widest = max((inputs for _, inputs in layer.kept_sides()), default=0)
        dense = 0 if step.packed_bits is None else layer.largest
        return (step.rows * step.length * (4 * widest + 2 * self.hidden) + dense) * step.product_size

    def loss_bytes(self, step: Step, gradient: int) -> int:
        tokens, product = step.rows * step.length, step.product_size
        cast = self.vocab * self.hidden * product if step.weight_size > product else 0
        if step.head == "loss":  # the logits, their softmax, and the gradients of both
            return 5 * tokens * self.vocab * _FLOAT + 2 * gradient + cast
        if step.head == "trainer":
            return (
                trainer_head_bytes(tokens, self.vocab, self._has_softcap)
                + 2 * tokens * self.hidden * _FLOAT
                + 2 * gradient
                + cast
            )
        most = max(1, max(step.logit_bytes, gradient // _FLOAT * product) // (self.vocab * product))
        rows = -(-tokens // -(-tokens // most))
        logits = rows * self.vocab * product
        return gradient + (tokens + 2 * rows) * self.hidden * _FLOAT + max(logits + cast, gradient)

    def bound(self, call: Call, itemsize: int, is_quantized: bool) -> int:
        """The most that a call allocates, with any plugins or none. `itemsize` is that of the model's dtype."""
        tokens, count = call.rows * call.length, len(self.layers)
        keys = call.cached + max(call.length, call.caching)
        held = call.rows * call.caching * count * self._cache_width * itemsize
        # Up to two masks, and the making of one.
        held += (1 + 2 * (itemsize if self.has_float_masks else 1)) * call.rows * call.length * keys
        held += tokens * self.hidden * _FLOAT * (3 + count * (call.keeps_states or call.graph != "none"))
        layer = _FLOAT * tokens * (self._layer_width(call) + 4 * self._state_width) + self._attention_bound(call, keys)
        whole, head = self._whole_weight_bound(call, is_quantized), self._head_bound(call, itemsize)
        return held + (count * layer + whole + head if call.graph == "kept" else max(layer + whole, head))

    def churn(self, call: Call, itemsize: int) -> int:
        """What is allocated between one product and the next, whether or not it is freed again."""
        return max(_FLOAT * call.rows * call.length * self._layer_width(call), self._head_bound(call, itemsize)) // 2

    def _layer_width(self, call: Call) -> int:
        if call.graph == "none":
            return 4 * self._widest + 4 * self.hidden
        drops = any(isinstance(each, nn.Dropout) and each.p > 0 for each in self._model.modules())
        inputs, outputs = self._inputs * (3 if drops else 1), self._outputs * (3 if self._has_variants() else 1)
        return inputs + outputs + 4 * self._widest

    def _attention_bound(self, call: Call, keys: int) -> int:
        scores = _FLOAT * call.rows * self.heads * call.length * keys
        if not self.holds_scores:
            scores = min(scores, max(SCORE_BYTES, scores // call.length))
        # The cache is copied as it grows, and its heads are repeated for the queries.
        copies = call.rows * keys * max(self._cache_width, 2 * self.hidden) * _FLOAT
        return copies + scores * (4 if call.graph == "none" else 6)

    def _whole_weight_bound(self, call: Call, is_quantized: bool) -> int:
        """For code that needs one matrix in one piece: dequantising, grouped experts, DoRA."""
        largest = max(layer.largest for layer in self.layers)
        if self._has_variants():
            return 4 * _FLOAT * largest
        if is_quantized:
            return (2 * _FLOAT + 1 if self._has_experts else _FLOAT + 1) * largest
        return 2 * _FLOAT * largest if self._has_experts and call.graph != "none" else 0

    def _head_bound(self, call: Call, itemsize: int) -> int:
        positions = call.rows * call.scored
        logits, hidden = _FLOAT * positions * self.vocab, 4 * _FLOAT * positions * self.hidden
        if call.head == "fused":
            return hidden + min(logits, FUSED_HEAD_BYTES) * (1 if itemsize == _FLOAT else 3)
        if call.head == "trainer":
            return hidden + trainer_head_bytes(positions, self.vocab, self._has_softcap)
        sampling = 10 * _FLOAT * call.rows * self.vocab
        return hidden + sampling + logits * (4 if call.head == "loss" else 3)

    def _has_variants(self) -> bool:
        return any(vars(each).get("lora_variant") for each in self._model.modules())


def _attention_shape(config: PreTrainedConfig, hidden: int) -> tuple[int, int, int]:
    """A layer's heads, the width of its queries, and that of its keys and values together."""
    heads = getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", None) or hidden // heads
    return heads, heads * head_dim, cache_width(config, heads, head_dim)


def _first_of(config: PreTrainedConfig, *names: str) -> Any:
    return next(filter(None, (getattr(each, name, 0) for each in layer_configs(config) for name in names)), 0)


def _count_trained(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters() if each.requires_grad)


def _states(optimizer: str) -> float:
    """Bytes of optimizer state for each byte that is trained."""
    if optimizer in ("sgd", "adafactor"):
        return 0
    moments = 1 if any(name in optimizer for name in ("lion", "rmsprop", "adagrad")) else 2
    return moments / (4 if "8bit" in optimizer else 8 if "4bit" in optimizer else 1)
