"""`--early_stopping_patience`. The trainer tracks the best checkpoint, and loads it at the end.

transformers' own callback starts its count again on a resume, and a best step between two saves is lost.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.run.checkpoints import Checkpoints
from trainboost_cli.run.held_out import is_figure

_EVALUATIONS, _LONGEST_INTERVAL = 10, 500


def set_up(job: Job) -> None:
    """Switch on what early stopping needs, where the user's flags leave it open."""
    args = job.args
    if not (job.is_evaluated or job.mixture.test_split_size):
        raise ConfigurationError(
            "--early_stopping_patience needs held-out rows. Add --eval_fraction 0.1 or --eval_data."
        )
    if args.metric_for_best_model is None:
        args.metric_for_best_model = next(iter(job.method.figures.values()))
    if args.greater_is_better is None:
        args.greater_is_better = not args.metric_for_best_model.endswith("loss")
    if getattr(args, "sync_ref_model", False) and best_key(args) == "eval_loss":
        raise ConfigurationError(
            "--sync_ref_model changes what the held-out loss measures, so --early_stopping_patience can't compare it. "
            "Drop one."
        )
    if args.eval_strategy == IntervalStrategy.NO:
        args.eval_strategy = IntervalStrategy.STEPS
    if args.save_strategy == SaveStrategy.NO:  # the best weights must wait somewhere
        args.save_strategy, args.save_total_limit = SaveStrategy.BEST, 1
    args.load_best_model_at_end = True


def refuse_scored_metric(job: Job) -> None:
    name = best_key(job.args).removeprefix("eval_")
    if name in job.metric and name not in job.method.figures.values():
        raise ConfigurationError(
            f"--metric {name} is scored only before and after training, so it can't pick the best checkpoint. "
            "Drop --metric_for_best_model."
        )


def best_key(args: TrainingArguments) -> str:
    return f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}"


class EarlyStopping(TrainerCallback):
    """It counts in the trainer's log, which each checkpoint holds."""

    def __init__(self, trainer: Trainer, patience: int, checkpoints: Checkpoints) -> None:
        self._patience, self._checkpoints, self._key = patience, checkpoints, best_key(trainer.args)
        self._has_epochs = hasattr(trainer.train_dataset, "__len__")
        trainer.add_callback(self)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not args.eval_steps:
            parts = max(_EVALUATIONS, state.num_train_epochs if self._has_epochs else 0)
            state.eval_steps = min(math.ceil(state.max_steps / parts), _LONGEST_INTERVAL)
        control.should_training_stop = state.best_global_step is not None and self._is_spent(state)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, *, metrics: Any, **kwargs: Any
    ) -> None:
        if not state.global_step or self._key not in metrics:
            return
        best, now = state.best_metric, metrics[self._key]
        if best is None or (now > best if args.greater_is_better else now < best):
            # A checkpoint that nobody asked for is a rolling one, so it goes once it is neither the best nor the last.
            self._checkpoints.is_rolling |= not (control.should_save or args.save_strategy == SaveStrategy.BEST)
            control.should_save = True
        elif self._is_spent(state):
            control.should_save = control.should_training_stop = True  # so that a resume finds the run finished
            self._checkpoints.is_rolling = False

    def _is_spent(self, state: TrainerState) -> bool:
        steps = {each["step"] for each in state.log_history if self._key in each}
        return sum(step > (state.best_global_step or 0) for step in steps) >= self._patience


def check_best_metric(args: TrainingArguments, logs: Mapping[str, Any]) -> None:
    """The trainer would only fail at the first evaluation in training."""
    if args.load_best_model_at_end and best_key(args) not in logs:
        names = ", ".join(name.removeprefix("eval_") for name in logs if is_figure(name))
        raise ConfigurationError(
            f"--metric_for_best_model can't be {args.metric_for_best_model}. Choose from: {names}."
        )


def kept_step(trainer: Trainer) -> int:
    """The step whose weights the model has, once training is over."""
    best = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
    return int(best.rpartition("-")[2]) if best else trainer.state.global_step


def describe_kept(trainer: Trainer, patience: int | None) -> str:
    args, state, lines = trainer.args, trainer.state, []
    name = best_key(args).removeprefix("eval_")
    if patience and state.global_step < state.max_steps:
        lines.append(
            f"Stopped early, after step {state.global_step} of {state.max_steps}: the held-out {name} had not "
            f"improved for {patience} evaluation{'s' * (patience > 1)}."
        )
    if args.load_best_model_at_end and state.best_model_checkpoint:
        lines.append(
            f"Kept {Path(state.best_model_checkpoint).name}: the result has the weights of step {kept_step(trainer)}, "
            f"the best by the held-out {name}."
        )
    return "\n".join(lines)
