"""Finds the rows that a model was trained on. A run keeps a short hash of each prompt, and none of its text."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy
from datasets import Dataset

from trainboost_cli.methods.tokenizing import each_row
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import Message
from trainboost_kit.data.pictures import IMAGES

FILE_NAME = "_trained_rows.npy"
"""`--push_to_hub` leaves it out, since with the hashes one could confirm a guess at a row."""

_TEXTS = ("prompt", "messages", "text", "text_pair", "chosen")


def text_of(turns: str | list[Message] | None) -> str:
    if not isinstance(turns, list):
        return turns or ""
    contents = (each.get("content") or "" for each in turns)
    return "\n".join(c if isinstance(c, str) else "".join(part.get("text", "") for part in c) for c in contents)


def key_of(example: Example, ignored_role: str = "system") -> int:
    """A hash of what the row asks. Case, white space and the answer don't count."""
    asked = next((example[name] for name in _TEXTS if example.get(name)), str(example.get("input_ids")))
    if isinstance(asked, list):
        last = max((at for at, each in enumerate(asked) if each["role"] == "user"), default=len(asked))
        asked = [each for each in asked[: last + 1] if each["role"] != ignored_role]
    words = f"{text_of(asked)} {example.get('text_pair') or ''}".casefold().split()
    words += [Path(each).name for each in example.get(IMAGES) or ()]
    return int.from_bytes(hashlib.sha256(" ".join(words).encode()).digest()[:8], signed=True)


def is_among(example: Example, keys: numpy.ndarray) -> bool:
    """For a model with no chat template, the system message was part of the prompt's text."""
    return any(keys[keys.searchsorted(key) % len(keys)] == key for key in (key_of(example), key_of(example, "")))


def keys_of(examples: Iterable[Example]) -> numpy.ndarray:
    return numpy.unique(numpy.fromiter(map(key_of, examples), numpy.int64))


def recordable_keys(rows: Any) -> numpy.ndarray:
    """Empty if a data set's prompts can't be read: in a stream, beside pictures, or once they are tokens."""
    names = set(rows.column_names) if isinstance(rows, Dataset) else set()
    is_readable = names and names.isdisjoint(("input_ids", IMAGES))
    return keys_of(each_row(rows.select_columns([name for name in _TEXTS if name in names])) if is_readable else ())


def record_rows(folder: Path, rows: Any) -> None:
    numpy.save(folder / FILE_NAME, recordable_keys(rows))


def recorded_keys(name: str) -> numpy.ndarray | None:
    """Those of the run that a folder holds, or whose checkpoint it is."""
    folder = Path(name).resolve()
    try:
        keys = numpy.load((folder.parent if folder.match("checkpoint-*") else folder) / FILE_NAME, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return None
    return keys if len(keys) else None
