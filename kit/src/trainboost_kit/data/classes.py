"""Texts, each with the name of its class."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from trainboost_kit.data.fields import Example, RowError, as_text, canonical
from trainboost_kit.data.shapes import Columns, Shape, read_text

_TEXTS = ("text", "sentence", "review", "comment", "content", "message", "tweet", "document", "body")
_LABELS = ("label_text", "label", "labels", "class", "category", "sentiment", "intent", "topic", "target")


@dataclass(frozen=True)
class Classes(Shape):
    def uses(self, name: str) -> bool:
        return canonical(name) in self.needed

    def read(self, row: Mapping[str, Any]) -> Example:
        text, label = self.needed
        if isinstance(row[label], list | dict):
            raise RowError(f"has several values in '{label}'. Give each row one label.")
        name = as_text(row[label]).strip()
        if isinstance(row[label], float) and row[label].is_integer():  # as in a column of numbers that has gaps
            name = str(int(row[label]))
        return {"text": read_text(row, text), "label": name}


def find_classes(known: Collection[str], columns: Columns) -> Classes | None:
    texts = _candidates(known, columns.text, _TEXTS, ("text",))
    labels = _candidates(known, columns.label, _LABELS, ("label_text", "label"))
    if not (texts and labels):
        return None
    for names, flag in ((texts, "--text_column"), (labels, "--label_column")):
        if len(names) > 1:
            raise RowError(f"has '{names[0]}' and '{names[1]}'. Choose one with {flag}.")
    return Classes("text and label", (texts[0], labels[0]))


def _candidates(known: Collection[str], named: str | None, usual: tuple[str, ...], best: tuple[str, ...]) -> list[str]:
    if named:
        return [canonical(named)]
    return [name for name in best if name in known][:1] or [name for name in usual if name in known]
