"""Each layout on two ranks, against one process. Every rank has one thread, and the same batch size."""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

_SMALL = "--activation_checkpointing false --max_steps 5"
_FULL = f"{_SMALL} --max_steps 3 --use_peft false"
_LARGE = f"{_SMALL} --max_steps 3 --max_length 256 --per_device_train_batch_size 2"
_EXPERTS = "--lora_target_modules q_proj k_proj v_proj o_proj --lora_target_parameters gate_up_proj down_proj"

# The flags, the rounds, the file for one process, and the files for two ranks.
JOBS = {
    "SmolLM2-135M, LoRA": (_SMALL, 3, "multipack", ["ddp"]),
    "SmolLM2-135M, full": (_FULL, 1, "default", ["fsdp", "pipeline-parallel"]),
    "SmolLM2-1.7B, LoRA": (f"{_LARGE} --model HuggingFaceTB/SmolLM2-1.7B-Instruct", 1, "default", ["tensor-parallel"]),
    "Granite MoE, expert LoRA": (
        f"{_LARGE} {_EXPERTS} --model ibm-granite/granite-3.1-1b-a400m-instruct",
        1,
        "moe",
        ["expert-parallel"],
    ),
}


class Figures(NamedTuple):
    tokens_per_second: float
    held_bytes: int
    """Weights and optimizer state."""
    peak_bytes: int


def race_layouts(folder: Path) -> None:
    import trainboost_cli.job.loading  # noqa: F401  (once, and not in every rank)
    from trainboost_devtools.ranks import on_ranks

    for job, (flags, rounds, alone, layouts) in JOBS.items():
        runs: dict[str, list[Figures]] = {config: [] for config in (alone, *layouts)}
        for number in range(rounds):
            for config in reversed(runs) if number % 2 else runs:
                argv = [*flags.split(), "--data", str(folder / "instructions.jsonl"), f"--accel=configs/{config}.yaml"]
                ranks = on_ranks(1 if config == alone else 2, partial(_train, argv), timeout=1800)
                runs[config].append(Figures(*map(max, zip(*ranks, strict=True))))
        for config, found in runs.items():
            shares = [
                ours.tokens_per_second / one.tokens_per_second / 2 for ours, one in zip(found, runs[alone], strict=True)
            ]
            efficiency = "" if config == alone else f", efficiency {' '.join(f'{share:.0%}' for share in shares)}"
            speed, (_, held, peak) = statistics.median(each.tokens_per_second for each in found), found[0]
            print(
                f"{job}, {config}.yaml: {speed:.1f} tokens/s{efficiency}; the fullest rank holds {held / 1e9:.3f} GB "
                f"({held / runs[alone][0].held_bytes:.3f} of one process), and peaks at {peak / 1e9:.2f} GB",
                flush=True,
            )


def _train(argv: list[str]) -> Figures:
    from transformers import PrinterCallback

    from trainboost_cli import machine
    from trainboost_cli.job.arguments import LEAVE_NO_TRACE, make_job, read_values
    from trainboost_cli.job.flags import job_parser, read_flags
    from trainboost_cli.run.building import build_trainer
    from trainboost_cli.run.meter import Meter
    from trainboost_distributed.shard_specs import local

    values = read_values(*read_flags(job_parser("train", ""), ["--config", "benchmarks/reference.yaml", *argv]))
    with tempfile.TemporaryDirectory() as output:
        job = make_job(values, **LEAVE_NO_TRACE, output_dir=output)
        trainer, _ = build_trainer(job)
        trainer.remove_callback(PrinterCallback)
        meter = Meter(trainer, job.method)
        trainer.train()
    state = [tensor for each in trainer.optimizer.state.values() for tensor in each.values()]
    held = sum(local(tensor).nbytes for tensor in (*trainer.model.parameters(), *state))
    work = meter.total()
    return Figures(work.tokens / work.seconds, held, machine.peak_memory(trainer.args.device))
