"""Finds the data files in a folder, and names those that a job leaves unread."""

import glob
import os
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator
from fnmatch import filter as matching
from pathlib import Path

from trainboost import ConfigurationError
from trainboost_kit.data.data_loss import MAX_LOST_SHARE
from trainboost_kit.data.documents import CODE, is_document, suffix_of
from trainboost_kit.data.examples import Reader, check_file, format_of
from trainboost_kit.data.picture_files import is_picture

_MAX_NAMED = 10
_SPLIT_WORDS = "a word such as 'train' in a name picks a split"
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HIDDEN = (".", "~$", "__pycache__")
_DESCRIPTIONS = ("README", "LICENSE", "LICENCE", "COPYING")
_INSTALLED = ("node_modules", "site-packages")
_TOOL_FILES = ("package.json", "*-lock.json", "composer.json", "[jt]sconfig*.json")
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
    text = card.read_bytes() if card.is_file() else b""
    if not folder.is_dir() or (text.lstrip().startswith(b"---") and b"\nconfigs:" in text):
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
    """The folder's documents, if it is read as those."""
    if reader.task != "answers" or reader.rules < 3:
        return []
    root = folder.resolve()
    files = [path for path in _walk(root) if path.is_file()]
    found = [path for path in files if is_document(path)]
    # A link may repeat a document, or lead to a private file. The Hub's cache, though, has nothing but links.
    found = [path for path in found if not path.is_symlink()] or [*{path.resolve(): path for path in found}.values()]
    others = [path for path in found if not (path.parent == root and path.name.upper().startswith(_DESCRIPTIONS))]
    tables = [path for path in files if _is_table(path, reader)]
    if tables and not _wins_over_tables(folder, others, tables, reader.whole_files):
        return []
    if all(format_of(path) for path in others):  # beside data files, a README describes them
        return others
    ignored = _ignored_by_git(root) if (root / ".git").exists() else set()
    return [path for path in found if ignored.isdisjoint((path, *path.parents))]


def _is_table(path: Path, reader: Reader) -> bool:
    has_rows = format_of(path) not in (None, "text") or path.suffix == ".arrow"
    return has_rows and not (any(map(path.match, _TOOL_FILES)) or reader.is_metadata(path))


def _wins_over_tables(folder: Path, documents: list[Path], tables: list[Path], is_asked: bool) -> bool:
    """Documents may be notes on the tables, and tables may be the fixtures of source code. Raise if it isn't clear."""
    if len(documents) <= len(tables):
        return False
    if is_asked:
        return True
    names = [path.relative_to(folder.resolve()) for path in tables]
    to_train = [name for name in names if _TRAIN.search(name.as_posix())]
    is_most = _size(documents) > _size(tables) or len(documents) > 10 * len(tables)
    if not is_most or any(len(name.parts) <= 2 for name in to_train):
        return False
    are_fixtures = all(len(name.parts) > 1 for name in names) and _has_code(documents) and not to_train
    if are_fixtures and _size(tables) <= MAX_LOST_SHARE * _size(documents + tables):
        return True
    raise ConfigurationError(
        f"{folder} has tables ({_listed(tables, folder)}), but more documents ({_listed(documents, folder)}). "
        "To read the documents, add --documents. To read the tables, name them in place of the folder."
    )


def _has_code(documents: list[Path]) -> bool:
    return any(suffix_of(path) in CODE for path in documents)


