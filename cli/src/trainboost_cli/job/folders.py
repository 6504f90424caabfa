"""Finds the data files in a folder, and names those that a job leaves unread."""

import glob
import os
from collections.abc import Collection, Iterable, Iterator
from fnmatch import filter as matching
from pathlib import Path

from trainboost_kit.data.data_loss import MAX_LOST_SHARE
from trainboost_kit.data.documents import CODE, is_document, suffix_of
from trainboost_kit.data.examples import Reader, check_file, format_of
from trainboost_kit.data.picture_files import is_picture

_MAX_NAMED = 10
_SPLIT_WORDS = "a word such as 'train' in a name picks a split"
_HIDDEN = (".", "~$")
_NO_DATA = (*_HIDDEN, "README", "__pycache__")
_GENERATED = ("node_modules", "__pycache__", "site-packages")
# A folder that has all of one group was written by a run, perhaps by this one.
_RUN_FILES = (("training_args.bin",), ("checkpoint-[0-9]*",), ("steps.csv", "*report.html"))


class Documents(list[Path]):
    """Files that are each read whole."""


def file_rows(path: Path, reader: Reader) -> list[Path]:
    """A file that is named on its own, as a source's rows."""
    is_whole = format_of(path) is None or (format_of(path) == "text" and reader.whole_files)
    check_file(path, takes_documents=reader.task == "answers")
    return Documents([path]) if is_whole else [path]


def files_by_split(folder: Path, reader: Reader) -> dict[str, list[Path]]:
    """Assign files to splits by name, as `datasets` does. Empty if there is a data set card, or unwanted images."""
    card = folder / "README.md"
    if not folder.is_dir() or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        return {}
    if documents := _documents(folder, reader):
        return _documents_by_split(folder, documents)
    splits = {}
    for split, paths in _named_splits(folder).items():
        files = [path for path in paths if format_of(path) and not path.name.startswith("~$")]
        if metadata := [path for path in files if path.stem == "metadata"]:
            if not reader.pictures:
                return {}
            files = metadata
        files = [path for path in files if not reader.is_metadata(path)] or files
        # Text files beside tables are taken for notes, and skipped.
        splits[split] = [path for path in files if format_of(path) != "text"] or files
    return {split: files for split, files in splits.items() if files}


def _named_splits(folder: Path) -> dict[str, list[Path]]:
    from datasets.data_files import DataFilesDict, get_data_patterns

    base = glob.escape(str(folder.resolve()))
    found = DataFilesDict.from_patterns(get_data_patterns(base), base)
    return {str(split): [*map(Path, names)] for split, names in found.items()}


def _documents(folder: Path, reader: Reader) -> list[Path]:
    """The folder's documents, if it is read as those. Beside tables they are taken for notes, unless a flag says."""
    if reader.task != "answers" or reader.rules < 3:
        return []
    files = [*_walk(root := folder.resolve())]
    tables = [path for path in files if format_of(path) not in (None, "text") or path.suffix == ".arrow"]
    tables = [path for path in tables if not reader.is_metadata(path)]
    found = [path for path in files if is_document(path)]
    # A link may repeat a document, or lead to a private file. The Hub's cache, though, has nothing but links.
    found = [path for path in found if not path.is_symlink()] or [*{path.resolve(): path for path in found}.values()]
    others = [path for path in found if not (path.parent == root and path.name.startswith("README"))]
    if tables and not (reader.whole_files and len(others) > len(tables)):
        return []
    return others if all(format_of(path) for path in others) else found  # beside data files, a README is their card


def _walk(root: Path) -> Iterator[Path]:
    for path in sorted(root.iterdir()):
        if path.name.startswith(_HIDDEN) or path.name in _GENERATED:
            continue
        if path.is_file():
            yield path
        elif _is_open_folder(path):
            names = [each.name for each in path.iterdir()]
            if not any(all(matching(names, each) for each in group) for group in _RUN_FILES):
                yield from _walk(path)


def _is_open_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK)


def _documents_by_split(folder: Path, documents: list[Path]) -> dict[str, list[Path]]:
    """Names pick splits only where they cover the folder: a train.py and a test_train.py among others don't."""
    named = {split: set(paths) for split, paths in _named_splits(folder).items()}
    splits = {split: [path for path in documents if path in paths] for split, paths in named.items()}
    splits = {split: paths for split, paths in splits.items() if paths}
    needed = 1 - MAX_LOST_SHARE if any(suffix_of(path) in CODE for path in documents) else 0.5
    covered = [path for paths in splits.values() for path in paths]
    if len(splits) < 2 or len(set(covered)) < len(covered) or _size(covered) < needed * _size(documents):
        splits = {"train": documents}
    return {split: Documents(paths) for split, paths in splits.items()}


def note_unread_files(folder: Path, read: Collection[Path], has_pictures: bool, has_documents: bool) -> str | None:
    """A note on the folder's files that are not among those `read`, if any are."""
    unread = [path for path in _unread(folder, read) if not (has_pictures and is_picture(str(path), folder))]
    shown = _listed(sorted(unread, key=lambda path: (format_of(path) is None, path)), folder)
    cause = "they are links, no documents, or of another split" if has_documents else _SPLIT_WORDS
    return f"These files in {folder} are not read, since {cause}: {shown}." if unread else None


def lost_files_error(folder: Path, read: Collection[Path], reader: Reader) -> str | None:
    """An error message, if more than a small share of the folder's data is in files that belong to no split."""
    if not (unread := set(_unread(folder, read))):
        return None
    splits = files_by_split(folder, reader).values()
    in_splits = {path for files in splits for path in files}
    documents = {path for path in _walk(folder.resolve()) if is_document(path)} & unread - in_splits
    if any(isinstance(files, Documents) for files in splits):
        lost, cure = documents, "Links among documents aren't followed. Rename or copy those files, or move them away."
    else:
        lost = {path for path in unread if format_of(path) and not reader.is_metadata(path)} - in_splits
        texts = {path for path in unread if format_of(path) == "text"}
        lost -= texts if len(texts) <= len(in_splits) else set()  # a few are notes
        cure = "Text files can't go with tables. Rename those files, or move them away."
        are_most = len(documents) > len(in_splits) and _size(documents) > _size(in_splits)
        if are_most and reader.task == "answers" and reader.rules > 2:
            lost, cure = lost | documents, f"{cure} To train on the documents and not the tables, add --documents."
    if _size(lost) <= MAX_LOST_SHARE * (_size(lost) + _size(in_splits)):
        return None
    return (
        f"Over {MAX_LOST_SHARE:.0%} of the data in {folder} would not be read: {_listed(sorted(lost), folder)}. "
        f"Where {_SPLIT_WORDS}, every file needs one. {cure}"
    )


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _unread(folder: Path, read: Collection[Path]) -> list[Path]:
    root = folder.resolve()
    if not folder.is_dir() or not any(path.is_relative_to(root) for path in read):
        return []
    known = {path.resolve() for path in read}
    others = (path for path in root.rglob("*") if path.exists() and not _is_open_folder(path))
    others = (path for path in others if path.resolve() not in known)
    return [path for path in others if not any(part.startswith(_NO_DATA) for part in path.relative_to(root).parts)]


def _listed(paths: list[Path], folder: Path) -> str:
    names = [path.relative_to(folder.resolve()).as_posix() for path in paths[:_MAX_NAMED]]
    return ", ".join(names) + (f" and {len(paths) - _MAX_NAMED:,} more" if paths[_MAX_NAMED:] else "")
