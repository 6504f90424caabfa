"""Options and hooks."""

import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

import torch
from pydantic import Field, field_validator
from transformers import PreTrainedConfig, PreTrainedModel, TrainerCallback, TrainingArguments

from trainboost import AccelerationPlugin, ConfigurationError, PatchRecord, Stage
from trainboost.options import Options
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.contracts.frozen import unpack_ends
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.kernels.backends import describe_backends
from trainboost_kit.kernels.chooser import forced_backend
from trainboost_kit.models.adapters import changes_embeddings_or_head
from trainboost_kit.models.files import is_gguf, quantization_of, resolve_revision
from trainboost_peft.native import LIBRARY
from trainboost_peft.patches import adapters, vllm
from trainboost_peft.patches.bitsandbytes import loader as bitsandbytes_loader
from trainboost_peft.patches.gptq import settings as gptq_settings
from trainboost_peft.patches.gptq.loader import GptqLoader
from trainboost_peft.patches.prequantized import formats
from trainboost_peft.patches.prequantized.checkpoint import load_checkpoint
from trainboost_peft.patches.records import records_in_use, start_records
from trainboost_peft.patches.source import Source


class _QuantizedPlugin(AccelerationPlugin):
    stage = Stage.ADAPTERS
    provides = (Capability.QUANTIZED_WEIGHTS,)
    requires_custom_loading = True
    requires_augmentation = True
    requires_adapters = True

    _installs_adapters = True
    _records: Sequence[PatchRecord] = ()
    _loaded_at = 0.0

    def _load(self, source: Source) -> tuple[Any, dict[str, Any]]:
        """The model, and a configuration that would load it the same way again."""
        raise NotImplementedError

    @classmethod
    def backends(cls) -> dict[str, str]:
        return describe_backends(LIBRARY)

    def model_loader(self, model_path: str, **kwargs: Any) -> PreTrainedModel:
        forced_backend()  # a mistyped name fails before any weights load
        if file := kwargs.pop("gguf_file", None):
            model_path = file if Path(file).is_absolute() else f"{model_path}/{file}"
        source = Source(model_path, kwargs)
        model, sections = self._load(source)
        self._records = [*self._records, *start_records(model)]
        self._loaded_at = self._loaded_at or time.perf_counter()
        adapters.record_base(model, source.name, resolve_revision(source.name, **kwargs), sections)
        return (model, source.loading_info) if kwargs.get("output_loading_info") else model

    def check(self, model: Model, train_args: TrainingArguments | None, modifiable_args: tuple[Any, ...]) -> None:
        adapters.check_adapters(model, train_args, modifiable_args[0] if modifiable_args else None)

    def augmentation(
        self, model: Model, train_args: TrainingArguments | None, modifiable_args: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        # A new chat template may add tokens, which only the trainer knows to make trainable.
        has_template, config = getattr(train_args, "chat_template_path", None), next(iter(modifiable_args), None)
        if has_template or (config is not None and changes_embeddings_or_head(config)):
            unpack_ends(causal_lm(model))
        if self._installs_adapters and not has_template and config is not None:
            model = adapters.install_adapters(model, train_args, config)
            modifiable_args = (None, *modifiable_args[1:])
        adapters.record_base_on_save(model)
        vllm.use_dense_checkpoint(model, train_args)
        return model, modifiable_args

    def prepare(self, trainer: Any) -> None:
        vllm.send_merged_weights(trainer)

    def callbacks(self, model: Model, **kwargs: Any) -> list[Any]:
        return [_QuantizedCallback()]

    def report(self) -> list[PatchRecord]:
        return records_in_use(self._records, self._loaded_at)


class _QuantizedCallback(TrainerCallback):
    def on_train_begin(self, args: TrainingArguments, state: Any, control: Any, *, model: Model, **kwargs: Any) -> None:
        adapters.record_base_on_save(model)  # for adapters that the trainer installed
        vllm.require_merged_weights(model, args)


class GptqOptions(Options):
    kernel: Literal["triton_v2"] = "triton_v2"
    """The only kernel. Without a GPU, the CPU kernels run."""
    from_quantized: bool = True
    """If false, a dense checkpoint is rounded as it loads."""
    bits: Literal[2, 3, 4, 8] = 4
    """For that rounding."""
    group_size: int = Field(128, ge=-1)
    """For that rounding: inputs that share a scale, or -1 for all."""
    use_external_lib: Literal[False] = False
    """For fms-acceleration's files; auto-gptq is never used."""

    @field_validator("group_size")
    @classmethod
    def _not_zero(cls, size: int) -> int:
        if size == 0:
            raise ValueError("it must be positive, or -1")
        return size


class GptqPlugin(_QuantizedPlugin):
    """LoRA on GPTQ weights of 2, 3, 4 or 8 bits."""

    options_class = GptqOptions

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        self._options = options = GptqOptions.parse(configurations)
        if options.from_quantized and (unused := options.model_fields_set & {"bits", "group_size"}):
            raise ConfigurationError(f"'{min(unused)}' is for 'from_quantized: false'. A checkpoint has its own.")

    @classmethod
    def on_by_default(cls, model_config: PreTrainedConfig) -> bool:
        stated = quantization_of(model_config)
        if stated:
            return stated.get("quant_method") == "gptq"
        return bool(model_config.name_or_path) and gptq_settings.has_settings_file(model_config)

    def _load(self, source: Source) -> tuple[Any, dict[str, Any]]:
        options, settings = self._options, gptq_settings.read_settings(source)
        if source.arguments.get("quantization_config") is not None:
            raise ConfigurationError(
                "The 'auto_gptq' section takes no other quantisation. Drop --load_in_4bit or 8bit."
            )
        if "kernel" in options.model_fields_set and not torch.cuda.is_available():
            warnings.warn("There is no GPU, so the CPU kernels run in place of 'triton_v2'.", stacklevel=1)
        if options.from_quantized == (settings is None):
            raise ConfigurationError(
                f"{source.name} is not a GPTQ checkpoint. Run `trainboost quantize`, or set 'from_quantized: false'."
                if settings is None
                else f"{source.name} is quantised already. Remove 'from_quantized: false'."
            )
        if settings is not None:
            return GptqLoader(settings).load(source, is_dense=False), {"auto_gptq": {}}
        warnings.warn(
            f"Rounding {source.name} to {options.bits} bits as it loads, with no calibration. "
            "`trainboost quantize` loses less.",
            stacklevel=1,
        )
        settings = gptq_settings.new_settings(options.bits, options.group_size, symmetric=False, act_order=False)
        section = options.model_dump(include={"from_quantized", "bits", "group_size"})
        return GptqLoader(settings).load(source, is_dense=True), {"auto_gptq": section}


class BitsAndBytesOptions(Options):
    quant_type: Literal["nf4", "fp4"] = bitsandbytes_loader.DEFAULTS["quant_type"]
    """The 16 values that a weight may take."""
    double_quant: bool = bitsandbytes_loader.DEFAULTS["double_quant"]
    """Quantise the scales too, which saves 0.37 bits a weight."""
    no_peft_model: bool = False
    """Leave the adapters for the trainer to install."""


class BitsAndBytesPlugin(_QuantizedPlugin):
    """LoRA on bitsandbytes' NF4 or FP4 weights."""

    options_class = BitsAndBytesOptions
    required_packages = ("bitsandbytes",)

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        options = BitsAndBytesOptions.parse(configurations)
        self._installs_adapters = not options.no_peft_model
        self._chosen = options.model_dump(include=set(bitsandbytes_loader.OPTION_NAMES), exclude_unset=True)

    @classmethod
    def on_by_default(cls, model_config: PreTrainedConfig) -> bool:
        return bitsandbytes_loader.is_4bit(quantization_of(model_config))

    def _load(self, source: Source) -> tuple[Any, dict[str, Any]]:
        model = bitsandbytes_loader.load_4bit(source, self._chosen)
        used = quantization_of(model.config)
        return model, {"bitsandbytes": {key: used[name] for key, name in bitsandbytes_loader.OPTION_NAMES.items()}}


class PrequantizedOptions(Options):
    """The checkpoint has all the settings."""


class PrequantizedPlugin(_QuantizedPlugin):
    """LoRA on GGUF, AWQ, compressed-tensors, MXFP4 or FP8 weights, as they were published."""

    options_class = PrequantizedOptions
    conflicts: Mapping[str, str] = MappingProxyType(
        {
            Capability.STREAMED_WEIGHTS: "these weights are rearranged as they load, so they can't stream. "
            "Drop --memory_budget, or use a dense, GPTQ or bitsandbytes checkpoint."
        }
    )

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        PrequantizedOptions.parse(configurations)

    @classmethod
    def on_by_default(cls, model_config: PreTrainedConfig) -> bool:
        stated = quantization_of(model_config)
        return stated.get("quant_method") == "gguf" or formats.unsupported_reason(stated) is None

    def _load(self, source: Source) -> tuple[Any, dict[str, Any]]:
        if source.arguments.pop("quantization_config", None) is not None:
            raise ConfigurationError(f"{source.name} takes no other quantisation. Drop --load_in_4bit or 8bit.")
        if not is_gguf(source.name):
            return load_checkpoint(source), {"prequantized": {}}
        from trainboost_peft.patches.prequantized.gguf_file import load_gguf  # which needs a newer transformers

        return load_gguf(source), {"prequantized": {}}


AccelerationPlugin.register_plugin(PrequantizedPlugin, configuration_paths=["peft.quantization.prequantized"])
AccelerationPlugin.register_plugin(GptqPlugin, configuration_paths=["peft.quantization.auto_gptq"])
AccelerationPlugin.register_plugin(BitsAndBytesPlugin, configuration_paths=["peft.quantization.bitsandbytes"])
