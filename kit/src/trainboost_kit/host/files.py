"""Writes files so that they appear whole or not at all."""

import os
from pathlib import Path


def flush(folder: Path) -> None:
    """So that a power cut after a rename can't leave empty files under the new name."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def write_whole(path: Path, text: str) -> None:
    staged = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        staged.write_text(text, encoding="utf-8", errors="replace")
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
