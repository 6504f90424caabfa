"""What the trainer will make of the rows: their lengths, what is cut, and what is trained. It needs no weights."""

import textwrap
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import numpy
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TrainingArguments

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.data import Splits

_STREAM_SAMPLE = 1000
_SHOWN_CHARACTERS = 300  # of each trained or untrained stretch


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

    def __str__(self) -> str:
        rows, ordered = self.lengths.total(), sorted(self.lengths)
        so_far = accumulate(self.lengths[length] for length in ordered)
        median = next(length for length, count in zip(ordered, so_far, strict=True) if 2 * count >= rows)
        lines = [
            *self.notes,
            f"rows: {'the first ' if self.is_sample else ''}{rows:,}"
            + (f", and {self.held_out:,} held out" if self.held_out else ""),
            f"tokens in a row: least {ordered[0]:,}, median {median:,}, most {ordered[-1]:,}",
            f"truncated: {self.cut:,} rows" + (f" are cut to --max_length {self.max_length}" if self.cut else ""),
            f"with no token to train on: {self.unlabelled:,} rows",
            f"trained: {self.labels:,} of {self.tokens:,} tokens ({self.labels / self.tokens:.0%})",
            "an example, with its trained tokens in [[ ]]:",
            textwrap.indent(self.example, "  | ", lambda line: True),
        ]
        return "\n".join(lines)


def summarize(job: Job, tokenizer: PreTrainedTokenizerBase, splits: Splits) -> Summary | None:
    """None for rows that the trainer tokenises only as it batches them."""
    args, is_stream = job.args, not hasattr(splits.train, "__len__")
    first = next(iter(splits.train))
    if {"image", "images"} & first.keys() or (args.dataset_kwargs or {}).get("skip_prepare_dataset"):
        return None
    tokenizer = _as_the_trainer_has_it(tokenizer, args)
    rows = job.method.tokenize(splits.train.take(_STREAM_SAMPLE) if is_stream else splits.train, tokenizer, args)
    is_split_up = args.packing and args.packing_strategy != "bfd"
    summary = Summary(splits.notes, None if is_split_up else args.max_length, is_stream)
    summary.held_out = len(splits.held_out) if hasattr(splits.held_out, "__len__") else 0
    limit = summary.max_length
    kept = slice(-limit, None) if limit and args.truncation_mode == "keep_end" and not args.packing else slice(limit)
    for batch in rows.select_columns(["input_ids", "labels"]).with_format("arrow").iter(batch_size=1024):
        column = batch["labels"].combine_chunks()
        lengths = column.value_lengths().to_numpy().astype(int)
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
    return summary


def _as_the_trainer_has_it(processor: Any, args: TrainingArguments) -> Any:
    if path := args.chat_template_path:
        if not (Path(path).is_file() and path.endswith((".jinja", ".j2"))):
            return AutoTokenizer.from_pretrained(path)
        processor.chat_template = Path(path).read_text(encoding="utf-8")
    tokenizer = getattr(processor, "tokenizer", processor)
    if args.eos_token and args.eos_token in tokenizer.get_vocab():
        tokenizer.eos_token = args.eos_token
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return processor


def _marked(tokenizer: PreTrainedTokenizerBase, ids: list[int], labels: list[int]) -> str:
    parts = []
    for is_trained, places in groupby(range(len(ids)), lambda at: at > 0 and labels[at] != -100):
        text = tokenizer.decode([ids[at] for at in places])
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"[[{text}]]" if is_trained else text)
    return "".join(parts[:8]) + (" ..." if len(parts) > 8 else "")
