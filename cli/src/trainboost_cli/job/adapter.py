"""A job whose --model is an adapter, which it trains further."""

import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from trainboost import ConfigurationError
from trainboost_kit.models.files import find_file
from trainboost_kit.models.load_errors import explaining_load
from trainboost_kit.models.loading import skeleton
from trainboost_kit.models.saved import SavedModel

SHAPE_FLAGS = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "add_tokens": "trainable_token_indices",
}
"""The flags that give an adapter's tensors their shapes or their meaning, with PEFT's names for them."""


def is_adapter(name: str | None) -> bool:
    if not name or Path(name).is_dir():
        return bool(name) and Path(str(name), "adapter_config.json").exists()
    return "/" in name and _is_adapter_on_hub(name)


def open_adapter(values: Mapping[str, Any]) -> SavedModel | None:
    if not is_adapter(name := values["model_name_or_path"]):
        return None
    if values["model_revision"] not in (None, "main"):
        raise ConfigurationError(f"--model_revision can't go with the adapter {name}. Download that revision first.")
    with explaining_load(name):
        saved = SavedModel(name, bool(values["trust_remote_code"]))
    for flag, key in SHAPE_FLAGS.items():
        given, own = values.get(flag), getattr(saved.adapter, key, None)
        if comparable(given) == "all-linear" and not isinstance(own, str):
            given, own = (_last_names(each) for each in (_all_linear(saved, values["trust_remote_code"]), own or ()))
        # An adapter keeps its tokens' numbers, which are compared once the tokenizer is read.
        if given and flag != "add_tokens" and comparable(given) != comparable(own):
            raise ConfigurationError(
                f"{name} has --{flag} {comparable(own)}, which further training can't change. "
                "Drop the flag, or run `trainboost merge` and train a new adapter on the result."
            )
    if values["lora_dropout"] is not None:
        saved.adapter.lora_dropout = values["lora_dropout"]
    return saved


def comparable(setting: Any) -> Any:
    """Normalise a setting for comparison: a list is sorted, and any empty value becomes None."""
    if isinstance(setting, str):
        return setting
    return " ".join(sorted(map(str, setting))) or None if isinstance(setting, list | set) else setting or None


def _all_linear(saved: SavedModel, trust_remote_code: bool) -> Collection[str]:
    """The modules that PEFT's "all-linear" selects on this base."""
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = skeleton(saved.config, trust_remote_code, saved.as_saved)
        return get_peft_model(model, LoraConfig(target_modules="all-linear")).active_peft_config.target_modules


def _last_names(modules: Collection[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in modules}


@cache
def _is_adapter_on_hub(name: str) -> bool:
    with suppress(OSError, ValueError):  # the load says what is wrong
        return find_file(name, "adapter_config.json") is not None
    return False
