"""The output folder: its checkpoints, where a run resumes, and the final save."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from transformers import Trainer

from trainboost import ConfigurationError
from trainboost_kit.contracts.capabilities import RANKS_MANIFEST
from trainboost_kit.host.files import flush, publish
from trainboost_kit.host.progress import phase
from trainboost_kit.models.adapter_base import FILE_NAME as BASE_RECORD
from trainboost_kit.models.training_record import TrainingRecord

CARD = "README.md"
REFERENCE = "reference.safetensors"
JOB_RECORD = "trainboost_job.json"
_LEFTOVERS = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("chat_template.jinja", BASE_RECORD),
)
MODEL_FILES = (
    *_LEFTOVERS,
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.safetensors"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "*processor_config.json", "chat_template.json", TrainingRecord.file_name),
)
"""What a saved model or adapter may consist of."""

_STATE = "trainer_state.json"
STATE_FILES = (
    *(_STATE, JOB_RECORD, REFERENCE, RANKS_MANIFEST, "shards/*", "entropy_ctrl_state.json"),
    *("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth"),
)
"""A checkpoint's other files, except the saved completions, which contain rows of the data."""


class NoRoomError(ConfigurationError):
    """The disk is too full for a run to begin."""


def find_resume(flag: object, output: Path) -> Path | None:
    if str(flag).lower() in ("none", "false"):
        return None
    folder = output if str(flag).lower() == "true" else Path(str(flag))
    found = last_checkpoint(folder) or (folder if folder is not output and is_complete(folder) else None)
    if found is None:
        raise ConfigurationError(
            f"{folder} holds no whole checkpoint. Check the path, or drop --resume_from_checkpoint."
        )
    return found


def last_checkpoint(output: Path) -> Path | None:
    """The latest complete checkpoint. An incomplete one lacks the trainer's state, which is written last."""
    return next((folder for _, folder in reversed(_checkpoints(output)) if is_complete(folder)), None)


def step_of(checkpoint: Path) -> int:
    return json.loads((checkpoint / _STATE).read_bytes())["global_step"]


def checkpoints_after(output: Path, step: int) -> list[Path]:
    return [folder for number, folder in _checkpoints(output) if number > step]


def remove_checkpoint(folder: Path) -> None:
    (folder / _STATE).unlink(missing_ok=True)  # first, so that a half-removed checkpoint doesn't look complete
    shutil.rmtree(folder)


@phase("Saving the result")
def save_result(trainer: Trainer, output: Path, complete: Callable[[Path], object]) -> list[str]:
    """Save the final model, and return the files' names. Each is written atomically, and the trainer's state last.

    `complete` adds files to the trainer's.
    """
    staging, writes = output / ".saving", trainer.args.should_save
    if writes:
        shutil.rmtree(staging, ignore_errors=True)
    trainer.accelerator.wait_for_everyone()
    try:
        trainer.save_model(str(staging))
        if not writes:
            return []
        trainer.state.save_to_json(str(staging / _STATE))
        complete(staging)
        return _move_files(staging, output)
    finally:
        if writes:
            shutil.rmtree(staging, ignore_errors=True)


def _move_files(staging: Path, output: Path) -> list[str]:
    if (output / CARD).exists():
        (staging / CARD).unlink(missing_ok=True)
    flush(staging)  # all first, so that the renames follow each other closely
    files = [path for path in staging.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda path: path.name == _STATE):
        target = output / path.relative_to(staging)
        target.parent.mkdir(exist_ok=True)
        publish(path, target)
    # An earlier run's weights, template or records would be taken for this one's.
    kept = {path.name for path in files}
    for path in [path for pattern in _LEFTOVERS for path in output.glob(pattern) if path.name not in kept]:
        path.unlink(missing_ok=True)
    return [path.relative_to(staging).as_posix() for path in files]


def _checkpoints(output: Path) -> list[tuple[int, Path]]:
    found = [each for each in output.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", each.name)]
    return sorted((int(each.name.partition("-")[2]), each) for each in found if each.is_dir())


def is_complete(checkpoint: Path) -> bool:
    try:
        return "global_step" in json.loads((checkpoint / _STATE).read_bytes())
    except (OSError, ValueError):
        return False
