"""Describes a job's largest step, and chooses checkpointing, a budget and devices so that it fits."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import PreTrainedConfig, TrainingArguments
from trl import ModelConfig

from trainboost import AccelerationFramework, ConfigurationError, TrainboostError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.precision import precision_of
from trainboost_cli.job.sizes import footprint_of
from trainboost_cli.job.turn_trees import may_share_prefixes
from trainboost_cli.memory.ways import NF4_BITS, Way
from trainboost_cli.report.summary import Summary
from trainboost_kit.contracts.capabilities import Capability, MemoryEffect
from trainboost_kit.host.memory import format_size, free_memory, parse_size
from trainboost_kit.models.activations import budget_error
from trainboost_kit.models.files import quantization_of
from trainboost_kit.models.footprint import Footprint, Step
from trainboost_kit.models.optimizer_memory import measure_optimizer
from trainboost_kit.models.step_memory import StepMemory

_USUAL_PROMPT, _USUAL_ROW = 512, 1024  # tokens, for rows that haven't been read
_PIXEL_BYTES = 4  # as Pillow holds an RGB picture
CHECKPOINTING_KEYS = (
    "activation_checkpointing",
    "activation_checkpointing_kwargs",
    "gradient_checkpointing",
    "gradient_checkpointing_kwargs",
)
"""An explicit setting of any of these wins over the automatic choice."""


def describe_job(
    job: Job, precision: dict[str, Any], config: PreTrainedConfig, summary: Summary | None, device: str | None = None
) -> Way:
    """The job's largest possible step, in which every row is as long as the longest."""
    args, passes, footprint = job.args, job.method.passes(job.args), footprint_of(job, config)
    dtype = str(config.dtype) if precision["dtype"] == "auto" else precision["dtype"]
    weight_size, is_on_cpu = 2 if "16" in dtype else 4, (device or args.device.type) == "cpu"
    trained_dtype = torch.bfloat16 if weight_size == 2 and footprint.peft_config is None else torch.float32
    trained = ((each.shape, trained_dtype) for each in footprint.model.parameters() if each.requires_grad)
    step = Step(
        args.per_device_train_batch_size * passes.sequences,
        _longest_row(job, config, summary),
        weight_size,
        2 if precision["bf16"] or precision["fp16"] else weight_size,
        measure_optimizer(args, trained, is_on_cpu),
        args.gradient_accumulation_steps > 1,
        needs_logits=args.label_smoothing_factor > 0,
        packed_bits=_packed_bits(config, job.model),
        has_frozen_pass=passes.has_reference or any(not each.saved.is_classifier for each in job.other_models.values()),
        copies_trained=passes.has_reference and bool(job.adapter or not job.model.use_peft),
        rollouts=passes.rollouts,
        is_on_cpu=is_on_cpu,
        offloads=getattr(args, "activation_offloading", False),
        patches=summary.pixels // _patch_values(config) if summary and summary.pixels else 0,
    )
    unshared = None
    if summary and summary.trees:
        unshared = step.rows * summary.most_branches, step.length
        step = replace(step, length=step.length if args.packing else max(step.length, *summary.row_tokens))
        if not may_share_prefixes(job):
            step = replace(step, rows=unshared[0], length=unshared[1])
    teachers = []
    for saved, _ in job.other_models.values():
        # A reward model scores all the completions at once.
        rows, bits = passes.rollouts if saved.is_classifier else step.rows, _packed_bits(saved.config)
        own = replace(step, rows=rows, packed_bits=NF4_BITS if saved.record and not bits else bits)
        other = StepMemory(Footprint.of_job(saved.config, None, args.trust_remote_code), own)
        held, busy = step.other_models + other.weights(), max(step.other_pass, other.activations.frozen_pass())
        step = replace(step, other_models=held, other_pass=busy)
        teachers += [] if saved.is_classifier else [other.footprint]
    runs_alone = job.has_pictures or step.offloads or args.neftune_noise_alpha is not None
    knows_lengths = summary and not (summary.is_sample or job.method.generates)
    return Way(
        footprint,
        step,
        summary.decoded_pixels * _PIXEL_BYTES * _picture_copies(job) if summary else 0,
        microbatches=1 if runs_alone else args.gradient_accumulation_steps,
        shortest_row=max(1, min(*summary.lengths, step.length)) if summary and knows_lengths else 1,
        teachers=tuple(teachers),
        unshared=unshared,
    )


