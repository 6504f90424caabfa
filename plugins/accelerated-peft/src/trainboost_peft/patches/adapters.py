"""Puts adapters on a quantised model, and has them record their base."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftConfig, get_peft_model
from transformers import PreTrainedModel, TrainingArguments, set_seed

from trainboost import ConfigurationError, UnsupportedModelError
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.models.adapter_base import FILE_NAME, AdapterBase
from trainboost_kit.models.adapters import rewrites_base
from trainboost_kit.models.files import absolute_name, is_gguf
from trainboost_kit.models.structure import decoder_layers
from trainboost_peft.patches.layer import QuantizedLinear, is_linear, quantized_layers

_BASE = "_trainboost_base"


def check_adapters(model: Model, train_args: TrainingArguments | None, peft_config: PeftConfig | None) -> None:
    if not quantized_layers(model) and not hasattr(causal_lm(model), _BASE):
        raise ConfigurationError("The model has no quantised layer. Load it with `framework.model_loader`.")
    if peft_config is None and train_args is not None and not hasattr(causal_lm(model), "peft_config"):
        raise ConfigurationError("Quantised weights are frozen, so only adapters can train. Give a PEFT config.")
    if peft_config is not None and rewrites_base(peft_config):
        start = peft_config.init_lora_weights
        raise ConfigurationError(f"init_lora_weights='{start}' changes the base weights, which are quantised. Drop it.")
    head = model.get_output_embeddings()  # which is unpacked if it is to train
    for whole in getattr(peft_config, "modules_to_save", None) or ():
        if any(f".{whole}." in f".{name}." for name, layer in quantized_layers(model).items() if layer is not head):
            raise ConfigurationError(
                f"'{whole}' holds quantised weights, so it can't be among modules_to_save. Put it in target_modules."
            )
    checkpoint = getattr(train_args, "resume_from_checkpoint", None)
    record = Path(checkpoint, FILE_NAME) if isinstance(checkpoint, str | Path) else None
    if record and record.exists() and not AdapterBase.read(record).describes(causal_lm(model)):
        raise ConfigurationError(
            f"{checkpoint} was trained on other base weights. Resume with that run's model and flags."
        )


def install_adapters(model: Model, train_args: TrainingArguments | None, peft_config: PeftConfig | None) -> Model:
    """Nothing is upcast, apart from the adapters, which PEFT keeps in float32."""
    if train_args is not None:
        set_seed(train_args.seed)  # as SFTTrainer does, so that the adapters start as in a stock run
    return get_peft_model(model, peft_config)


def record_base(model: PreTrainedModel, name: str, revision: str | None, sections: Mapping[str, Any]) -> None:
    head = model.get_output_embeddings()
    packed = {name: layer for name, layer in quantized_layers(model).items() if layer is not head}
    linears: dict[str, Any] = {name: layer for name, layer in packed.items() if isinstance(layer, QuantizedLinear)}
    if not linears and (packed or is_gguf(name)):  # only experts are packed, or nothing could be
        for prefix, block in decoder_layers(model).items():
            linears |= {name: layer for name, layer in block.named_modules(prefix=prefix) if is_linear(layer)}
    if not linears:
        raise UnsupportedModelError(
            f"{type(model).__name__} has no linear layer that this loader quantises. Try `trainboost quantize`."
        )
    model.name_or_path = name = absolute_name(name)
    # A sampled layer is dequantised whole, so only the smallest are sampled.
    least = min(layer.weight.numel() for layer in linears.values())
    layers = [name for name, layer in linears.items() if layer.weight.numel() == least]
    sampled = dict.fromkeys((layers[0], layers[len(layers) // 2], layers[-1]))
    quantization = model.config.quantization_config.to_dict()
    base = AdapterBase.of(model, sampled, name=name, revision=revision, sections=sections, quantization=quantization)
    setattr(model, _BASE, base)


def recorded_base(model: Model) -> AdapterBase | None:
    return getattr(causal_lm(model), _BASE, None)


def record_base_on_save(model: Model) -> None:
    if base := recorded_base(model):
        model.save_pretrained = _SaveWithBase(model, base)


@dataclass
class _SaveWithBase:
    model: Any
    base: AdapterBase

    def __call__(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        type(self.model).save_pretrained(self.model, save_directory, *args, **kwargs)
        adapters = getattr(self.model, "peft_config", ())  # all but the default one have a folder of their own
        for folder in (Path(save_directory), *(Path(save_directory, name) for name in adapters)):
            if adapters and kwargs.get("is_main_process", True) and (folder / "adapter_config.json").exists():
                self.base.write(folder)
