"""Each step's loss, speed and memory. They are kept beside the checkpoints, so that a resumed run has them all."""

import csv
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from trainboost_cli import machine
from trainboost_cli.report.page import Point
from trainboost_cli.run.guard import Guard
from trainboost_cli.run.meter import Meter
from trainboost_kit.host.files import write_whole

if TYPE_CHECKING:
    from transformers import Trainer


class History(TrainerCallback):
    def __init__(self, trainer: "Trainer", guard: Guard, meter: Meter) -> None:
        self.points: list[Point] = []
        self._guard, self._meter, self._path = guard, meter, Path(trainer.args.output_dir, "steps.csv")
        trainer.add_callback(self)

    def load(self, last_step: int) -> None:
        try:
            _, *rows = csv.reader(self._path.read_text().splitlines())
            self.points = [Point(int(step), *map(float, rest)) for step, *rest in rows if int(step) <= last_step]
        except (OSError, ValueError, TypeError):  # the curves then start at the resume
            self.points = []

    def write(self) -> None:
        rows = [Point._fields, *((step, *(f"{value:.6g}" for value in rest)) for step, *rest in self.points)]
        write_whole(self._path, "".join(f"{','.join(map(str, row))}\n" for row in rows))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        work, memory = self._meter.last(), (machine.held_memory(args.device), machine.peak_memory(args.device))
        speed = work.tokens / work.seconds
        self.points.append(Point(state.global_step, self._guard.loss, speed, *(each / 1e9 for each in memory)))

    def on_save(self, args: TrainingArguments, *unused: Any, **kwargs: Any) -> None:
        if args.should_save:
            self.write()
