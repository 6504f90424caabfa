"""Chooses a method's charts from what its trainer measured."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from trainboost_cli.methods.method import Method
from trainboost_cli.report.charts import Series


def curves_of(
    method: Method, training: Mapping[str, Mapping[int, float]], evaluations: Mapping[int, Mapping[str, Any]]
) -> dict[str, dict[str, Series]]:
    """`training` has each metric by step, and `evaluations` each step's log. A chart with no line is left out."""
    held_out: dict[str, dict[int, float]] = {}
    for step, logs in sorted(evaluations.items()):
        for key, value in logs.items():
            if key.startswith("eval_") and value is not None:
                held_out.setdefault(key.removeprefix("eval_"), {})[step] = value
    charts = {}
    for title, patterns in {"Loss": ("loss",), **method.curves}.items():
        names = [name for each in patterns for name in {**training, **held_out} if fnmatchcase(name, each)]
        lines: dict[str, Series] = {}
        for name in names:
            short = name.split("/")[1] if "/" in name else name
            labels = ("training", "held out") if patterns == (name,) else (short, f"{short}, held out")
            lines |= {
                label: list(each.get(name, {}).items())
                for label, each in zip(labels, (training, held_out), strict=True)
            }
        if lines:
            charts[title] = lines
    return charts


def lines_of(keys: Mapping[str, str], evaluations: Mapping[int, Mapping[str, Any]]) -> dict[str, Series]:
    """A line for each label in `keys`, from the entries of the logs that it names."""
    steps = sorted(evaluations.items())
    return {label: [(step, logs[key]) for step, logs in steps if key in logs] for label, key in keys.items()}
