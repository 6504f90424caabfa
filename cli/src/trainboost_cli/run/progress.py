"""One progress bar for a run, and a notice of each fast path that is off, as early as that is known."""

import sys
from contextlib import ExitStack, suppress
from typing import Any

import torch
from tqdm import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments

from trainboost import AccelerationFramework, PatchRecord
from trainboost_cli.methods.method import Method
from trainboost_cli.run.held_out import held_out_figures
from trainboost_cli.run.history import History
from trainboost_cli.terminal import say
from trainboost_kit.compat.trl import pending_metrics
from trainboost_kit.host.progress import Phase, phase

_BAR = "{percentage:3.0f}% |{bar}| {n_fmt}/{total_fmt}{postfix}, {remaining} left"
_SECONDS_IN_A_LOG = 10


class Progress(TrainerCallback):
    """Add it after `history`. Under --disable_tqdm, it prints a line at each logging step."""

    def __init__(self, trainer: Trainer, method: Method, history: History) -> None:
        self._history, self._bar = history, tqdm(disable=True)
        self._method, self._is_training = method, False
        self._evaluating = ExitStack()
        self._batches: Phase | None = None
        for stock in (ProgressCallback, PrinterCallback):
            trainer.remove_callback(stock)
        trainer.add_callback(self)

    def close(self) -> None:
        self._is_training = False
        self._bar.close()
        self.on_evaluate()

    def on_prediction_step(self, *unused: Any, eval_dataloader: Any, **kwargs: Any) -> None:
        if self._batches is None:
            self._batches = self._evaluating.enter_context(phase("Evaluating batches"))
            with suppress(TypeError):  # a stream has no length
                self._batches.total = len(eval_dataloader)
        self._batches.done += 1
        if self._batches.done == self._batches.total:  # another source may follow
            self.on_evaluate()

    def on_evaluate(self, *unused: Any, **kwargs: Any) -> None:
        self._evaluating.close()
        self._batches = None

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        if self._bar.total is None and state.is_local_process_zero and not args.disable_tqdm:
            pause = 0.1 if sys.stderr.isatty() else _SECONDS_IN_A_LOG
            options = {"initial": state.global_step, "bar_format": _BAR, "dynamic_ncols": True, "miniters": 1}
            self._bar = tqdm(total=state.max_steps, mininterval=pause, **options)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        is_first = not getattr(self._bar, "postfix", None)
        self._bar.set_postfix_str(self._figures(), refresh=False)
        if not self._bar.update() and is_first:
            self._bar.refresh()

    def on_log(self, args: TrainingArguments, state: TrainerState, *unused: Any, logs: Any, **kwargs: Any) -> None:
        if "eval_loss" in logs and self._is_training:
            figures = (f"{name} {value:.3f}" for name, value in held_out_figures(self._method, logs).items())
            say(f"step {state.global_step}: held-out {', '.join(figures)}")
        elif "loss" in logs and args.disable_tqdm:
            say(f"step {state.global_step} of {state.max_steps}: {self._figures()}")

    def on_train_begin(self, *unused: Any, **kwargs: Any) -> None:
        self._is_training = True

    def on_train_end(self, *unused: Any, **kwargs: Any) -> None:
        self.close()

    def _figures(self) -> str:
        """The last step's figures. A step that reuses completions shows those from when they were generated."""
        last = self._history.points[-1]
        lines = {"loss": {last.step: last.loss}, **self._history.metrics}
        latest = {
            name: next(reversed(lines[key].values())) for name, key in self._method.figures.items() if lines.get(key)
        }
        figures = (f"{name} {value:.3f}" for name, value in latest.items())
        return ", ".join([*figures, f"{last.tokens_per_second:,.0f} tokens/s"])


class SkippedShares(TrainerCallback):
    """Logs, under its name, the share of each step's rows that a patch has skipped on all ranks."""

    def __init__(self, trainer: Trainer, framework: AccelerationFramework) -> None:
        self._trainer, self._framework = trainer, framework
        self._before: dict[str, torch.Tensor] = {}

    def on_pre_optimizer_step(self, args: TrainingArguments, *unused: Any, **kwargs: Any) -> None:
        for record in _records(self._framework):
            if record.rows:
                counts = self._trainer.accelerator.reduce(torch.tensor([record.calls, record.rows], device=args.device))
                skipped, rows = (counts - self._before.get(record.name, 0)).tolist()
                self._before[record.name] = counts
                pending_metrics(self._trainer, "train").setdefault(record.name, []).append(skipped / max(rows, 1))


class SlowPaths(TrainerCallback):
    """Reports patches that fall back, at the start and after the first batch. Add it after the plugins' callbacks."""

    def __init__(self, framework: AccelerationFramework) -> None:
        self._framework = framework
        self._told: set[tuple[str, str]] = set()
        self._has_stepped = False

    def on_train_begin(self, *unused: Any, **kwargs: Any) -> None:
        self._tell()

    def on_pre_optimizer_step(self, *unused: Any, **kwargs: Any) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            self._tell()

    def _tell(self) -> None:
        for record in _records(self._framework):
            for reason in dict.fromkeys((*record.left.values(), *record.fallbacks)):
                if (record.name, reason) not in self._told:
                    self._told.add((record.name, reason))
                    say(f"Not accelerated: {record.name}, where {reason}.")


def _records(framework: AccelerationFramework) -> list[PatchRecord]:
    return [record for plugin in framework.report().values() for record in plugin.patches.values()]
