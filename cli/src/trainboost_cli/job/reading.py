"""Reads one source into the `datasets` cache, or as a stream, and checks each row on the way."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
from datasets.arrow_writer import ArrowWriter
from datasets.fingerprint import Hasher
from pydantic import TypeAdapter

from trainboost import ConfigurationError
from trainboost_cli.job import pictures
from trainboost_cli.job.features import ExactJson
from trainboost_cli.job.long_rows import LengthCheck
from trainboost_cli.job.rendering import Template, without_start
from trainboost_cli.job.sources import Source
from trainboost_cli.job.template_check import TemplateCheck
from trainboost_cli.job.template_kwargs import KwargsCounts
from trainboost_kit.compat.trl import fingerprint, tokenizer_state
from trainboost_kit.data.data_loss import DataLoss
from trainboost_kit.data.examples import Reader, check_file
from trainboost_kit.data.fields import Example
from trainboost_kit.data.pictures import IMAGES
from trainboost_kit.data.row_keys import key_of
from trainboost_kit.data.tokens import TOKEN_COLUMNS
from trainboost_kit.host.files import atomic
from trainboost_kit.host.progress import track

STREAM_SAMPLE = 1000
"""The rows of a stream that are checked and summed up before training."""
ORIGIN = PLACE, SOURCE, NUMBER, KEY = "trainboost_place", "trainboost_source", "trainboost_number", "trainboost_key"
"""Extra columns: where a row is in its file; its source's name; its index among that one's rows; and its `key_of`."""

_LAYOUT = 6  # the version of a cache folder's layout

Form = list[str]
"""An example's field names, sorted. A conversation's include "tools"."""


@dataclass
class SourceRows:
    """A source's rows of one form, and what was found in all of its rows. All but `rows` is cached as JSON."""

    rows: Any = None
    forms: list[Form] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    data_loss: DataLoss = field(default_factory=DataLoss)
    template_kwargs: KwargsCounts = field(default_factory=KwargsCounts)
    has_weights: bool = False
    """Whether a message may have weight 0."""
    has_pictures: bool = False
    pictures_digest: str = ""
    pictures_stamp: str = ""


@dataclass(frozen=True)
class SourceReader:
    reader: Reader
    template: Template | None = None
    start_token: str = ""
    """The token that the tokenizer puts before any text."""
    length_check: pictures.PictureLengthCheck | LengthCheck | None = None
    """Finds the rows that are too long for the model to run, which are left out."""
    limits_loss: bool = False
    """Whether a stream stops when it loses too many rows. Its later rows are counted only as they are trained."""
    answer_check: LengthCheck | None = None
    """Finds the rows of a stream whose answer is cut off."""
    grows_trees: bool = False
    """Whether each answer will be rendered as the last one, where that differs."""

    def read(self, source: Source, form: Form | None = None) -> SourceRows:
        """Returns the rows of this `form`, or else of the first row's."""
        scan = _Scan(self, source)
        if source.is_stream:
            return self._stream(scan, form)
        for path in () if source.has_documents else source.files:
            check_file(path)
        contents: Any = [(path, path.resolve(), _digest(path)) for path in source.files] or fingerprint(source.rows)
        if source.has_documents and (windows := self.reader.windows):
            contents = contents, windows.length, Hasher.hash(tokenizer_state(windows.tokenizer))
        versions = version("trainboost-kit"), version("trainboost-cli")
        settings = replace(self, limits_loss=False, answer_check=None), self.reader.pictures and Path.cwd()
        return _cached(repr((source._replace(rows=contents), form, settings, versions, _LAYOUT)), scan, form)

    def _stream(self, scan: "_Scan", form: Form | None) -> SourceRows:
        sample, found, reader = [*scan.examples(STREAM_SAMPLE)], scan.conclude(), self.reader
        form = form or found.forms[0]
        digest = pictures.digest(path for each in sample for path in each.get(IMAGES, ()))
        if reader.pictures and not digest:
            problem = f"the stream's first {STREAM_SAMPLE:,} rows have none, so it trains as text. Move that row up."
            reader = replace(reader, pictures=replace(reader.pictures, problem=problem))
        first = next(each for each in sample if _form_of(each) == form)
        examples = partial(_streamed, replace(self, reader=reader), scan.source, form, found.forms)
        rows = datasets.IterableDataset.from_generator(examples, features=_features(first))
        return replace(found, rows=rows, has_weights="tools" in form, pictures_digest=digest)


