"""Reads one field of a row, and says what is wrong with it."""

import json
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any, Self

Example = dict[str, Any]

DATA_RULES = 2
"""The version of how rows are read, cut and rendered. A run that began under 1, in trainboost 0.2, resumes under it."""


class RowError(ValueError):
    """What is wrong with a row or header, as the rest of a sentence whose subject is its place."""


class BlankCell(RowError):
    """The row lacks what the message names, and is left out."""


class UselessRow(RowError):
    """The row is whole, but teaches nothing, and is left out."""


class WrittenFloat(float):
    """A number in JSON, whose text is as the file has it: 3.10 may be a version."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


@lru_cache(maxsize=1 << 15)
def canonical(name: object) -> str:
    """A column's name, whatever its letter case and spaces."""
    return re.sub(r"[\s_-]+", "_", str(name).strip("\ufeff").strip().casefold())


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == [] or value != value


def as_text(value: Any) -> str:
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | dict | list) else str(value)


def parsed(value: Any, name: str) -> Any:
    """A list or an object, which a table's cell holds as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "null")
    except (ValueError, RecursionError):
        raise RowError(f"has no valid JSON in '{name}'. Fix it, or remove the row.") from None


def is_structured(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and value.lstrip().startswith(("[", "{")))


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object in a column the keys of all the others, as nulls. A template would print them."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(each) for key, each in value.items() if each is not None}
        return [*map(cleaned, value)] if isinstance(value, list) and value and isinstance(value[0], dict) else value

    return {name: cleaned(value) for name, value in row.items()}
