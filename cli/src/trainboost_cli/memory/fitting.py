"""Turns a job into the step that it takes, and says whether a step fits in a device's memory."""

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
from trainboost_cli.job.sizes import footprint_of
from trainboost_cli.report.summary import Summary
from trainboost_kit.contracts.capabilities import Capability, MemoryEffect
from trainboost_kit.host.memory import MIB, SLACK, format_size, free_memory, parse_size
from trainboost_kit.models.activations import Estimate
from trainboost_kit.models.files import quantization_of
from trainboost_kit.models.footprint import Footprint, Step

NF4_BITS = 4.5
_USUAL_PROMPT, _USUAL_ROW = 512, 1024  # tokens, for rows that haven't been read
_PIXEL_BYTES = 8  # Pillow holds four, and a processor makes an array of each picture
CHECKPOINTING_KEYS = (
    "activation_checkpointing",
    "activation_checkpointing_kwargs",
    "gradient_checkpointing",
    "gradient_checkpointing_kwargs",
)
"""An explicit setting of any of these wins over the automatic choice."""

# Beside tensors, a process holds its libraries or its GPU context, and its allocator leaves gaps.
_OVERHEAD = 1 << 30


def needed_memory(peak: int, device: str, is_streamed: bool = False) -> int:
    """A streamed step's peak is an upper bound already."""
    return int(peak * (1 if is_streamed else SLACK[device])) + _OVERHEAD


def room_for_tensors(memory: int) -> int:
    return memory - _OVERHEAD


def room_for_activations(footprint: Footprint, step: Step, memory: int) -> int:
    """The largest budget with which the step needs no more than `memory`, in whole MiB."""
    beside = footprint.peak(step, memory) - memory
    return (int(room_for_tensors(memory) / SLACK["cpu" if step.is_on_cpu else "gpu"]) - beside) // MIB * MIB


