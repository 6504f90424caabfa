"""What the trainer will make of the rows: their lengths, what is cut, and what is trained. It needs no weights."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy
from transformers import PreTrainedTokenizerBase

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.data import Splits
from trainboost_cli.job.last_batch import check_last_batch
from trainboost_cli.job.long_rows import cure_for_length
from trainboost_cli.job.pictures import PictureTokens
from trainboost_cli.job.reading import NUMBER, SOURCE, STREAM_SAMPLE
from trainboost_cli.job.sizes import describe_trained, footprint_of
from trainboost_cli.job.vocabulary import trainer_processor
from trainboost_cli.report.tallies import LOSS_SUMMARIES, Tally
from trainboost_kit.data.data_loss import DataLoss, LossReason
from trainboost_kit.host.progress import phase


@dataclass
class Summary(Tally):
    """The training split's counts, and what else the user is told about the data."""

    notes: list[str] = field(default_factory=list)
    is_sample: bool = False
    """Whether only the start of a stream was counted."""
    held_out: int = 0
    held_out_digest: str = ""
    sources: list[str] = field(default_factory=list)
    """A line on each source of a mixture."""
    picture: str | None = None
    """The path of the first picture."""
    pixels: int = 0
    """The most values that a vision tower gets for one row."""
    decoded_pixels: int = 0
    """The most pixels in one row's pictures, before they are scaled."""

    def __str__(self) -> str:
        rows, ordered = self.lengths.total(), sorted(self.lengths)
        so_far = accumulate(self.lengths[length] for length in ordered)
        median = next(length for length, count in zip(ordered, so_far, strict=True) if 2 * count >= rows)
        lines = [
            *self.notes,
            f"rows: {'the first ' if self.is_sample else ''}{rows:,}"
            + (f", and {self.held_out:,} held out" if self.held_out else ""),
            *(f"  {line}" for line in self.sources),
            f"tokens in a row: least {ordered[0]:,}, median {median:,}, most {ordered[-1]:,}",
            *self.lines,
            textwrap.indent(self.example, "  | ", lambda line: True),
        ]
        return "\n".join(lines)


