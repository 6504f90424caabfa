"""Loads the job's training and held-out rows as data sets: on disk, checked, and in one of TRL's formats."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from trl import get_dataset

from trainboost import ConfigurationError
from trainboost_cli.job import pictures
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.folders import lost_files_error, note_unread_files
from trainboost_cli.job.long_rows import answer_length_check, prompt_length_check
from trainboost_cli.job.mixing import is_plain_text, read_sources
from trainboost_cli.job.reading import NUMBER, PLACE, STREAM_SAMPLE, Form, SourceReader, SourceRows, checked
from trainboost_cli.job.rendering import Template, start_token
from trainboost_cli.job.sources import Source, choose_split, find_splits, in_proportion, mixture_sources
from trainboost_cli.job.template_kwargs import refuse_others, shared_kwargs
from trainboost_kit.data.data_loss import DataLoss


class Splits(NamedTuple):
    train: Any
    held_out: Any
    notes: list[str]
    is_question_and_answer: bool
    pictures_digest: str
    """A hash of the pictures to train on, in the order of the rows. Empty if there are none."""
    data_loss: DataLoss
    """The rows that were left out as they were read."""
    places: tuple[Sequence[str], Sequence[str]]
    """Where each row of `train` and `held_out` is in its file. For a stream, only the first rows."""
    forms: Sequence[Form]
    """The forms of the training rows, as they were read."""
    template_kwargs: Mapping[str, Any]
    """The `chat_template_kwargs` that most training rows have, or for an online method, all of them."""


def load_splits(job: Job, processor: Any, template: Template | None) -> Splits:
    """Conversations are checked against `template`. Without one, questions and their answers stay plain text."""
    script, seed, found, sources = job.script, job.args.data_seed or job.args.seed, list[SourceRows](), list[Source]()
    reading = _source_reader(job, processor, template)
    if job.eval_fraction and (job.eval_data or script.dataset_streaming or job.mixture.streaming):
        rival = "--eval_data" if job.eval_data else "--dataset_streaming"
        raise ConfigurationError(f"--eval_fraction can't go with {rival}. Drop one.")

    def read(*named: Source) -> list[Any]:
        found.extend(new := read_sources(job, reading, list(named), processor))
        sources.extend(named)
        return [each.rows for each in new]

    name = "the `datasets` mixture" if job.mixture.datasets else script.dataset_name  # a mixture wins, as in `trl sft`
    held_out, notes = None, list[str]()
    if job.mixture.datasets and job.data_rules > 1:
        read(*mixture_sources(job))
        splits = {"train": _mixed(job, sources, found)}
        if job.mixture.test_split_size:
            splits = splits["train"].train_test_split(job.mixture.test_split_size, seed=seed)
        train = splits["train"]
    else:
        splits = get_dataset(job.mixture) if job.mixture.datasets else find_splits(name, job, script.dataset_config)
        cure = "Choose one with --dataset_train_split."
        (train,) = read(choose_split(splits, script.dataset_train_split, name, cure, script.dataset_streaming))
    trained = list(found)
    if job.eval_fraction:
        train, held_out = _hold_out(train, job.eval_fraction, seed)
    elif job.eval_data:
        others = find_splits(job.eval_data, job, None)
        split = script.dataset_test_split if len(others) > 1 else next(iter(others))
        (held_out,) = read(choose_split(others, split, job.eval_data, "Choose one with --dataset_test_split."))
    elif job.args.eval_strategy != "no":
        cure = "Add --eval_data or --eval_fraction, or drop --eval_strategy."
        source = choose_split(splits, script.dataset_test_split, name, cure)
        (held_out,) = [source.rows] if PLACE in (getattr(source.rows, "column_names", None) or ()) else read(source)

    data_loss, files = DataLoss(), {path for each in sources for path in each.files}
    for each in found:
        data_loss.update(each.data_loss)
    for folder in filter(None, [name, job.eval_data, *(each.path for each in job.mixture.datasets)]):
        notes += filter(None, [note_unread_files(Path(folder), files, job.has_pictures)])
        data_loss.unread += filter(None, [lost_files_error(Path(folder), files, job.reader)])
    forms = [form for each in trained for form in each.forms]
    if job.splits_text and all(map(is_plain_text, forms)):
        job.args.packing_strategy = "bfd_split"
    template_kwargs = shared_kwargs((each.template_kwargs for each in trained), by_all=job.method.generates)
    if job.method.generates:
        template_kwargs |= job.args.chat_template_kwargs or {}
        job.args.chat_template_kwargs = template_kwargs or job.args.chat_template_kwargs
        may_differ = any(each.template_kwargs.values for each in found) or any(each.is_stream for each in sources)
        if may_differ and job.data_rules > 1:
            check = partial(refuse_others, template_kwargs)
            train, held_out = (None if rows is None else checked(rows, check) for rows in (train, held_out))
    digests = "".join(each.pictures_digest for each in trained)
    return Splits(
        pictures.for_trainer(job, train.remove_columns([PLACE, NUMBER])),
        None if held_out is None else pictures.for_trainer(job, held_out.remove_columns([PLACE, NUMBER])),
        notes=list(dict.fromkeys(notes + [note for each in found for note in each.notes])),
        is_question_and_answer=any(note.startswith("Read as question") for each in trained for note in each.notes),
        pictures_digest=digests and hashlib.sha256(digests.encode()).hexdigest()[:16],
        data_loss=data_loss,
        places=(_places(train), _places(held_out)),
        forms=forms,
        template_kwargs=template_kwargs,
    )


def _mixed(job: Job, sources: list[Source], found: list[SourceRows]) -> Any:
    parts = in_proportion([each.rows for each in found], [each.fraction for each in job.mixture.datasets])
    for source, each, part in zip(sources, found, parts, strict=True):
        if not source.is_stream and len(part) < len(each.rows):
            each.notes.append(
                f"To match its fraction, {source.name} gives its first {len(part):,} of {len(each.rows):,} rows."
            )
            if job.limits_loss:
                each.data_loss.check()
            each.data_loss.keep_only(part[PLACE])
    return datasets.concatenate_datasets(parts)


def _source_reader(job: Job, processor: Any, template: Template | None) -> SourceReader:
    reader = replace(job.reader, as_chat=template is not None, notes=[])
    if job.data_rules == 1:
        return SourceReader(reader, template)
    limit = getattr(job.args, "max_length", None) if reader.pictures and not reader.pictures.problem else None
    fit = pictures.PictureLengthCheck(processor, template, limit) if limit else None
    answers, start = answer_length_check(job, processor, template, fit), start_token(processor)
    return SourceReader(
        reader, template, start, fit or prompt_length_check(job, processor, template), job.limits_loss, answers
    )


def _hold_out(rows: Any, fraction: float, seed: int) -> tuple[Any, Any]:
    count = max(1, round(fraction * len(rows)))
    if count >= len(rows):
        raise ConfigurationError(f"--eval_fraction {fraction} leaves none of the {len(rows)} rows to train. Lower it.")
    parts = rows.train_test_split(count, seed=seed)
    return parts["train"], parts["test"]


def _places(rows: Any) -> Sequence[str]:
    if isinstance(rows, datasets.IterableDataset):
        return [row[PLACE] for row in rows.take(STREAM_SAMPLE)]
    return () if rows is None else rows[PLACE]
