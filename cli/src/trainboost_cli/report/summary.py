"""What the trainer will make of the rows: their lengths, what is cut, and what is trained. It needs no weights."""

import hashlib
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Any

import numpy
from transformers import PreTrainedTokenizerBase

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.data import STREAM_SAMPLE, Splits
from trainboost_cli.job.pictures import PictureTokens
from trainboost_cli.job.vocabulary import as_the_trainer_has_it, tokenizer_of
from trainboost_cli.report.tallies import Tally, abridged


@dataclass
class Summary:
    notes: list[str]
    max_length: int | None
    """Where rows are cut."""
    is_sample: bool
    held_out: int = 0
    lengths: Counter[int] = field(default_factory=Counter)
    """Before any cut."""
    cut: int = 0
    unlabelled: int = 0
    tokens: int = 0
    labels: int = 0
    example: str = ""
    digest: str = ""
    """Of every token and label, in order."""
    details: Sequence[str] = ()
    """For a method that isn't supervised, its own lines."""
    picture: str | None = None
    """The path of the first."""
    pixels: int = 0
    """The most values that a vision tower gets for one row."""

    def __str__(self) -> str:
        rows, ordered = self.lengths.total(), sorted(self.lengths)
        so_far = accumulate(self.lengths[length] for length in ordered)
        median = next(length for length, count in zip(ordered, so_far, strict=True) if 2 * count >= rows)
        lines = [
            *self.notes,
            f"rows: {'the first ' if self.is_sample else ''}{rows:,}"
            + (f", and {self.held_out:,} held out" if self.held_out else ""),
            f"tokens in a row: least {ordered[0]:,}, median {median:,}, most {ordered[-1]:,}",
            *(self.details or self._about_labels()),
            textwrap.indent(self.example, "  | ", lambda line: True),
        ]
        return "\n".join(lines)

    def _about_labels(self) -> list[str]:
        return [
            f"truncated: {self.cut:,} rows" + (f" are cut to --max_length {self.max_length}" if self.cut else ""),
            f"with no token to train on: {self.unlabelled:,} rows",
            f"trained: {self.labels:,} of {self.tokens:,} tokens ({self.labels / self.tokens:.0%})",
            "an example, with its trained tokens in [[ ]]:",
        ]