def _ignored_by_git(root: Path) -> set[Path]:
    """In a checkout, these hold local secrets and built files. A checkout's fsmonitor would be run as a program."""
    command = "git -c core.fsmonitor= ls-files -z --others --ignored --exclude-standard --directory"
    try:
        names = subprocess.run(command.split(), cwd=root, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise ConfigurationError(
            f"git can't list the ignored files of {root}, which may hold secrets. "
            "See what `git status` says there, or use a copy that has no .git."
        ) from None
    return {root / os.fsdecode(name) for name in names.split(b"\0") if name}


def _walk(folder: Path) -> Iterator[Path]:
    """The files that aren't hidden, and the folders that aren't entered."""
    for path in sorted(folder.iterdir()):
        if path.exists() and not path.name.startswith(_HIDDEN):
            yield from _walk(path) if _is_entered(path) else [path]


def _is_entered(path: Path) -> bool:
    if not path.is_dir() or path.is_symlink() or path.name in _INSTALLED or not os.access(path, os.R_OK | os.X_OK):
        return False
    names = [each.name for each in path.iterdir()]
    return not any(all(matching(names, each) for each in group) for group in _RUN_FILES)


def _documents_by_split(folder: Path, documents: list[Path]) -> dict[str, list[Path]]:
    """Names pick splits only where they cover the folder: a train.py and a test_train.py among others don't."""
    named = {split: set(paths) for split, paths in _named_splits(folder).items()}
    splits = {split: [path for path in documents if path in paths] for split, paths in named.items()}
    splits = {split: paths for split, paths in splits.items() if paths}
    needed = 1 - MAX_LOST_SHARE if _has_code(documents) else 0.5
    covered = [path for paths in splits.values() for path in paths]
    if len(splits) < 2 or len(set(covered)) < len(covered) or _size(covered) < needed * _size(documents):
        splits = {"train": documents}
    return {split: Documents(paths) for split, paths in splits.items()}


def note_unread_files(folder: Path, read: Collection[Path], has_pictures: bool, has_documents: bool) -> str | None:
    """A note on the folder's files that are not among those `read`, if any are."""
    unread = [path for path in _unread(folder, read) if not (has_pictures and is_picture(str(path), folder))]
    shown = _listed(sorted(unread, key=lambda path: (format_of(path) is None, path)), folder)
    cause = (
        "they are no documents, or are links, ignored by git, or of another split" if has_documents else _SPLIT_WORDS
    )
    return f"These files in {folder} are not read, since {cause}: {shown}." if unread else None


def lost_files_error(folder: Path, read: Collection[Path], reader: Reader) -> str | None:
    """An error message, if more than a small share of the folder's data is in files that belong to no split."""
    if not (unread := {path for path in _unread(folder, read) if path.is_file()}):
        return None
    splits = files_by_split(folder, reader).values()
    in_splits = {path for files in splits for path in files}
    texts = {path for path in unread if format_of(path) == "text" and not path.name.upper().startswith(_DESCRIPTIONS)}
    if any(isinstance(files, Documents) for files in splits):
        links = {path for path in unread if path.is_symlink() and is_document(path)}
        lost = links | texts | unread.intersection(_documents(folder, reader))
        cause = "Links and what git ignores aren't read, nor, where names pick splits, a file whose name picks none."
    else:
        lost = {path for path in unread if format_of(path) and _is_table(path, reader)}
        lost |= texts if len(texts) > len(in_splits) else set()  # a few texts are notes
        cause = f"Where {_SPLIT_WORDS}, every file needs one, and text files can't go with tables."
    lost -= in_splits
    if _size(lost) <= MAX_LOST_SHARE * (_size(lost) + _size(in_splits)):
        return None
    return (
        f"Over {MAX_LOST_SHARE:.0%} of the data in {folder} would not be read: {_listed(sorted(lost), folder)}. "
        f"{cause} Rename or copy those files, or move them away."
    )


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _unread(folder: Path, read: Collection[Path]) -> list[Path]:
    root = folder.resolve()
    if not folder.is_dir() or not any(path.is_relative_to(root) for path in read):
        return []
    known = {path.resolve() for path in read}
    return [path for path in _walk(root) if path.resolve() not in known and not path.name.startswith("README")]


def _listed(paths: list[Path], folder: Path) -> str:
    names = [path.relative_to(folder.resolve()).as_posix() for path in paths[:_MAX_NAMED]]
    return ", ".join(names) + (f" and {len(paths) - _MAX_NAMED:,} more" if paths[_MAX_NAMED:] else "")
