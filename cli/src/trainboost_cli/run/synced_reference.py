"""Keeps a reference that follows the policy (`--sync_ref_model`) in each checkpoint. The trainer keeps it nowhere."""

from pathlib import Path

from safetensors.torch import load_model, save_model
from transformers import Trainer, TrainerCallback

from trainboost_cli.run.output import REFERENCE, step_of


class SyncedReference(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self._args, self._model = (
            trainer.args,
            trainer.accelerator.unwrap_model(trainer.ref_model, keep_torch_compile=False),
        )
        trainer.add_callback(self)

    def resume(self, checkpoint: Path) -> str | None:
        """Gives a note if the reference is lost."""
        if (checkpoint / REFERENCE).exists():
            load_model(self._model, checkpoint / REFERENCE)
        elif step_of(checkpoint) >= self._args.ref_model_sync_steps:
            return f"{checkpoint} lacks the synced reference, so that starts again from the base."
        return None

    def on_checkpoint(self, folder: Path) -> None:
        if self._args.should_save and not self._args.save_only_model:
            save_model(self._model, str(folder / REFERENCE))
