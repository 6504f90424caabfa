"""Keeps a run's work: saves when told to stop, writes checkpoints whole, and stops at a non-finite loss."""

import math
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainboost import TrainboostError
from trainboost_cli.failures import STOP_SIGNALS, Interrupted, handling
from trainboost_cli.run.output import last_checkpoint
from trainboost_kit.compat import trainer as internals
from trainboost_kit.contracts.head import Model
from trainboost_kit.host.staging import save_aside

if TYPE_CHECKING:
    from transformers import Trainer


_NOTICE = b"\nSaving a checkpoint at the end of this step. Press Ctrl-C again to stop without one.\n"


class _AlreadyFinished(Exception):
    """The resumed run is finished already. The trainer would take one more step before it noticed."""


class Guard(TrainerCallback):
    """Handles signals, checkpoints and non-finite losses. Add it before callbacks that read `loss`."""

    def __init__(self, trainer: "Trainer") -> None:
        self.loss = 0.0
        """Of the last step, over all ranks."""
        self._trainer, self._signal, self._stopping = trainer, 0, 0
        self._logged = torch.zeros(())
        trainer.args.logging_nan_inf_filter = False  # the filter would log the mean loss in place of a NaN
        save = internals.method(trainer, "save_checkpoint")
        if not internals.is_rebound(trainer, "save_checkpoint"):  # a plugin's is atomic already
            save = partial(self._save_aside, save)
        internals.rebind(trainer, "save_checkpoint", partial(self._save, save))
        trainer.add_callback(self)

    def train(self, resume: Path | None, is_changed: bool = False) -> None:
        """A finished run is only saved again. That would be a lie if the job `is_changed`."""
        trainer = self._trainer
        try:
            trainer.train(resume_from_checkpoint=resume and str(resume))
        except _AlreadyFinished:
            if is_changed or trainer.state.global_step > trainer.state.max_steps:
                raise TrainboostError(
                    f"{resume} has taken {trainer.state.global_step} steps and this job has {trainer.state.max_steps}, "
                    f"so none is left. Raise --max_steps, or train further as a new run, with --model {resume}."
                ) from None
            if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
                internals.method(trainer, "load_best_model")()

    def catching_signals(self) -> AbstractContextManager[None]:
        return handling(STOP_SIGNALS, partial(self._note, os.getpid()))

    @contextmanager
    def explaining_write(self, what: str) -> Iterator[None]:
        """Turn a failed write into one message. torch and safetensors each report a full disk differently."""
        try:
            yield
        except TrainboostError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise TrainboostError(
                f"Can't write {what} in {self._trainer.args.output_dir}: {cause}\n"
                f"If the disk is full, free some of it. {self.way_back()}"
            ) from error

    def way_back(self) -> str:
        last = last_checkpoint(Path(self._trainer.args.output_dir))
        return f"{last} is whole: add --resume_from_checkpoint to go on from it." if last else "No checkpoint is saved."

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps:
            raise _AlreadyFinished

    def on_step_begin(self, *unused: Any, **kwargs: Any) -> None:
        self._logged = internals.loss_since_last_log(self._trainer).clone()

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, *unused: Any, model: Model, **kwargs: Any
    ) -> None:
        """Check before the update, so that no bad weight is saved. One all-reduce carries every rank's flags."""
        accelerator, loss = self._trainer.accelerator, internals.loss_since_last_log(self._trainer) - self._logged
        # Under a loss scale, gradients do overflow, and the step is skipped.
        gradients = [each.grad for each in model.parameters() if each.grad is not None and not accelerator.scaler]
        local = [each.to_local() if hasattr(each, "to_local") else each for each in gradients]
        norm = torch.nn.utils.get_total_norm(local).to(loss) if local else torch.zeros_like(loss)
        is_signalled = [self._signal == number for number in STOP_SIGNALS]
        facts = torch.stack([loss, norm, *(torch.full_like(loss, each) for each in is_signalled)])
        mean_loss, mean_norm, *signalled = accelerator.reduce(facts, "mean").tolist()
        if not (math.isfinite(mean_loss) and math.isfinite(mean_norm)):
            what = "A gradient is not finite" if math.isfinite(mean_loss) else f"The loss is {mean_loss}"
            cure = "Lower --learning_rate" + (", or use --bf16 in place of float16" if args.fp16 else "")
            raise TrainboostError(
                f"{what} at step {state.global_step + 1}, so the run stopped before that update. "
                f"{cure}, or check the data. {self.way_back()}"
            )
        self.loss = mean_loss
        self._stopping = next(compress(STOP_SIGNALS, signalled), 0)
        if self._stopping:
            _drop_dead_pipes()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if control.should_training_stop:  # the result is saved next
            self._stopping = 0
        elif self._stopping:
            control.should_save, control.should_evaluate, args.save_only_model = True, False, False

    def on_save(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        if self._stopping:
            raise Interrupted(f"stopped after step {state.global_step}. {self.way_back()}", self._stopping)

    def _note(self, process: int, number: int, frame: Any) -> None:
        if os.getpid() != process:  # a data loader's worker, which must serve until the step ends
            return
        if self._signal and signal.SIGINT in (self._signal, number):  # torchrun passes a second Ctrl-C on as SIGTERM
            raise Interrupted(f"interrupted. {self.way_back()}", number)
        if not self._signal and number == signal.SIGINT and self._trainer.args.should_save:
            with suppress(OSError):
                os.write(2, _NOTICE)  # print isn't safe in a handler
        self._signal = number

    def _save(self, save: Callable[..., None], model: Model, trial: Any) -> None:
        with self.explaining_write(f"checkpoint-{self._trainer.state.global_step}"):
            save(model, trial)

    def _save_aside(self, save: Callable[..., None], model: Model, trial: Any) -> None:
        save_aside(self._trainer, trial, partial(save, model, trial))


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
