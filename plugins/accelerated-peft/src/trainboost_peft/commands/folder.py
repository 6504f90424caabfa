"""A command's output folder."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trainboost import ConfigurationError
from trainboost_kit.host.files import atomic
from trainboost_kit.models.files import find_file


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Gives a folder to fill, which appears whole or not at all. Enter it first, so that a bad path fails at once."""
    output = output.resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir()) or output == Path.cwd()):
        raise ConfigurationError(f"{output} is in use already. Choose another --output, or remove it.")
    with ExitStack() as stack:
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            staged = stack.enter_context(atomic(output))
        except OSError as error:
            raise ConfigurationError(f"Can't write to {output}: {error.strerror}. Choose another --output.") from None
        staged.mkdir()
        yield staged


def copy_processor(name: str, folder: Path) -> None:
    """Copy the processor's files, which a model that takes images needs beside its tokenizer."""
    for filename in ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"):
        if path := find_file(name, filename):
            shutil.copyfile(path, folder / filename)
