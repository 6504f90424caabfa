"""Gives the job its rows as `datasets` holds them: on disk, checked, and in one of TRL's shapes."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_kit.compat.trl import fingerprint
from trainboost_kit.data.examples import Reader, check_file, form_of, format_of
from trainboost_kit.data.shapes import TOKEN_COLUMNS, Example
from trainboost_kit.host.files import atomic

Source = list[Path] | Any
"""A split's files, or its rows as `datasets` loaded them."""


class Splits(NamedTuple):
    train: Any
    held_out: Any
    notes: list[str]


def load_splits(job: Job, as_chat: bool = True, takes_images: bool = False) -> Splits:
    """Unless `as_chat`, questions and their answers stay plain text."""
    from trl import get_dataset

    script, reader = job.script, replace(job.reader, as_chat=as_chat, notes=[])
    if job.eval_fraction and (job.eval_data or script.dataset_streaming):
        rival = "--eval_data" if job.eval_data else "--dataset_streaming"
        raise ConfigurationError(f"--eval_fraction can't go with {rival}. Drop one.")

    def rows(splits: Any, name: str, source: str, cure: str) -> Any:
        if name not in splits:
            raise ConfigurationError(f"{source} has no '{name}' split, only {', '.join(map(repr, splits))}. {cure}")
        if takes_images and (with_images := _with_images(splits[name])) is not None:
            job.args.dataset_text_field = reader.columns.text or "text"  # these rows keep their names
            return with_images
        return _converted(splits[name], source, reader, script.dataset_streaming)

    # As in `trl sft`, a mixture wins over a name.
    source = "the `datasets` mixture" if job.mixture.datasets else script.dataset_name
    splits = (
        get_dataset(job.mixture) if job.mixture.datasets else _find(source, script, script.dataset_config, reader.notes)
    )
    train, held_out = rows(splits, script.dataset_train_split, source, "Choose one with --dataset_train_split."), None
    if job.eval_fraction:
        train, held_out = _hold_out(train, job.eval_fraction, job.args.data_seed or job.args.seed)
    elif job.eval_data:
        splits = _find(job.eval_data, script, None, reader.notes)
        name = script.dataset_test_split if len(splits) > 1 else next(iter(splits))
        held_out = rows(splits, name, job.eval_data, "Choose one with --dataset_test_split.")
    elif job.args.eval_strategy != "no":
        cure = "Add --eval_data or --eval_fraction, or drop --eval_strategy."
        held_out = rows(splits, script.dataset_test_split, source, cure)
    return Splits(train, held_out, reader.notes)


def _hold_out(rows: Any, fraction: float, seed: int) -> tuple[Any, Any]:
    count = max(1, round(fraction * len(rows)))
    if count >= len(rows):
        raise ConfigurationError(f"--eval_fraction {fraction} leaves none of the {len(rows)} rows to train. Lower it.")
    parts = rows.train_test_split(count, seed=seed)
    return parts["train"], parts["test"]


