"""Runs a trial up to its next pause, or its end, and scores it. A pause is a checkpoint, which `train` could resume."""

import math
import shutil
from contextlib import nullcontext, redirect_stdout
from functools import lru_cache
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainboost import TrainboostError
from trainboost_cli.evaluation.in_training import score_trainer
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.precision import without_emulation
from trainboost_cli.run import output
from trainboost_cli.run.session import Run, keeping_random_state
from trainboost_cli.sweep.jobs import Jobs
from trainboost_cli.sweep.record import CONFIG, Record, Scores, Trial
from trainboost_kit.host.files import write_atomic
from trainboost_kit.host.progress import Phase, phase
from trainboost_kit.patching.attributes import replacing

_LEAST_STEPS, _LEAST_WARM_UPS = 3, 1.5


class _Paused(BaseException):
    """No error, so the run doesn't handle it as one."""


class _Pause(TrainerCallback):
    """Counts the steps for `status`, and pauses after a `share` of them, but only well after the warm-up."""

    def __init__(self, job: Job, share: float, status: Phase) -> None:
        self._share, self._status, self._is_due = share, status, False
        # A pause at an evaluation could become the best checkpoint, where the job alone would have saved none.
        self._avoids_evaluations = job.args.load_best_model_at_end and not job.early_stopping_patience

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._status.done, self._status.total = state.global_step, state.max_steps
        due = max(self._share * state.max_steps, _LEAST_WARM_UPS * args.get_warmup_steps(state.max_steps), _LEAST_STEPS)
        is_avoided = self._avoids_evaluations and control.should_evaluate and not control.should_save
        if state.global_step >= due and not (control.should_training_stop or is_avoided):
            self._is_due, control.should_save, args.save_only_model = True, True, False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._is_due and not control.should_training_stop:
            raise _Paused


def advance(jobs: Jobs, record: Record, trial: Trial, share: float) -> int:
    """Train up to this share of the steps. Returns the number of a signal that came too late to stop it, or 0."""
    folder = record.folder_of(trial)
    if not (resume := output.last_checkpoint(folder)):
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomic(folder / CONFIG, jobs.config(trial.settings))
    job = jobs.job(trial.settings, output_dir=str(folder), resume_from_checkpoint=resume and str(resume), metric=None)
    job.args.disable_tqdm = not job.verbose
    with (
        (folder / "log.txt").open("a", encoding="utf-8") as log,
        nullcontext() if job.verbose else redirect_stdout(log),
        phase(f"Trial {trial.number}") as status,
    ):
        run = Run(job, jobs.values(trial.settings), jobs.shared.read, jobs.shared.open_base)
        run.trainer.add_callback(_Pause(job, share, status))
        if jobs.start_is_shared and not (resume or record.before):
            with keeping_random_state(job.args.device):
                record.before = _score(jobs, job, run)
        try:
            run.run(evaluates_first=False)
        except _Paused:
            _drop_earlier_checkpoints(folder, run.trainer.state)
            trial.looks.append(_score(jobs, job, run, jobs.look_rows))
            trial.progress.append(run.trainer.state.global_step / run.trainer.state.max_steps)
        else:
            logs = run.trainer.state.log_history[-1]  # the run has just evaluated, if it held rows out itself
            scores = _score(jobs, job, run, loss=logs.get("eval_loss"))
            if _some(held_out := run.inputs.splits.held_out, jobs.look_rows) is held_out:
                trial.last_look = scores
            elif trial.looks:
                trial.last_look = _score(jobs, job, run, jobs.look_rows)
            trial.scores, trial.state = scores, "finished"
    return run.guard.signal_number


def _score(jobs: Jobs, job: Job, run: Run, rows: int | None = None, loss: float | None = None) -> Scores:
    """On all held-out rows, or on this many."""
    trainer, inputs, scores = run.trainer, run.inputs, {}
    with without_emulation(job, inputs.framework):
        if jobs.scored:
            inputs = inputs._replace(splits=inputs.splits._replace(held_out=_same_rows(inputs.splits.held_out, rows)))
            with replacing(job, "metric", jobs.scored):
                scores = dict(score_trainer(job, inputs, trainer).means)
        if not jobs.loss_problem:
            with replacing(trainer, "eval_dataset", _some(trainer.eval_dataset, rows)):
                scores["loss"] = trainer.evaluate()["eval_loss"] if loss is None else loss
    for name, value in scores.items():
        if not math.isfinite(value):
            raise TrainboostError(f"The held-out {name} is {value}.")
    return scores


def _some(rows: Any, count: int | None) -> Any:
    """Evenly spaced, so that each source of a mixture has its share."""
    if count is None:
        return rows
    if isinstance(rows, dict):
        sizes = [len(each) if hasattr(each, "__len__") else count for each in rows.values()]
        return {
            name: _some(rows[name], math.ceil(count * size / sum(sizes)))
            for name, size in zip(rows, sizes, strict=True)
        }
    if not hasattr(rows, "__len__"):
        return rows.take(count)
    return rows if len(rows) <= count else rows.select([at * len(rows) // count for at in range(count)])


_same_rows = lru_cache(maxsize=2)(_some)  # the scorer reads the files again for each new data set


def _drop_earlier_checkpoints(folder: Path, state: TrainerState) -> None:
    for checkpoint in output.checkpoints_after(folder, 0)[:-1]:
        if checkpoint.name != Path(state.best_model_checkpoint or "").name:
            output.remove_checkpoint(checkpoint)
