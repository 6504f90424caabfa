"""Finds the data files in a folder, and names those that a job leaves unread."""

import glob
from collections.abc import Collection
from pathlib import Path

from trainboost_kit.data.examples import format_of
from trainboost_kit.data.picture_files import SUFFIXES

_MOST_NAMED = 10


def files_by_split(folder: Path, takes_images: bool = False) -> dict[str, list[Path]]:
    """As `datasets` tells splits from names. Empty for a folder with a data set card, or unwanted images."""
    from datasets.data_files import DataFilesDict, get_data_patterns

    card = folder / "README.md"
    if not folder.is_dir() or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        return {}
    base = glob.escape(str(folder.resolve()))
    splits = {}
    for split, names in DataFilesDict.from_patterns(get_data_patterns(base), base).items():
        files = [path for path in map(Path, names) if format_of(path) and not path.name.startswith("~$")]
        if metadata := [path for path in files if path.stem == "metadata"]:
            if not takes_images:
                return {}
            files = metadata
        # Text files beside tables are taken for notes, and skipped.
        splits[str(split)] = [path for path in files if format_of(path) != "text"] or files
    return {split: files for split, files in splits.items() if files}


def name_unread(folder: Path, read: Collection[Path], has_pictures: bool = False) -> str | None:
    """A note on the folder's files that are not among those `read`, if any are."""
    root = folder.resolve()
    if not folder.is_dir() or not any(path.is_relative_to(root) for path in read):
        return None
    others = (path.relative_to(root) for path in root.rglob("*") if path.is_file() and path not in read)
    unread = [path for path in others if not any(part.startswith((".", "~$", "README")) for part in path.parts)]
    unread = [path for path in unread if not (has_pictures and path.suffix.lower() in SUFFIXES)]
    names = [path.as_posix() for path in sorted(unread, key=lambda path: (format_of(path) is None, path))]
    shown = ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else "")
    return (
        f"Not read, of the files in {folder}, where a word such as 'train' picks a split: {shown}." if names else None
    )
