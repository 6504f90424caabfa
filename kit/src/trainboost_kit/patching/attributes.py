"""Overrides one attribute of an object for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set it on the instance alone. Afterwards the old value is back, or the class's shows again."""
    members = vars(owner)
    before = {name: members[name]} if name in members else {}
    members[name] = value
    try:
        yield
    finally:
        if before:
            members.update(before)
        else:
            members.pop(name, None)