def smallest_microbatches(job: Job) -> str:
    """The flags that keep a step's rows in the smallest microbatches, if they aren't in those already."""
    rows = job.args.per_device_train_batch_size
    in_step = rows * job.args.gradient_accumulation_steps
    least = next((each for each in range(job.method.least_rows, rows) if in_step % each == 0), None)
    return f"--per_device_train_batch_size {least} --gradient_accumulation_steps {in_step // least}" if least else ""


def _picture_copies(job: Job) -> int:
    """How many copies of a batch's pictures, decoded and not yet scaled, can exist at once."""
    workers = job.args.dataloader_num_workers
    # A trainer that generates doesn't collate, so a step's batches stay decoded, with those that are prefetched.
    waiting = job.args.gradient_accumulation_steps + 1 + 2 * workers if job.method.generates else 0
    return waiting + 2 * max(1, workers)  # a processor makes an array of each picture


def _patch_values(config: PreTrainedConfig) -> int:
    tower = config.vision_config
    return 3 * getattr(tower, "patch_size", 16) ** 2 * getattr(tower, "temporal_patch_size", 1)


def _longest_row(job: Job, config: PreTrainedConfig, summary: Summary | None) -> int:
    args, is_packed = job.args, getattr(job.args, "packing", False)
    longest = max(summary.lengths) if summary and not (summary.is_sample or is_packed) else None
    if job.method.generates and args.max_completion_length:
        return (max(summary.lengths) if summary else _USUAL_PROMPT) + args.max_completion_length
    if not (longest or is_packed) and "max_length" in job.left_to_data:  # few rows are as long as the model's context
        longest = max([*(summary.lengths if summary else ()), _USUAL_ROW])
    limits = [] if job.method.generates else [each for each in (longest, args.max_length) if each]
    return min(limits) if limits else config.get_text_config().max_position_embeddings


