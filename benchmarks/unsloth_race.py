"""The reference job against Unsloth, which runs on the versions of transformers and TRL that it pins."""

import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from running import OUTPUT, trainboost

_STEPS = 5
_JOB = OUTPUT / "unsloth-job.json"


def race_unsloth(folder: Path, rounds: int = 3) -> None:
    flags = ["--config", "benchmarks/reference.yaml", "--data", str(folder / "instructions.jsonl")]
    _JOB.write_text(json.dumps(_describe(flags)))
    runs: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for number in range(rounds):
        ours = "--also=ours=--activation_checkpointing false --allocator keep"  # Unsloth tunes it too
        race = json.loads(trainboost("bench", *flags, "--steps", _STEPS, "--rounds", 1, "--json", ours, "--only"))
        runs["trainboost"].append(race["contenders"]["ours"])
        for batches in ("padding-free",) if number else ("padding-free", "padded"):  # the second is far behind
            runs[f"unsloth-{batches}"].append(_run_unsloth(batches))
    print(race["machine"])
    for name, each in runs.items():
        speeds, first = [run["tokens_per_second"] for run in each], each[0]
        print(
            f"{name}, in {first['precision']}: "
            f"{statistics.median(speeds):.0f} ({min(speeds):.0f}-{max(speeds):.0f}) tokens/s on "
            f"{first['tokens']} tokens, {first['peak_bytes'] / 1e9:.2f} GB, loss {first['loss']:.4f}"
        )
    medians = {name: statistics.median(run["tokens_per_second"] for run in each) for name, each in runs.items()}
    print(f"trainboost against the faster Unsloth: {medians.pop('trainboost') / max(medians.values()):.2f}x")


def _describe(flags: list[str]) -> dict[str, Any]:
    """With the rows as TRL prepares them here, so that both sides train on the same tokens."""
    from trainboost_cli.commands.bench import bench_parser
    from trainboost_cli.job.arguments import LEAVE_NO_TRACE, make_job, read_values
    from trainboost_cli.job.flags import read_flags
    from trainboost_cli.run.building import build_trainer

    values = read_values(*read_flags(bench_parser(), [*flags, "--accel", "none"]))
    job = make_job(values, **LEAVE_NO_TRACE, output_dir=str(OUTPUT / "unsloth"))
    trainer, args = build_trainer(job)[0], job.args
    lora = trainer.model.peft_config["default"]
    targets = sorted({name.rpartition(".")[2] for name in lora.target_modules})
    training = ("seed", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "optim")
    return {
        "dtype": job.model.dtype,  # the fastest in torch's own products
        "model": job.model.model_name_or_path,
        "lora": {"r": lora.r, "lora_alpha": lora.lora_alpha, "target_modules": targets, "random_state": args.seed},
        "training": {name: getattr(args, name) for name in training} | {"data_seed": args.seed},
        "batch": args.per_device_train_batch_size,
        "max_length": args.max_length,
        "steps": _STEPS,
        "rows": trainer.train_dataset.select_columns(["input_ids", "labels"]).to_list(),
    }


def _run_unsloth(batches: str) -> dict[str, Any]:
    variables = {
        "PYTHONPATH": str(Path(sys.prefix, "oracles", "unsloth")),
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "UNSLOTH_COMPILE_LOCATION": str(OUTPUT / "unsloth-compiled"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "benchmarks/unsloth_worker.py", str(_JOB), batches]
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True)
    result = json.loads(done.stdout.splitlines()[-1])
    return result | {"tokens_per_second": result["tokens"] / result["seconds"]}
