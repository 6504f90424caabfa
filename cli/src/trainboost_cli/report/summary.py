"""What the trainer will make of the rows: their lengths, what is cut, and what is trained. It needs no weights."""

import re
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from transformers import PreTrainedTokenizerBase

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.data import Splits
from trainboost_cli.job.last_batch import check_last_batch
from trainboost_cli.job.long_rows import cure_for_length
from trainboost_cli.job.pictures import PictureTokens
from trainboost_cli.job.reading import STREAM_SAMPLE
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
    _check_rows_left(job, summary, bool(held_out))
    data_loss = deepcopy(splits.data_loss)
    if job.limits_loss:
        for rows, places, tally in zip((train, held_out), splits.places, (summary, others), strict=True):
            _add_lost_rows(data_loss, job, rows, places, tally.lost)
        data_loss.check()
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
    data_loss: DataLoss, job: Job, rows: Any, places: Sequence[str], lost: list[tuple[int, str]]
) -> None:
    numbers = job.method.row_numbers(rows, job.args) if lost else None
    for number, kind in {numbers[at] if numbers else at: kind for at, kind in lost}.items():
        cure = cure_for_length(job) if "--max_length" in LOSS_SUMMARIES[kind] else "Correct those rows, or remove them."
        data_loss.add(places[number], LossReason(LOSS_SUMMARIES[kind].format(job.args.max_length), cure))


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
