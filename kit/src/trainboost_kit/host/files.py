"""Writes files and folders atomically: they appear complete or not at all."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trainboost.errors import ConfigurationError

_STAGED = ".partial"


def flush(folder: Path) -> None:
    """`fsync` every file in `folder`, which may also be a single file."""
    for each in filter(Path.is_file, [folder, *folder.rglob("*")]):
        with each.open("rb+") as file:
            os.fsync(file.fileno())


def publish(staged: Path, path: Path) -> None:
    """Rename a finished file or folder to `path`. It is flushed first, or a power cut could leave empty files."""
    flush(staged)
    if path.is_dir() and not any(path.iterdir()):
        path.rmdir()  # Windows renames nothing onto a folder
    staged.replace(path)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder. It becomes `path` if the block succeeds, or is removed."""
    with tempfile.TemporaryDirectory(_STAGED, f".{path.name}.", path.parent, ignore_cleanup_errors=True) as holder:
        yield (staged := Path(holder, path.name))
        publish(staged, path)


@contextmanager
def locking_output(output: Path, path: Path) -> Iterator[None]:
    """Keep other commands off `output` with a lock at `path`, and remove what a killed one had staged for it."""
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise ConfigurationError(
            f"Another command is writing to {output}. Wait for it, or choose another --output."
        ) from None
    with lock:
        try:
            for left in output.parent.glob(f".{glob.escape(output.name)}.????????{_STAGED}"):
                shutil.rmtree(left, ignore_errors=True)
            yield
        finally:
            with suppress(OSError):  # Windows removes it on release
                path.unlink()


def write_atomic(path: Path, text: str) -> None:
    with atomic(path) as staged:
        staged.write_text(text, encoding="utf-8", errors="replace")
