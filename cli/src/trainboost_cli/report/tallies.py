"""Tokenises a split as the trainer will, and counts its lengths, what is cut, and what is trained."""

import hashlib
import json
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy
from transformers import PreTrainedTokenizerBase
from trl import pack_dataset

from trainboost_cli.job.arguments import Job
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_cli.methods.method import TokenRow
from trainboost_kit.host.progress import track

_SHOWN_CHARACTERS = 300  # of each stretch of an example
_SHOWN_LABELS = 12

LOSS_SUMMARIES = {
    "long": "--max_length {} leaves out",
    "cut": "--max_length {} cuts off the whole answer of",
    "alike": "--max_length {} cuts off all that differs between the answers of",
    "same": "Both answers have the same tokens in",
    "unlabelled": "There is no token to train on in",
}


@dataclass
class Tally:
    max_length: int | None = None
    """Where rows are cut."""
    lengths: Counter[int] = field(default_factory=Counter)
    """The length of each row's longest sequence, before any cut."""
    cut: int = 0
    unlabelled: int = 0
    batched: int = 0
    """The rows that batches are made of, or with --packing and --dataloader_drop_last, the blocks."""
    lost: list[tuple[int, str]] = field(default_factory=list)
    """The index of each row that is left out or teaches nothing, with its key in `LOSS_SUMMARIES`."""
    row_tokens: "array[int]" = field(default_factory=lambda: array("i"))
    """The tokens that each row runs, which are none if it is left out."""
    row_labels: "array[int]" = field(default_factory=lambda: array("i"))
    """Those that are trained, in supervised tuning."""
    lines: list[str] = field(default_factory=list)
    """The counts in words, ending with the title of the `example`."""
    example: str = ""
    digest: str = ""
    """A hash of every token and label, in order."""

    @property
    def tokens(self) -> int:
        return sum(self.row_tokens)

    @property
    def labels(self) -> int:
        return sum(self.row_labels)

    def count(self, job: Job, processor: Any, rows: Any) -> None:
        (self._count_labels if job.method.is_supervised else self._count_rows)(job, processor, rows)

    def _count_labels(self, job: Job, tokenizer: PreTrainedTokenizerBase, rows: Any) -> None:
        args, rows = job.args, job.method.tokenize(rows, tokenizer, job.args)
        limit = self.max_length = None if args.packing and args.packing_strategy != "bfd" else args.max_length
        kept = (
            slice(-limit, None) if limit and args.truncation_mode == "keep_end" and not args.packing else slice(limit)
        )
        digests = [hashlib.sha256() for _ in range(3)]
        for batch in rows.select_columns(["input_ids", "labels"]).with_format("arrow").iter(batch_size=1024):
            column = batch["labels"].combine_chunks()
            lengths = column.value_lengths().to_numpy().astype(int)
            contents = lengths, batch["input_ids"].combine_chunks().flatten().to_numpy(), column.flatten().to_numpy()
            for digest, values in zip(digests, contents, strict=True):  # apart, so that the batch size doesn't count
                digest.update(values.astype("<i8").tobytes())
            shortened = lengths.clip(max=limit)
            starts = lengths.cumsum() - (shortened if kept.start else lengths)
            so_far = numpy.concatenate([[0], (column.flatten().to_numpy() != -100).cumsum()])
            # Nothing predicts a row's first token.
            labels = so_far[starts + shortened] - so_far[starts + shortened.clip(max=1)]
            before = self.lengths.total()
            for at in numpy.flatnonzero(labels == 0).tolist():
                self.lost.append((before + at, "cut" if shortened[at] < lengths[at] else "unlabelled"))
            self.lengths.update(lengths.tolist())
            self.cut += int((shortened < lengths).sum())
            self.row_tokens.extend((shortened * (labels > 0)).tolist())
            self.row_labels.extend(labels.tolist())
            if labels.any() and not self.example:
                row = batch.slice(int(labels.nonzero()[0][0]), 1).to_pylist()[0]
                self.example = _show_labels(tokenizer, row["input_ids"][kept], row["labels"][kept])
        self.unlabelled = len(self.lost)
        self.batched = self.lengths.total() - (self.unlabelled if limit else 0)
        if args.packing and args.dataloader_drop_last and args.max_length:
            blocks = pack_dataset(rows.select_columns(["input_ids"]), args.max_length, args.packing_strategy)
            self.batched = sum(1 for _ in blocks)
        self.digest = hashlib.sha256(b"".join(each.digest() for each in digests)).hexdigest()[:16]
        self.lines = [
            self._truncated(),
            f"with no token to train on: {self.unlabelled:,} rows",
            f"trained: {self.labels:,} of {self.tokens:,} tokens ({self.labels / (self.tokens or 1):.0%})",
            "an example, with its trained tokens in [[ ]]:",
        ]

    def _count_rows(self, job: Job, processor: Any, rows: Any) -> None:
        """For rows that are pairs, labelled answers, prompts or labelled texts."""
        drops_long, keeps_end = job.method.drops_long_rows, getattr(job.args, "truncation_mode", None) == "keep_end"
        limit = self.max_length = getattr(job.args, "max_length", None)
        kept = slice(-limit, None) if limit and keeps_end else slice(limit)
        digest, classes = hashlib.sha256(), Counter[str]()
        for number, row in enumerate(track(job.method.token_rows(rows, processor, job.args), "Counting rows")):
            digest.update(json.dumps(row).encode())
            length = len(row.prompt) + max(map(len, row.answers.values()), default=0)
            self.lengths[length] += 1
            is_long = limit is not None and length > limit
            if is_long and (drops_long or (row.answers and not keeps_end and len(row.prompt) >= (limit or 0))):
                self.lost.append((number, "long" if drops_long else "cut"))
                self.row_tokens.append(0)
                continue
            self.row_tokens.append(sum(len((row.prompt + each)[kept]) for each in row.answers.values() or [[]]))
            self.batched, self.cut = self.batched + 1, self.cut + is_long
            classes.update(filter(None, [row.label]))
            if len({tuple((row.prompt + answer)[kept]) for answer in row.answers.values()}) < len(row.answers):
                self.lost.append((number, "alike" if is_long else "same"))
            else:
                self.example = self.example or _show_row(tokenizer_of(processor), row)
        self.digest = digest.hexdigest()[:16]
        self.lines = [*self._describe_rows(drops_long, classes), "an example:"]

    def _describe_rows(self, drops_long: bool, classes: Counter[str]) -> Iterator[str]:
        if self.max_length and not drops_long:
            yield self._truncated()
        if (dropped := self.lengths.total() - self.batched) or drops_long:
            cause = "are longer than" if drops_long else "have no answer within"
            yield f"left out: {dropped:,} rows" + (f" {cause} --max_length {self.max_length}" if dropped else "")
        if alike := len(self.lost) - dropped:
            yield f"teach nothing: {alike:,} pairs have the same tokens in both answers, as they are cut"
        if shown := [f"{label[:40]} {count:,}" for label, count in classes.most_common(_SHOWN_LABELS)]:
            more = f", and {len(classes) - len(shown):,} more" if len(classes) > len(shown) else ""
            yield f"labels: {', '.join(shown)}{more}"

    def _truncated(self) -> str:
        return f"truncated: {self.cut:,} rows" + (f" are cut to --max_length {self.max_length}" if self.cut else "")


def _show_labels(tokenizer: PreTrainedTokenizerBase, ids: list[int], labels: list[int]) -> str:
    parts = []
    for is_trained, places in groupby(range(len(ids)), lambda at: at > 0 and labels[at] != -100):
        text = _abridged(tokenizer.decode([ids[at] for at in places]))
        parts.append(f"[[{text}]]" if is_trained else text)
    return "".join(parts[:8]) + (" ..." if len(parts) > 8 else "")


def _show_row(tokenizer: PreTrainedTokenizerBase, row: TokenRow) -> str:
    lines = [f"{name}: [[{_abridged(tokenizer.decode(ids))}]]" for name, ids in row.answers.items()]
    lines = lines or ([f"label: {row.label}"] if row.label else [])
    return "\n".join([_abridged(tokenizer.decode(row.prompt)).removesuffix("\n"), *lines])


def _abridged(text: str) -> str:
    text = re.sub(r"(<[^<>]{1,30}>|\[[A-Z]+\])\1{2,}", lambda run: f"{run[1]} x {len(run[0]) // len(run[1])}", text)
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]} ... {text[-half:]}" if len(text) > _SHOWN_CHARACTERS else text
