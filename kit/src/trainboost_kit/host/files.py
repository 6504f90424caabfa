"""Writes files and folders so that they appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def flush(folder: Path) -> None:
    """Put all the files in `folder` on the disk. It may also be a single file."""
    for each in filter(Path.is_file, [folder, *folder.rglob("*")]):
        with each.open("rb+") as file:
            os.fsync(file.fileno())


def publish(staged: Path, path: Path) -> None:
    """Give a finished file or folder its name. It is flushed first, or a power cut could leave empty files there."""
    flush(staged)
    if path.is_dir() and not any(path.iterdir()):
        path.rmdir()  # Windows renames nothing onto a folder
    staged.replace(path)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Gives a name at which to make a file or folder. It becomes `path` if the block succeeds, or is removed."""
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent, ignore_cleanup_errors=True) as holder:
        yield (staged := Path(holder, path.name))
        publish(staged, path)


def write_whole(path: Path, text: str) -> None:
    with atomic(path) as staged:
        staged.write_text(text, encoding="utf-8", errors="replace")
