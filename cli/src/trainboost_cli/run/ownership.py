"""Keeps a run from replacing its own inputs, a user's files, or another run that is still going."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.vocabulary import template_path
from trainboost_cli.report.page import SIGNATURE, Point
from trainboost_cli.run.output import MODEL_FILES, checkpoints_after, is_complete, last_checkpoint, step_of
from trainboost_kit.host.files import locking_output

# A run that fails early leaves only these, so their first bytes must tell them from a user's files.
_REPORTS = {"steps.csv": ",".join(Point._fields), "report.html": SIGNATURE, "_report.html": SIGNATURE}
_CHECKPOINT_FILES = ("trainer_state.json", "training_args.bin", "*.pt", "*.safetensors", "shards", "global_step*")


@contextmanager
def claim(output: Path) -> Iterator[None]:
    """Make the folder, and lock it for the run. A new one that stays empty is removed."""
    is_new = not output.exists()
    try:
        with ExitStack() as stack:
            try:
                output.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=output).close()
                stack.enter_context(locking_output(output, output / ".lock"))
            except OSError as error:
                raise ConfigurationError(
                    f"Can't write to {output}: {error.strerror}. Choose another --output."
                ) from None
            yield
    finally:
        with suppress(OSError):
            if is_new:
                output.rmdir()


def check_inputs(job: Job, output: Path, written: Sequence[str] = ("checkpoint-*", *MODEL_FILES, *_REPORTS)) -> None:
    """No flag allows a run to write over what it reads. `written` has patterns for what it puts in `output`."""
    inputs = {
        "--model": [job.model.model_name_or_path, job.adapter and job.adapter.name],
        **job.data_names,
        "--chat_template_path": [template_path(job.args)],
        "a teacher's or reward model's flag": [each.saved.name for each in job.other_models.values()],
    }
    for flag, names in inputs.items():
        for path in (Path(name).resolve() for name in names if name and Path(name).exists()):
            if not path.is_relative_to(output.resolve()):
                continue
            top = next(iter(path.relative_to(output.resolve()).parts), None)
            if top is None or any(fnmatch(top, each) for each in written):
                raise ConfigurationError(
                    f"The run could write over {path}, which {flag} names. Choose another --output."
                )


def check_output(job: Job, output: Path, resume: Path | None) -> list[Path]:
    """Check the output folder. Returns its stale checkpoints, which a later resume would mistake for this run's."""
    step = step_of(resume) if resume and resume.resolve().parent == output.resolve() else 0
    _check_files(output, job.model.use_peft, may_be_used=job.overwrite or step > 0)
    later = checkpoints_after(output, step)
    for folder in later:  # even an unfinished checkpoint is empty, or has a trainer's file
        if any(folder.iterdir()) and not any(any(folder.glob(each)) for each in (*MODEL_FILES, *_CHECKPOINT_FILES)):
            raise ConfigurationError(f"{folder} is no checkpoint, but has the name of one. Rename or move it.")
    # An incomplete checkpoint after the resumed one is left over from a killed run.
    if not job.overwrite and any(is_complete(each) or not step for each in later):
        raise ConfigurationError(f"{output} has later checkpoints, up to {later[-1].name}. --overwrite removes them.")
    return later


def _check_files(output: Path, use_peft: bool, may_be_used: bool) -> None:
    """`may_be_used` allows the files of an earlier run, and never other files of the same names."""
    has_run = last_checkpoint(output) or any(output.glob("trainer_state.json")) or any(output.glob("training_args.bin"))
    foreign = [path for name, start in _REPORTS.items() for path in output.glob(name) if not _begins_with(path, start)]
    foreign += [] if has_run else [path for pattern in MODEL_FILES for path in output.glob(pattern)]
    if foreign:
        names = ", ".join(sorted({path.name for path in foreign})[:5])
        raise ConfigurationError(
            f"{output} has files of yours, which this run would replace: {names}. "
            "Choose another --output, or move them."
        )
    # transformers would put an old adapter on top of new weights, or a new one on top of old weights.
    kind, pattern = ("a full model", "model*.safetensors") if use_peft else ("an adapter", "adapter_config.json")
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


def _begins_with(path: Path, start: str) -> bool:
    with path.open("rb") as file:
        return start.encode() in file.read(1024)
