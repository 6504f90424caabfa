"""Writes a run's checkpoints atomically. It adds a rolling one on a timer, and one when an error ends the run."""

import random
import shutil
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainboost import TrainboostError
from trainboost_cli.run import output
from trainboost_cli.run.learning import trained_tensors
from trainboost_cli.terminal import say
from trainboost_kit.compat import trainer as internals
from trainboost_kit.contracts.head import Model
from trainboost_kit.contracts.staging import save_aside
from trainboost_kit.host.memory import format_size
from trainboost_kit.host.progress import phase
from trainboost_kit.patching.attributes import replacing

SAVING_KEYS = ("save_strategy", "save_steps", "save_total_limit", "save_only_model", "load_best_model_at_end")
"""With none of these, a run keeps a rolling checkpoint."""

_ROLLING_MARK = ".rolling"
_ROLLING_SECONDS = 600
_SECONDS_PER_SAVED_SECOND = 25  # so that saving takes 4% of the time at most
_BYTES_PER_SECOND = 300e6  # until a save has been timed
_SECONDS_FOR_RANKS = 5


class WriteError(TrainboostError):
    """Something couldn't be saved."""


class Checkpoints(TrainerCallback):
    """If it `rolls`, the run keeps a rolling checkpoint."""

    def __init__(self, trainer: Trainer, rolls: bool) -> None:
        self.is_rolling = False
        """Whether the checkpoint of this step is a rolling one. The next replaces it, unless it is the best."""
        self._trainer, self._folder, self._rolls = trainer, Path(trainer.args.output_dir), rolls
        self._size = 3 * sum(each.nbytes for each in trainer.model.parameters() if each.requires_grad)  # with Adam's
        self._schedule(self._size / _BYTES_PER_SECOND)
        self._kept_step = 0
        self._rewind: Callable[[], None] | None = None
        """Rewinds the trainer to the end of the last step. None while the weights are being updated."""
        self._stock_save = internals.method(trainer, "save_checkpoint")
        self._is_atomic = internals.is_rebound(trainer, "save_checkpoint")  # a plugin's save is atomic already
        internals.rebind(trainer, "save_checkpoint", self._save)
        trainer.add_callback(self)

    def is_rolling_due(self) -> bool:
        """Only rank 0 says yes, since the ranks' clocks differ."""
        if not self._rolls or self._trainer.args.process_index or time.monotonic() < self._due:
            return False
        if not (has_room := self._has_room()):
            self._skip_rolling(f"The disk lacks the {format_size(self._size)} that it takes.")
        return has_room

    def save_after_error(self, error: Exception) -> None:
        """Save the last completed step, and add a note on how to resume to the error. Call it on each failed rank."""
        traceback.clear_frames(error.__traceback__)  # they hold the step's activations
        try:
            if not isinstance(error, WriteError):
                self._save_last_step()
        except Exception as second:
            error.add_note(str(second))
        error.add_note(self.resume_hint())

    def resume_hint(self) -> str:
        last = output.last_checkpoint(self._folder)
        return f"{last} is whole: add --resume_from_checkpoint to go on from it." if last else "No checkpoint is saved."

    @contextmanager
    def explaining_write(self, what: str) -> Iterator[None]:
        """Turn a failed write into one message. torch and safetensors each report a full disk differently."""
        try:
            yield
        except TrainboostError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise WriteError(
                f"Can't write {what} in {self._folder}: {cause}\nIf the disk is full, free some of it."
            ) from error

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        self._kept_step = state.global_step

    def on_pre_optimizer_step(self, *unused: Any, **kwargs: Any) -> None:
        self._rewind = None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._rewind = _snapshot(self._trainer)

    def on_evaluate(self, *unused: Any, **kwargs: Any) -> None:
        self._rewind = self._rewind and _snapshot(self._trainer)  # evaluation drew random numbers

    def on_checkpoint(self, folder: Path) -> None:
        if self.is_rolling:
            (folder / _ROLLING_MARK).touch()

    @phase("Saving a checkpoint")
    def _save(self, model: Model, trial: Any) -> None:
        args, step, start = self._trainer.args, self._trainer.state.global_step, time.monotonic()
        if not (self.is_rolling or self._has_room()):  # the rolling one must never fill the disk
            self._remove_rolling(step)
        try:
            with self.explaining_write(f"checkpoint-{step}"):
                if self._is_atomic:
                    self._stock_save(model, trial)
                else:
                    save_aside(self._trainer, trial, partial(self._stock_save, model, trial))
        except WriteError as error:
            if not self.is_rolling or args.world_size > 1 or step == self._trainer.state.best_global_step:
                raise
            self._skip_rolling(str(error).partition("\n")[0])
            return
        self._remove_rolling(step)
        self._kept_step = self._kept_step if args.save_only_model else step
        self._schedule(time.monotonic() - start)

    def _save_last_step(self) -> None:
        trainer, rewind = self._trainer, self._rewind
        if rewind is None or trainer.state.global_step == self._kept_step:
            return
        trainer.model.zero_grad()  # memory may be short
        if all(each.isfinite().all() for each in trained_tensors(trainer.model)) and _all_ranks_fail(trainer):
            rewind()
            self.is_rolling = False
            with replacing(trainer.args, "save_only_model", False):
                internals.method(trainer, "save_checkpoint")(trainer.model_wrapped, None)

    def _schedule(self, seconds_to_save: float) -> None:
        self._interval = max(_ROLLING_SECONDS, _SECONDS_PER_SAVED_SECOND * seconds_to_save)
        self._due = time.monotonic() + self._interval

    def _skip_rolling(self, reason: str) -> None:
        say(f"Training goes on without a new rolling checkpoint. {reason}")
        self._due = time.monotonic() + self._interval

    def _has_room(self) -> bool:
        return shutil.disk_usage(self._folder).free > 1.1 * self._size

    def _remove_rolling(self, step: int) -> None:
        kept = (f"checkpoint-{step}", Path(self._trainer.state.best_model_checkpoint or "").name)
        for mark in self._folder.glob(f"checkpoint-*/{_ROLLING_MARK}") if self._trainer.args.should_save else ():
            if mark.parent.name not in kept:
                output.remove_checkpoint(mark.parent)


