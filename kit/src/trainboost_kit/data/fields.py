"""Reads one field of a row, and says what is wrong with it."""

import json
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any, Self

Example = dict[str, Any]

DATA_RULES = 3
"""The version of how rows are read, cut and rendered. A run resumes under the one that it began with.

1 is trainboost 0.2's. Up to 2, a folder's text files have a row on each line, and a mixture is split as one source.
"""
WHOLE_ROW = "row"


class RowError(ValueError):
    """What is wrong with a row or header. The message continues a sentence such as "a.csv, line 4 ..."."""


class MissingColumn(RowError):
    """It lacks a column that the user named."""


class BlankCell(RowError):
    """The row lacks what the message names, and is left out."""


class UselessRow(RowError):
    """The row is complete, but teaches nothing, and is left out."""


class SpelledFloat(float):
    """A JSON number that keeps its spelling, since 3.10 may be a version."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


@lru_cache(maxsize=1 << 15)
def canonical(name: object) -> str:
    """A column's name, normalised: lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", str(name).strip("\ufeff").strip().casefold())


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == [] or value != value


def as_text(value: Any) -> str:
    if isinstance(value, SpelledFloat):
        return value.text
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | dict | list) else str(value)


def parse_json(value: Any, name: str) -> Any:
    """Parse a string as JSON, which is how a table's cell holds a list or an object. Other values pass through."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "null")
    except (ValueError, RecursionError):
        raise RowError(f"has no valid JSON in '{name}'. Fix it, or remove the row.") from None


def is_structured(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and value.lstrip().startswith(("[", "{")))


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Drop the null keys that Arrow adds so that a column's objects are all alike. A template would print them."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(each) for key, each in value.items() if each is not None}
        return [*map(cleaned, value)] if isinstance(value, list) and value and isinstance(value[0], dict) else value

    return {name: cleaned(value) for name, value in row.items()}
