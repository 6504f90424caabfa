"""A command's output folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from trainboost import ConfigurationError
from trainboost_kit.host.files import atomic, locking_output
from trainboost_kit.models.files import copy_processor
from trainboost_kit.models.training_record import TrainingRecord

if TYPE_CHECKING:
    from trainboost_kit.models.saved import SavedModel


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Yields a folder to fill, which appears whole or not at all. Enter it first, so that a bad path fails at once."""
    output = output.resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir()) or output == Path.cwd()):
        raise ConfigurationError(f"{output} is in use already. Choose another --output, or remove it.")
    with staging(output) as staged:
        staged.mkdir()
        yield staged


@contextmanager
def staging(output: Path) -> Iterator[Path]:
    """Yields a temporary path that becomes `output`. Anything else written beside that path is removed."""
    with ExitStack() as stack:
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locking_output(output, output.with_name(f".{output.name}.lock")))
            staged = stack.enter_context(atomic(output))
        except OSError as error:
            raise ConfigurationError(f"Can't write to {output}: {error.strerror}. Choose another --output.") from None
        yield staged


def copy_side_files(saved: "SavedModel", folder: Path) -> None:
    """Copy the record of how training prompted, and the processor's files that a vision model needs."""
    if saved.training.prompt_form or saved.training.takes_pairs:
        TrainingRecord(prompt_form=saved.training.prompt_form, takes_pairs=saved.training.takes_pairs).write(folder)
    if saved.adapter:
        copy_processor(folder, saved.name)
    copy_processor(folder, saved.base, revision=saved.revision)