def summarize(job: Job, tokenizer: PreTrainedTokenizerBase, splits: Splits) -> Summary | None:
    """None for rows that the trainer doesn't tokenise."""
    if (getattr(job.args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset"):
        return None
    count = _count_labels if job.method.is_supervised else _count_rows
    processor, is_stream = as_the_trainer_has_it(tokenizer, job.args), not hasattr(splits.train, "__len__")
    if not job.has_pictures:
        return count(job, processor, splits, is_stream)
    pictures = PictureTokens(processor)
    train = pictures.as_text(splits.train.take(STREAM_SAMPLE) if is_stream else splits.train)
    held_out = pictures.as_text(splits.held_out) if hasattr(splits.held_out, "__len__") else None
    if (limit := getattr(job.args, "max_length", None)) and limit <= pictures.largest[0]:
        raise ConfigurationError(
            f"The pictures of one row, such as {pictures.largest[1][0]}, take {pictures.largest[0]:,} tokens, "
            f"which --max_length {limit} would cut. Raise it."
        )
    summary = count(job, processor, splits._replace(train=train, held_out=held_out), False)
    summary.example = re.sub(rf"{re.escape(pictures.filler)} x (\d+)", r"(a picture of \1 tokens)", summary.example)
    return replace(summary, is_sample=is_stream, picture=pictures.first, pixels=pictures.pixels())


def _count_rows(job: Job, processor: Any, splits: Splits, is_stream: bool) -> Summary:
    args, method, limit = job.args, job.method, getattr(job.args, "max_length", None)

    def tally(rows: Any) -> Tally:
        keeps_end = getattr(args, "truncation_mode", None) == "keep_end"
        return Tally(limit, keeps_end, method.drops_long_rows).count(method.token_rows(rows, processor, args))

    train = tally(splits.train.take(STREAM_SAMPLE) if is_stream else splits.train)
    if train.example is None:
        raise ConfigurationError(f"No row has anything to teach within --max_length {limit}. Raise it.")
    held_out = tally(splits.held_out).kept if hasattr(splits.held_out, "__len__") else None
    if held_out == 0:
        raise ConfigurationError(f"No held-out row is left within --max_length {limit}. Raise it.")
    details, needed = train.lines(), method.passes(args).prompts
    if needed and not is_stream and train.kept % needed:
        if train.kept < needed:
            raise ConfigurationError(
                f"Completions are generated for {needed} prompts at a time, and the data has {train.kept}. "
                "Add rows, or lower --per_device_train_batch_size or --gradient_accumulation_steps."
            )
        details.append(f"skipped in each epoch: {train.kept % needed:,} rows, as prompts go {needed} at a time")
    return Summary(
        splits.notes,
        limit,
        is_stream,
        held_out or 0,
        train.lengths,
        example=train.show_example(tokenizer_of(processor)),
        digest=train.digest,
        details=[*details, "an example:"],
    )


def _count_labels(job: Job, tokenizer: PreTrainedTokenizerBase, splits: Splits, is_stream: bool) -> Summary:
    args = job.args
    rows = job.method.tokenize(splits.train.take(STREAM_SAMPLE) if is_stream else splits.train, tokenizer, args)
    is_split_up = args.packing and args.packing_strategy != "bfd"
    summary = Summary(splits.notes, None if is_split_up else args.max_length, is_stream)
    summary.held_out = len(splits.held_out) if hasattr(splits.held_out, "__len__") else 0
    limit, digests = summary.max_length, [hashlib.sha256() for _ in range(3)]
    kept = slice(-limit, None) if limit and args.truncation_mode == "keep_end" and not args.packing else slice(limit)
    for batch in rows.select_columns(["input_ids", "labels"]).with_format("arrow").iter(batch_size=1024):
        column = batch["labels"].combine_chunks()
        lengths = column.value_lengths().to_numpy().astype(int)
        contents = lengths, batch["input_ids"].combine_chunks().flatten().to_numpy(), column.flatten().to_numpy()
        for digest, values in zip(digests, contents, strict=True):  # apart, so that the batches' size doesn't count
            digest.update(values.astype("<i8").tobytes())
        shortened = lengths.clip(max=limit)
        starts = lengths.cumsum() - (shortened if kept.start else lengths)
        so_far = numpy.concatenate([[0], (column.flatten().to_numpy() != -100).cumsum()])
        # Nothing predicts a row's first token.
        labels = so_far[starts + shortened] - so_far[starts + shortened.clip(max=1)]
        summary.lengths.update(lengths.tolist())
        summary.cut += int((shortened < lengths).sum())
        summary.unlabelled += int((labels == 0).sum())
        summary.tokens += int(shortened[labels > 0].sum())
        summary.labels += int(labels.sum())
        if labels.any() and not summary.example:
            row = batch.slice(int(labels.nonzero()[0][0]), 1).to_pylist()[0]
            summary.example = _marked(tokenizer, row["input_ids"][kept], row["labels"][kept])
    if not summary.labels:
        raise ConfigurationError(
            f"No row has a token to train on within --max_length {limit}. Raise it."
            if summary.cut
            else "No row has a token to train on. Check that the rows have answers, and that the template shows them."
        )
    summary.digest = hashlib.sha256(b"".join(each.digest() for each in digests)).hexdigest()[:16]
    return summary


def _marked(tokenizer: PreTrainedTokenizerBase, ids: list[int], labels: list[int]) -> str:
    parts = []
    for is_trained, places in groupby(range(len(ids)), lambda at: at > 0 and labels[at] != -100):
        text = abridged(tokenizer.decode([ids[at] for at in places]))
        parts.append(f"[[{text}]]" if is_trained else text)
    return "".join(parts[:8]) + (" ..." if len(parts) > 8 else "")
