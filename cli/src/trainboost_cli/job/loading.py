"""Builds a job's framework, reads its config and data, and loads its model."""

import gc
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from peft import PeftConfig
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, PreTrainedConfig, PreTrainedModel
from trl import get_peft_config, get_quantization_config
from trl.trainer.utils import create_model_from_path

from trainboost import AccelerationFramework, ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.data import Splits, load_splits
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.host.commands import explaining_load, is_from_hub_kernel
from trainboost_kit.models.files import without_hub_kernels
from trainboost_kit.models.footprint import Footprint
from trainboost_kit.models.loading import model_class

STOCK = "none"


class Inputs(NamedTuple):
    """All that a job needs but the weights, checked."""

    framework: AccelerationFramework | None
    config: PreTrainedConfig
    processor: Any
    splits: Splits


def configured_framework(accel: str | dict[str, Any] | None) -> AccelerationFramework | None:
    """The plugins that `--accel`, or failing that the environment, names."""
    accel = accel or os.environ.get("ACCELERATION_FRAMEWORK_CONFIG_FILE")
    return None if not accel or accel == STOCK else AccelerationFramework(accel)


def for_one_process(values: Mapping[str, Any], keeps_batches: bool = False) -> dict[str, Any]:
    """Drop the plugins for several ranks, and with `keeps_batches` those that choose the batches."""
    framework = configured_framework(values.get("accel"))
    if framework is None:
        return dict(values)
    dropped = framework.disable(Capability.SEVERAL_RANKS)
    if keeps_batches:
        dropped += framework.disable(Capability.TOKEN_BUDGET_BATCHES)
    if not dropped:
        return dict(values)
    if not framework.active_plugins:
        raise ConfigurationError(f"This command can't run '{dropped[0]}', and the file has no other section. Add one.")
    print(f"This command runs in one process, and leaves out: {', '.join(dropped)}.", file=sys.stderr)
    return {**values, "accel": framework.configuration()}


def read_config(job: Job) -> PreTrainedConfig:
    with explaining_load(job.model.model_name_or_path):
        return AutoConfig.from_pretrained(job.model.model_name_or_path, **_source(job))


def read_data(job: Job, config: PreTrainedConfig) -> tuple[Any, Splits]:
    """The tokenizer, or for a model that takes images its processor, and the rows."""
    takes_images = bool(getattr(config, "vision_config", None))
    with explaining_load(name := job.model.model_name_or_path):
        processor = (AutoProcessor if takes_images else AutoTokenizer).from_pretrained(name, **_source(job))
    has_template = bool(processor.chat_template or job.args.chat_template_path)
    splits = load_splits(job, has_template, takes_images)
    if not has_template and "tools" in next(iter(splits.train)):
        raise ConfigurationError(
            f"The data holds conversations, but {name} has no chat template. "
            "Use an instruct model, or add --chat_template_path."
        )
    return processor, splits


def gather_inputs(job: Job, dense_twin: bool = False) -> Inputs:
    framework, config, peft_config = configured_framework(job.accel), read_config(job), get_peft_config(job.model)
    if job.accel != STOCK:
        framework = _complete(framework, config, _load_options(job))
        if job.memory_budget is not None:
            framework.enable(Capability.STREAMED_WEIGHTS, memory_budget=job.memory_budget)
        if dense_twin:
            framework.keep_only_loader()
        framework.check_job(config, job.args, peft_config)
        if framework.requires_adapters and peft_config is None:
            raise ConfigurationError(
                "Quantised or streamed weights are frozen, so only adapters can train. Add --use_peft."
            )
    check_default_targets(job, config, peft_config)
    return Inputs(framework, config, *read_data(job, config))


def open_model(job: Job, inputs: Inputs, dense_twin: bool = False) -> PreTrainedModel:
    framework, name, options = inputs.framework, job.model.model_name_or_path, _load_options(job)
    job.args.model_init_kwargs = None  # used here; the trainer would warn that it ignores them
    with explaining_load(name):
        if framework and framework.requires_custom_loading:
            if options["device_map"] is None and job.args.world_size == 1:  # a loader would pick a GPU
                options["device_map"] = {"": job.args.device}
            model = framework.model_loader(name, **options)
            return model.dequantize(model.dtype) if dense_twin and getattr(model, "is_quantized", False) else model
        load = partial(create_model_from_path, name, model_class(inputs.config, as_saved=True))
        return _load_stock(load, options) if job.accel == STOCK else load(**without_hub_kernels(options))


def check_default_targets(job: Job, config: PreTrainedConfig, peft_config: PeftConfig | None) -> None:
    """Raise if PEFT has no default layers for this model. The trainer would find out only after the load."""
    if peft_config is None or peft_config.target_modules or peft_config.target_parameters:
        return
    try:
        Footprint.of_job(config, peft_config, job.args.trust_remote_code)
    except Exception as error:  # the load itself reports any other problem
        if isinstance(error, ValueError) and "target_modules" in str(error):
            raise ConfigurationError(
                f"PEFT has no default layers to adapt in a {config.model_type} model. "
                "Name them, as with --lora_target_modules q_proj v_proj, or all-linear."
            ) from None


def _complete(
    framework: AccelerationFramework | None, config: PreTrainedConfig, options: dict[str, Any]
) -> AccelerationFramework:
    """With no file, the default plugins run. A quantised model gets its loader even if the file names none."""
    if not getattr(config, "quantization_config", None) and options.get("quantization_config"):
        config.quantization_config = options["quantization_config"]
    if framework is None:
        return AccelerationFramework.from_defaults(config)
    if getattr(config, "quantization_config", None) or Path(config.name_or_path, "quantize_config.json").exists():
        framework.add_default_loader(config)
    return framework


def _load_stock(load: Callable[..., Any], options: dict[str, Any]) -> PreTrainedModel:
    """Load with the Hub kernels that transformers picks, since a race against stock must not take them away."""
    try:
        return load(**options)
    except Exception as error:
        if not is_from_hub_kernel(error) or without_hub_kernels(options)["use_kernels"]:
            raise
    print("The Hub's kernels can't be fetched, so this stock run goes without them.", file=sys.stderr)
    gc.collect()  # the first load's weights
    return load(**without_hub_kernels(options))


def _load_options(job: Job) -> dict[str, Any]:
    options = {
        "revision": job.model.model_revision,
        "trust_remote_code": job.args.trust_remote_code,
        "attn_implementation": job.model.attn_implementation,
        "dtype": job.model.dtype,
        "use_safetensors": True,
        "device_map": job.device_map,
    }
    if (quantization := get_quantization_config(job.model)) is not None:
        options["quantization_config"] = quantization
    return options | (job.args.model_init_kwargs or {})


def _source(job: Job) -> dict[str, Any]:
    return {key: value for key, value in _load_options(job).items() if key in ("revision", "trust_remote_code")}
