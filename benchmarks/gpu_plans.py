"""What `trainboost plan` computes for a GPU, against what the same job takes there. Weights and tokens are random.

python benchmarks/gpu_plans.py [JOB ...]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

_EXPERTS = "--lora_target_modules q_proj k_proj v_proj o_proj --lora_target_parameters gate_up_proj down_proj"

# One of gpu-check's models, the rows in a batch, their greatest length, and flags over those of the reference job.
JOBS = {
    "0.6B": ("LoRA 0.6B", 4, 1024, ""),
    "0.6B-full": ("LoRA 0.6B", 2, 1024, "--use_peft false"),
    "1B": ("LoRA 1B", 2, 2048, ""),
    "1B-checkpointed": ("LoRA 1B", 4, 2048, "--activation_checkpointing true"),
    "1B-4bit": ("LoRA 1B", 2, 2048, "--load_in_4bit"),
    "1B-experts": ("MoE 1B", 2, 1024, _EXPERTS),
    "8B": ("LoRA 8B", 2, 2048, ""),
}
_STEPS, _FULL_STEP = 8, 5
_LIMITS = 1.3, 1.2, 1.15, 1.1, 1.05, 1.02


def measure(name: str, folder: Path) -> str:
    from transformers import PrinterCallback

    from trainboost_cli.job.arguments import LEAVE_NO_TRACE, make_job, read_values
    from trainboost_cli.job.flags import job_parser, read_flags
    from trainboost_cli.job.loading import gather_inputs
    from trainboost_cli.job.precision import precision_of
    from trainboost_cli.memory.fitting import describe_job
    from trainboost_cli.run.building import build_trainer

    values = read_values(*read_flags(job_parser("train", ""), _flags(name, folder)))
    job = make_job(values, **LEAVE_NO_TRACE, max_steps=_STEPS, output_dir=str(folder / "run"))
    inputs = gather_inputs(job)
    way = describe_job(job, precision_of(job), inputs.config, None)
    computed = way.with_step(checkpointing=job.args.activation_checkpointing).peak(memory=0)
    trainer, _ = build_trainer(job, inputs=inputs)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    figures = computed, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), _outside_the_allocator()

    least, total = None, torch.cuda.mem_get_info()[1]
    for limit in _LIMITS:  # an allocator that is short of memory gives up its cache, so `reserved` overstates the need
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(limit * computed / total)
        try:
            trainer.train()
        except torch.OutOfMemoryError:
            break
        least = limit
    text = "computed {:.2f} GB, allocated {:.2f}, reserved {:.2f}, outside the allocator {:.2f}"
    return f"{name}: {text.format(*(each / 1e9 for each in figures))}; the least limit that ran: {least} x computed"


def _flags(name: str, folder: Path) -> list[str]:
    """Rows are of uneven length, which fragments memory. One late batch is as large as the plan's."""
    from trainboost_devtools.gpu_check.plan import CheckSettings
    from trainboost_devtools.gpu_check.workloads import Workload

    (model, rows, longest, flags), draw = JOBS[name], random.Random(0)
    workload = Workload(CheckSettings((), "cuda", False, rows, longest, str(folder), None), model)
    steps = [step for step in range(_STEPS) for _ in range(rows)]
    lengths = [longest if step == _FULL_STEP else draw.randint(longest // 4, longest) for step in steps]
    lines = [json.dumps({"input_ids": draw.choices(range(2, 40_000), k=length)}) for length in lengths]
    (folder / "rows.jsonl").write_text("\n".join(lines))
    files = ["--config", "benchmarks/reference.yaml", "--model", workload.checkpoint(), "--data", folder / "rows.jsonl"]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    shape = f"--per_device_train_batch_size {rows} --max_length {longest} --train_sampling_strategy sequential"
    return [*map(str, files), *f"{shape} --activation_checkpointing false {flags}".split()]


def _outside_the_allocator() -> float:
    """The context, the kernels' code and the libraries' own buffers."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return float(used.get(str(os.getpid()), "nan")) * 2**20 - torch.cuda.memory_reserved()


if __name__ == "__main__":
    if len(sys.argv) == 2:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(sys.argv[1], Path(scratch)))
    else:
        for each in sys.argv[1:] or JOBS:  # each in a fresh process
            subprocess.run([sys.executable, __file__, each], check=True)
