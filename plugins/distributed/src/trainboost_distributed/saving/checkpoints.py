"""Gives one trainer instance its checkpoint I/O. The trainer still decides when to save, and writes its own state."""

import shutil
import tempfile
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import Trainer

from trainboost import ConfigurationError, PatchRecord
from trainboost_distributed.layout import ParallelLayout
from trainboost_distributed.ranks import gather_objects
from trainboost_distributed.saving import state
from trainboost_distributed.saving.manifest import Manifest
from trainboost_distributed.saving.whole import whole_state_dict
from trainboost_distributed.shard_specs import ShardSpecs
from trainboost_kit.compat import trainer as internals
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.contracts.staging import save_aside
from trainboost_kit.patching.attributes import replacing

_REPLACED = (
    "save",
    "save_checkpoint",
    "save_optimizer",
    "load_checkpoint",
    "load_optimizer",
    "load_rng_state",
    "load_best_model",
)


class Checkpoints:
    """Each method named in `_REPLACED` takes the place of the trainer's."""

    def __init__(
        self, trainer: Trainer, specs: ShardSpecs, layout: ParallelLayout, has_multipack: bool, record: PatchRecord
    ) -> None:
        self._trainer, self._args, self._specs, self._layout = trainer, trainer.args, specs, layout
        self._has_multipack, self._record = has_multipack, record
        self._stock = {name: internals.method(trainer, name) for name in _REPLACED}
        self._skips_model = False
        if self._args.save_strategy != "no":
            _check_shared(Path(self._args.output_dir))
        for name in _REPLACED:
            internals.rebind(trainer, name, getattr(self, name))
        record.patched = ["trainer"]

    def save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """What `trainer.save_model` writes."""
        if self._skips_model:
            return
        if not self._layout.sharded_by:
            self._stock["save"](output_dir, state_dict)
        else:
            with whole_state_dict(self._specs, Path(output_dir or self._args.output_dir)) as whole:
                self._stock["save"](output_dir, whole)
        dist.barrier()

    def save_checkpoint(self, model: Model, trial: Any) -> None:
        trainer, has_state = self._trainer, not self._args.save_only_model
        # Gathering a whole model at each checkpoint would be slow, and its weights are in the shards.
        is_adapter = causal_lm(trainer.model) is not trainer.model
        with replacing(self, "_skips_model", bool(self._layout.sharded_by) and not is_adapter and has_state):
            save = partial(self._stock["save_checkpoint"], model, trial)
            save_aside(
                trainer, trial, save, (lambda folder: self._describe(folder).write(folder)) if has_state else None
            )
        self._record.calls += 1

    def save_optimizer(self, output_dir: str) -> None:
        state.save_state(Path(output_dir), self._specs, self._trainer.optimizer, self._trainer.lr_scheduler)

    def load_checkpoint(self, checkpoint: str, model: Model = None) -> None:
        if (saved := self._manifest(checkpoint)) is None:
            self._stock["load_checkpoint"](checkpoint, model)
            return
        now = self._describe()
        if different := [
            name for name in (*now.trained, *saved.trained) if now.trained.get(name) != saved.trained.get(name)
        ]:
            raise ConfigurationError(
                f"{checkpoint} trained other parameters: {different[0]} differs. Use that run's model and flags."
            )
        if not self._args.ignore_data_skip:
            self._check_data_position(checkpoint, saved, now)
        state.load_model(Path(checkpoint), self._specs)

    def load_optimizer(self, checkpoint: str | None) -> None:
        if checkpoint is None or self._manifest(checkpoint) is None:
            self._stock["load_optimizer"](checkpoint)
        else:
            state.load_optimizer(Path(checkpoint), self._specs, self._trainer.optimizer, self._trainer.lr_scheduler)

    def load_rng_state(self, checkpoint: str | None) -> None:
        """Under another layout, every rank takes rank 0's state, since ranks that split a block must draw alike."""
        saved, now = checkpoint and self._manifest(checkpoint), self._describe()
        if not saved or (saved.ranks, saved.splits) == (now.ranks, now.splits):
            self._stock["load_rng_state"](checkpoint)
            return
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(
                Path(str(checkpoint), _rng_file(saved.ranks, 0)), Path(folder, _rng_file(now.ranks, dist.get_rank()))
            )
            self._stock["load_rng_state"](folder)

    def load_best_model(self) -> None:
        if self._manifest(best := self._trainer.state.best_model_checkpoint) is None:
            self._stock["load_best_model"]()
        else:
            state.load_model(Path(best), self._specs)

    def _manifest(self, checkpoint: str) -> Manifest | None:
        manifest = Manifest.read(Path(checkpoint))
        if manifest is None and (self._layout.sharded_by or Path(checkpoint, state.SHARDS).exists()):
            raise ConfigurationError(
                f"{checkpoint} is no checkpoint that '{self._layout.sharded_by or 'ddp'}' can resume: it lacks "
                "distributed.json. Check the path, or resume it as it was trained."
            )
        return manifest

    def _check_data_position(self, checkpoint: str, saved: Manifest, now: Manifest) -> None:
        """Refuse another batch size, since the trainer finds its place in the data by counting steps."""
        anyway = "or set ignore_data_skip to go on from the start of the epoch"
        if self._has_multipack and saved.ranks != now.ranks:
            raise ConfigurationError(
                f"multipack dealt the batches of {checkpoint} to {saved.ranks} ranks. Resume on as many, {anyway}."
            )
        if saved.global_batch != now.global_batch:
            raise ConfigurationError(
                f"{checkpoint} took {saved.global_batch} examples a step, and this run takes {now.global_batch}. "
                f"Change gradient_accumulation_steps or the batch size to match, {anyway}."
            )

    def _describe(self, folder: Path | None = None) -> Manifest:
        args, files = self._args, []
        if folder is not None:
            files = [*folder.glob(f"{state.SHARDS}/*"), folder / state.SMALL_STATE, folder / state.SCHEDULER]
        return Manifest(
            args.world_size,
            self._layout.splits,
            args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size,
            {spec.name: list(spec.stock_shape) for spec in self._specs if spec.is_trained},
            {path.relative_to(str(folder)).as_posix(): path.stat().st_size for path in files},
        )


def _rng_file(ranks: int, rank: int) -> str:
    return "rng_state.pth" if ranks == 1 else f"rng_state_{rank}.pth"


def _check_shared(folder: Path) -> None:
    """Raise unless all ranks see the output folder, before the first checkpoint would."""
    marker = folder / f".{gather_objects(uuid.uuid4().hex)[0]}"
    if dist.get_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        marker.touch()
    dist.barrier()
    seen = gather_objects(marker.exists())
    if dist.get_rank() == 0:
        marker.unlink()
    if not all(seen):
        raise ConfigurationError(
            f"Rank {seen.index(False)} doesn't see rank 0's {folder}, where each writes its part of a checkpoint. "
            "Put the output on a shared file system, or set save_strategy to 'no'."
        )