@phase("Summing up the data")
def summarize(job: Job, tokenizer: PreTrainedTokenizerBase, splits: Splits) -> Summary | None:
    """None for rows that the trainer doesn't tokenise."""
    if (getattr(job.args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset"):
        return None
    processor, is_stream = trainer_processor(tokenizer, job.args), not hasattr(splits.train, "__len__")
    train = splits.train.take(STREAM_SAMPLE) if is_stream else splits.train
    held_out = splits.held_out if hasattr(splits.held_out, "__len__") else None
    pictures = PictureTokens(processor) if job.has_pictures else None
    if pictures:
        train, held_out = pictures.as_text(train), held_out and pictures.as_text(held_out)
    summary, others = Summary(notes=list(splits.notes), is_sample=is_stream), Tally()
    summary.count(job, processor, train)
    if held_out:
        others.count(job, processor, held_out)
    summary.held_out = others.lengths.total() if job.method.is_supervised else others.batched
    summary.held_out_digest = others.digest
    _check_rows_left(job, summary, bool(held_out))
    data_loss = deepcopy(splits.data_loss)
    if job.limits_loss:
        _add_lost_rows(data_loss, job, train, splits.places[0], summary.lost, splits.origins)
        _add_lost_rows(data_loss, job, held_out, splits.places[1], others.lost)
        data_loss.check()
    if max(map(len, job.data_names.values())) > 1 and job.data_rules > 1:
        held = _held_out_by_source(job, held_out, splits.held_out_parts, others)
        summary.sources = _describe_sources(job, train, splits, summary, held)
    if not is_stream or summary.lengths.total() < STREAM_SAMPLE:
        summary.notes.extend(filter(None, [check_last_batch(job, summary.batched, data_loss.share, is_stream)]))
    if "max_length" in job.left_to_data and summary.max_length and max(summary.lengths) > summary.max_length:
        what = "the block size of --packing" if getattr(job.args, "packing", False) else "the model's context"
        summary.notes.append(f"No --max_length was given, so rows are cut at {what}.")
    with suppress(Exception):  # the load itself reports any real problem
        summary.notes.append(describe_trained(footprint_of(job, job.config)))
    if pictures:
        summary.example = re.sub(rf"{re.escape(pictures.filler)} x (\d+)", r"(a picture of \1 tokens)", summary.example)
        summary.picture, summary.pixels = pictures.first, pictures.pixels()
        summary.decoded_pixels = pictures.most_pixels
    return summary


def _add_lost_rows(
    data_loss: DataLoss, job: Job, rows: Any, places: Sequence[str], lost: list[tuple[int, str]], origins: Any = None
) -> None:
    """A row that a weight repeats is lost once."""
    numbers = job.method.row_numbers(rows, job.args) if lost else None
    found = [(numbers[at] if numbers else at, kind) for at, kind in lost]
    for number, kind in {tuple(origins[each[0]].values()) if origins else each[0]: each for each in found}.values():
        cure = cure_for_length(job) if "--max_length" in LOSS_SUMMARIES[kind] else "Correct those rows, or remove them."
        data_loss.add(places[number], LossReason(LOSS_SUMMARIES[kind].format(job.args.max_length), cure))


def _by_row(job: Job, rows: Any, values: Any) -> Any:
    """`values`, which has one for each of the `rows`, with one for each that was tallied."""
    numbers = job.method.row_numbers(rows, job.args)
    return values if numbers is None else values[list(numbers)]


def _held_out_by_source(job: Job, rows: Any, parts: Mapping[str, Any], tally: Tally) -> dict[str, int]:
    if not (rows and parts):
        return {}
    owners = _by_row(job, rows, numpy.arange(len(parts)).repeat([*map(len, parts.values())]))
    counts = numpy.bincount(owners[numpy.asarray(tally.row_tokens) > 0], minlength=len(parts))
    for name in (name for name, count in zip(parts, counts, strict=True) if not count):
        raise ConfigurationError(
            f"No held-out row of {name} is left within --max_length {tally.max_length}. {cure_for_length(job)}"
        )
    return dict(zip(parts, counts.tolist(), strict=True))


def _describe_sources(job: Job, rows: Any, splits: Splits, tally: Tally, held_out: dict[str, int]) -> list[str]:
    origins, lines = splits.origins.select_columns([SOURCE, NUMBER]).with_format("arrow")[:], []
    names, tokens = origins[SOURCE].combine_chunks().dictionary_encode(), numpy.asarray(tally.row_tokens)
    counts = {"rows": tokens > 0, "tokens": tokens, "trained": numpy.asarray(tally.row_labels)}
    owners = _by_row(job, rows, indices := names.indices.to_numpy())
    for at, name in enumerate(names.dictionary.to_pylist()):
        own = {unit: (each[owners == at].sum(), each.sum()) for unit, each in counts.items() if len(each)}
        parts = [f"{count:,} {unit} ({count / total:.1%})" for unit, (count, total) in own.items()]
        numbers = origins[NUMBER].to_numpy()[indices == at]
        if job.data_weights and (distinct := len(numpy.unique(numbers))) < len(numbers):
            parts.append(f"from {distinct:,} rows that come {len(numbers) / distinct:,.2f} times")
        if name in held_out:
            parts.append(f"and {held_out.pop(name):,} held out")
        lines.append(f"{name}: {', '.join(parts)}")
    return lines + [f"{name}: {count:,} held out" for name, count in held_out.items()]


def _check_rows_left(job: Job, summary: Summary, has_held_out: bool) -> None:
    if len(summary.lost) == summary.lengths.total():
        if job.method.is_supervised and not summary.cut:
            raise ConfigurationError(
                "No row has a token to train on. Check that they have answers, and that the template shows them."
            )
        what = "a token to train on" if job.method.is_supervised else "anything to teach"
        raise ConfigurationError(f"No row has {what} within --max_length {summary.max_length}. {cure_for_length(job)}")
    if has_held_out and not summary.held_out:
        cure = cure_for_length(job)
        raise ConfigurationError(f"No held-out row is left within --max_length {summary.max_length}. {cure}")
    if not summary.is_sample and summary.batched < (needed := job.method.passes(job.args).prompts):
        raise ConfigurationError(
            f"Completions are generated for {needed} prompts at a time, and the data has {summary.batched}. "
            "Add rows, or lower --per_device_train_batch_size or --gradient_accumulation_steps."
        )
