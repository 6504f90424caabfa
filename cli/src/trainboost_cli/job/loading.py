"""Builds a job's framework, reads its config and data, and loads its model."""

import gc
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from peft import PeftConfig
from transformers import AutoProcessor, PreTrainedConfig, PreTrainedModel, set_seed
from trl import get_quantization_config
from trl.trainer.utils import create_model_from_path

from trainboost import AccelerationFramework, ConfigurationError
from trainboost_cli.job import vocabulary
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.data import Splits
from trainboost_cli.job.precision import settle_precision
from trainboost_cli.job.rows import read_rows
from trainboost_kit.contracts.capabilities import Capability, find_obstacle
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.data.picture_files import INSTALL
from trainboost_kit.host.progress import phase
from trainboost_kit.models import classifiers, files
from trainboost_kit.models.adapters import needs_saved_class
from trainboost_kit.models.files import PROCESSOR_FILES, find_file, hub_arguments, without_hub_kernels
from trainboost_kit.models.footprint import Footprint
from trainboost_kit.models.generation import require_finite
from trainboost_kit.models.load_errors import explaining_load, is_from_hub_kernel
from trainboost_kit.models.loading import checked, model_class, require_language_model, skeleton, take_config
from trainboost_kit.models.templates import accept_plain_text
from trainboost_kit.models.towers import has_separate_tower

STOCK = "none"

# Fields of a config that say how a model is held or called, and not what it computes.
_INCIDENTAL = re.compile(r"(torch_)?dtype|quantization_config|use_cache|return_dict|output_.*|_.*")


class Inputs(NamedTuple):
    """All that a job needs but the weights, checked."""

    framework: AccelerationFramework | None
    config: PreTrainedConfig
    processor: Any
    splits: Splits
    functions: Sequence[Callable[..., Any]]
    """The reward functions."""
    source: Mapping[str, Any]
    """Where the model's files are. It may hold a token, so it is never saved."""
    config_changes: Mapping[str, Any]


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
    """The config of the class that the method trains. It also sets the job's head modules and other models."""
    config, scores, name = _stored_config(job), job.method.scores, job.model_name
    if classifiers.is_classifier(config):
        job.known_labels = classifiers.labels_of(config)
        if min(len(job.known_labels), 2) != scores:
            kind, command = ("reward model", "reward") if len(job.known_labels) == 1 else ("classifier", "classify")
            raise ConfigurationError(
                f"{name} is a {kind}, which only `trainboost {command}` trains further. Name a language model."
            )
    elif scores and job.adapter:
        raise ConfigurationError(
            f"{name} is a language model's adapter, which can't gain a classification head. "
            "Run `trainboost merge`, and start from the result."
        )
    if not scores:
        require_language_model(name, config)
    else:
        config = classifiers.as_classifier(config, job.known_labels or classifiers.unnamed_labels(scores))
        job.head_modules = classifiers.head_modules(skeleton(config, job.args.trust_remote_code))
    job.other_models = job.method.other_models(job.script, job.args)
    return config


def _stored_config(job: Job) -> PreTrainedConfig:
    with explaining_load(job.model.model_name_or_path):
        if job.adapter and job.adapter.is_classifier:
            return deepcopy(job.adapter.config)
        return files.read_config(job.model.model_name_or_path, **_source(job))


def read_data(job: Job, config: PreTrainedConfig) -> tuple[Any, Splits]:
    """The tokenizer, or for a model that takes images its processor, and the rows. Labels go into `config`."""
    processor, problem = _read_processor(job, bool(getattr(config, "vision_config", None)))
    vocabulary.expose_template(processor, job.args)
    return processor, read_rows(job, config, processor, problem)


