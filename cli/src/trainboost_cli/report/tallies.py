"""The summary of rows that are pairs, judged answers, prompts or labelled texts."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from trainboost_cli.methods.method import TokenRow

_SHOWN_CHARACTERS = 300  # of each stretch of an example
_SHOWN_LABELS = 12

LOSSES = {
    "long": "--max_length {} leaves out",
    "cut": "--max_length {} cuts off the whole answer of",
    "alike": "--max_length {} cuts off all that differs between the answers of",
    "same": "Both answers have the same tokens in",
    "unlabelled": "There is no token to train on in",
}


@dataclass
class Tally:
    max_length: int | None
    keeps_end: bool
    drops_long_rows: bool
    lengths: Counter[int] = field(default_factory=Counter)
    """Of each row's longest sequence, before any cut."""
    labels: Counter[str] = field(default_factory=Counter)
    cut: int = 0
    dropped: int = 0
    alike: int = 0
    """Pairs whose answers are the same in all that is kept of them."""
    lost: list[tuple[int, str]] = field(default_factory=list)
    """The number of each row that is left out or teaches nothing, with one of the words in `LOSSES`."""
    example: TokenRow | None = None
    digest: str = ""

    def count(self, rows: Iterable[TokenRow]) -> "Tally":
        digest = hashlib.sha256()
        for number, row in enumerate(rows):
            digest.update(json.dumps(row).encode())
            length = len(row.prompt) + max(map(len, row.answers.values()), default=0)
            self.lengths[length] += 1
            is_long = self.max_length is not None and length > self.max_length
            if is_long and (self.drops_long_rows or self._loses_answers(row)):
                self.dropped += 1
                self.lost.append((number, "long" if self.drops_long_rows else "cut"))
                continue
            self.cut += is_long
            self.labels.update(filter(None, [row.label]))
            kept = {self._kept(row.prompt + answer) for answer in row.answers.values()}
            if len(kept) < len(row.answers):
                self.alike += 1
                self.lost.append((number, "alike" if is_long else "same"))
            else:
                self.example = self.example or row
        self.digest = digest.hexdigest()[:16]
        return self

    @property
    def kept(self) -> int:
        return self.lengths.total() - self.dropped

    def lines(self) -> list[str]:
        lines, limit = [], f"--max_length {self.max_length}"
        if self.max_length and not self.drops_long_rows:
            lines.append(f"truncated: {self.cut:,} rows" + (f" are cut to {limit}" if self.cut else ""))
        if self.dropped or self.drops_long_rows:
            cause = f"are longer than {limit}" if self.drops_long_rows else f"have no answer within {limit}"
            lines.append(f"left out: {self.dropped:,} rows" + (f" {cause}" if self.dropped else ""))
        if self.alike:
            lines.append(f"teach nothing: {self.alike:,} pairs have the same tokens in both answers, as they are cut")
        if self.labels:
            shown = [f"{label[:40]} {count:,}" for label, count in self.labels.most_common(_SHOWN_LABELS)]
            more = f", and {len(self.labels) - len(shown):,} more" if len(self.labels) > len(shown) else ""
            lines.append(f"labels: {', '.join(shown)}{more}")
        return lines

    def show_example(self, tokenizer: PreTrainedTokenizerBase) -> str:
        assert self.example is not None
        prompt, answers, label, _ = self.example
        lines = [f"{name}: [[{abridged(tokenizer.decode(ids))}]]" for name, ids in answers.items()]
        lines = lines or ([f"label: {label}"] if label else [])
        return "\n".join([abridged(tokenizer.decode(prompt)).removesuffix("\n"), *lines])

    def _loses_answers(self, row: TokenRow) -> bool:
        return bool(row.answers) and not self.keeps_end and len(row.prompt) >= (self.max_length or 0)

    def _kept(self, ids: list[int]) -> tuple[int, ...]:
        return tuple(ids[-self.max_length :] if self.max_length and self.keeps_end else ids[: self.max_length])


def abridged(text: str) -> str:
    text = re.sub(r"(<[^<>]{1,30}>|\[[A-Z]+\])\1{2,}", lambda run: f"{run[1]} x {len(run[0]) // len(run[1])}", text)
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]} ... {text[-half:]}" if len(text) > _SHOWN_CHARACTERS else text