def choose_checkpointing(
    job: Job, framework: AccelerationFramework, config: PreTrainedConfig, summary: Summary | None
) -> str:
    """Turn checkpointing off if the step fits without it. Returns the choice and its reason."""
    args = job.args
    if MemoryEffect.WEIGHTS_ON_DISK in framework.memory_effects:
        args.activation_checkpointing = args.gradient_checkpointing = True
        return "on, as streaming needs it"
    if framework.provides(Capability.ACTIVATION_BUDGET):
        args.activation_checkpointing = args.gradient_checkpointing = False
        return "off, since the activation budget decides what is recomputed"
    if not (summary and (way := _as_configured(job, framework, config, summary))):
        return f"{'on' if args.activation_checkpointing else 'off'}, since this job's memory can't be computed"
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if args.device.type == "cpu" else 1
    free = min(gather_object([free_memory(args.device) // sharers]))  # so that all ranks choose alike
    without, least = (way.with_step(checkpointing=on).need(free) for on in (False, True))
    args.activation_checkpointing = args.gradient_checkpointing = without > free
    reason = f"without it the run needs {without / 1e9:.1f} GB (computed), and {free / 1e9:.1f} GB are free"
    is_short = without > free and (job.accel is None or least > free) and not _has_spare_gpus(args)
    if is_short and (budget := way.budget(free)) >= way.estimate.least and not budget_refusal(job, framework, config):
        framework.enable(Capability.ACTIVATION_BUDGET, activation_budget=format_size(budget), strict=False)
        args.activation_checkpointing = args.gradient_checkpointing = False
        return f"replaced by an activation budget: {reason}"
    if least > free and not _has_spare_gpus(args):
        reason += f". Even so it needs {least / 1e9:.1f} GB: `trainboost plan` shows what fits"
    return f"{'on' if without > free else 'off'}: {reason}"


def budget_refusal(job: Job, framework: AccelerationFramework, config: PreTrainedConfig) -> TrainboostError | None:
    """Why the job can't take an activation budget: its plugin is missing, or clashes with the job or other plugins."""
    try:
        trial = AccelerationFramework(framework.configuration())
        trial.enable(Capability.ACTIVATION_BUDGET)
        for plugin in trial.active_plugins.values():
            if Capability.ACTIVATION_BUDGET in plugin.provides:
                plugin.check_job(config, job.args, None)
    except TrainboostError as error:
        return error
    return None


def _budget_section(framework: AccelerationFramework | None) -> Mapping[str, Any]:
    plugins = framework.active_plugins.values() if framework else ()
    return next((each.configurations for each in plugins if Capability.ACTIVATION_BUDGET in each.provides), {})


def _stated_budget(framework: AccelerationFramework | None) -> int | None:
    size = _budget_section(framework).get("activation_budget", "auto")
    return None if size == "auto" else parse_size(size)


def check_budget(job: Job, framework: AccelerationFramework, config: PreTrainedConfig, summary: Summary | None) -> str:
    """Raise if the largest batch can't keep to the activation budget, and otherwise say what it will take.

    After this check only the first batch can be refused, so that a run is never stopped, unless the user set `strict`.
    """
    budget = _stated_budget(framework)
    if not (summary and budget and (way := _as_configured(job, framework, config, summary))):
        return ""
    if budget < (estimate := way.estimate).least:
        raise budget_error(budget, estimate.tokens, estimate.least)
    section, is_cpu = _budget_section(framework), job.args.device.type == "cpu"
    scratch = section.get("scratch_dir") or tempfile.gettempdir()
    room = shutil.disk_usage(scratch).free if is_cpu else free_memory(torch.device("cpu"))
    if (needed := estimate.offloaded(budget)) > room:
        place, cure = (scratch, "Set TMPDIR to a larger disk") if is_cpu else ("host memory", "Free some")
        raise ConfigurationError(
            f"Within an activation budget of {format_size(budget)}, the largest batch moves {format_size(needed)} to "
            f"{place}, where {format_size(room)} are free. {cure}, raise the budget, or use fewer or shorter rows."
        )
    framework.enable(Capability.ACTIVATION_BUDGET, strict=section.get("strict", "first_batch"))
    return (
        f"Activations stay within {format_size(budget)}. In the largest batch, {estimate.describe(budget)} (computed)."
    )


def choose_devices(
    job: Job, framework: AccelerationFramework | None, config: PreTrainedConfig, summary: Summary | None
) -> str:
    """Set `job.device_map`. With several GPUs for one process, give a line that says which are used."""
    args, given = job.args, job.args.model_init_kwargs or {}
    job.device_map = given.get("device_map", "auto" if args.device.type == "cuda" and args.world_size == 1 else None)
    if "device_map" in given or not _has_spare_gpus(args):
        return ""
    gpus, free = torch.cuda.device_count(), free_memory(args.device)
    if framework and MemoryEffect.WEIGHTS_ON_DISK in framework.memory_effects:
        job.device_map = {"": args.device}
        return f"A streamed model uses one of the {gpus} GPUs."
    way = _as_configured(job, framework, config, summary)
    need = way and way.with_step(checkpointing=bool(args.activation_checkpointing)).need(free)
    if need and need <= free:  # the parts of a split model take turns, so it is no faster
        job.device_map = {"": args.device}
        return f"The job fits on one of the {gpus} GPUs, and uses that one. Add --nproc {gpus} to train on all."
    reason = f"needs {need / 1e9:.1f} GB (computed)" if need else "may need more"
    return (
        f"The layers are split over {gpus} GPUs, which take turns: one has {free / 1e9:.1f} GB free, and the job "
        f"{reason}. `trainboost plan --nproc {gpus}` shows whether a faster layout fits."
    )


def _has_spare_gpus(args: TrainingArguments) -> bool:
    return args.device.type == "cuda" and args.world_size == 1 and torch.cuda.device_count() > 1


def _as_configured(
    job: Job, framework: AccelerationFramework | None, config: PreTrainedConfig, summary: Summary | None
) -> Way | None:
    """The job with these plugins and ranks, or None if its memory can't be computed."""
    args, effects = job.args, framework.memory_effects if framework else frozenset()
    try:
        way = describe_job(job, precision_of(job), config, summary)
    except Exception:  # the load itself reports any real problem
        return None
    spread, budget = "shards" if MemoryEffect.SHARDED_STATE in effects else "replicas", _stated_budget(framework)
    way = way.with_step(effects=effects, **{spread: args.world_size})
    return replace(way, is_budgeted=bool(budget), stated_budget=budget)


def _packed_bits(config: PreTrainedConfig, flags: ModelConfig | None = None) -> float | None:
    stated = quantization_of(config)
    method = stated.get("quant_method")
    if method == "compressed-tensors":
        groups: Any = stated.get("config_groups") or {"": {}}
        grid = next(iter(groups.values())).get("weights") or {}
        stated = {"bits": grid.get("num_bits", 8), "group_size": grid.get("group_size") or -1}
    if method in ("gptq", "awq", "compressed-tensors"):
        group = stated.get("group_size", 128)
        return stated.get("bits", 4) + (32 / group if group > 0 else 0)
    if method in ("gguf", "mxfp4", "fp8"):
        return {"gguf": stated.get("bits"), "mxfp4": 4.25, "fp8": 8.25}[method]
    if (flags and flags.load_in_4bit) or stated.get("load_in_4bit"):
        return NF4_BITS
    return 8 if (flags and flags.load_in_8bit) or stated.get("load_in_8bit") else None
