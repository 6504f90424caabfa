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
from trainboost_cli.job.turn_trees import TurnTrees, may_share_prefixes, uses_trees
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_cli.methods.method import TokenRow
from trainboost_cli.methods.trees import Branch, distinct_tokens, fit, fit_rows, kept_tokens, unfold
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
    trees: int = 0
    branches: int = 0
    """Of those trees."""
    repeats: int = 0
    """The tokens that branches share with earlier ones. `row_tokens` leaves them out."""
    most_branches: int = 1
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
        if job.has_pictures and uses_trees(job) and "tools" in rows.column_names:
            rows = TurnTrees.of(job, tokenizer).grow(rows)
        kept = kept_tokens(args, args.packing)
        limit = self.max_length = -kept.start if kept.start else kept.stop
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
            is_cut, before = shortened < lengths, self.lengths.total()
            forks = numpy.flatnonzero(contents[1] < 0)
            for at in numpy.unique(lengths.cumsum().searchsorted(forks, "right")).tolist():
                tree = Branch(**batch.slice(at, 1).to_pylist()[0])
                lengths[at], shortened[at], labels[at] = self._count_tree(tokenizer, tree, args)
                is_cut[at] = limit and lengths[at] > limit
            for at in numpy.flatnonzero(labels == 0).tolist():
                self.lost.append((before + at, "cut" if is_cut[at] else "unlabelled"))
            self.lengths.update(lengths.tolist())
            self.cut += int(is_cut.sum())
            self.row_tokens.extend((shortened * (labels > 0)).tolist())
            self.row_labels.extend(labels.tolist())
            if labels.any() and not self.example:
                row = Branch(**batch.slice(int(labels.nonzero()[0][0]), 1).to_pylist()[0])
                self.example = _show_labels(tokenizer, *next(unfold(fit(row, args, args.packing)[0])).cut(kept))
        self.unlabelled = len(self.lost)
        self.batched = self.lengths.total() - (self.unlabelled if limit else 0)
        if args.packing and args.dataloader_drop_last and args.max_length:
            rows = fit_rows(rows, args, True) if self.trees else rows
            blocks = pack_dataset(rows.select_columns(["input_ids"]), args.max_length, args.packing_strategy)
            self.batched = sum(1 for _ in blocks)
        self.digest = hashlib.sha256(b"".join(each.digest() for each in digests)).hexdigest()[:16]
        self.lines = [
            self._truncated(),
            f"with no token to train on: {self.unlabelled:,} rows",
            f"trained: {self.labels:,} of {self.tokens:,} tokens ({self.labels / (self.tokens or 1):.0%})",
            *(self._describe_trees(job) if self.trees else ()),
            f"{'a branch of ' * bool(self.trees)}an example, with its trained tokens in [[ ]]:",
        ]

    def _count_tree(self, tokenizer: PreTrainedTokenizerBase, tree: Branch, args: Any) -> tuple[int, int, int]:
        """Its longest branch before any cut, and the tokens that are computed and trained."""
        parts = fit(tree, args, args.packing)
        branches, tokens = [each for part in parts for each in unfold(part)], sum(map(distinct_tokens, parts))
        if len(branches) > 1:
            self.example = self.example if self.trees else _show_labels(tokenizer, *branches[1])
            self.trees, self.branches = self.trees + 1, self.branches + len(branches)
            self.repeats += sum(len(each.labels) for each in branches) - tokens
            self.most_branches = max(self.most_branches, len(branches))
        labels = sum(len(each.labels) - 1 - each.labels[1:].count(-100) for each in parts)
        return max(len(each.labels) for each in unfold(tree)), tokens, labels

    def _describe_trees(self, job: Job) -> Iterator[str]:
        total, is_saved = self.tokens + self.repeats, job.accel != "none" and may_share_prefixes(job)
        yield f"turn trees: {self.trees:,} rows in {self.branches:,} branches, for each answer's context as served"
        what = "saved by sharing prefixes" if is_saved else "that this job computes again in later branches"
        yield f"tokens {what}: {self.repeats:,} of {total:,} ({self.repeats / (total or 1):.0%})"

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
