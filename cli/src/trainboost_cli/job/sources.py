"""Finds what a job's data names: files, a folder, a data set on the hub, or the entries of a mixture."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from trainboost import ConfigurationError
from trainboost_cli.job import pictures
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.folders import Documents, file_rows, files_by_split
from trainboost_kit.data.data_loss import DataLoss
from trainboost_kit.data.documents import is_document
from trainboost_kit.data.examples import Reader, check_file, format_of
from trainboost_kit.data.fields import Example, MissingColumn, without_nulls
from trainboost_kit.data.shapes import Columns
from trainboost_kit.models.load_errors import gated_advice

# For each of our formats, the name that `datasets` has for it.
_BUILDERS = {"json": "json", "delimited": "csv", "parquet": "parquet", "text": "text"}


class Source(NamedTuple):
    name: str
    rows: list[Path] | Any
    """Its files, or its rows as `datasets` loaded them."""
    is_stream: bool = False
    columns: tuple[str, ...] = ()
    """If set, the only columns that are read."""
    detects_columns: bool = False
    """Whether the flags that name columns are for the other sources of its mixture."""

    @property
    def files(self) -> list[Path]:
        return self.rows if isinstance(self.rows, list) else []

    @property
    def has_documents(self) -> bool:
        return isinstance(self.rows, Documents)

    def examples(self, reader: Reader) -> Iterator[Example]:
        reader = replace(reader, columns=Columns()) if self.detects_columns else reader
        if not self.files:
            yield from reader.convert(enumerate(_plain_rows(self.rows, reader), 1), f"{self.name}, row")
        for path in self.files:
            yield from reader.read_document(path) if self.has_documents else reader.read_file(path)


def find_splits(
    name: str, reader: Reader, config_name: str | None = None, is_stream: bool = False, only: str = "train"
) -> dict[str, Any]:
    """`only` is the split's name where the data has none."""
    path = Path(name)
    if path.is_file():
        return {only: file_rows(path, reader)}
    try:
        if (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(name)
        if (path / "state.json").exists():
            return {only: datasets.load_from_disk(name)}
        return files_by_split(path, reader) or datasets.load_dataset(name, name=config_name, streaming=is_stream)
    except ConfigurationError:
        raise
    except Exception as error:
        raise _unloadable(name, error, "Give --data a file, a folder or a hub name.") from error


def find_source(name: str, reader: Reader, split: str | None, config_name: str | None = None) -> Source:
    """For a command that scores a model. With no `split`, it takes a held-out one if there is one."""
    splits = find_splits(name, reader, config_name, only=split or "train")
    split = split or next(each for each in ("test", "validation", "train", *splits) if each in splits)
    return choose_split(splits, split, name, "Choose one with --dataset_split.")


def choose_split(splits: Any, split: str, name: str, cure: str, is_stream: bool = False) -> Source:
    if split not in splits:
        raise ConfigurationError(f"{name} has no '{split}' split, only {', '.join(map(repr, splits))}. {cure}")
    return Source(name, splits[split], is_stream or isinstance(splits[split], datasets.IterableDataset))


def mixture_sources(job: Job) -> list[Source]:
    """A source for each entry, so that it is read on its own. TRL would join them first, and mix their columns."""
    entries, is_stream = job.mixture.datasets, job.mixture.streaming or job.script.dataset_streaming
    fractions = [each.fraction for each in entries if each.fraction is not None]
    if fractions and (len(fractions) < len(entries) or min(fractions) < 0 or not sum(fractions)):
        raise ConfigurationError("Give every entry of `datasets` a fraction above 0, or give none of them one.")
    if fractions and job.data_weights:
        raise ConfigurationError("--data_weights and the fractions of `datasets` both set the shares. Drop one.")
    if is_stream and (fractions or job.mixture.test_split_size):
        raise ConfigurationError("A stream has no length, so it takes no fraction or test_split_size. Drop one.")
    sources, paths = [], [each.path for each in entries]
    for number, entry in enumerate(entries, 1):
        is_clear = paths.count(entry.path) == 1 and not entry.data_files
        name = entry.path if is_clear else f"entry {number} of `datasets` ({entry.path})"
        try:
            rows = _entry_rows(entry, job, is_stream)
        except ConfigurationError:
            raise
        except Exception as error:
            raise _unloadable(name, error, "Its path takes a file, a folder or a hub name.") from error
        sources.append(Source(name, rows, is_stream, tuple(entry.columns or ())))
    return sources


def match_columns(sources: Sequence[Source], reader: Reader) -> list[Source]:
    """Flags name the columns of the sources that have them. If none has, the first one's reading says so."""

    def lacks_them(source: Source) -> bool:
        try:
            next(source.examples(replace(reader, notes=[], data_loss=DataLoss(), selected=source.columns)), None)
        except ConfigurationError as error:
            return isinstance(error.__context__, MissingColumn)
        return False

    tables = [each for each in sources if not (each.files and all(map(is_document, each.files)))]
    lacking = [each.name for each in tables if len(tables) > 1 and reader.columns != Columns() and lacks_them(each)]
    return [each._replace(detects_columns=each.name in lacking and len(lacking) < len(tables)) for each in sources]


def _entry_rows(entry: Any, job: Job, is_stream: bool) -> Any:
    path, builder, named = Path(entry.path), entry.path, entry.data_files
    is_whole = entry.split.isidentifier()  # `datasets` reads slices, such as train[:10%]
    if path.is_file() or (format_of(path) and not path.exists() and len(path.parts) != 2):
        if is_whole:
            return file_rows(path, job.reader)
        check_file(path)
        builder, named = _BUILDERS.get(str(format_of(path))), entry.path
    elif path.is_dir() and is_whole and not named:
        folder = str(path / (entry.data_dir or ""))
        return choose_split(
            find_splits(folder, job.reader, entry.name, is_stream), entry.split, folder, "Name it."
        ).rows
    elif builder in _BUILDERS.values() and is_whole:
        patterns = named.get(entry.split) if isinstance(named, dict) else named if entry.split == "train" else None
        patterns = [patterns] if isinstance(patterns, str) else patterns or []
        paths = [Path(entry.data_dir or "", each).absolute() for each in patterns]
        found = [
            [each] if each.is_file() else sorted(Path(each.anchor).glob(str(Path(*each.parts[1:])))) for each in paths
        ]
        files = [file for each in found for file in each]
        if files and all(found) and all(_BUILDERS.get(str(format_of(each))) == builder for each in files):
            return files
    options = {"name": entry.name, "data_dir": entry.data_dir, "data_files": named, "split": entry.split}
    return datasets.load_dataset(builder, **options, streaming=is_stream)


def _unloadable(name: str, error: BaseException, cure: str) -> ConfigurationError:
    if advice := gated_advice(error):
        return ConfigurationError(f"Can't load the data set '{name}': {advice}")
    while error.__cause__ is not None:
        error = error.__cause__
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    return ConfigurationError(f"Can't load the data set '{name}': {cause}\n{cure}")


def _plain_rows(rows: Any, reader: Reader) -> Iterator[Example]:
    """The rows as dictionaries, with each `ClassLabel` number replaced by its name."""
    features = (rows.features or {}) if reader.task == "classes" else {}
    classes = {name: each.names for name, each in features.items() if isinstance(each, datasets.ClassLabel)}
    for row in map(without_nulls, pictures.undecoded(rows)):
        yield row | {name: dict(enumerate(names)).get(row[name]) for name, names in classes.items()}
