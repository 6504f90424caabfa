"""Checks that a checkpoint belongs to this job. The trainer would resume any, whatever its model and data."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job, cpu_precision, is_on_cpu
from trainboost_cli.report.summary import Summary
from trainboost_cli.run.output import find_resume
from trainboost_kit.host.files import write_whole

_FILE_NAME = "trainboost_job.json"
_PRECISION = "the precision on a CPU"


def first_precision(values: Mapping[str, Any]) -> dict[str, Any]:
    """The precision that a resumed CPU run began in, unless its flags ask for another. CPUs' defaults differ."""
    checkpoint = find_resume(values["resume_from_checkpoint"], Path(values["output_dir"] or "trainer_output"))
    if checkpoint is None or not is_on_cpu(values):
        return {}
    began = _read(checkpoint).get(_PRECISION)
    if began is None:  # where none is recorded, every CPU's default was float32
        return cpu_precision(values, "float32")
    asked = {"dtype": values["dtype"], "bf16": values["bf16"], "fp16": values["fp16"] or None}
    return began if all(value in (None, began[name]) for name, value in asked.items()) else {}


def _read(checkpoint: Path) -> dict[str, Any]:
    try:
        return json.loads((checkpoint / _FILE_NAME).read_bytes())
    except (OSError, ValueError):  # another program's
        return {}


class JobRecord(TrainerCallback):
    """Goes into each checkpoint. Only the facts that both sides know are compared, so the file needs no version."""

    def __init__(self, job: Job, summary: Summary | None) -> None:
        args = job.args
        name = job.model.model_name_or_path
        self._facts: dict[str, object] = {"the model": f"{name} in 4 bits" if job.model.load_in_4bit else name}
        precision = {"dtype": job.model.dtype, "bf16": args.bf16, "fp16": args.fp16}
        self._precision = {_PRECISION: precision} if args.use_cpu else {}
        if not args.ignore_data_skip:  # the trainer finds its place in the data by counting steps
            batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
            self._facts["the number of rows in a step"] = batch
            if summary:
                tokens = sum(length * count for length, count in summary.lengths.items())
                self._facts["the data"] = f"{summary.lengths.total():,} rows of {tokens:,} tokens"

    def check(self, checkpoint: Path) -> None:
        saved = _read(checkpoint)
        for name, now in self._facts.items():
            if saved.get(name, now) != now:
                raise ConfigurationError(
                    f"For {checkpoint}, {name} was {saved[name]}, and now it is {now}. "
                    "Give that run's flags, or add --overwrite to go on with these."
                )

    def on_save(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        if args.should_save:
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            write_whole(folder / _FILE_NAME, json.dumps(self._facts | self._precision, indent=2))
