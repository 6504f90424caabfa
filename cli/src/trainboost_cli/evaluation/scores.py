"""A model's score on each row, their means, and whether two models differ by more than noise."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy

from trainboost_cli.evaluation.metrics import SHARES, is_higher_better

_Z = NormalDist().inv_cdf(0.975)
_LEAST_CHANGES = 6  # five tosses of a coin all fall alike in over 5% of tries


class Scores:
    """It holds a few numbers for each row, and no text."""

    def __init__(self, metrics: Sequence[str], rows: int) -> None:
        self.values = {metric: numpy.full(rows, numpy.nan) for metric in metrics}
        self.tokens = numpy.ones(rows)
        """The weight of each row's loss."""
        self.counts = Counter[str]()
        """Of the answers that hit the length limit, and the rows that were shortened or trained on."""
        self._labels: dict[str, int] = {}
        self._classes = numpy.zeros((2, rows * ("f1" in metrics)), int)

    def add(self, at: int, result: Mapping[str, Any]) -> None:
        for metric in self.values.keys() & result.keys():
            self.values[metric][at] = numpy.nan if result[metric] is None else result[metric]
        self.tokens[at] = result.get("tokens", self.tokens[at])
        self.counts.update(name for name, value in result.items() if name.startswith("is_") and value is True)
        if "f1" in self.values:
            labels = result["reference"], result["answer"]
            self._classes[:, at] = [self._labels.setdefault(each, len(self._labels)) for each in labels]
            self.values["f1"][at] = 0

    @property
    def means(self) -> dict[str, float]:
        """NaN for a metric that no row has."""
        return {metric: self.estimate(metric, self.has(metric))[0] for metric in self.values}

    def has(self, metric: str) -> numpy.ndarray:
        return ~numpy.isnan(self.values[metric])

    def estimate(self, metric: str, rows: numpy.ndarray) -> tuple[float, numpy.ndarray]:
        """The metric on these rows, and each row's influence on it, whose variance gives its standard error."""
        if not rows.any():
            return math.nan, numpy.zeros(0)
        if metric == "f1":
            return _macro_f1(self._classes[0], self._classes[1], int(self._classes.max()) + 1)
        values, weights = self.values[metric][rows], self.tokens[rows] if metric == "loss" else numpy.ones(rows.sum())
        mean = float(numpy.average(values, weights=weights))
        return mean, (values - mean) * weights / weights.mean()

    def to_json(self) -> dict[str, Any]:
        arrays = {"tokens": self.tokens.tolist(), "classes": self._classes.tolist(), "counts": dict(self.counts)}
        return {"values": {metric: each.tolist() for metric, each in self.values.items()}, **arrays}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        scores = cls([], 0)
        scores.values = {metric: numpy.array(each, float) for metric, each in data["values"].items()}
        scores.tokens, scores._classes = numpy.array(data["tokens"]), numpy.array(data["classes"], int)
        scores.counts.update(data["counts"])
        return scores

    def __str__(self) -> str:
        names = {"loss": "loss by token"}  # the trainer's own is a mean over its batches
        lines = [f"held-out {names.get(each, each)}: {show(each, value)}" for each, value in self.means.items()]
        if cut := self.counts["is_cut"]:
            lines.append(f"answers that hit the length limit: {cut:,}")
        return "\n".join(lines)


class Difference(NamedTuple):
    metric: str
    value: float
    low: float
    high: float
    """The ends of its 95% confidence interval."""
    rows: int
    verdict: str
    """better, worse, noise, same or incomparable."""

    def __str__(self) -> str:
        value, low, high = (show(self.metric, each, "+") for each in (self.value, self.low, self.high))
        if self.verdict == "incomparable":
            return "can't be compared, as the two were scored on different tokens or rows"
        words = {"same": "no difference on any row", "noise": "no clear difference, this may be noise"}
        return f"{value} (95% interval {low} to {high}): {words.get(self.verdict, f'{self.verdict}, beyond noise')}"


def show(metric: str, value: float, sign: str = "") -> str:
    if math.isnan(value):
        return "none"
    if metric in SHARES:
        return f"{value:{sign}.1%}"
    return f"{value:{sign}.1e}" if 0 < abs(value) < 0.0005 else f"{value:{sign}.3f}"


def compare(first: Scores, second: Scores, metric: str) -> Difference:
    """The second minus the first, paired by row, on the rows that both have.

    It is a t interval with two more rows, one for each side. For shares that is Bonett and Price's adjustment. It
    keeps the interval from collapsing where the rows are few, or all differ alike.
    """
    rows = first.has(metric) & second.has(metric)
    before, influence_before = first.estimate(metric, rows)
    after, influence_after = second.estimate(metric, rows)
    value, count = after - before, int(rows.sum())
    if not count or (metric == "loss" and (first.tokens != second.tokens).any()):
        return Difference(metric, value, math.nan, math.nan, count, "incomparable")
    differences = value + influence_after - influence_before
    pairs = numpy.stack([first.values[metric][rows], second.values[metric][rows]])
    changes = numpy.count_nonzero(abs(differences if metric == "f1" else pairs[1] - pairs[0]) > 1e-9)
    is_share = metric in SHARES or (metric != "loss" and numpy.isin(pairs, (0, 1)).all())  # as many rewards are
    step = 1.0 if is_share else abs(differences).max()
    padded = numpy.append(differences, (step, -step))
    margin = _student_quantile(count + 1) * padded.std(ddof=1) / math.sqrt(len(padded))
    low, high = min(padded.mean() - margin, value), max(padded.mean() + margin, value)
    if changes < _LEAST_CHANGES:
        low, high = min(low, 0), max(high, 0)
    if is_share:
        low, high = max(low, -1), min(high, 1)
    verdict = "noise" if low <= 0 <= high else "better" if (value > 0) == is_higher_better(metric) else "worse"
    return Difference(metric, value, float(low), float(high), count, verdict if changes else "same")


def _student_quantile(freedom: int) -> float:
    """The t distribution's, at 97.5%, by Fisher's expansion."""
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)


def _macro_f1(right: numpy.ndarray, found: numpy.ndarray, labels: int) -> tuple[float, numpy.ndarray]:
    """The mean F1 of the labels that occur, each 2 * hits / (rows + answers), and its derivative by a row's weight."""
    is_hit = right == found
    sizes = numpy.bincount(right, minlength=labels) + numpy.bincount(found, minlength=labels)
    f1 = 2 * numpy.bincount(right[is_hit], minlength=labels) / sizes
    slopes = (2 * is_hit - f1[right]) / sizes[right] - f1[found] / sizes[found]
    return float(f1.mean()), slopes * len(right) / labels
