"""Finds the rows that a model was trained on. A run keeps a short hash of each prompt, and none of its text."""

from collections.abc import Iterable
from pathlib import Path

import numpy

from trainboost_kit.data.fields import Example
from trainboost_kit.data.row_keys import key_of

FILE_NAME = "_trained_rows.npy"
"""`--push_to_hub` leaves it out, since with the hashes one could confirm a guess at a row."""


def is_among(example: Example, keys: numpy.ndarray) -> bool:
    """For a model with no chat template, the system message was part of the prompt's text."""
    return any(keys[keys.searchsorted(key) % len(keys)] == key for key in (key_of(example), key_of(example, "")))


def keys_of(examples: Iterable[Example]) -> numpy.ndarray:
    return numpy.unique(numpy.fromiter(map(key_of, examples), numpy.int64))


def recorded_keys(name: str) -> numpy.ndarray | None:
    """Those of the run that a folder holds, or whose checkpoint it is."""
    folder = Path(name).resolve()
    try:
        keys = numpy.load((folder.parent if folder.match("checkpoint-*") else folder) / FILE_NAME, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return None
    return keys if len(keys) else None
