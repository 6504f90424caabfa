"""A job's speed with the buffer pool, as in any script, against a malloc that is tuned to keep all freed memory."""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from running import python
from trainboost_kit.host.buffers import POOL_VARIABLE

_JOBS = {
    "reference": "",
    "full": "--use_peft false",
    "large-batch": "--per_device_train_batch_size 16",
    "nf4": "--load_in_4bit",
    "checkpointing": "--activation_checkpointing true",
    "budget": "--activation_budget 200MiB",
    "streaming": "--memory_budget 700MiB",
}
_ARMS = {"script": ("1", "system"), "tuned malloc": ("0", "keep")}


def _run(flags: list[str], pool: str, allocator: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, {POOL_VARIABLE: pool}):
        result = Path(folder) / "result.json"
        python("-m", "trainboost_cli.commands.bench_worker", result, *flags, "--allocator", allocator)
        return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to each job, which needs --data.")
    parser.add_argument("--jobs", nargs="+", choices=_JOBS, default=["full"])
    parser.add_argument("--rounds", type=int, default=1)
    options, common = parser.parse_known_args()
    lines = []
    for job in options.jobs:
        flags = ["--config", "benchmarks/reference.yaml", *_JOBS[job].split(), *common]
        rounds = [[_run(flags, *arm) for arm in _ARMS.values()] for _ in range(options.rounds)]
        ratio = statistics.median(tuned["seconds"] / script["seconds"] for script, tuned in rounds)
        script, tuned = (each["peak_bytes"] / 1e9 for each in rounds[0])
        lines.append(f"{job}: {ratio:.2f} of the tuned malloc's speed, in {script:.2f} GB against {tuned:.2f}")
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
