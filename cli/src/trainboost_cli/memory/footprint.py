"""Computes a training step's peak tensor memory on one device, from a model that has shapes and no weights."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from peft import get_peft_model
from torch import nn

from trainboost import ConfigurationError
from trainboost_kit.compat.transformers import supports_sdpa
from trainboost_kit.host.memory import FUSED_HEAD_BYTES, trainer_head_bytes
from trainboost_kit.models.loading import skeleton

_FLOAT = 4
_STREAMING_BUFFERS = 320 << 20  # with the tokenizer and the data, which its budget counts too


@dataclass(frozen=True)
class Step:
    rows: int
    length: int
    weight_size: int = _FLOAT
    """Bytes of one dense weight."""
    product_size: int = _FLOAT
    """Bytes of one value in a matrix product."""
    optimizer: str = "adamw_torch_fused"
    accumulates: bool = False
    is_fused: bool = True
    """Whether the fused ops and padding-free run."""
    needs_logits: bool = False
    checkpointing: bool = False
    packed_bits: float | None = None
    """Bits that a quantised weight takes, with its scales."""
    shards: int = 1
    replicas: int = 1
    is_streamed: bool = False


@dataclass
class _Layer:
    """Widths count for one token, through the experts that it is routed to."""

    inputs: int = 0
    outputs: int = 0
    widest: int = 0
    adapted_inputs: int = 0
    ranks: int = 0
    weights: int = 0
    largest: int = 0
    """Weights in one matrix."""


class Footprint:
    def __init__(self, config: Any, peft_config: Any = None, trust_remote_code: bool = False) -> None:
        config = copy.deepcopy(config)
        vars(config).pop("quantization_config", None)
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            model = skeleton(config, trust_remote_code)
            text, stacks = config.get_text_config(), [m for m in model.modules() if isinstance(m, nn.ModuleList)]
            layers = max(stacks, key=_count)
            self._weights, self._matrices = _count(model), sum(_count(layer, 2) for layer in layers)
            self._head, self._outside = model.get_output_embeddings().weight.shape, _count(model) - _count(layers)
            self._largest = max(each.numel() for each in model.parameters())
            self._has_norms = any("RMSNorm" in type(each).__name__ for each in layers.modules())
            top_k = getattr(text, "num_experts_per_tok", None) or 1
            self._layers = [_describe(layer, top_k) for layer in layers]
            if peft_config is not None:
                _adapt(model, peft_config)
                for layer, described in zip(layers, self._layers, strict=True):
                    _describe_adapters(layer, top_k, described)
        trained = [each for each in model.parameters() if each.requires_grad]
        self._trained, self._is_full = sum(each.numel() for each in trained), peft_config is None
        self._trains_head = any(each.requires_grad for each in model.get_output_embeddings().parameters())
        self._drops, self._is_plain = (
            bool(getattr(peft_config, "lora_dropout", 0)),
            not getattr(peft_config, "use_dora", 0),
        )
        self._heads = getattr(text, "num_attention_heads", 1)
        self._head_width = getattr(text, "head_dim", None) or self._head[1] // self._heads
        self._head_norms = sum(name.endswith(("q_norm", "k_norm")) for name, _ in layers[-1].named_modules())
        self._norms = sum("norm" in name.lower() for name, _ in layers[-1].named_children())
        self._holds_scores = not supports_sdpa(model)

    def peak(self, step: Step) -> int:
        """The larger of the loss, the first and last layer's backward, and the update."""
        tokens, width = step.rows * step.length, self._head[1]
        trained = self._trained * (step.weight_size if self._is_full else _FLOAT) // step.shards
        gradients = trained * (2 if step.replicas > 1 else 1)  # DDP's buckets hold a copy
        held = self._weight_bytes(step) + (not self._is_full) * trained + int(_states(step.optimizer) * trained)
        early = gradients if step.accumulates else gradients - trained
        layers = [self._kept(layer, step) for layer in self._layers]
        boundary = tokens * width * step.weight_size
        kept = len(layers) * boundary if step.checkpointing else sum(layers)
        scratch = max(self._scratch(layer, step) for layer in self._layers)
        head_gradient = self._trains_head * self._head.numel() * _FLOAT
        return held + max(
            early + kept + 3 * boundary + self._loss_bytes(step),
            early + kept + step.checkpointing * max(layers) + scratch + head_gradient,
            gradients + max(layers) + scratch + 2 * head_gradient,
            gradients + self._update_bytes(step, trained),
        )

    def _weight_bytes(self, step: Step) -> int:
        if step.is_streamed:
            return _STREAMING_BUFFERS
        matrix = step.weight_size if step.packed_bits is None else step.packed_bits / 8
        whole = (self._weights - self._matrices) * step.weight_size + self._matrices * matrix
        if step.shards == 1:
            return int(whole)
        # The embeddings and the head are gathered for the whole step, and layers two at a time.
        gathered = self._outside * step.weight_size + 2 * max(layer.weights for layer in self._layers) * matrix
        return int(whole / step.shards + gathered * (2 if self._is_full else 1))

    def _is_fused(self, step: Step) -> bool:
        return step.is_fused and self._has_norms and self._is_plain

    def _kept(self, layer: _Layer, step: Step) -> int:
        """What a layer's forward leaves for its backward."""
        width, queries, product = self._head[1], self._heads * self._head_width, step.product_size
        # Each product's output, which the next op keeps; attention's; and the input of any further norm.
        each = (layer.outputs + queries + layer.ranks + self._head_norms * queries * 3 // 4) * product
        each += (2 * (step.weight_size - product) + max(0, self._norms - 2) * product) * width
        each += self._drops * layer.adapted_inputs
        if not self._is_fused(step):
            each += (self._norms * width + 2 * layer.widest) * _FLOAT + layer.inputs * product * self._is_full
            each += (
                layer.adapted_inputs * _FLOAT * (1 + self._drops) + (not self._is_plain) * 2 * layer.outputs * _FLOAT
            )
        if self._holds_scores:
            each += 3 * self._heads * step.length * _FLOAT
        casts = layer.weights * product if step.weight_size > product and step.packed_bits is None else 0
        return step.rows * step.length * each + casts

    def _scratch(self, layer: _Layer, step: Step) -> int:
        """What its backward takes besides."""
        dense = (step.packed_bits is not None) * layer.largest * step.product_size
        return step.rows * step.length * (4 * layer.widest + 2 * self._head[1]) * step.product_size + dense

    def _loss_bytes(self, step: Step) -> int:
        (vocabulary, width), tokens = self._head, step.rows * step.length
        head = self._trains_head * self._head.numel()
        cast = self._head.numel() * step.product_size * (step.weight_size > step.product_size)
        if step.needs_logits:  # and their softmax, and the gradients of both
            return (5 * tokens * vocabulary + 2 * head) * _FLOAT + cast
        if not step.is_fused:
            return trainer_head_bytes(tokens, vocabulary) + (2 * head + 2 * tokens * width) * _FLOAT + cast
        most = max(1, max(FUSED_HEAD_BYTES, head * step.product_size) // (vocabulary * step.product_size))
        rows = -(-tokens // -(-tokens // most))
        logits = rows * vocabulary * step.product_size
        return (head + tokens * width + 2 * rows * width) * _FLOAT + max(logits + cast, head * _FLOAT)

    def _update_bytes(self, step: Step, trained: int) -> int:
        """Unless it is fused, Adam takes the root of its second moments into new tensors."""
        return 0 if step.optimizer in ("adamw_torch_fused", "sgd") else trained


def names_no_target(peft_config: Any) -> bool:
    return peft_config is not None and not (peft_config.target_modules or peft_config.target_parameters)


def _adapt(model: Any, peft_config: Any) -> None:
    try:
        get_peft_model(model, copy.deepcopy(peft_config))
    except ValueError:
        if not names_no_target(peft_config):
            raise
        raise ConfigurationError(
            f"PEFT has no default layers to adapt in {type(model).__name__}. "
            "Name them, as with --lora_target_modules q_proj v_proj, or all-linear."
        ) from None


def _states(optimizer: str) -> float:
    """Bytes of optimizer state for each byte that is trained."""
    if optimizer in ("sgd", "adafactor"):
        return 0
    moments = 1 if any(name in optimizer for name in ("lion", "rmsprop", "adagrad")) else 2
    return moments / (4 if "8bit" in optimizer else 8 if "4bit" in optimizer else 1)


def _count(module: nn.Module, least_dimensions: int = 0) -> int:
    return sum(each.numel() for each in module.parameters() if each.ndim >= least_dimensions)


def _describe(module: nn.Module, top_k: int) -> _Layer:
    layer = _Layer(weights=_count(module))
    for name, weight in module.named_parameters():
        if weight.ndim < 2 or name.endswith("bias"):
            continue
        owner = module.get_submodule(name.rpartition(".")[0])
        outputs, inputs = weight.shape[-2:]
        if getattr(owner, "is_transposed", False) or type(owner).__name__ == "Conv1D":
            outputs, inputs = inputs, outputs
        if weight.ndim == 3 and "down" in name:  # the experts' outputs are summed at once, and their input is kept
            inputs, outputs = inputs * top_k, 2 * outputs
        elif weight.ndim == 3:
            outputs *= top_k
        layer.inputs, layer.outputs = layer.inputs + inputs, layer.outputs + outputs
        layer.widest, layer.largest = max(layer.widest, inputs), max(layer.largest, weight.shape[-2:].numel())
    return layer


def _describe_adapters(module: Any, top_k: int, layer: _Layer) -> None:
    for adapted in module.modules():
        for name, down in getattr(adapted, "lora_A", {}).items():
            is_experts = getattr(adapted, "num_experts", 1) > 1
            layer.ranks += adapted.r[name] * (top_k if is_experts else 1)
            layer.adapted_inputs += down.in_features