def describe_step(
    job: Job, precision: dict[str, Any], config: PreTrainedConfig, summary: Summary | None, device: str | None = None
) -> Step:
    """The job's largest possible step, in which every row is as long as the longest."""
    args, passes = job.args, job.method.passes(job.args)
    dtype = str(config.dtype) if precision["dtype"] == "auto" else precision["dtype"]
    weight_size = 2 if "16" in dtype else 4
    step = Step(
        args.per_device_train_batch_size * passes.sequences,
        _longest_row(job, config, summary),
        weight_size,
        2 if precision["bf16"] or precision["fp16"] else weight_size,
        getattr(args.optim, "value", args.optim),
        args.gradient_accumulation_steps > 1,
        needs_logits=args.label_smoothing_factor > 0,
        packed_bits=_packed_bits(config, job.model),
        has_frozen_pass=passes.has_reference or any(not each.saved.is_classifier for each in job.other_models.values()),
        copies_trained=passes.has_reference and bool(job.adapter or not job.model.use_peft),
        rollouts=passes.rollouts,
        is_on_cpu=(device or args.device.type) == "cpu",
        offloads=getattr(args, "activation_offloading", False),
        patches=summary.pixels // _patch_values(config) if summary and summary.pixels else 0,
    )
    if summary and step.is_on_cpu:  # a batch's pictures are decoded whole before they are scaled, between passes
        step = replace(step, other_pass=max(step.rows, step.rollouts) * summary.decoded_pixels * _PIXEL_BYTES)
    for saved, _ in job.other_models.values():
        footprint = Footprint.of_job(saved.config, None, args.trust_remote_code)
        # A reward model scores all the completions at once.
        rows, bits = passes.rollouts if saved.is_classifier else step.rows, _packed_bits(saved.config)
        own = replace(step, rows=rows, packed_bits=NF4_BITS if saved.record and not bits else bits)
        held, busy = footprint.weight_bytes(own), footprint.frozen_pass(own)
        step = replace(step, other_models=step.other_models + held, other_pass=max(step.other_pass, busy))
    return step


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
    needs = _memory_needs(job, framework, config, summary) if summary else None
    if framework.provides(Capability.ACTIVATION_BUDGET):
        args.activation_checkpointing = args.gradient_checkpointing = False
        return "off, since the activation budget decides what is recomputed"
    if needs is None:
        return f"{'on' if args.activation_checkpointing else 'off'}, since this job's memory can't be computed"
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if args.device.type == "cpu" else 1
    free = min(gather_object([free_memory(args.device) // sharers]))  # so that all ranks choose alike
    without, least = needs
    args.activation_checkpointing = args.gradient_checkpointing = without > free
    reason = f"without it the run needs {without / 1e9:.1f} GB (computed), and {free / 1e9:.1f} GB are free"
    if without > free and (job.accel is None or least > free) and not _has_spare_gpus(args):
        footprint, step = _estimated(job, framework, config, summary)
        budget = room_for_activations(footprint, step, free)
        if budget >= Estimate(footprint, step).least and can_take_a_budget(job, framework, config):
            framework.enable(Capability.ACTIVATION_BUDGET, activation_budget=format_size(budget), strict=False)
            args.activation_checkpointing = args.gradient_checkpointing = False
            return f"replaced by an activation budget: {reason}"
    if least > free and not _has_spare_gpus(args):
        reason += f". Even so it needs {least / 1e9:.1f} GB: `trainboost plan` shows what fits"
    return f"{'on' if without > free else 'off'}: {reason}"


def can_take_a_budget(job: Job, framework: AccelerationFramework, config: PreTrainedConfig) -> bool:
    """Whether a plugin for that is installed, and works with the job's others."""
    try:
        trial = AccelerationFramework(framework.configuration())
        trial.enable(Capability.ACTIVATION_BUDGET)
        for plugin in trial.active_plugins.values():
            if Capability.ACTIVATION_BUDGET in plugin.provides:
                plugin.check_job(config, job.args, None)
    except TrainboostError:
        return False
    return True


def stated_budget(framework: AccelerationFramework) -> int | None:
    """Unless it is `auto`."""
    size = _budget_section(framework).get("activation_budget", "auto")
    return None if size == "auto" else parse_size(size)


def _budget_section(framework: AccelerationFramework) -> Mapping[str, Any]:
    plugins = framework.active_plugins.values()
    return next((each.configurations for each in plugins if Capability.ACTIVATION_BUDGET in each.provides), {})


def check_budget(job: Job, framework: AccelerationFramework, config: PreTrainedConfig, summary: Summary | None) -> str:
    """Raise if the largest batch can't keep to the activation budget, and otherwise say what it will take.

    A budget that passes then refuses no batch but the first, unless the user has said how strict it is.
    """
    if not (summary and (budget := stated_budget(framework)) and _memory_needs(job, framework, config, summary)):
        return ""
    estimate = Estimate(*_estimated(job, framework, config, summary))
    estimate.check(budget)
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
    needs = _memory_needs(job, framework, config, summary)
    need = needs and needs[bool(args.activation_checkpointing)]
    if needs and framework and (budget := stated_budget(framework)):
        footprint, step = _estimated(job, framework, config, summary)
        need = needed_memory(footprint.peak(step, Estimate(footprint, step).peak(budget)), "gpu")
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


def _memory_needs(
    job: Job, framework: AccelerationFramework | None, config: PreTrainedConfig, summary: Summary | None
) -> tuple[int, int] | None:
    """The bytes that one device needs, without checkpointing and with it."""
    try:
        footprint, step = _estimated(job, framework, config, summary)
    except Exception:  # the load itself reports any real problem
        return None
    device = "cpu" if step.is_on_cpu else "gpu"
    without, least = (needed_memory(footprint.peak(replace(step, checkpointing=on)), device) for on in (False, True))
    return without, least


def _estimated(
    job: Job, framework: AccelerationFramework | None, config: PreTrainedConfig, summary: Summary | None
) -> tuple[Footprint, Step]:
    args, effects = job.args, framework.memory_effects if framework else frozenset()
    footprint = footprint_of(job, config)
    step = describe_step(job, {"dtype": job.model.dtype, "bf16": args.bf16, "fp16": args.fp16}, config, summary)
    spread: Any = {"shards" if MemoryEffect.SHARDED_STATE in effects else "replicas": args.world_size}
    return footprint, replace(step, effects=effects, **spread)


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
