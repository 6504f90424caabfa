"""Texts or pairs of texts, each with the name of its class."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from trainboost_kit.data.fields import Example, RowError, as_text, canonical, is_blank
from trainboost_kit.data.shapes import Columns, Shape, read_text

_TEXTS = ("text", "sentence", "review", "comment", "content", "message", "tweet", "document", "body")
_LABELS = ("label_text", "label", "labels", "class", "category", "sentiment", "intent", "topic", "target")
_PAIRS = (
    *(
        (f"{name}{a}", f"{name}{b}")
        for name in ("text", "sentence", "question")
        for a, b in ("12", ("_1", "_2"), ("_a", "_b"))
    ),
    *(("text", "text_pair"), ("premise", "hypothesis"), ("claim", "evidence")),
    *((first, second) for first in ("question", "query") for second in ("sentence", "passage", "document")),
)
# One of these may be a text on its own, so they are a pair only if no column is named.
_UNNAMED_PAIRS = (
    *((first, second) for first in ("title", "headline", "question", "query", "claim", "premise") for second in _TEXTS),
    *((first, "hypothesis") for first in _TEXTS),
    *(("subject", second) for second in ("body", "message")),
)
_ANY_TEXTS = {name for pair in (*_PAIRS, *_UNNAMED_PAIRS) for name in pair} - {"subject"} | {
    *("context", "prompt", "answer", "response", "abstract", "summary", "description")
}


@dataclass(frozen=True)
class Classes(Shape):
    """Rows for a classifier. `needed` names the text and the label, and `optional` the second text of a pair."""

    def uses(self, name: str) -> bool:
        return canonical(name) in (*self.needed, *self.optional)

    def read(self, row: Mapping[str, Any]) -> Example:
        text, label = self.needed
        if isinstance(row[label], list | dict):
            raise RowError(f"has several values in '{label}'. Give each row one label.")
        name = as_text(row[label]).strip()
        if isinstance(row[label], float) and row[label].is_integer():  # as in a column of numbers that has gaps
            name = str(int(row[label]))
        example = {"text": read_text(row, text), "label": name}
        for second in self.optional:
            example["text_pair"] = "" if is_blank(row.get(second)) else read_text(row, second)
        return example


def find_classes(known: Collection[str], columns: Columns, with_pairs: bool = True) -> Classes | None:
    texts, second = _candidates(known, columns.text, _TEXTS, ("text",)), columns.text_pair
    pairs = [pair for pair in _PAIRS if with_pairs and pair[0] in known and pair[1] in known]
    pairs = [pair for pair in pairs if pair[0] in texts or not (columns.text or "text" in known)]
    if with_pairs and not (pairs or columns.text or second):
        pairs = [pair for pair in _UNNAMED_PAIRS if pair[0] in known and pair[1] in known]
    if pairs:
        texts, second = [pairs[0][0]], second or pairs[0][1]
    labels = _candidates(known, columns.label, _LABELS, ("label_text", "label"))
    if not (texts and labels):
        return None
    for names, flag in ((texts, "--text_column"), (labels, "--label_column")):
        if len(names) > 1:
            raise RowError(f"has '{names[0]}' and '{names[1]}'. Choose one with {flag}.")
    unused = sorted(_ANY_TEXTS.intersection(known) - {texts[0], labels[0], canonical(second)})
    if unused and with_pairs and not columns.text:
        raise RowError(
            f"has text in '{texts[0]}' and in '{unused[0]}'. Name what to read with --text_column, "
            "and any second text with --text_pair_column."
        )
    kind, optional = ("two texts and label", (canonical(second),)) if second else ("text and label", ())
    return Classes(kind, (texts[0], labels[0]), optional)


def _candidates(known: Collection[str], named: str | None, usual: tuple[str, ...], best: tuple[str, ...]) -> list[str]:
    if named:
        return [canonical(named)]
    return [name for name in best if name in known][:1] or [name for name in usual if name in known]
