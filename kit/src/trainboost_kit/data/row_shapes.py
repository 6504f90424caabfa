"""Finds the shape of each row, where rows may differ in their keys."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice, tee
from typing import Any

from trainboost.errors import ConfigurationError
from trainboost_kit.data.fields import RowError, canonical
from trainboost_kit.data.shapes import Shape

_FIRST_ROWS = 30  # one of which must have a known shape
_MAX_SHAPES = 256  # in the cache

Row = Mapping[str, Any]


def with_shapes(
    rows: Iterable[tuple[int, Any]], place: str, find: Callable[[list[str]], Shape], rules: int
) -> Iterator[tuple[int, Row, Shape]]:
    """A row gets the shape that its keys match. If none does, or it lacks only optional keys, it gets an earlier row's.

    Under version 1 of the `rules`, the first row decides.
    """

    def keys_of(row: Row) -> list[str]:
        return [name for name, value in row.items() if value is not None or rules == 1]

    objects, ahead = tee(_objects(rows, place))
    shapes: dict[frozenset[str], Shape] = {}
    for _, row in islice(ahead, _FIRST_ROWS):
        with suppress(RowError):
            shapes[frozenset(keys_of(row))] = find(keys_of(row))
            break
    del ahead  # or it would hold every row
    for number, row in objects:
        try:
            shapes = shapes or {frozenset(row): find(list(row))}
        except RowError as error:
            raise ConfigurationError(f"{place} {number} {error}") from None
        if (shape := shapes.get(keys := frozenset(keys_of(row)))) is None:
            wider = [shapes[each] for each in shapes if keys < each or rules == 1]
            known = set(map(canonical, keys))
            shape = next((each for each in wider if known.issuperset(each.needed) or rules == 1), None)
            try:
                shape = shape or find(keys_of(row))
            except RowError:
                shape = next(iter(wider or shapes.values()))
            if len(shapes) < _MAX_SHAPES:
                shapes[keys] = shape
        yield number, row, shape


def _objects(rows: Iterable[tuple[int, Any]], place: str) -> Iterator[tuple[int, Row]]:
    for number, row in rows:
        if not isinstance(row, Mapping):
            problem = f"holds a {type(row).__name__}, and not an object with named fields."
            raise ConfigurationError(f"{place} {number} {problem}")
        if row:
            yield number, row