def _snapshot(trainer: Trainer) -> Callable[[], None]:
    """Returns a function that undoes what a step does before its update.

    By then, a step has drawn random numbers, and set attributes of the trainer: counts, and the completions in use.
    """
    device, attributes, tokens = trainer.args.device, dict(vars(trainer)), trainer.state.num_input_tokens_seen
    states: list[tuple[Callable[[Any], None], Any]] = [
        (random.setstate, random.getstate()),
        (numpy.random.set_state, numpy.random.get_state()),
        (torch.set_rng_state, torch.get_rng_state()),
    ]
    if device.type != "cpu":
        module = torch.get_device_module(device)
        states.append((partial(module.set_rng_state, device=device), module.get_rng_state(device)))

    def rewind() -> None:
        vars(trainer).update(attributes)
        trainer.state.num_input_tokens_seen = tokens
        for restore, state in states:
            restore(state)

    return rewind


def _all_ranks_fail(trainer: Trainer) -> bool:
    """Saving needs every rank. One that hasn't failed is stuck in a collective, so count failures in the store."""
    if (ranks := trainer.args.world_size) == 1:
        return True
    store, key = dist.group.WORLD.get_group_store(), f"trainboost/failed/{trainer.state.global_step}"  # type: ignore[union-attr]
    count, deadline = store.add(key, 1), time.monotonic() + _SECONDS_FOR_RANKS
    while count < ranks and time.monotonic() < deadline:
        time.sleep(0.05)
        count = store.add(key, 0)
    # The first verdict holds for all, so a rank that comes just too late doesn't save alone.
    return store.compare_set(f"{key}/verdict", "", "all" if count == ranks else "some") == b"all"
