"""What the trainer will make of the rows: their lengths, what is cut, and what is trained. It needs no weights."""

import hashlib
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any

import numpy
from transformers import PreTrainedTokenizerBase
from trl import pack_dataset

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.data import Splits
from trainboost_cli.job.last_batch import check_last_batch
from trainboost_cli.job.lengths import cure_for_length
from trainboost_cli.job.pictures import PictureTokens
from trainboost_cli.job.reading import STREAM_SAMPLE
from trainboost_cli.job.sizes import footprint_of
from trainboost_cli.job.vocabulary import as_the_trainer_has_it, tokenizer_of
from trainboost_cli.report.tallies import LOSSES, Tally, abridged
from trainboost_kit.data.losses import Losses, Reason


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
    decoded_pixels: int = 0
    """The most that one row's pictures have, before they are scaled."""
    weights: str = ""
    """A line on those that train."""
    lost: list[tuple[int, str]] = field(default_factory=list)
    """As in `Tally`."""
    batched: int = 0
    """The rows that batches are made of, or with --packing and --dataloader_drop_last, the blocks."""

    def __str__(self) -> str:
        rows, ordered = self.lengths.total(), sorted(self.lengths)
        so_far = accumulate(self.lengths[length] for length in ordered)
        median = next(length for length, count in zip(ordered, so_far, strict=True) if 2 * count >= rows)
        lines = [
            *self.notes,
            *filter(None, [self.weights]),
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
    processor, is_stream = as_the_trainer_has_it(tokenizer, job.args), not hasattr(splits.train, "__len__")
    train = splits.train.take(STREAM_SAMPLE) if is_stream else splits.train
    held_out = splits.held_out if hasattr(splits.held_out, "__len__") else None
    pictures = PictureTokens(processor) if job.has_pictures else None
    if pictures:
        train, held_out = pictures.as_text(train), held_out and pictures.as_text(held_out)
    losses = deepcopy(splits.losses)
    if job.method.is_supervised:
        summary, lost_held_out = _count_labels(job, processor, train), []
        if not summary.labels:
            raise ConfigurationError(
                f"No row has a token to train on within --max_length {summary.max_length}. {cure_for_length(job)}"
                if summary.cut
                else "No row has a token to train on. Check that they have answers, and that the template shows them."
            )
        if held_out:
            summary.held_out, lost_held_out = len(held_out), _count_labels(job, processor, held_out).lost
    else:
        summary, lost_held_out = _count_rows(job, processor, train, held_out, is_stream)
    if job.limits_loss:
        for rows, places, lost in zip((train, held_out), splits.places, (summary.lost, lost_held_out), strict=True):
            _add_losses(losses, job, rows, places, lost)
        losses.check()
    summary.notes, summary.is_sample = list(splits.notes), is_stream
    if not is_stream or summary.lengths.total() < STREAM_SAMPLE:
        summary.notes.extend(filter(None, [check_last_batch(job, summary.batched, losses.share, is_stream)]))
    if "max_length" in job.left_to_data and summary.max_length and max(summary.lengths) > summary.max_length:
        what = "packing's block" if getattr(job.args, "packing", False) else "the model's context"
        summary.notes.append(f"With none given, --max_length is {what}.")
    with suppress(Exception):  # the load itself reports any real problem
        summary.weights = footprint_of(job, job.config).describe_trained()
    if pictures:
        summary.example = re.sub(rf"{re.escape(pictures.filler)} x (\d+)", r"(a picture of \1 tokens)", summary.example)
        summary.picture, summary.pixels, summary.decoded_pixels = (
            pictures.first,
            pictures.pixels(),
            pictures.most_pixels,
        )
    return summary


def _add_losses(losses: Losses, job: Job, rows: Any, places: Sequence[str], lost: list[tuple[int, str]]) -> None:
    numbers = job.method.row_numbers(rows, job.args) if lost else None
    for number, kind in {numbers[at] if numbers else at: kind for at, kind in lost}.items():
        cure = cure_for_length(job) if "--max_length" in LOSSES[kind] else "Correct those rows, or remove them."
        losses.add(places[number], Reason(LOSSES[kind].format(job.args.max_length), cure))


def _count_rows(
    job: Job, processor: Any, rows: Any, others: Any, is_stream: bool
) -> tuple[Summary, list[tuple[int, str]]]:
    """Also gives the lost rows among the `others`, which are held out."""
    args, method, limit = job.args, job.method, getattr(job.args, "max_length", None)

    def tally(rows: Any) -> Tally:
        keeps_end = getattr(args, "truncation_mode", None) == "keep_end"
        return Tally(limit, keeps_end, method.drops_long_rows).count(method.token_rows(rows, processor, args))

    train, held_out = tally(rows), tally(others) if others else None
    if train.example is None:
        raise ConfigurationError(f"No row has anything to teach within --max_length {limit}. {cure_for_length(job)}")
    if held_out and not held_out.kept:
        raise ConfigurationError(f"No held-out row is left within --max_length {limit}. {cure_for_length(job)}")
    if not is_stream and train.kept < (needed := method.passes(args).prompts):
        raise ConfigurationError(
            f"Completions are generated for {needed} prompts at a time, and the data has {train.kept}. "
            "Add rows, or lower --per_device_train_batch_size or --gradient_accumulation_steps."
        )
    summary = Summary(
        [], limit, is_stream, held_out.kept if held_out else 0, train.lengths, digest=train.digest, lost=train.lost
    )
    summary.batched = train.kept
    summary.example, summary.details = train.show_example(tokenizer_of(processor)), [*train.lines(), "an example:"]
    return summary, held_out.lost if held_out else []


def _count_labels(job: Job, tokenizer: PreTrainedTokenizerBase, rows: Any) -> Summary:
    args = job.args
    rows = job.method.tokenize(rows, tokenizer, args)
    is_split_up = args.packing and args.packing_strategy != "bfd"
    summary = Summary([], None if is_split_up else args.max_length, False)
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
        before = summary.lengths.total()
        for at in numpy.flatnonzero(labels == 0).tolist():
            summary.lost.append((before + at, "cut" if shortened[at] < lengths[at] else "unlabelled"))
        summary.lengths.update(lengths.tolist())
        summary.cut += int((shortened < lengths).sum())
        summary.unlabelled += int((labels == 0).sum())
        summary.tokens += int(shortened[labels > 0].sum())
        summary.labels += int(labels.sum())
        if labels.any() and not summary.example:
            row = batch.slice(int(labels.nonzero()[0][0]), 1).to_pylist()[0]
            summary.example = _marked(tokenizer, row["input_ids"][kept], row["labels"][kept])
    summary.batched = summary.lengths.total() - (summary.unlabelled if limit else 0)
    if args.packing and args.dataloader_drop_last and args.max_length:
        blocks = pack_dataset(rows.select_columns(["input_ids"]), args.max_length, args.packing_strategy)
        summary.batched = sum(1 for _ in blocks)
    summary.digest = hashlib.sha256(b"".join(each.digest() for each in digests)).hexdigest()[:16]
    return summary


def _marked(tokenizer: PreTrainedTokenizerBase, ids: list[int], labels: list[int]) -> str:
    parts = []
    for is_trained, places in groupby(range(len(ids)), lambda at: at > 0 and labels[at] != -100):
        text = abridged(tokenizer.decode([ids[at] for at in places]))
        parts.append(f"[[{text}]]" if is_trained else text)
    return "".join(parts[:8]) + (" ..." if len(parts) > 8 else "")
