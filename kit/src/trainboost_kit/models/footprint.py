"""What every estimate of memory starts from: a description of the training step, and the model's shapes."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from trainboost_kit.compat.transformers import supports_sdpa
from trainboost_kit.contracts.capabilities import MemoryEffect
from trainboost_kit.models import structure
from trainboost_kit.models.loading import skeleton
from trainboost_kit.models.optimizer_memory import OptimizerMemory
from trainboost_kit.models.widths import LayerWidths, count_weights

if TYPE_CHECKING:
    from peft import PeftConfig

FLOAT = 4  # bytes: norms, adapters and losses compute in float32, whatever the weights are

Head = Literal["logits", "loss", "fused", "trainer"]
"""Plain logits; logits and the model's loss; a `FusedHead`'s scores; or those of TRL's chunked head."""

_LEAN_EFFECTS = MemoryEffect.LEAN_LAYERS, MemoryEffect.LEAN_ATTENTION, MemoryEffect.LEAN_EXPERTS
_DEFAULT_EFFECTS = frozenset(
    {*_LEAN_EFFECTS, MemoryEffect.CHUNKED_HEAD, MemoryEffect.MERGED_PASSES, MemoryEffect.SHARED_PREFIXES}
)
_MOST_BUILT = 2
_built: dict[object, Any] = {}  # a process that trains many times asks for the same shapes each time


@dataclass(frozen=True)
class Step:
    """A training step, on one device."""

    rows: int
    length: int
    weight_size: int = FLOAT
    """Bytes of one dense weight."""
    product_size: int = FLOAT
    """Bytes of one value in a matrix product."""
    optimizer: OptimizerMemory = field(default_factory=OptimizerMemory)
    accumulates: bool = False
    effects: frozenset[str] = _DEFAULT_EFFECTS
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
    """Whether TRL moves the tensors that are saved for backward to the host."""

    @property
    def is_streamed(self) -> bool:
        return MemoryEffect.WEIGHTS_ON_DISK in self.effects

    @property
    def head(self) -> Head:
        return "loss" if self.needs_logits else "fused" if MemoryEffect.CHUNKED_HEAD in self.effects else "trainer"


class Footprint:
    """A model's shapes. The model must have no adapter yet: `peft_config` adds one to it."""

    def __init__(self, model: PreTrainedModel, peft_config: "PeftConfig | None" = None) -> None:
        config, layers = model.config.get_text_config(), nn.ModuleList(structure.decoder_layers(model).values())
        self.model, self.peft_config, top_k = model, peft_config, structure.experts_per_token(config) or 1
        self.layers = [LayerWidths.of(layer, top_k) for layer in layers]
        tower = {each: LayerWidths.of(each, 1) for each in structure.repeated_layers(model) if each not in layers}
        self.weights, self.matrix_weights = count_weights(model), count_weights(layers, least_dimensions=2)
        self.vocab = config.vocab_size
        self.hidden = getattr(config, "hidden_size", None) or model.get_output_embeddings().in_features
        self.has_lm_head = model.get_output_embeddings() is not None
        self.has_softcap = bool(getattr(config, "final_logit_softcapping", None))
        self.has_experts, self.has_sdpa = structure.has_experts(config), supports_sdpa(model)
        shapes = [_attention_shape(each, self.hidden) for each in structure.layer_configs(config)]
        self.heads, self.queries, self.cache_width = map(max, zip(*shapes, strict=True))
        self.state_size = _first_of(config, "state_size", "mamba_d_state")
        self.scan_keys = _first_of(config, "linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")
        self.scan_keys *= _first_of(config, "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads", "num_heads")
        self.has_rms_norms = any("RMSNorm" in type(each).__name__ for each in layers.modules())
        self.qk_norms = sum(name.endswith(("q_norm", "k_norm")) for name, _ in layers[-1].named_modules())
        self.norms = sum("norm" in name.lower() for name, _ in layers[-1].named_children())
        if peft_config is not None:
            from peft import get_peft_model

            get_peft_model(model, copy.deepcopy(peft_config))
            for module, layer in zip(layers, self.layers, strict=True):
                layer.add_adapters(module, top_k)
        self.distinct_layers = [each for at, each in enumerate(self.layers) if each not in self.layers[:at]]
        self.trained = _count_trained(model)
        self.tower = [(widths, bool(_count_trained(layer))) for layer, widths in tower.items()]
        """The layers of any vision tower, and whether each trains."""
        self.layer_gradients = FLOAT * max(map(_count_trained, layers))
        embeddings = model.get_input_embeddings()
        head = model.get_output_embeddings() or embeddings
        self.is_tied = self.has_lm_head and not {*head.parameters()}.isdisjoint(embeddings.parameters())
        self.head_gradient = self.vocab * self.hidden * FLOAT if _count_trained(head) else 0

    @classmethod
    def of_job(
        cls,
        config: PreTrainedConfig,
        peft_config: "PeftConfig | None" = None,
        trust_remote_code: bool = False,
        as_saved: bool = False,
    ) -> Self:
        """From a model with no weights. Raises PEFT's error if the adapters don't fit it."""
        build = partial(skeleton, trust_remote_code=trust_remote_code, as_saved=as_saved)
        return cls._build(build, config, peft_config)

    @classmethod
    def of_model(cls, model: PreTrainedModel) -> Self:
        """Of a loaded one, which may be adapted, quantised, or sharded by FSDP, which subclasses it."""
        kind = next(each for each in type(model).__mro__ if not each.__module__.startswith("torch."))
        adapter = next(iter(getattr(model, "peft_config", {}).values()), None)
        if (key := (cls, kind, repr((model.config.to_dict(), adapter)))) not in _built:
            if len(_built) == _MOST_BUILT:
                del _built[next(iter(_built))]
            _built[key] = cls._build(kind, model.config, copy.deepcopy(adapter))
        return copy.copy(_built[key])

    @classmethod
    def _build(cls, build: Callable[[Any], Any], config: PreTrainedConfig, peft_config: "PeftConfig | None") -> Self:
        config = copy.deepcopy(config)
        vars(config).pop("quantization_config", None)
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return cls(build(config), peft_config)


def _attention_shape(config: PreTrainedConfig, hidden: int) -> tuple[int, int, int]:
    """A layer's heads, the width of its queries, and that of its keys and values together."""
    heads = getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", None) or hidden // heads
    if getattr(config, "qk_nope_head_dim", None):
        return heads, heads * head_dim, heads * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    return heads, heads * head_dim, 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_dim


def _first_of(config: PreTrainedConfig, *names: str) -> Any:
    return next(filter(None, (getattr(each, name, 0) for each in structure.layer_configs(config) for name in names)), 0)


def _count_trained(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters() if each.requires_grad)