@phase("Reading the model's settings and the data")
def gather_inputs(
    job: Job, dense_twin: bool = False, read: Callable[[Job, PreTrainedConfig], tuple[Any, Splits]] = read_data
) -> Inputs:
    job.method.check(job.script, job.args, job.is_evaluated)
    if job.model.use_peft and getattr(job.args, "sync_ref_model", False):
        raise ConfigurationError("An adapter's reference can't follow it. Drop --sync_ref_model, or train in full.")
    framework, config = configured_framework(job.accel), read_config(job)
    if job.accel != STOCK:
        is_frozen = job.model.use_peft and not (job.adapter and not job.adapter.record)
        framework = _with_defaults(framework, config, _load_options(job), is_frozen)
        if job.adapter:
            job.adapter.add_loader(framework)
    if job.args.use_cpu:
        settle_precision(job, framework, config)
    if framework:
        if job.memory_budget is not None:
            framework.enable(Capability.STREAMED_WEIGHTS, memory_budget=job.memory_budget)
        if job.activation_budget is not None:
            framework.enable(Capability.ACTIVATION_BUDGET, activation_budget=job.activation_budget)
        if obstacle := find_obstacle(job.workloads, framework.active_plugins.values()):
            raise ConfigurationError(f"These plugins can't serve this {job.method.name} job: {obstacle}")
        if dense_twin:
            framework.keep_only_loader()
        framework.check_job(config, job.args, job.peft_config())
        if framework.requires_adapters and not job.model.use_peft:
            raise ConfigurationError(
                "Quantised or streamed weights are frozen, so only adapters can train. Add --use_peft."
            )
    elif files.is_gguf(job.model.model_name_or_path):
        raise ConfigurationError(
            f"{job.model.model_name_or_path} is a GGUF file, which a plugin reads. Drop --accel none."
        )
    elif job.adapter and job.adapter.record and not job.model.load_in_4bit:
        raise ConfigurationError(f"{job.adapter.name} was trained on quantised weights. Drop --accel none.")
    check_default_targets(job, config, job.peft_config())
    processor, splits = read(job, config)
    functions = job.method.functions(job.script, job.args, splits.train, processor)
    for saved, _ in job.other_models.values():
        if not saved.is_classifier:
            vocabulary.check_teacher(saved, processor)
    options = _load_options(job)
    changes = {key: each for key, each in options.items() if hasattr(config, key) and not _INCIDENTAL.fullmatch(key)}
    inputs = Inputs(framework, config, processor, splits, functions, _source(job) | hub_arguments(options), changes)
    if framework and job.trained_tokens:
        framework.check_job(config, job.args, job.peft_config())
    if framework and framework.provides(Capability.STREAMED_WEIGHTS):
        _refuse_to_stream(job, inputs)
    return inputs


@phase("Loading the model")
def open_model(job: Job, inputs: Inputs, dense_twin: bool = False) -> PreTrainedModel:
    """Load the model, with the vocabulary that the job needs, but no adapter yet."""
    framework, name = inputs.framework, job.model.model_name_or_path
    options, as_saved = _load_options(job) | {"output_loading_info": True}, job.adapter and job.adapter.as_saved
    as_saved = job.has_pictures or as_saved
    job.args.model_init_kwargs = None  # used here; the trainer would warn that it ignores them
    if job.method.scores:
        options["config"] = classifiers.as_classifier(_stored_config(job), classifiers.labels_of(inputs.config))
        options["config"] = take_config(name, options)
        set_seed(job.args.seed)  # for a new head
    with explaining_load(name), classifiers.expecting_new_head(bool(job.method.scores)):
        if framework and framework.requires_custom_loading:
            if options["device_map"] is None and job.args.world_size == 1:  # a loader would pick a GPU
                options["device_map"] = {"": job.args.device}
            del options["output_loading_info"]  # the loaders check for themselves
            is_whole = as_saved or _keeps_tower(job, inputs)
            model = framework.model_loader(name, **options, **({"as_saved": True} if is_whole else {}))
        else:
            load = partial(create_model_from_path, name, model_class(inputs.config, as_saved is not False))
            model, info = _load_stock(load, options) if job.accel == STOCK else load(**without_hub_kernels(options))
            checked(name, model, info)
    job.head_modules = getattr(model, "new_modules", job.head_modules)
    if job.adapter:
        job.adapter.prepare_base(model, vocabulary.tokenizer_of(inputs.processor))
    vocabulary.resize(job, model, inputs.processor)
    is_packed = dense_twin and framework and framework.requires_custom_loading and getattr(model, "is_quantized", False)
    return model.dequantize(model.dtype) if is_packed else model


