"""Gives the job its rows as `datasets` holds them: on disk, checked, and in one of TRL's shapes."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from trainboost import ConfigurationError
from trainboost_cli.job import pictures
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.folders import files_by_split, name_unread
from trainboost_cli.job.rendering import Template, TemplateCheck, turns_of
from trainboost_cli.job.weights import unlabel_context
from trainboost_kit.compat.trl import fingerprint
from trainboost_kit.data.examples import Reader, check_file, form_of
from trainboost_kit.data.fields import Example, without_nulls
from trainboost_kit.data.pictures import KEY as PICTURES
from trainboost_kit.data.tokens import TOKEN_COLUMNS
from trainboost_kit.host.files import atomic

STREAM_SAMPLE = 1000
"""The rows of a stream that are checked and summed up before training."""

Source = list[Path] | Any
"""A split's files, or its rows as `datasets` loaded them."""


class Splits(NamedTuple):
    train: Any
    held_out: Any
    notes: list[str]
    is_question_and_answer: bool = False
    pictures_digest: str = ""
    """Of the pictures' content, in the order of the rows. Empty if there are none."""


def load_splits(job: Job, as_chat: bool = True, takes_images: bool = False, template: Template | None = None) -> Splits:
    """Unless `as_chat`, questions and their answers stay plain text. Conversations are checked against `template`."""
    from trl import get_dataset

    script, reader, read = job.script, replace(job.reader, as_chat=as_chat, notes=[]), set[Path]()
    reader.pictures = (reader.pictures or pictures.settings_for(job, None)) if takes_images else None
    if job.eval_fraction and (job.eval_data or script.dataset_streaming):
        rival = "--eval_data" if job.eval_data else "--dataset_streaming"
        raise ConfigurationError(f"--eval_fraction can't go with {rival}. Drop one.")

    def rows(splits: Any, name: str, source: str, cure: str, is_streaming: bool = False) -> Any:
        if name not in splits:
            raise ConfigurationError(f"{source} has no '{name}' split, only {', '.join(map(repr, splits))}. {cure}")
        read.update(splits[name] if isinstance(splits[name], list) else ())
        converted, has_weights, has_pictures = _converted(splits[name], source, reader, template, is_streaming)
        job.has_pictures |= has_pictures
        if has_pictures and has_weights and hasattr(converted, "__len__"):
            raise ConfigurationError(f"{source} has pictures, and messages of weight 0, which TRL can't mask there.")
        if job.has_pictures or not (template and has_weights and job.method.is_supervised):
            return converted
        tokenized = job.method.tokenize(pictures.for_trainer(job, converted), template.processor, job.args)
        return tokenized.map(unlabel_context, fn_kwargs={"processor": template.processor, "template": template.text})

    # As in `trl sft`, a mixture wins over a name.
    source = "the `datasets` mixture" if job.mixture.datasets else script.dataset_name
    splits = (
        get_dataset(job.mixture) if job.mixture.datasets else _find(source, script, script.dataset_config, takes_images)
    )
    cure = "Choose one with --dataset_train_split."
    train, held_out = rows(splits, script.dataset_train_split, source, cure, script.dataset_streaming), None
    is_question_and_answer = any(note.startswith("Read as question") for note in reader.notes)
    if job.eval_fraction:
        train, held_out = _hold_out(train, job.eval_fraction, job.args.data_seed or job.args.seed)
    elif job.eval_data:
        splits = _find(job.eval_data, script, None, takes_images)
        name = script.dataset_test_split if len(splits) > 1 else next(iter(splits))
        held_out = rows(splits, name, job.eval_data, "Choose one with --dataset_test_split.")
    elif job.args.eval_strategy != "no":
        cure = "Add --eval_data or --eval_fraction, or drop --eval_strategy."
        held_out = rows(splits, script.dataset_test_split, source, cure)
    folders = [Path(name) for name in {source, job.eval_data} if name]
    unread = [note for folder in folders if (note := name_unread(folder, read, job.has_pictures))]
    train, held_out = (pictures.for_trainer(job, each) for each in (train, held_out))
    return Splits(train, held_out, unread + reader.notes, is_question_and_answer)


def _hold_out(rows: Any, fraction: float, seed: int) -> tuple[Any, Any]:
    count = max(1, round(fraction * len(rows)))
    if count >= len(rows):
        raise ConfigurationError(f"--eval_fraction {fraction} leaves none of the {len(rows)} rows to train. Lower it.")
    parts = rows.train_test_split(count, seed=seed)
    return parts["train"], parts["test"]