class _Scan:
    """One pass over a source."""

    def __init__(self, reading: SourceReader, source: Source) -> None:
        self._reading, self.source, self.found = reading, source, SourceRows()
        data_loss = self.found.data_loss
        self._reader = replace(
            reading.reader, notes=[], data_loss=data_loss, selected=source.columns, inspect=self._inspect
        )
        self._check = TemplateCheck(reading.template, data_loss, reading.grows_trees) if reading.template else None

    def examples(self, limit: int | None = None) -> Iterator[Example]:
        found = self.found
        for number, example in enumerate(islice(self.source.examples(self._reader), limit)):
            if (form := _form_of(example)) not in found.forms:
                found.forms.append(form)
            found.has_pictures |= bool(example.get(IMAGES))
            found.template_kwargs.count(example)
            yield example | {SOURCE: self.source.name, NUMBER: number}
        if not found.forms:
            causes = " ".join(map(found.data_loss.explain, found.data_loss.lost)) or "Add some examples."
            raise ConfigurationError(f"{self.source.name} has no rows to train on. {causes}")

    def conclude(self) -> SourceRows:
        notes = self._reader.notes + (self._check.conclude() if self._check else [])
        if too_long := self._reading.length_check:
            notes += [f"{note} They are left out." for note in self.found.data_loss.notes(too_long.reason)]
        return replace(self.found, notes=notes, has_weights=bool(self._check and self._check.untrained))

    def _inspect(self, example: Example, place: str) -> Example | None:
        reading, kept = self._reading, self._check(example, place) if self._check else example
        if kept and reading.start_token and not kept.get(IMAGES):
            kept = without_start(kept, reading.start_token)
        if kept and reading.length_check and reading.length_check.cuts(kept):
            self.found.data_loss.add(place, reading.length_check.reason)
            return None
        return kept and kept | {PLACE: place, KEY: key_of(example)}


def _streamed(reading: SourceReader, source: Source, form: Form, sampled: list[Form]) -> Iterator[Example]:
    scan, check, last_lost = _Scan(reading, source), reading.answer_check, None
    for example in scan.examples():
        if reading.limits_loss:
            if check and example[PLACE] != last_lost and check.cuts(example):  # a row may give two examples
                scan.found.data_loss.add(last_lost := example[PLACE], check.reason)
            scan.found.data_loss.check(STREAM_SAMPLE)
        if (own := _form_of(example)) == form:
            yield example
        elif own not in sampled:
            raise ConfigurationError(
                f"{example[PLACE]} has other columns than the stream's first {STREAM_SAMPLE:,} rows. "
                "Move it up among them, or don't stream."
            )
    if reading.limits_loss:
        scan.found.data_loss.check()


def checked(rows: Any, check: Callable[[Example, str], None]) -> Any:
    """Call `check` with each row and its place: now, or for a stream as its rows arrive."""

    def passes(row: Example) -> bool:
        check(row, row[PLACE])
        return True

    if isinstance(rows, datasets.IterableDataset):
        return rows.filter(passes)
    for row in rows:
        passes(row)
    return rows


def _form_of(example: Example) -> Form:
    return sorted(example.keys() - set(ORIGIN))


def _cached(key: str, scan: _Scan, form: Form | None) -> SourceRows:
    """Read the rows from the `datasets` cache, and run `scan` first if they aren't there. Their tokens go there too."""
    folder = Path(datasets.config.HF_DATASETS_CACHE, "trainboost", hashlib.sha256(key.encode()).hexdigest()[:32])
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        rows = (each for each in scan.examples() if _form_of(each) == (form or scan.found.forms[0]))
        try:
            with atomic(folder) as staged:
                staged.mkdir()
                features = _features(first := next(rows))
                with ArrowWriter(features=features, path=str(staged / "rows.arrow"), writer_batch_size=256) as writer:
                    for example in track(chain([first], rows), "Reading rows"):
                        writer.write({name: _encoded(features[name], value) for name, value in example.items()})
                    writer.finalize()
                paths = partial(pictures.paths_in, datasets.Dataset.from_file(str(staged / "rows.arrow")))
                found = scan.conclude()
                found.pictures_stamp, found.pictures_digest = pictures.stamp(paths()), pictures.digest(paths())
                (staged / "findings.json").write_text(json.dumps(found, default=vars))
        except OSError:
            if not folder.exists():  # if it exists, another rank wrote it first
                raise
    found = TypeAdapter(SourceRows).validate_python(json.loads((folder / "findings.json").read_text()))
    found.rows = datasets.Dataset.from_file(str(folder / "rows.arrow"))
    stamp = pictures.stamp(pictures.paths_in(found.rows))
    return found if stamp == found.pictures_stamp else _cached(key + stamp, scan, form)  # check changed pictures again


def _features(example: Example) -> datasets.Features:
    """Messages are kept as JSON, since one may have keys that the others lack."""

    def feature(name: str, value: Any) -> Any:
        if name in TOKEN_COLUMNS:
            return datasets.List(datasets.Value("int32"))
        if name == IMAGES:
            return datasets.List(datasets.Value("string"))
        kind = {str: "string", bool: "bool", float: "float64", int: "int64"}.get(type(value))
        return datasets.Value(kind) if kind else ExactJson()

    return datasets.Features({name: feature(name, value) for name, value in example.items()})


def _encoded(feature: Any, value: Any) -> Any:
    """`Features.encode_example` would go through every message and token, in search of arrays."""
    return value if value is None or isinstance(feature, datasets.List) else feature.encode_example(value)


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigurationError(f"Can't read {path}: {error.strerror}. Allow it, or move it away.") from None
