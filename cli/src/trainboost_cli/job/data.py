"""Loads the job's training and held-out rows as data sets: on disk, checked, and in one of TRL's formats."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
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
from trainboost_cli.job.reading import ORIGIN, PLACE, STREAM_SAMPLE, Form, SourceReader, checked
from trainboost_cli.job.rendering import Template, start_token
from trainboost_cli.job.shares import concatenate, join_sources, split_sources
from trainboost_cli.job.sources import Source, choose_split, find_splits, match_columns, mixture_sources
from trainboost_cli.job.template_kwargs import refuse_others, shared_kwargs
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_kit.data.data_loss import DataLoss
from trainboost_kit.data.documents import WINDOW, Windows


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
    held_out_parts: Mapping[str, Any]
    """The rows of `held_out` by their source's name, in the same order. Empty unless there are several sources."""
    held_out_sources: Sequence[Source]
    """Where the held-out rows come from. Under --eval_fraction, those are the sources of the training rows."""
    origins: Any
    """The columns `ORIGIN` of `train`, by which repeated rows are known. For a stream, only the first rows'."""


def load_splits(job: Job, processor: Any, template: Template | None) -> Splits:
    """Conversations are checked against `template`. Without one, questions and their answers stay plain text."""
    if job.eval_fraction and (job.eval_data or job.script.dataset_streaming or job.mixture.streaming):
        rival = "--eval_data" if job.eval_data else "--dataset_streaming"
        raise ConfigurationError(f"--eval_fraction can't go with {rival}. Drop one.")
    length = None if "max_length" in job.left_to_data else getattr(job.args, "max_length", None)
    job.reader.windows = Windows(tokenizer_of(processor), length or min(WINDOW, job.positions or WINDOW))
    reading, (own, others) = _source_reader(job, processor, template), _find_sources(job)
    sources = match_columns([*own, *others], reading.reader)
    own, others, data_loss = sources[: len(own)], sources[len(own) :], DataLoss()
    _check_documents(job, sources)
    files, folders = {path for each in sources for path in each.files}, [*chain(*job.data_names.values())]
    data_loss.unread += filter(None, (lost_files_error(Path(each), files, job.reader) for each in folders))
    if job.limits_loss:
        data_loss.check()

    trained = read_sources(job, reading, own, processor)
    parts, held_parts = split_sources(job, own, trained)
    found = trained + (read_sources(job, reading, others, processor) if others else [])
    if others:
        held_parts = {source.name: each.rows for source, each in zip(others, found[len(own) :], strict=True)}
    train, held_out = join_sources(job, parts), concatenate([*held_parts.values()]) if held_parts else None

    with_documents, notes = {each.name for each in sources if each.has_documents}, list[str]()
    for name in folders:
        notes += filter(None, [note_unread_files(Path(name), files, job.has_pictures, name in with_documents)])
    for source, each in zip(sources, found, strict=True):
        data_loss.update(each.data_loss)
        is_mixed = max(len(own), len(others)) > 1
        notes += [f"{source.name}: {note}" if is_mixed and note.startswith("Read as") else note for note in each.notes]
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

    def for_trainer(rows: Any) -> Any:
        return pictures.for_trainer(job, rows.remove_columns(list(ORIGIN)))

    origins = _origins(train)
    return Splits(
        for_trainer(train),
        None if held_out is None else for_trainer(held_out),
        notes=list(dict.fromkeys(notes)),
        is_question_and_answer=any(note.startswith("Read as question") for each in trained for note in each.notes),
        pictures_digest=digests and hashlib.sha256(digests.encode()).hexdigest()[:16],
        data_loss=data_loss,
        places=(origins[PLACE], () if held_out is None else _origins(held_out)[PLACE]),
        forms=forms,
        template_kwargs=template_kwargs,
        held_out_parts={name: for_trainer(rows) for name, rows in held_parts.items() if len(others or own) > 1},
        held_out_sources=others or [each for each in own if held_parts],
        origins=origins,
    )


def _find_sources(job: Job) -> tuple[list[Source], list[Source]]:
    """Those to train on, and those that are held out whole."""
    script, is_stream = job.script, job.script.dataset_streaming
    if job.mixture.datasets and job.data_rules > 1:  # a mixture wins, as in `trl sft`
        own = mixture_sources(job)
        found = {each.name: {"train": each.rows} for each in own}
    else:
        options = job.reader, script.dataset_config, is_stream, script.dataset_train_split
        found = {"the `datasets` mixture": get_dataset(job.mixture)} if job.mixture.datasets else {}
        found = found or {name: find_splits(name, *options) for name in job.data}
        cure = "Choose one with --dataset_train_split."
        own = [choose_split(found[name], script.dataset_train_split, name, cure, is_stream) for name in found]
    others, test, cure = [], script.dataset_test_split, "Choose one with --dataset_test_split."
    for name in job.eval_data:
        splits = find_splits(name, job.reader, None, is_stream, script.dataset_train_split)
        others.append(choose_split(splits, test if len(splits) > 1 else next(iter(splits)), name, cure))
    is_split = job.eval_fraction or (job.mixture.datasets and job.mixture.test_split_size and job.data_rules > 1)
    if job.args.eval_strategy != "no" and not (others or is_split):
        cure = "Add --eval_data or --eval_fraction, or drop --eval_strategy."
        names = [name for name in found if test in found[name]] or [*found]
        others = [choose_split(found[name], test, name, cure) for name in names]
    held_out = {path.resolve() for each in others for path in each.files}
    for rows in (each.rows for each in own if each.files and job.data_rules > 2):  # --eval_data may lie in the folder
        rows[:] = [path for path in rows if path.resolve() not in held_out] or rows
    return own, [each._replace(is_stream=any(one.is_stream for one in others)) for each in others]


def _check_documents(job: Job, sources: list[Source]) -> None:
    if not any(each.has_documents for each in sources):
        if job.reader.whole_files:
            raise ConfigurationError("--documents would have no effect, as no source is raw text. Drop it.")
    elif job.args.packing and job.args.packing_strategy == "wrapped":
        raise ConfigurationError("--packing_strategy wrapped would cut the documents' windows apart. Drop it.")


def _source_reader(job: Job, processor: Any, template: Template | None) -> SourceReader:
    reader = replace(job.reader, as_chat=template is not None, notes=[])
    if job.data_rules == 1:
        return SourceReader(reader, template)
    limit = getattr(job.args, "max_length", None) if reader.pictures and not reader.pictures.problem else None
    fit = pictures.PictureLengthCheck(processor, template, limit) if limit else None
    answers, start = answer_length_check(job, processor, template, fit), start_token(processor)
    too_long = fit or prompt_length_check(job, processor, template)
    as_served = job.method.task in ("answers", "pairs", "verdicts") and not job.no_turn_trees
    return SourceReader(reader, template, start, too_long, job.limits_loss, answers, as_served)


def _origins(rows: Any) -> Any:
    rows = rows.select_columns(list(ORIGIN))
    return (
        datasets.Dataset.from_list([*rows.take(STREAM_SAMPLE)]) if isinstance(rows, datasets.IterableDataset) else rows
    )