def _find(name: str, script: Any, config_name: str | None, takes_images: bool) -> dict[str, Source]:
    import datasets

    path = Path(name)
    if path.is_file():
        return {script.dataset_train_split: [path]}
    try:
        if (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(name)
        if (path / "state.json").exists():
            return {script.dataset_train_split: datasets.load_from_disk(name)}
        files = files_by_split(path, takes_images)
        return files or datasets.load_dataset(name, name=config_name, streaming=script.dataset_streaming)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ConfigurationError(
            f"Can't load the data set '{name}': {(str(cause).strip() or type(cause).__name__).splitlines()[0]}\n"
            "Give --data a file, a folder or a hub name."
        ) from error


def _converted(
    source: Source, name: str, reader: Reader, template: Template | None, is_streaming: bool
) -> tuple[Any, bool, bool]:
    """The rows, whether a message among them may have weight 0, and whether any has a picture."""
    import datasets

    import trainboost_cli.job.exact_json  # noqa: F401  (the cache's files name it)

    own, check = replace(reader, notes=[]), TemplateCheck(template) if template else None

    def checked(most: int | None = None) -> Iterator[Example]:
        examples = islice(_examples(source, name, replace(own, inspect=check)), most)
        first = list(islice(examples, 1))
        yield from chain(first, examples)
        own.notes += check.conclude() if check else []
        if not first:
            raise ConfigurationError(" ".join([f"{name} has no rows. Add some examples.", *own.notes[1:]]))

    if is_streaming or isinstance(source, datasets.IterableDataset):
        first, *_ = sample = [*checked(STREAM_SAMPLE)]
        has_pictures = any(each.get(PICTURES) for each in sample)
        own.pictures = own.pictures if has_pictures else None  # a later one is then refused
        first = {name: value for name, value in first.items() if has_pictures or name != PICTURES}
        examples = partial(_examples, source, name, replace(own, notes=[], inspect=check))
        rows = datasets.IterableDataset.from_generator(examples, features=_features(first))
        has_weights = bool(turns_of(first))
    else:
        contents = (
            [(path, path.resolve(), _digest(path)) for path in source]
            if isinstance(source, list)
            else fingerprint(source)
        )
        key = repr(
            (contents, own, own.pictures and Path.cwd(), template, version("trainboost-kit"), version("trainboost-cli"))
        )
        found = _stored(key, checked, lambda: (own.notes, bool(check and check.untrained)))
        rows, (own.notes, has_weights), has_pictures = found
    reader.notes += [note for note in own.notes if note not in reader.notes]
    return rows, has_weights, has_pictures


def _examples(source: Source, name: str, reader: Reader) -> Iterator[Example]:
    parts: Iterable[tuple[object, Iterator[Example]]] = (
        ((path, reader.read_file(path)) for path in source)
        if isinstance(source, list)
        else [(name, reader.convert(enumerate(_plain_rows(source, reader), 1), f"{name}, row"))]
    )
    form = None
    for part, examples in parts:
        for first in islice(examples, 1):
            if (form := form or form_of(first)) != form_of(first):
                raise ConfigurationError(f"The rows of {part} have another form than the rest of {name}. Move it away.")
            yield first
        yield from examples


def _plain_rows(source: Any, reader: Reader) -> Iterator[Example]:
    """A class that is stored as a number comes by its name."""
    from datasets import ClassLabel

    features = (source.features or {}) if reader.task == "classes" else {}
    classes = {name: each.names for name, each in features.items() if isinstance(each, ClassLabel)}
    for row in map(without_nulls, pictures.undecoded(source)):
        yield row | {name: dict(enumerate(names)).get(row[name]) for name, names in classes.items()}


def _stored(key: str, examples: Callable[[], Iterator[Example]], findings: Callable[[], Any]) -> tuple[Any, Any, bool]:
    """The rows, the `findings` of their reading, and whether they have pictures, from the `datasets` cache.

    The trainer's tokens go there too.
    """
    import datasets
    from datasets.arrow_writer import ArrowWriter

    folder = Path(datasets.config.HF_DATASETS_CACHE, "trainboost", hashlib.sha256(key.encode()).hexdigest()[:32])
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        rows = examples()
        try:
            with atomic(folder) as staged:
                staged.mkdir()
                features = _features(first := next(rows))
                with ArrowWriter(features=features, path=str(staged / "rows.arrow"), writer_batch_size=256) as writer:
                    for example in chain([first], rows):
                        writer.write(features.encode_example(example))
                    writer.finalize()
                (staged / "pictures").write_text(pictures.stamp(datasets.Dataset.from_file(str(staged / "rows.arrow"))))
                (staged / "findings.json").write_text(json.dumps(findings()))
        except OSError:
            if not folder.exists():  # if it exists, another rank wrote it first
                raise
    stored = datasets.Dataset.from_file(str(folder / "rows.arrow"))
    if (stamp := pictures.stamp(stored)) and stamp != (folder / "pictures").read_text():  # so check them again
        return _stored(key + stamp, examples, findings)
    return stored, json.loads((folder / "findings.json").read_text()), bool(stamp)


def _features(example: Example) -> Any:
    """Messages are kept as JSON, since one may have keys that the others lack."""
    from datasets import Features, List, Value

    from trainboost_cli.job.exact_json import ExactJson

    def feature(name: str, value: Any) -> Any:
        if name in TOKEN_COLUMNS:
            return List(Value("int32"))
        if name == PICTURES:
            return List(Value("string"))
        kind = {str: "string", bool: "bool", float: "float64"}.get(type(value))
        return Value(kind) if kind else ExactJson()

    return Features({name: feature(name, value) for name, value in example.items()})


def _digest(path: Path) -> str:
    check_file(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
