"""The output folder: what may be written to it, where a run resumes, and the final save."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from trainboost import ConfigurationError
from trainboost_kit.host.files import flush, publish
from trainboost_kit.models.adapter_base import FILE_NAME as BASE_RECORD

if TYPE_CHECKING:
    from transformers import Trainer


_STATE = "trainer_state.json"


def check_output(output: Path, use_peft: bool, may_be_used: bool) -> None:
    """Refuse an output folder that can't be used, before any training."""
    existing = next(folder for folder in (output, *output.resolve().parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ConfigurationError(f"Can't write to {output}: {error.strerror}. Choose another --output.") from None
    # transformers would put an old adapter on top of new weights, or a new one on top of old weights.
    kind, pattern = ("a whole model", "model*.safetensors") if use_peft else ("an adapter", "adapter_config.json")
    if any(output.glob(pattern)):
        raise ConfigurationError(f"{output} holds {kind} from another run. Choose another --output, or remove it.")
    if may_be_used:
        return
    if any(output.glob("*model*.safetensors")):
        raise ConfigurationError(f"{output} holds a finished run. Choose another --output, or add --overwrite.")
    if last := last_checkpoint(output):
        raise ConfigurationError(
            f"{output} holds a run that got as far as {last.name}. Add --resume_from_checkpoint to carry it on, "
            "or --overwrite to start again."
        )


def find_resume(flag: object, output: Path) -> Path | None:
    if str(flag).lower() in ("none", "false"):
        return None
    folder = output if str(flag).lower() == "true" else Path(str(flag))
    found = last_checkpoint(folder) or (folder if folder is not output and is_whole(folder) else None)
    if found is None:
        raise ConfigurationError(
            f"{folder} holds no whole checkpoint. Check the path, or drop --resume_from_checkpoint."
        )
    return found


def last_checkpoint(output: Path) -> Path | None:
    """The latest complete checkpoint. An incomplete one lacks the trainer's state, which is written last."""
    return next(filter(is_whole, reversed(_checkpoints(output))), None)


def step_of(checkpoint: Path) -> int:
    return json.loads((checkpoint / _STATE).read_bytes())["global_step"]


def checkpoints_after(output: Path, step: int) -> list[Path]:
    return [folder for folder in _checkpoints(output) if int(folder.name.partition("-")[2]) > step]


def remove_checkpoint(folder: Path) -> None:
    (folder / _STATE).unlink(missing_ok=True)  # first, so that no part of it looks whole
    shutil.rmtree(folder)


def save_result(trainer: "Trainer", output: Path) -> None:
    """Each file appears whole or not at all, and the trainer's state last."""
    staging, writes = output / ".saving", trainer.args.should_save
    if writes:
        shutil.rmtree(staging, ignore_errors=True)
    trainer.accelerator.wait_for_everyone()
    try:
        trainer.save_model(str(staging))
        if writes:
            trainer.state.save_to_json(str(staging / _STATE))
            _move_files(staging, output)
    finally:
        if writes:
            shutil.rmtree(staging, ignore_errors=True)


def _move_files(staging: Path, output: Path) -> None:
    flush(staging)  # all first, so that the renames follow each other closely
    files = [path for path in staging.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda path: path.name == _STATE):
        target = output / path.relative_to(staging)
        target.parent.mkdir(exist_ok=True)
        publish(path, target)
    if not any(path.name == BASE_RECORD for path in files):
        (output / BASE_RECORD).unlink(missing_ok=True)  # an earlier run's, on another base
    if any(path.name == "model.safetensors.index.json" for path in files):
        (output / "model.safetensors").unlink(missing_ok=True)  # an earlier run's, which would load first


def _checkpoints(output: Path) -> list[Path]:
    found = [each for each in output.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", each.name)]
    return sorted(filter(Path.is_dir, found), key=lambda folder: int(folder.name.partition("-")[2]))


def is_whole(checkpoint: Path) -> bool:
    try:
        return "global_step" in json.loads((checkpoint / _STATE).read_bytes())
    except (OSError, ValueError):
        return False
