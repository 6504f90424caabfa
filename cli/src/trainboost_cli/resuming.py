"""Whether a checkpoint is this job's. The trainer would carry any one on, with whatever model and data it has."""

import json
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from trainboost import ConfigurationError
from trainboost.files import write_whole
from trainboost_cli.job import Job
from trainboost_cli.summary import Summary

_FILE_NAME = "trainboost_job.json"


class JobRecord(TrainerCallback):
    """Goes into each checkpoint. Only the facts that both sides know are compared, so the file needs no version."""

    def __init__(self, job: Job, summary: Summary | None) -> None:
        args = job.args
        self._facts: dict[str, object] = {
            "the model": job.model.model_name_or_path + " in 4 bits" * job.model.load_in_4bit
        }
        if not args.ignore_data_skip:  # the trainer finds its place in the data by counting steps
            batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
            self._facts["the number of rows in a step"] = batch
            if summary:
                tokens = sum(length * count for length, count in summary.lengths.items())
                self._facts["the data"] = f"{summary.lengths.total():,} rows of {tokens:,} tokens"

    def check(self, checkpoint: Path) -> None:
        try:
            saved = json.loads((checkpoint / _FILE_NAME).read_bytes())
        except (OSError, ValueError):  # another program's
            return
        for name, now in self._facts.items():
            if saved.get(name, now) != now:
                raise ConfigurationError(
                    f"For {checkpoint}, {name} was {saved[name]}, and now it is {now}. "
                    "Give that run's flags, or add --overwrite to go on with these."
                )

    def on_save(self, args: Any, state: Any, *unused: Any, **kwargs: Any) -> None:
        if args.should_save:
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            write_whole(folder / _FILE_NAME, json.dumps(self._facts, indent=2))
