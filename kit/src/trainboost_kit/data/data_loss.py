"""Counts the rows that are left out or lose their answer, by source. Past a small share of any source, a job stops."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from trainboost.errors import ConfigurationError

MAX_LOST_SHARE = 0.05
ACCEPT = "To train on what is left, add --accept_data_loss."


class LossReason(NamedTuple):
    summary: str
    """The start of a sentence that ends with "3 of 20 rows"."""
    cure: str


@dataclass
class LostRows:
    """The rows that one source loses for one reason."""

    reason: LossReason
    first: str
    """Where the first of them is, and what is wrong with it."""
    count: int = 0


@dataclass
class DataLoss:
    """A row's `place` is its source and then its number there, as in "a.csv, line 4"."""

    rows: Counter[str] = field(default_factory=Counter)
    """How many were read, by source."""
    lost: dict[str, dict[str, LostRows]] = field(default_factory=dict)
    """By source, and then by the reason's summary."""
    unread: list[str] = field(default_factory=list)
    """Messages about data files that aren't read at all."""

    def read(self, place: str) -> None:
        self.rows[source_of(place)] += 1

    def add(self, place: str, reason: LossReason, cause: str = "") -> None:
        self._group(source_of(place), reason, f"{place}, where it {cause}" if cause else place).count += 1

    def keep_only(self, places: Iterable[str]) -> None:
        """Count afresh, with these as the only rows."""
        self.rows, self.lost = Counter(map(source_of, places)), {}

    def update(self, other: "DataLoss") -> None:
        self.rows.update(other.rows)
        for source, each in other.groups():
            self._group(source, each.reason, each.first).count += each.count

    def groups(self) -> list[tuple[str, LostRows]]:
        return [(source, each) for source, lost in self.lost.items() for each in lost.values()]

    @property
    def share(self) -> float:
        """The share of rows lost, over all sources."""
        return sum(each.count for _, each in self.groups()) / (self.rows.total() or 1)

    def notes(self, *reasons: LossReason) -> list[str]:
        return [self._sentence(source, each) for source, each in self.groups() if each.reason in reasons]

    def check(self, min_rows: int = 0) -> None:
        """Raise if too much of any source is lost. A source is checked once `min_rows` of it are read."""
        for sentence in self.unread:
            raise ConfigurationError(f"{sentence} {ACCEPT}")
        for source, lost in self.lost.items():
            rows = self.rows[source]
            if rows >= min_rows and sum(each.count for each in lost.values()) > MAX_LOST_SHARE * rows:
                raise ConfigurationError(
                    f"{self.explain(source)} That is over {MAX_LOST_SHARE:.0%} of the rows. {ACCEPT}"
                )

    def explain(self, source: str) -> str:
        return " ".join(f"{self._sentence(source, each)} {each.reason.cure}" for each in self.lost[source].values())

    def _group(self, source: str, reason: LossReason, first: str) -> LostRows:
        return self.lost.setdefault(source, {}).setdefault(reason.summary, LostRows(reason, first))

    def _sentence(self, source: str, lost: LostRows) -> str:
        return f"{lost.reason.summary} {lost.count:,} of {self.rows[source]:,} rows. The first is {lost.first}."


def source_of(place: str) -> str:
    return place.rpartition(", ")[0]
