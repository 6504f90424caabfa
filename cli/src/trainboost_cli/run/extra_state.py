"""Saves in checkpoints, and restores on a resume, the state that TRL's trainers keep only in memory."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model
from transformers import Trainer, TrainerCallback

from trainboost_cli.run.output import REFERENCE, step_of
from trainboost_cli.terminal import say
from trainboost_kit.compat import trainer as internals
from trainboost_kit.compat.trl import pending_rollouts, restore_rollouts


class RolloutState(TrainerCallback):
    """For online methods: the completions that later steps still train on, and the sampler's place."""

    def __init__(self, trainer: Trainer, resume: Path | None) -> None:
        args, self._trainer = trainer.args, trainer
        self._name = f"rollouts_{args.process_index}_of_{args.world_size}.pt"
        uses = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
        self._period = uses * getattr(args, "num_iterations", 1)
        """The batches from one generation to the next."""
        trainer.add_callback(self)
        if resume and not args.ignore_data_skip:
            self._restore(resume)

    def _restore(self, checkpoint: Path) -> None:
        trainer, state = self._trainer, json.loads((checkpoint / "trainer_state.json").read_bytes())
        stock = internals.method(trainer, "train_sampler")
        internals.rebind(trainer, "train_sampler", partial(_after_epochs, int(state["epoch"]), stock))
        if (path := checkpoint / self._name).exists():
            restore_rollouts(trainer, torch.load(path, map_location=trainer.args.device, weights_only=True))
        elif state["global_step"] * trainer.args.gradient_accumulation_steps % self._period:
            say(f"{checkpoint} lacks the completions that were still in use, so new ones are sampled.")

    def on_checkpoint(self, folder: Path) -> None:
        pending = pending_rollouts(self._trainer)
        if pending["count"] % self._period and not self._trainer.args.save_only_model:
            torch.save(pending, folder / self._name)


def _after_epochs(epochs: int, stock: Callable[..., Any], *args: Any) -> Any:
    """Advance the sampler by `epochs`. It draws each epoch's order from one generator, which a resume restarts."""
    sampler = stock(*args)
    for _ in range(epochs):
        next(iter(sampler), None)
    return sampler


class SyncedReference(TrainerCallback):
    """For --sync_ref_model: the reference model, which follows the policy."""

    def __init__(self, trainer: Trainer, resume: Path | None) -> None:
        self._args = trainer.args
        self._model = trainer.accelerator.unwrap_model(trainer.ref_model, keep_torch_compile=False)
        trainer.add_callback(self)
        if resume and (resume / REFERENCE).exists():
            load_model(self._model, resume / REFERENCE)
        elif resume and step_of(resume) >= self._args.ref_model_sync_steps:
            say(f"{resume} lacks the synced reference, so that starts again from the base.")

    def on_checkpoint(self, folder: Path) -> None:
        if self._args.should_save and not self._args.save_only_model:
            save_model(self._model, str(folder / REFERENCE))
