"""The default precision on a CPU. Without bfloat16 instructions, it depends on the job's plugins and model."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import PreTrainedConfig

from trainboost import AccelerationFramework
from trainboost_cli.job.arguments import Job, cpu_precision
from trainboost_cli.machine import default_dtype
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.kernels import cpu
from trainboost_kit.kernels.chooser import is_allowed
from trainboost_kit.models.adapters import changes_embeddings_or_head, rewrites_base
from trainboost_kit.models.files import is_dequantizable, quantization_of
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.emulation import avoid_emulation

_LEAST_WIDTH = 256  # a narrower model's products are too small a part of its step

PRODUCTS = {
    "native": "on bfloat16 instructions",
    "int16": "as 16-bit integers",
    "float32": "widened to float32",
    "emulated": "by torch's slow emulation",
}
"""Each way to multiply bfloat16, in words."""


def settle_precision(job: Job, framework: AccelerationFramework | None, config: PreTrainedConfig) -> None:
    """Give a job on a CPU its default. Call it on all ranks: if their machines differ, the widest choice wins."""
    chosen = choose_precision(job, job.asked_precision, framework, config)
    if job.args.world_size > 1:
        chosen = max(gather_object([chosen]), key=lambda each: (not each["bf16"], each["dtype"] == "float32"))
    job.model.dtype = chosen["dtype"]
    if chosen["bf16"] != job.args.bf16:
        job.args.bf16, job.args.mixed_precision = chosen["bf16"], "bf16" if chosen["bf16"] else "no"


def choose_precision(
    job: Job, asked: Mapping[str, Any], framework: AccelerationFramework | None, config: PreTrainedConfig
) -> dict[str, Any]:
    """The weights' dtype and the autocast flags on this CPU, where the flags in `asked` leave them open."""
    stock, narrow = (cpu_precision(asked, each) for each in (default_dtype("cpu", in_torch=True), "bfloat16"))
    if stock == narrow or not _suits_int16(job, framework, config) or default_dtype("cpu") != "bfloat16":
        return stock
    if not asked["dtype"] and (_needs_float32_weights(job) or _would_save_rounded_embeddings(job, config)):
        return narrow | {"dtype": "float32"}
    return narrow


def _suits_int16(job: Job, framework: AccelerationFramework | None, config: PreTrainedConfig) -> bool:
    """Whether all its products would reach the kit, and are large enough to gain. torch's own are many times slower."""
    if not (framework and framework.provides(Capability.CPU_BFLOAT16) and is_allowed("native")):
        return False
    is_decoded = framework.provides(Capability.QUANTIZED_WEIGHTS) or is_dequantizable(config)
    has_other_layers = job.model.load_in_8bit or (quantization_of(config) and not is_decoded)
    has_own_dtype = {"dtype", "torch_dtype"} & {*(job.args.model_init_kwargs or ())}
    if has_other_layers or has_own_dtype or job.args.torch_compile or job.args.fsdp or job.args.deepspeed:
        return False
    return (getattr(config.get_text_config(), "hidden_size", None) or 0) >= _LEAST_WIDTH


def _needs_float32_weights(job: Job) -> bool:
    """PEFT trains whole modules and biases in the base's dtype. And a base must round as its adapter's did."""
    adapter, record = job.peft_config(), job.adapter and job.adapter.record
    trains_base = getattr(adapter, "modules_to_save", None) or getattr(adapter, "bias", "none") != "none"
    may_train_head = getattr(job.args, "chat_template_path", None)  # TRL does, if the template brings new tokens
    return bool(trains_base or may_train_head or rewrites_base(adapter) or (record and record.dtype != "bfloat16"))


def _would_save_rounded_embeddings(job: Job, config: PreTrainedConfig) -> bool:
    """PEFT saves resized or adapted embeddings whole, and that copy replaces the checkpoint's in a merge."""
    if config.dtype == torch.bfloat16 or (job.adapter and job.adapter.record):
        return False
    adapter = job.peft_config()
    return bool(adapter and (job.add_tokens or changes_embeddings_or_head(adapter)))


def precision_of(job: Job) -> dict[str, Any]:
    return {"dtype": job.model.dtype, "bf16": job.args.bf16, "fp16": job.args.fp16}


def describe_precision(precision: Mapping[str, Any]) -> str:
    autocast = next((f" under {flag} autocast" for flag in ("bf16", "fp16") if precision[flag]), "")
    return f"{precision['dtype']}{autocast}"


def bfloat16_products(job: Job, framework: AccelerationFramework | None) -> str | None:
    """Which of `PRODUCTS` the job uses, if it multiplies bfloat16 on a CPU."""
    if not (job.args.use_cpu and (job.args.bf16 or job.model.dtype == "bfloat16")):
        return None
    if framework and framework.provides(Capability.CPU_BFLOAT16):
        return cpu.bfloat16_method()
    return "native" if cpu.has_bfloat16() else "emulated"


def keeping_adapters_wide(job: Job, framework: AccelerationFramework | None) -> AbstractContextManager[None]:
    """Wraps the trainer's constructor. Under `bf16`, TRL rounds a 4-bit base's adapter, which loses small updates."""
    return replacing(job.args, "bf16", False) if bfloat16_products(job, framework) == "int16" else nullcontext()


def without_emulation(job: Job, framework: AccelerationFramework | None) -> AbstractContextManager[None]:
    """A plugin takes the products inside a model's call. This adds those of a trainer's own loss."""
    return avoid_emulation() if bfloat16_products(job, framework) in ("int16", "float32") else nullcontext()
