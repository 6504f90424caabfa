"""RoPE's settings, which a GGUF file keeps in keys and, for Llama 3, in a factor for each frequency."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

_KNOWN = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}
_ORIGINAL = "original_max_position_embeddings"
_LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 8192}


def to_file(config: PreTrainedConfig, width: int) -> tuple[dict[str, Any], Tensor | None]:
    """Raises ValueError for settings that a file can't store."""
    given = config.rope_parameters.get("full_attention", config.rope_parameters)
    rotary_dim, kind = int(width * given.get("partial_rotary_factor", 1)), given.get("rope_type", "default")
    settings: dict[str, Any] = {"rope.freq_base": float(given["rope_theta"]), "rope.dimension_count": rotary_dim}
    if local := config.rope_parameters.get("sliding_attention"):
        settings["rope.freq_base_swa"] = float(local["rope_theta"])
    if config.model_type == "qwen3_5_text":  # text has one position on every axis, so any sections give one result
        settings["rope.dimension_sections"] = [*given.get("mrope_section", (11, 11, 10)), 0]
    if kind == "llama3" and config.model_type in ("llama", "mistral", "granite"):
        return settings, _llama_3_factors(given, rotary_dim)
    if kind == "longrope" and given["short_factor"] == given["long_factor"] and given.get("attention_factor") == 1:
        return settings, torch.tensor(given["short_factor"])
    stated = {key for key, value in given.items() if value is not None} - _KNOWN
    is_plain = kind == "default" or (kind in ("linear", "yarn") and stated <= {"factor", _ORIGINAL})
    if not is_plain or (local and local.get("rope_type", "default") != "default"):
        raise ValueError(f"GGUF can't store the settings of its {kind} RoPE")
    if kind != "default":
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(given["factor"])}
    if kind == "yarn":
        settings["rope.scaling.original_context_length"] = given.get(_ORIGINAL) or config.max_position_embeddings
    return settings, None


def from_file(settings: Mapping[str, Any], width: int, factors: Tensor | None) -> dict[str, Any]:
    found = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 10_000.0)}
    factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear") or 1.0
    kind = settings.get("rope.scaling.type", "linear") if factor != 1 else "none"
    if unknown := [key for key in settings if key.startswith(("rope.scaling.yarn_", "rope.scaling.attn_"))]:
        raise ValueError(f"{unknown[0]} is not supported")
    factors_fit = factors is None or (kind == "none" and 2 * len(factors) == width)
    if kind not in ("none", "linear", "yarn") or not factors_fit:
        raise ValueError(f"its RoPE scaling, {kind}, is not supported")
    if factors is not None:
        usual = found | _LLAMA_3 | {"factor": float(factors.max())}
        if torch.allclose(factors, _llama_3_factors(usual, width), rtol=1e-5):
            return usual
        fixed = {"short_factor": factors.tolist(), "long_factor": factors.tolist(), "attention_factor": 1.0}
        return found | fixed | {"rope_type": "longrope", "factor": 1.0, _ORIGINAL: settings["context_length"]}
    if kind == "yarn":
        found[_ORIGINAL] = settings.get("rope.scaling.original_context_length", settings["context_length"])
    return found if kind == "none" else found | {"rope_type": kind, "factor": factor}


def _llama_3_factors(given: Mapping[str, Any], width: int) -> Tensor:
    """Each frequency's divisor: `factor` if it makes few turns within the original context, and 1 if many."""
    frequencies = given["rope_theta"] ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    turns, low, high = given[_ORIGINAL] * frequencies / math.tau, given["low_freq_factor"], given["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 / (kept + (1 - kept) / given["factor"])).float()
