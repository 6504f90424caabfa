"""Turns a job into the step that it takes, and says whether a step fits in a device's memory."""

import os
from dataclasses import replace
from typing import Any

from accelerate.utils import gather_object
from trl import get_peft_config

from trainboost import AccelerationFramework
from trainboost.memory import free_memory
from trainboost.model_files import quantization_of
from trainboost_cli.footprint import Footprint, Step
from trainboost_cli.job import Job
from trainboost_cli.summary import Summary

NF4_BITS = 4.5
CHECKPOINTING_KEYS = [f"{kind}_checkpointing{more}" for more in ("", "_kwargs") for kind in ("activation", "gradient")]
"""Whoever sets one has chosen."""

# Beside tensors, a process holds its libraries or its GPU context, and its allocator leaves gaps.
_OVERHEAD = 1 << 30
_SLACK = {"cpu": 1.25, "gpu": 1.1}


def needed_memory(peak: int, device: str) -> int:
    return int(peak * _SLACK[device]) + _OVERHEAD


def room_for_tensors(memory: int) -> int:
    return memory - _OVERHEAD


def describe_step(job: Job, precision: dict[str, Any], config: Any, summary: Summary | None) -> Step:
    """The largest that the job may take: every row as long as the longest."""
    args = job.args
    longest = max(summary.lengths) if summary and not (summary.is_sample or args.packing) else None
    limits = [each for each in (longest, args.max_length) if each]
    dtype = str(config.dtype) if precision["dtype"] == "auto" else precision["dtype"]
    weight_size = 2 if "16" in dtype else 4
    return Step(
        args.per_device_train_batch_size,
        min(limits) if limits else config.get_text_config().max_position_embeddings,
        weight_size,
        2 if precision["bf16"] or precision["fp16"] else weight_size,
        getattr(args.optim, "value", args.optim),
        args.gradient_accumulation_steps > 1,
        is_fused=not args.torch_compile,
        needs_logits=args.label_smoothing_factor > 0,
        packed_bits=_packed_bits(job, config),
    )


def choose_checkpointing(job: Job, framework: AccelerationFramework, config: Any, summary: Summary | None) -> str:
    """Switch it off if the step fits without it, and give the reason."""
    args, active = job.args, framework.active_plugins.keys()
    if "StreamingPlugin" in active:
        return "on, as streaming needs it"
    try:
        footprint = Footprint(config, get_peft_config(job.model), args.trust_remote_code)
        step = describe_step(job, {"dtype": job.model.dtype, "bf16": args.bf16, "fp16": args.fp16}, config, summary)
    except Exception:  # the load says what is wrong, if anything is
        summary = None
    if summary is None:
        return "on, since this job's memory can't be computed"
    kernels = {"FusedOpsPlugin", "PaddingFreePlugin", *["MoePlugin"] * _has_experts(config)}
    spread = {"shards" if "FsdpPlugin" in active else "replicas": args.world_size}
    step = replace(step, is_fused=step.is_fused and kernels <= active, **spread)
    device = "cpu" if args.device.type == "cpu" else "gpu"
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if device == "cpu" else 1
    free = min(gather_object([free_memory(args.device) // sharers]))  # so that all ranks choose alike
    without, least = (needed_memory(footprint.peak(replace(step, checkpointing=on)), device) for on in (False, True))
    args.activation_checkpointing = args.gradient_checkpointing = without > free
    reason = f"without it the run needs {without / 1e9:.1f} GB (computed), and {free / 1e9:.1f} GB are free"
    warning = f". Even so it needs {least / 1e9:.1f} GB: `trainboost plan` shows what fits" * (least > free)
    return f"{'on' if without > free else 'off'}: {reason}{warning}"


def _has_experts(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "num_experts_per_tok", None))


def _packed_bits(job: Job, config: Any) -> float | None:
    stated = quantization_of(config)
    if stated.get("quant_method") == "gptq":
        group = stated.get("group_size", 128)
        return stated["bits"] + (32 / group if group > 0 else 0)
    if job.model.load_in_4bit or stated.get("load_in_4bit"):
        return NF4_BITS
    return 8 if job.model.load_in_8bit or stated.get("load_in_8bit") else None
