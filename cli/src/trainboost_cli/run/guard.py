"""Stops a run on all ranks together: before a non-finite update, or with a checkpoint after a signal."""

import math
import os
import select
import signal
import time
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainboost import TrainboostError
from trainboost_cli.failures import STOP_SIGNALS, Interrupted, handling
from trainboost_cli.run.checkpoints import Checkpoints
from trainboost_cli.run.learning import local_part
from trainboost_cli.run.restoring import run_due_evaluation
from trainboost_kit.compat import trainer as internals
from trainboost_kit.contracts.head import Model

_NOTICE = b"\nSaving a checkpoint at the end of this step. Press Ctrl-C again to stop without one.\n"


class _AlreadyFinished(Exception):
    """The resumed run is finished already. The trainer would take one more step before it noticed."""


class Guard(TrainerCallback):
    """Add it before callbacks that read `loss`. `rolls` is for `Checkpoints`."""

    def __init__(self, trainer: Trainer, rolls: bool) -> None:
        self.loss = 0.0
        """The last step's loss, averaged over the ranks."""
        self.signal_number = 0
        """That of the last signal to stop, if one has come."""
        self._trainer, self._stopping, self._is_rolling_due = trainer, 0, False
        self._logged = torch.zeros(())
        trainer.args.logging_nan_inf_filter = False  # the filter would log the mean loss in place of a NaN
        trainer.add_callback(self)
        self.checkpoints = Checkpoints(trainer, rolls)  # its callbacks must run after the guard's checks

    def train(self, resume: Path | None, is_changed: bool) -> None:
        """Train. A resumed run that is already finished is only saved again, which is an error if its job changed."""
        trainer = self._trainer
        try:
            trainer.train(resume_from_checkpoint=resume and str(resume))
        except _AlreadyFinished:
            if is_changed and trainer.state.global_step < trainer.state.max_steps:
                raise TrainboostError(
                    f"The run of {resume} has stopped early. Raise --early_stopping_patience, or train further as a "
                    f"new run, with --model {resume}."
                ) from None
            if is_changed or trainer.state.global_step > trainer.state.max_steps:
                raise TrainboostError(
                    f"{resume} has taken {trainer.state.global_step} steps and this job has {trainer.state.max_steps}, "
                    f"so none is left. Raise --max_steps, or train further as a new run, with --model {resume}."
                ) from None
            run_due_evaluation(trainer)
            if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
                internals.method(trainer, "load_best_model")()

    def catching_signals(self) -> AbstractContextManager[None]:
        return handling(STOP_SIGNALS, partial(self._note, os.getpid()))

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps:
            raise _AlreadyFinished

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if control.should_training_stop:  # it had stopped early, or the evaluation that was due stops it
            raise _AlreadyFinished
        self._logged = internals.loss_since_last_log(self._trainer).clone()

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, *unused: Any, model: Model, **kwargs: Any
    ) -> None:
        """Check before the update, so that no bad weight is saved. One all-reduce carries every rank's flags."""
        accelerator, loss = self._trainer.accelerator, internals.loss_since_last_log(self._trainer) - self._logged
        # Under a loss scale, gradients do overflow, and the step is skipped.
        gradients = [each.grad for each in model.parameters() if each.grad is not None and not accelerator.scaler]
        local = [local_part(each) for each in gradients]
        norm = torch.nn.utils.get_total_norm(local).to(loss) if local else torch.zeros_like(loss)
        flags = [self.checkpoints.is_rolling_due(), *(self.signal_number == number for number in STOP_SIGNALS)]
        facts = torch.stack([loss, norm, *(torch.full_like(loss, each) for each in flags)])
        mean_loss, mean_norm, is_due, *signalled = accelerator.reduce(facts, "mean").tolist()
        if not (math.isfinite(mean_loss) and math.isfinite(mean_norm)):
            what = "A gradient is not finite" if math.isfinite(mean_loss) else f"The loss is {mean_loss}"
            cure = "Lower --learning_rate" + (", or use --bf16 in place of float16" if args.fp16 else "")
            if not (state.global_step or args.fp16):
                cure = "No weight has been updated yet, so check that the models' files are intact"
            raise TrainboostError(
                f"{what} at step {state.global_step + 1}, so the run stopped before that update. "
                f"{cure}, or check the data."
            )
        self.loss, self._is_rolling_due = mean_loss, bool(is_due)
        self._stopping = next(compress(STOP_SIGNALS, signalled), 0)
        if self._stopping:
            _drop_dead_pipes()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if control.should_training_stop:  # the result is saved next
            self._stopping = 0
        elif self._stopping:
            control.should_save, control.should_evaluate, args.save_only_model = True, False, False
        self.checkpoints.is_rolling = self._is_rolling_due and not control.should_save
        control.should_save |= self.checkpoints.is_rolling

    def on_save(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        if self._stopping:
            raise Interrupted(
                f"stopped after step {state.global_step}. {self.checkpoints.resume_hint()}", self._stopping
            )

    def _note(self, process: int, number: int, frame: Any) -> None:
        if os.getpid() != process:  # a data loader's worker, which must serve until the step ends
            return
        # torchrun passes a second Ctrl-C on as SIGTERM.
        if self.signal_number and signal.SIGINT in (self.signal_number, number):
            raise Interrupted(f"interrupted. {self.checkpoints.resume_hint()}", number)
        if not self.signal_number and number == signal.SIGINT and self._trainer.args.should_save:
            with suppress(OSError):
                os.write(2, _NOTICE)  # print isn't safe in a handler
        self.signal_number = number


def _drop_dead_pipes() -> None:
    """A signal may also end the terminal or a `tee`, and the next progress bar would then spoil the save."""
    if not hasattr(select, "poll"):
        return
    time.sleep(0.2)
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLERR)
    for descriptor, _ in outputs.poll(0):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
