"""Sums up a finished evaluation, and writes its files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy

from trainboost_cli.evaluation import page, store
from trainboost_cli.evaluation.metrics import is_higher_better
from trainboost_cli.evaluation.overlap import is_among
from trainboost_cli.evaluation.rows import Row, Rows
from trainboost_cli.evaluation.scores import Scores, compare, show
from trainboost_kit.data.fields import Example
from trainboost_kit.host.files import atomic, write_atomic

TrainedKeys = Mapping[str, numpy.ndarray | None]
"""For each model that may have been tuned, the sorted keys of its training rows, if they are known."""

_EXTRAS = ("is_cut", "tokens", "is_in_training_data", "is_out_of_turns", "task", "episode")
_LINE_BREAKS = {each: f"\\u{each:04x}" for each in (0x85, 0x2028, 0x2029)}  # legal in JSON, but readers split at them


class Results:
    def __init__(
        self, saved: store.Store, names: Sequence[str], metrics: Sequence[str], rows: Rows, trained: TrainedKeys
    ) -> None:
        self._saved, self._metrics, self._rows, self._trained = saved, metrics, rows, trained
        self._scores = {name: Scores(metrics, len(rows)) for name in names}
        for row, results in self._each_row():
            for name, result in results.items():
                self._scores[name].add(row.at, result)
        (self._first, first), *others = self._scores.items()
        self._differences = {name: [compare(first, scores, each) for each in metrics] for name, scores in others}

    def _each_row(self) -> Iterator[tuple[Row, dict[str, Example]]]:
        for row in self._rows:
            results = {}
            for name in self._scores:
                results[name] = {k: v for each in self._saved.get(name, row.at).values() for k, v in each.items()}
                if (keys := self._trained.get(name)) is not None:
                    results[name]["is_in_training_data"] = is_among(row.example, keys)
            yield row, results

    def table(self) -> list[list[str]]:
        heads = [each if is_higher_better(each) else f"{each} (lower is better)" for each in self._metrics]
        lines = ([name, *map(show, self._metrics, each.means.values())] for name, each in self._scores.items())
        return [["model", *heads], *lines]

    def verdicts(self) -> dict[str, list[str]]:
        return {
            f"{name}, against {self._first}": [f"{each.metric}: {each}" for each in found]
            for name, found in self._differences.items()
        }

    def warnings(self) -> Iterator[str]:
        total = f"of {len(self._rows):,}"
        for name, scores in self._scores.items():
            if cut := scores.counts["is_cut"]:
                yield f"{name}: {cut:,} {total} answers hit the length limit. To let them end, raise --max_new_tokens."
            if cut := scores.counts["is_out_of_turns"]:
                yield f"{name}: {cut:,} {total} episodes have no answer. Raise --max_tool_calling_iterations."
            if cut := scores.counts["is_shortened"]:
                yield f"{name}: {cut:,} {total} rows are too long, and only their start counts in the loss."
            for metric in self._metrics:
                if left := int((~scores.has(metric)).sum()):
                    yield f"{name}: {left:,} {total} rows have no {metric}, and don't count in it."
            if self._trained.get(name) is not None:
                seen = scores.counts["is_in_training_data"]
                effect = ", which flatters its scores" if seen else ""
                yield f"{name}: {seen:,} {total} rows are also in its training data{effect}."
            elif name in self._trained:
                yield f"{name}: its training data is unknown, so no row was checked against it. Add --train_data."

    def __str__(self) -> str:
        table = self.table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in table]
        for title, found in self.verdicts().items():
            lines += ["", title, *(f"  {each}" for each in found)]
        return "\n".join([*lines, "", *self.warnings()]).rstrip()

    def write(self, folder: Path, notes: Sequence[str]) -> None:
        """`scores.json` comes last, so that it stands for a finished evaluation."""
        with (
            atomic(folder / store.ANSWERS) as path,
            path.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            for row, results in self._each_row():
                file.writelines(f"{_as_json(self._line(name, row, each))}\n" for name, each in results.items())
        counts = {
            name: {
                "hit_length_limit": each.counts["is_cut"],
                "in_training_data": None if self._trained.get(name) is None else each.counts["is_in_training_data"],
            }
            for name, each in self._scores.items()
        }
        differences = {name: [each._asdict() for each in found] for name, found in self._differences.items()}
        facts = {"rows": len(self._rows), "against": self._first, "differences": differences, "counts": counts}
        write_atomic(folder / store.COMPARISON, _as_json({"format_version": 1, **facts}, 2))
        summary = page.Summary(self.table(), self.verdicts(), [*self.warnings(), *notes])
        write_atomic(folder / store.PAGE, page.render(self._rows, summary, self._metrics, self._each_row()))
        write_atomic(folder / store.SCORES, _as_json({name: each.means for name, each in self._scores.items()}, 2))

    def _line(self, model: str, row: Row, result: Example) -> Example:
        line = {"model": model, "row": row.number, "answer": result.get("answer"), "reference": row.reference}
        line |= {name: result.get(name) for name in self._metrics}
        line |= {name: result[name] for name in _EXTRAS if name in result}
        taken = {*line, *_EXTRAS}
        for name, value in row.columns.items():
            own = name
            while own in taken or (own != name and own in self._rows.names):
                own = f"data_{own}"
            line[own] = value
        return line


def _as_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has null in place of NaN and infinity."""
    value = json.loads(json.dumps(value), parse_constant=lambda name: None)
    return json.dumps(value, ensure_ascii=False, indent=indent).translate(_LINE_BREAKS)
