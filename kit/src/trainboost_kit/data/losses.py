"""Counts the rows that are left out or lose their answer, by source. Past a small share of any source, a job stops."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from trainboost.errors import ConfigurationError

MOST_LOST = 0.05
ACCEPT = "To train on what is left, add --accept_data_loss."


class Reason(NamedTuple):
    summary: str
    """The start of a sentence that ends with "3 of 20 rows"."""
    cure: str


@dataclass
class _Loss:
    rows: int
    first: str
    """Where the first of them is, and what is wrong with it."""


@dataclass
class Losses:
    """A row's place is its source and then its number there, as in "a.csv, line 4"."""

    rows: Counter[str] = field(default_factory=Counter)
    """All that were read, by source."""
    lost: dict[str, dict[Reason, _Loss]] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    """Sentences on data files that are left out whole."""

    def read(self, place: str) -> None:
        self.rows[_source(place)] += 1

    def add(self, place: str, reason: Reason, cause: str = "") -> None:
        first = f"{place}, where it {cause}" if cause else place
        self.lost.setdefault(_source(place), {}).setdefault(reason, _Loss(0, first)).rows += 1

    def keep_only(self, places: Iterable[str]) -> None:
        """Count afresh, with these as the only rows."""
        self.rows, self.lost = Counter(map(_source, places)), {}

    def update(self, other: "Losses") -> None:
        self.rows.update(other.rows)
        for source, lost in other.lost.items():
            for reason, loss in lost.items():
                self.lost.setdefault(source, {}).setdefault(reason, _Loss(0, loss.first)).rows += loss.rows

    @property
    def share(self) -> float:
        """Of all sources together."""
        return sum(each.rows for lost in self.lost.values() for each in lost.values()) / (self.rows.total() or 1)

    def notes(self, *reasons: Reason) -> list[str]:
        return [self._sentence(source, each) for source, lost in self.lost.items() for each in reasons if each in lost]

    def check(self, least_rows: int = 0) -> None:
        """A source is judged once `least_rows` of it are read."""
        for sentence in self.unread:
            raise ConfigurationError(f"{sentence} {ACCEPT}")
        for source, lost in self.lost.items():
            rows = self.rows[source]
            if rows >= least_rows and sum(each.rows for each in lost.values()) > MOST_LOST * rows:
                raise ConfigurationError(f"{self.explain(source)} That is over {MOST_LOST:.0%} of the rows. {ACCEPT}")

    def explain(self, source: str) -> str:
        return " ".join(f"{self._sentence(source, reason)} {reason.cure}" for reason in self.lost[source])

    def _sentence(self, source: str, reason: Reason) -> str:
        loss = self.lost[source][reason]
        return f"{reason.summary} {loss.rows:,} of {self.rows[source]:,} rows. The first is {loss.first}."

    def to_json(self) -> list[object]:
        lost = [
            [source, *reason, each.rows, each.first]
            for source in self.lost
            for reason, each in self.lost[source].items()
        ]
        return [self.rows, lost]

    @classmethod
    def from_json(cls, rows: dict[str, int], lost: list[tuple[str, str, str, int, str]]) -> "Losses":
        losses = cls(Counter(rows))
        for source, summary, cure, count, first in lost:
            losses.lost.setdefault(source, {})[Reason(summary, cure)] = _Loss(count, first)
        return losses


def _source(place: str) -> str:
    return place.rpartition(", ")[0]