def _keeps_tower(job: Job, inputs: Inputs) -> bool:
    """Whether to load the vision tower for text data. `merge` restores it for an adapter, but not for a full run."""
    if not has_separate_tower(inputs.config):
        return needs_saved_class(inputs.config, None, job.args.trust_remote_code)
    text = skeleton(inputs.config, job.args.trust_remote_code)
    has_no_backbone = text.base_model is text  # as in Llama 3.2 Vision; TRL's loss needs one
    return has_no_backbone or (not job.model.use_peft and job.data_rules > 1)  # 1 resumes a run that began without


def reference_options(job: Job) -> dict[str, Any]:
    """The options for a trainer that loads the model again, as its reference. Call it before `open_model`."""
    return without_hub_kernels(_load_options(job))


def open_other_models(job: Job) -> dict[str | None, tuple[PreTrainedModel, Any]]:
    """Teachers or the reward model, each with its tokenizer. PEFT's wrapper is removed: trainers check the class."""
    common = {"dtype": job.model.dtype, "device_map": job.device_map or {"": job.args.device}}
    common |= {"attn_implementation": job.model.attn_implementation} if job.model.attn_implementation else {}
    opened = {}
    for key, (saved, options) in job.other_models.items():
        with explaining_load(saved.name, base=saved.base), phase(f"Loading {Path(saved.name).name}"):
            model, tokenizer = saved.load(**{**common, **options})
        model = causal_lm(model).requires_grad_(False)
        if saved.is_classifier:  # the trainer would take NaN for "no reward", and go on
            model.register_forward_hook(partial(_check_scores, saved.name))
        model.config.name_or_path = str(Path(saved.name))  # the logs name it so
        opened[key] = model, tokenizer
    return opened


def _check_scores(name: str, model: Any, args: Any, output: Any) -> None:
    require_finite(output.logits, name)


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


def _read_processor(job: Job, takes_images: bool) -> tuple[Any, str | None]:
    """The processor, or else the tokenizer, which is enough for text, with the reason why pictures won't work."""
    name, source = job.model.model_name_or_path, _source(job)
    if job.adapter and job.adapter.has_tokenizer:
        name, source = job.adapter.name, source | {"revision": None}
    with explaining_load(name):
        problem = f"{name} has no processor for pictures. Name a model that has one."
        if takes_images and any(find_file(name, each, **hub_arguments(source)) for each in PROCESSOR_FILES):
            try:
                return AutoProcessor.from_pretrained(name, **source), None
            except (ImportError, ValueError) as error:
                problem = f"the model's processor doesn't load ({' '.join(str(error).split())[:200]}). {INSTALL}"
        tokenizer = files.read_tokenizer(name, **source)
        return accept_plain_text(tokenizer) if takes_images else tokenizer, problem


def _refuse_to_stream(job: Job, inputs: Inputs) -> None:
    if job.adapter:
        job.adapter.refuse_to_stream()
    if vocabulary.changes_vocabulary(job, inputs.processor, inputs.config):
        raise ConfigurationError(
            "Streamed embeddings can't be resized, as --add_tokens or another model's chat template needs here. "
            "Use tokens that the model has, with the template in a .jinja file, or drop --memory_budget."
        )


def _with_defaults(
    framework: AccelerationFramework | None, config: PreTrainedConfig, options: dict[str, Any], is_frozen: bool
) -> AccelerationFramework:
    """With no file, the default plugins run. A quantised model gets its loader even if the file names none."""
    if files.is_dequantizable(config) and (not is_frozen or options.get("quantization_config")):
        return framework or AccelerationFramework.from_defaults(config, with_loaders=False)
    if not getattr(config, "quantization_config", None) and options.get("quantization_config"):
        config.quantization_config = options["quantization_config"]
    if framework is None:
        return AccelerationFramework.from_defaults(config)
    if getattr(config, "quantization_config", None) or Path(config.name_or_path, "quantize_config.json").exists():
        framework.add_default_loader(config)
    return framework


def _load_stock(load: Callable[..., Any], options: dict[str, Any]) -> Any:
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
    return options | (job.adapter.config_changes if job.adapter else {}) | (job.args.model_init_kwargs or {})


def _source(job: Job) -> dict[str, Any]:
    names = ("revision", "trust_remote_code", "token", "proxies", "cache_dir", "local_files_only")
    return {key: value for key, value in _load_options(job).items() if key in names}
