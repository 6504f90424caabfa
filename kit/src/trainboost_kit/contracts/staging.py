"""Saves a trainer's checkpoints atomically, and lets callbacks add files. The trainer alone writes them in place."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import rotate_checkpoints

from trainboost_kit.compat import trainer as internals
from trainboost_kit.host.files import flush, publish
from trainboost_kit.patching.attributes import replacing

_STAGING = ".checkpoint-in-progress"


def save_aside(
    trainer: Trainer, trial: Any, save: Callable[[], object], complete: Callable[[Path], object] | None = None
) -> None:
    """Run the trainer's `save` into a staging folder, which is renamed when every rank is done. Call it on every rank.

    Before that, callbacks with an `on_checkpoint(folder)` add their files on every rank, and then `complete` adds its
    own on the rank that writes.
    """
    args, state, wait = trainer.args, trainer.state, trainer.accelerator.wait_for_everyone
    run = Path(internals.method(trainer, "output_dir")(trial))
    staged, final = (each / f"checkpoint-{state.global_step}" for each in (run / _STAGING, run))
    try:
        if args.should_save:
            shutil.rmtree(staged.parent, ignore_errors=True)
            staged.mkdir(parents=True)
        wait()
        redirected = replacing(trainer, internals.METHODS["output_dir"], lambda trial: str(staged.parent))
        with redirected, replacing(args, "push_to_hub", False):
            save()
        for callback in trainer.callback_handler.callbacks:
            if hasattr(callback, "on_checkpoint"):
                callback.on_checkpoint(staged)
        if state.best_model_checkpoint == str(staged):
            state.best_model_checkpoint = str(final)
        wait()
        if args.should_save:
            state.save_to_json(str(staged / "trainer_state.json"))
            if complete:
                complete(staged)
            if final.exists():  # of the same step, or of an earlier run
                flush(staged)
                final.rename(staged.with_name("replaced"))
            publish(staged, final)
    finally:
        if args.should_save:
            shutil.rmtree(staged.parent, ignore_errors=True)  # also after a failure, to free a full disk
    if args.should_save:
        rotate_checkpoints(str(run), args.save_total_limit, state.best_model_checkpoint, use_mtime=True)
    wait()
    if args.push_to_hub:
        internals.method(trainer, "push_checkpoint")(str(final))
