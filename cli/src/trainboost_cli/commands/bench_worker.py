"""One timed run of `trainboost bench`. Takes the file for its result, then the job's flags."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from trainboost_cli import machine
from trainboost_cli.commands.bench import bench_parser, split_settings
from trainboost_cli.failures import guarded
from trainboost_cli.job.arguments import LEAVE_NO_TRACE, make_job, read_values
from trainboost_cli.job.flags import read_flags
from trainboost_cli.job.loading import for_one_process
from trainboost_cli.job.precision import bfloat16_products, without_emulation
from trainboost_cli.run.building import build_trainer
from trainboost_cli.run.meter import Meter
from trainboost_kit.contracts.head import Model
from trainboost_kit.kernels import cpu
from trainboost_kit.kernels.tensors import matmul
from trainboost_kit.models.structure import experts_per_token


def run(argv: list[str]) -> int:
    result = Path(argv[0])
    settings, trl_flags = read_flags(bench_parser(), argv[1:])
    race = split_settings(settings)
    steps = race["untimed"] + race["steps"]
    job = make_job(
        for_one_process(read_values(settings, trl_flags)),
        **LEAVE_NO_TRACE,
        max_steps=steps,
        output_dir=str(result.parent),
    )
    job.allocator = job.allocator or "keep"  # for stock too, or the race would measure page faults
    length = _fix_completion_length(job.args) if job.method.generates else None
    trainer, framework = build_trainer(job)
    meter = Meter(trainer, job.method)
    with without_emulation(job, framework):
        loss = trainer.train().training_loss
    work, device = meter.total(race["untimed"]), job.args.device
    per_token, per_label = needed_flops(trainer.model) if job.method.is_supervised else (0, 0)
    dtype = torch.bfloat16 if job.args.bf16 else torch.float16 if job.args.fp16 else trainer.model.dtype
    products = bfloat16_products(job, framework)
    facts = {
        **work._asdict(),
        "steps": race["steps"],
        "completion_length": length,
        "repeats_pictures": job.has_pictures and device.type == "cpu" and trainer.state.epoch > 1,
        "precision": str(dtype).removeprefix("torch.") + (f" ({products})" if products else ""),
        "loss": loss,
        "flops": per_token * work.tokens + per_label * work.labels,
        "peak_bytes": machine.peak_memory(device),
        "ceiling_flops": _ceiling(device, dtype, products),
        "machine": machine.describe(device),
        "is_stock": framework is None,
        "report": framework.report().to_dict() if framework else {},
    }
    result.write_text(json.dumps(facts))
    return 0


def _fix_completion_length(args: TrainingArguments) -> int | None:
    """Contenders sample different completions, so only at one length do they all have the same work to do."""
    options = {"min_new_tokens": args.max_completion_length, **(args.generation_kwargs or {})}
    if args.use_vllm:  # which has other names for its options
        return None
    args.generation_kwargs = options
    return args.max_completion_length if options["min_new_tokens"] == args.max_completion_length else None


def needed_flops(model: Model) -> tuple[float, float]:
    """The weight products of one real token, and of one label: two for a frozen matrix, three for a trained one."""
    head = model.get_output_embeddings()
    head_modules = set(head.modules())
    routed = experts_per_token(model.config)

    def cost(size: float, weight: Any) -> float:
        return 2 * size * (3 if weight.requires_grad else 2)

    # An adapter on experts holds a part for each, and a token meets only those that it is routed to.
    shares: dict[Any, float] = {}
    for module in model.modules():
        if hasattr(module, "lora_A") and routed and getattr(module, "num_experts", 1) > 1:
            shares |= dict.fromkeys((*module.lora_A.values(), *module.lora_B.values()), routed / module.num_experts)
    per_token = 0.0
    for module in model.modules():
        if module in head_modules or isinstance(module, torch.nn.Embedding | torch.nn.ParameterList):
            continue
        if isinstance(module, torch.nn.Linear):  # a quantised one's parameters have other shapes
            per_token += cost(module.in_features * module.out_features * shares.get(module, 1), module.weight)
            continue
        for name, _ in module.named_parameters(recurse=False):
            weight = getattr(module, name)  # quantised experts show their dense shape here
            if weight.ndim == 2 and not name.endswith("bias"):
                per_token += cost(weight.numel(), weight)
            elif weight.ndim == 3 and routed:
                per_token += cost(weight.shape[1:].numel() * routed, weight)
    return per_token, cost(head.weight.numel(), head.weight)


def _ceiling(device: torch.device, dtype: torch.dtype, method: str | None) -> float:
    """The best rate of square matrix products in any library, in FLOP/s. `method` is a CPU's for bfloat16."""
    sizes, products = (4096, 8192), [cpu.LIBRARIES["blas"]]
    if device.type == "cpu":
        sizes, dtype = (512, 1024), dtype if method in ("native", "int16") else torch.float32
        products = [matmul] if method == "int16" else [*products, cpu.LIBRARIES[cpu.product_library()]]
    best = 0.0
    for size in sizes:
        left, right = torch.randn(2, size, size, device=device, dtype=dtype)
        for product in products * 5:
            machine.synchronize(device)
            start = time.perf_counter()
            for _ in range(4):
                product(left, right)
            machine.synchronize(device)
            best = max(best, 4 * 2 * size**3 / (time.perf_counter() - start))
    return best


if __name__ == "__main__":
    sys.exit(guarded("bench", "__main__:run", sys.argv[1:]))
