"""Gives one object another attribute for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """On the instance alone. Afterwards it has what it had, or again only its class's."""
    members = vars(owner)
    before = {name: members[name]} if name in members else {}
    members[name] = value
    try:
        yield
    finally:
        members.pop(name, None)
        members.update(before)
