"""The model types that a GGUF file may hold, and their settings there. Most names come from transformers' tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import get_gguf_config

from trainboost import UnsupportedModelError
from trainboost_peft.gguf import rope
from trainboost_peft.gguf.header import GgufFile


@dataclass(frozen=True)
class Family:
    architecture: str
    table: str
    """The entry of transformers' table that has most of its keys."""
    more: Mapping[str, str] = field(default_factory=dict)
    """Its other keys, with the config's names for them."""
    interleaves_pairs: bool = False
    """Whether the file stores the two values of each RoPE pair side by side."""
    has_offset_norms: bool = False
    """Whether its norms multiply by `1 + weight`, which is what the file stores."""

    @property
    def keys(self) -> dict[str, str]:
        known = {key: name for key, name in GGUF_CONFIG_MAPPING[self.table].items() if not key.startswith("rope.")}
        return known | dict(self.more)


_GRANITE = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_DELTA_RULE = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
FAMILIES = {
    "llama": Family("llama", "llama", interleaves_pairs=True),
    "mistral": Family("llama", "mistral", interleaves_pairs=True),
    "qwen2": Family("qwen2", "qwen2"),
    "qwen3": Family("qwen3", "qwen3"),
    "qwen3_5_text": Family("qwen35", "qwen3", _DELTA_RULE, has_offset_norms=True),
    "gemma3_text": Family(
        "gemma3", "gemma3", {"final_logit_softcapping": "final_logit_softcapping"}, has_offset_norms=True
    ),
    "granite": Family("granite", "llama", _GRANITE, interleaves_pairs=True),
}
"""By model type. A file is read as the first type that has its architecture."""
NAMES = "Llama, Mistral, Qwen2, Qwen3, Qwen3.5, Gemma 3 and Granite"

# llama.cpp hard-codes these for each architecture, so a file has no key for them.
_HARD_CODED = ("hidden_act", "hidden_activation", "layer_types", "query_pre_attn_scalar", "use_bidirectional_attention")
_GEMMA_27B_LAYERS = 62
# A file may have these once, or as a list with a value for each layer.
_BY_LAYER = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")


def settings_of(config: PreTrainedConfig) -> tuple[dict[str, Any], Tensor | None]:
    """The file's keys without their architecture, and its factors for RoPE. Raises ValueError if one has no key."""
    family, width = FAMILIES[config.model_type], head_width(config)
    found = {key: getattr(config, name, None) for key, name in family.keys.items()}
    settings = {key: value for key, value in found.items() if value is not None}
    settings |= {key: float(settings[key]) for key in settings.keys() & {*_GRANITE, "final_logit_softcapping"}}
    settings |= {"attention.key_length": width, "attention.value_length": width}
    rope_keys, factors = rope.to_file(config, width)
    if config.model_type == "mistral" and config.sliding_window:  # llama.cpp has no window there
        settings["context_length"] = min(config.max_position_embeddings, config.sliding_window)
    if config.model_type == "qwen3_5_text":
        settings["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        settings["full_attention_interval"] = [*config.layer_types, "full_attention"].index("full_attention") + 1
        if config.linear_key_head_dim != config.linear_value_head_dim:
            raise ValueError("its recurrent layers' keys and values differ in width")
    read_back = _config(config.model_type, settings | rope_keys, config.vocab_size)
    for name in _HARD_CODED:
        if (ours := getattr(config, name, None)) and ours != getattr(read_back, name, ours):
            raise ValueError(f"GGUF can't store its {name}")
    return settings | rope_keys, factors


def config_of(file: GgufFile) -> PreTrainedConfig:
    """Raises KeyError, TypeError or ValueError if the settings are incomplete or make no sense."""
    architecture = file.metadata["general.architecture"]
    model_type = next((name for name, each in FAMILIES.items() if each.architecture == architecture), None)
    prefix = f"{architecture}."
    settings = {key.removeprefix(prefix): _short(each) for key, each in file.metadata.items() if key.startswith(prefix)}
    if file.metadata.get("general.type", "model") != "model":
        raise UnsupportedModelError(f"{file.name} holds an {file.metadata['general.type']}. Name the model's own file.")
    lacks_rope = model_type == "granite" and settings.get("rope.scaling.finetuned") is False
    if model_type is None or settings.get("expert_count") or lacks_rope:
        raise UnsupportedModelError(
            f"{file.name} holds a {architecture} model that isn't supported. Only dense {NAMES} models are. "
            "Name this model's safetensors checkpoint instead."
        )
    has_tower = any(name.startswith(("v.", "mm.")) for name in file.tensors)
    if has_tower or (architecture != "llama" and "rope.freq_base" not in settings):
        raise UnsupportedModelError(
            f"{file.name} lacks settings that llama.cpp's converter writes, as some of Ollama's own files do. "
            "Use a GGUF file that llama.cpp converted, or the safetensors checkpoint."
        )
    if settings["block_count"] > len(file.tensors):
        raise ValueError("it has more layers than tensors")
    for key in _BY_LAYER:
        if isinstance(values := settings.get(key), list):
            if len(values) != settings["block_count"] or len(set(values)) != 1:
                raise UnsupportedModelError(
                    f"The {prefix}{key} of {file.name} is not the same for every layer, which it must be. "
                    "Name this model's safetensors checkpoint instead."
                )
            settings[key] = values[0]
    more = {"tie_word_embeddings": "output.weight" not in file.tensors}
    more |= {"attention_bias": True} if "blk.0.attn_output.bias" in file.tensors else {}
    more |= {"mlp_bias": True} if "blk.0.ffn_up.bias" in file.tensors else {}
    factors = file.tensors["rope_freqs.weight"].values() if "rope_freqs.weight" in file.tensors else None
    return _config(model_type, settings, file.tensors["token_embd.weight"].shape[0], factors, **more)


def head_width(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _config(
    model_type: str, settings: Mapping[str, Any], vocabulary: int, factors: Tensor | None = None, **more: Any
) -> PreTrainedConfig:
    values = {name: settings[key] for key, name in FAMILIES[model_type].keys.items() if key in settings}
    hidden, heads = settings["embedding_length"], settings["attention.head_count"]
    values["head_dim"] = width = settings.get("attention.key_length", hidden // heads)
    values["num_key_value_heads"] = settings.get("attention.head_count_kv", heads)
    values["rope_parameters"] = rope_keys = rope.from_file(settings, width, factors)
    if model_type == "qwen3_5_text":
        stated = {f"qwen35.{key}": each for key, each in settings.items()}
        values = get_gguf_config({**stated, "general.architecture": "qwen35", "tokenizer.ggml.tokens": 0}, ())
        values["rope_parameters"] |= rope_keys
        del values["model_type"]
    elif settings.get("rope.dimension_count", width) != width:
        raise ValueError("RoPE rotates only a part of each head")
    if model_type == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 10_000.0)}
        values["rope_parameters"] = {"full_attention": rope_keys, "sliding_attention": local}
        values["query_pre_attn_scalar"] = hidden // heads if settings["block_count"] == _GEMMA_27B_LAYERS else width
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model(model_type, **values | tokens | {"vocab_size": vocabulary} | more)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    return config


def _short(value: Any) -> Any:
    """1e-5, and not the float32 that is nearest to it."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
