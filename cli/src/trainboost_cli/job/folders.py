"""Finds the data files in a folder, and names those that a job leaves unread."""

import glob
from collections.abc import Collection
from pathlib import Path

from trainboost_kit.data.data_loss import MAX_LOST_SHARE
from trainboost_kit.data.examples import Reader, format_of
from trainboost_kit.data.picture_files import is_picture

_MAX_NAMED = 10
_NO_DATA = (".", "~$", "README")


def files_by_split(folder: Path, reader: Reader) -> dict[str, list[Path]]:
    """Assign files to splits by name, as `datasets` does. Empty if there is a data set card, or unwanted images."""
    from datasets.data_files import DataFilesDict, get_data_patterns

    card = folder / "README.md"
    if not folder.is_dir() or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        return {}
    base = glob.escape(str(folder.resolve()))
    splits = {}
    for split, names in DataFilesDict.from_patterns(get_data_patterns(base), base).items():
        files = [path for path in map(Path, names) if format_of(path) and not path.name.startswith("~$")]
        if metadata := [path for path in files if path.stem == "metadata"]:
            if not reader.pictures:
                return {}
            files = metadata
        files = [path for path in files if not reader.is_metadata(path)] or files
        # Text files beside tables are taken for notes, and skipped.
        splits[str(split)] = [path for path in files if format_of(path) != "text"] or files
    return {split: files for split, files in splits.items() if files}


def note_unread_files(folder: Path, read: Collection[Path], has_pictures: bool) -> str | None:
    """A note on the folder's files that are not among those `read`, if any are."""
    unread = [path for path in _unread(folder, read) if not (has_pictures and is_picture(str(path), folder))]
    shown = _listed(sorted(unread, key=lambda path: (format_of(path) is None, path)), folder)
    note = f"These files in {folder} are not read, since a word such as 'train' in a name picks a split: {shown}."
    return note if unread else None


def lost_files_error(folder: Path, read: Collection[Path], reader: Reader) -> str | None:
    """An error message, if more than a small share of the folder's data is in files that belong to no split."""
    if not (unread := [path for path in _unread(folder, read) if format_of(path) and not reader.is_metadata(path)]):
        return None
    in_splits = {path for files in files_by_split(folder, reader).values() for path in files}
    texts = [path for path in unread if format_of(path) == "text"]
    lost = sorted(set(unread) - in_splits - set(texts if len(texts) <= len(in_splits) else ()))  # a few are notes
    size = sum(path.stat().st_size for path in lost)
    if size <= MAX_LOST_SHARE * (size + sum(path.stat().st_size for path in in_splits)):
        return None
    return (
        f"Over {MAX_LOST_SHARE:.0%} of the data in {folder} would not be read: {_listed(lost, folder)}. "
        "Where a word such as 'train' picks a split, every file needs one, and text files can't go with tables. "
        "Rename those files, or move them away."
    )


def _unread(folder: Path, read: Collection[Path]) -> list[Path]:
    root = folder.resolve()
    if not folder.is_dir() or not any(path.is_relative_to(root) for path in read):
        return []
    known = {path.resolve() for path in read}
    others = (path for path in root.rglob("*") if path.is_file() and path.resolve() not in known)
    return [path for path in others if not any(part.startswith(_NO_DATA) for part in path.relative_to(root).parts)]


def _listed(paths: list[Path], folder: Path) -> str:
    names = [path.relative_to(folder.resolve()).as_posix() for path in paths[:_MAX_NAMED]]
    return ", ".join(names) + (f" and {len(paths) - _MAX_NAMED:,} more" if paths[_MAX_NAMED:] else "")