def _find(name: str, script: Any, config_name: str | None, notes: list[str]) -> dict[str, Source]:
    import datasets

    path = Path(name)
    if path.is_file():
        return {script.dataset_train_split: [path]}
    try:
        if (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(name)
        if (path / "state.json").exists():
            return {script.dataset_train_split: datasets.load_from_disk(name)}
        return _files_in(path, notes) or datasets.load_dataset(
            name, name=config_name, streaming=script.dataset_streaming
        )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ConfigurationError(
            f"Can't load the data set '{name}': {(str(cause).strip() or type(cause).__name__).splitlines()[0]}\n"
            "Give --data a file, a folder or a hub name."
        ) from error


def _files_in(folder: Path, notes: list[str]) -> dict[str, Source]:
    """By split, as `datasets` tells them from their names. None for a folder with a data set card, or with images."""
    import glob

    from datasets.data_files import DataFilesDict, get_data_patterns

    card = folder / "README.md"
    if not folder.is_dir() or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        return {}
    base = glob.escape(str(folder.resolve()))
    found = DataFilesDict.from_patterns(get_data_patterns(base), base)
    splits = {}
    for split, names in found.items():
        files = [path for path in map(Path, names) if format_of(path) and not path.name.startswith("~$")]
        if any(path.stem == "metadata" for path in files):
            return {}
        # Text files beside tables are taken for notes, and skipped.
        splits[str(split)] = [path for path in files if format_of(path) != "text"] or files
    read = {path for files in splits.values() for path in files}
    if read and (
        unread := sorted(Path(name).name for names in found.values() for name in names if Path(name) not in read)
    ):
        shown = unread if len(unread) <= 10 else [*unread[:10], "..."]
        notes.append(f"Not read, of the files in {folder}: {', '.join(shown)}.")
    return {split: files for split, files in splits.items() if files}


def _with_images(source: Source) -> Any:
    """Rows that have images go to the trainer as `datasets` reads them."""
    import glob

    import datasets

    names = {"image", "images"}
    if not isinstance(source, list):
        return source if names & next(iter(source), {}).keys() else None
    if (kind := format_of(source[0])) not in ("json", "parquet"):
        return None
    load = partial(datasets.load_dataset, kind, data_files=[glob.escape(str(path)) for path in source], split="train")
    with suppress(Exception):  # our own reader then says what is wrong
        if names & next(iter(load(streaming=True))).keys():
            return load()
    return None


def _converted(source: Source, name: str, reader: Reader, is_streaming: bool) -> Any:
    import datasets

    import trainboost_cli.job.exact_json  # noqa: F401  (the cache's files name it)

    own = replace(reader, notes=[])
    examples = partial(_examples, source, name, own)
    if is_streaming or isinstance(source, datasets.IterableDataset):
        rows = datasets.IterableDataset.from_generator(examples, features=_features(next(examples())))
    else:
        contents = [(str(path), _digest(path)) for path in source] if isinstance(source, list) else fingerprint(source)
        rows = _stored(repr((contents, own, version("trainboost-kit"), version("trainboost-cli"))), examples, own.notes)
    reader.notes += [note for note in own.notes if note not in reader.notes]
    return rows


def _examples(source: Source, name: str, reader: Reader) -> Iterator[Example]:
    parts: Iterable[tuple[object, Iterator[Example]]] = (
        ((path, reader.read_file(path)) for path in source)
        if isinstance(source, list)
        else [(name, reader.convert(enumerate(source, 1), f"{name}, row"))]
    )
    form = None
    for part, examples in parts:
        for first in islice(examples, 1):
            if (form := form or form_of(first)) != form_of(first):
                raise ConfigurationError(f"The rows of {part} have another form than the rest of {name}. Move it away.")
            yield first
        yield from examples
    if form is None:
        raise ConfigurationError(" ".join([f"{name} has no rows. Add some examples.", *reader.notes[1:]]))


def _stored(key: str, examples: Callable[[], Iterator[Example]], notes: list[str]) -> Any:
    """The rows, from the `datasets` cache, where the trainer keeps its tokens too. Fills in the reader's `notes`."""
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
                (staged / "notes.json").write_text(json.dumps(notes))
        except OSError:
            if not folder.exists():  # if it exists, another rank wrote it first
                raise
    notes[:] = json.loads((folder / "notes.json").read_text())
    return datasets.Dataset.from_file(str(folder / "rows.arrow"))


def _features(example: Example) -> Any:
    """Messages are kept as JSON, since one may have keys that the others lack."""
    from datasets import Features, List, Value

    from trainboost_cli.job.exact_json import ExactJson

    def feature(name: str, value: Any) -> Any:
        if name in TOKEN_COLUMNS:
            return List(Value("int32"))
        return Value("string") if isinstance(value, str) else ExactJson()

    return Features({name: feature(name, value) for name, value in example.items()})


def _digest(path: Path) -> str:
    check_file(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
