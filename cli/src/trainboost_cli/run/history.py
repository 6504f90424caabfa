"""Each step's loss, speed, memory and metrics. They are kept beside the checkpoints, so a resumed run has them all."""

import csv
import io
import math
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from trainboost_cli import machine
from trainboost_cli.methods.method import Method
from trainboost_cli.report.page import Point
from trainboost_cli.run.guard import Guard
from trainboost_cli.run.held_out import evaluations_of, is_figure
from trainboost_cli.run.meter import Meter
from trainboost_kit.compat.trl import pending_metrics
from trainboost_kit.host.files import write_atomic


class History(TrainerCallback):
    def __init__(self, trainer: Trainer, method: Method, guard: Guard, meter: Meter) -> None:
        self.points: list[Point] = []
        self.metrics: dict[str, dict[int, float]] = {}
        """The metrics that the method's curves show, each by step."""
        self._trainer, self._patterns = trainer, [each for patterns in method.curves.values() for each in patterns]
        self._guard, self._meter, self._path = guard, meter, Path(trainer.args.output_dir, "steps.csv")
        self._read: dict[str, tuple[list[float], int]] = {}
        trainer.add_callback(self)

    def load(self, last_step: int) -> None:
        width = len(Point._fields)
        try:
            header, *rows = csv.reader(io.StringIO(self._path.read_text(encoding="utf-8")))
            rows = [row for row in rows if int(row[0]) <= last_step]
            self.points = [Point(int(row[0]), *map(float, row[1:width])) for row in rows]
            # The trainer's own state brings the held-out figures back.
            columns = [(at, name) for at, name in enumerate(header) if rows and at >= width and not is_figure(name)]
            self.metrics = {name: {int(row[0]): float(row[at]) for row in rows if row[at]} for at, name in columns}
        except (OSError, ValueError, TypeError, IndexError):  # the curves then start at the resume
            self.points, self.metrics = [], {}

    def write(self) -> None:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        columns, evaluations = dict(self.metrics), evaluations_of(self._trainer.state)
        # Each row is a step that has a loss, so the figures from before training stand beside the first.
        before = {f"{name}_before": {1: value} for name, value in evaluations.pop(0, {}).items()}
        for step, figures in evaluations.items():
            for name, value in figures.items():
                columns.setdefault(name, {})[step] = value
        columns |= before
        writer.writerow([*Point._fields, *columns])
        for step, *rest in self.points:
            values = [*rest, *(each.get(int(step)) for each in columns.values())]
            writer.writerow([step, *("" if value is None else f"{value:.6g}" for value in values)])
        write_atomic(self._path, text.getvalue())

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        work, memory = self._meter.last(), (machine.held_memory(args.device), machine.peak_memory(args.device))
        speed = work.tokens / work.seconds
        self.points.append(Point(state.global_step, self._guard.loss, speed, *(each / 1e9 for each in memory)))
        for name, values in pending_metrics(self._trainer, "train").items():
            earlier, count = self._read.get(name, ([], 0))  # each log starts a new list
            new = [each for each in values[count if earlier is values else 0 :] if not math.isnan(each)]
            self._read[name] = values, len(values)
            if new and any(fnmatchcase(name, pattern) for pattern in self._patterns):
                self.metrics.setdefault(name, {})[state.global_step] = fmean(new)

    def on_checkpoint(self, folder: Path) -> None:
        if self._trainer.args.should_save:
            self.write()
