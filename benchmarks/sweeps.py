"""Races `trainboost sweep` of 8 settings against 8 runs of `trainboost train`."""

import json
import shutil
import sys
import time
from itertools import product
from pathlib import Path

from running import MODEL, OUTPUT, trainboost

_SETTINGS = {"learning_rate": (3e-5, 1e-4, 3e-4, 1e-3), "lora_alpha": (8, 32)}
_JOB = f"--model {MODEL} --use_peft --lora_r 16 --lora_target_modules all-linear --num_train_epochs 1"
_JOB += " --per_device_train_batch_size 2"


def race_sweep(folder: Path, rows: int = 80, held_out: int = 16) -> None:
    """Each side is timed as a user would wait for it, from the start of its commands to their end."""
    shutil.rmtree(output := OUTPUT / "sweep", ignore_errors=True)
    output.mkdir(parents=True)
    for name, count in (("train", rows), ("test", held_out)):
        lines = (folder / f"gsm8k-{name}.jsonl").read_text().splitlines(keepends=True)
        (output / f"{name}.jsonl").write_text("".join(lines[:count]))
    job = [*_JOB.split(), "--data", output / "train.jsonl", "--eval_data", output / "test.jsonl"]

    start = time.perf_counter()  # the sweep goes first, so it is the one that finds every cache cold
    vary = [f"{name}={','.join(map(str, values))}" for name, values in _SETTINGS.items()]
    print(trainboost("sweep", *job, "--vary", *vary, "--output", output / "sweep"))
    swept, start, losses = time.perf_counter() - start, time.perf_counter(), {}
    for number, values in enumerate(product(*_SETTINGS.values())):
        flags = [f"--{name}={value}" for name, value in zip(_SETTINGS, values, strict=True)]
        trainboost("train", *job, *flags, "--output", run := output / str(number))
        losses[values] = json.loads((run / "trainer_state.json").read_text())["log_history"][-1]["eval_loss"]
        print(f"held-out loss {losses[values]:.4f}")
    apart = time.perf_counter() - start

    record = json.loads((output / "sweep" / "sweep.json").read_text())
    ours, theirs = tuple(record["best"].values()), min(losses, key=losses.__getitem__)
    loss = record["trials"][record["best_trial"] - 1]["scores"]["loss"]
    print(f"\nThe sweep took {swept:.0f} s, and {len(losses)} runs {apart:.0f} s: {apart / swept:.2f}x.")
    print(f"Its winner is {ours}, with a loss of {loss}. Theirs is {theirs}, with {losses[theirs]}.")
    if (ours, loss) != (theirs, losses[theirs]):
        sys.exit("The winners differ.")
