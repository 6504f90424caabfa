"""Reads one source into the `datasets` cache, or as a stream, and checks each row on the way."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from datasets.arrow_writer import ArrowWriter

from trainboost import ConfigurationError
from trainboost_cli.job import pictures
from trainboost_cli.job.exact_json import ExactJson
from trainboost_cli.job.long_rows import RowFit
from trainboost_cli.job.rendering import Template, TemplateCheck, without_start
from trainboost_cli.job.sources import Source
from trainboost_cli.job.switches import Switches
from trainboost_kit.compat.trl import fingerprint
from trainboost_kit.data.examples import Reader, check_file
from trainboost_kit.data.fields import Example
from trainboost_kit.data.losses import Losses
from trainboost_kit.data.pictures import KEY as PICTURES
from trainboost_kit.data.tokens import TOKEN_COLUMNS
from trainboost_kit.host.files import atomic

STREAM_SAMPLE = 1000
"""The rows of a stream that are checked and summed up before training."""
PLACE, NUMBER = "trainboost_place", "trainboost_number"
"""The columns that say where a row was written, and how many of its source came before it."""

_LAYOUT = 3  # of a folder in the cache

Form = list[str]
"""An example's fields, in order. Those of a conversation have "tools"."""


class Rows(NamedTuple):
    """Those of one form, and what was found in all of them."""

    rows: Any
    forms: list[Form]
    notes: list[str]
    losses: Losses
    has_weights: bool
    """Whether a message may have weight 0."""
    has_pictures: bool
    pictures_digest: str
    """Of the pictures in `rows`."""
    switches: Switches


@dataclass(frozen=True)
class Reading:
    reader: Reader
    template: Template | None = None
    start_token: str = ""
    """The one that the tokenizer puts before any text."""
    fit: pictures.PictureFit | RowFit | None = None
    """Finds the rows that the model can't run, which are left out."""
    limits_loss: bool = False
    """For a stream, whose later rows are counted only as they are trained."""
    answer_fit: RowFit | None = None
    """Finds those of them that lose their answer."""

    def read(self, source: Source, form: Form | None = None) -> Rows:
        """Gives the rows of this `form`, or else of the first row's."""
        seen = _Pass(self, source)
        if source.is_stream:
            return self._stream(seen, form)
        contents = [(path, path.resolve(), _digest(path)) for path in source.files] or fingerprint(source.rows)
        versions = version("trainboost-kit"), version("trainboost-cli")
        settings = replace(self, limits_loss=False, answer_fit=None), self.reader.pictures and Path.cwd()
        key = repr((source._replace(rows=contents), form, settings, versions, _LAYOUT))
        rows, findings, digest = _stored(key, partial(seen.of_form, form), seen.findings)
        forms, notes, losses, has_weights, has_pictures, switches = findings
        return Rows(
            rows, forms, notes, Losses.from_json(*losses), has_weights, has_pictures, digest, Switches(*switches)
        )

    def _stream(self, seen: "_Pass", form: Form | None) -> Rows:
        sample, reader = [*seen.examples(STREAM_SAMPLE)], self.reader
        form, digest = (
            form or seen.forms[0],
            pictures.digest(path for each in sample for path in each.get(PICTURES, ())),
        )
        if reader.pictures and not digest:
            problem = (
                f"the stream's first {STREAM_SAMPLE:,} rows have none, so it is trained as text. Move that row up."
            )
            reader = replace(reader, pictures=replace(reader.pictures, problem=problem))
        first = next(each for each in sample if _form_of(each) == form)
        examples = partial(_streamed, replace(self, reader=reader), seen.source, form, seen.forms)
        rows = datasets.IterableDataset.from_generator(examples, features=_features(first))
        notes, losses = seen.findings()[1], seen.reader.losses
        return Rows(rows, seen.forms, notes, losses, "tools" in form, seen.has_pictures, digest, seen.switches)


class _Pass:
    """One pass over a source."""

    def __init__(self, reading: Reading, source: Source) -> None:
        self._reading, self.source, self.forms, self.has_pictures = reading, source, list[Form](), False
        self.reader = replace(reading.reader, notes=[], losses=Losses(), selected=source.columns, inspect=self._inspect)
        self._check = TemplateCheck(reading.template, self.reader.losses) if reading.template else None
        self.switches = Switches()

    def examples(self, most: int | None = None) -> Iterator[Example]:
        for number, example in enumerate(islice(self.source.examples(self.reader), most)):
            if (form := _form_of(example)) not in self.forms:
                self.forms.append(form)
            self.has_pictures |= bool(example.get(PICTURES))
            self.switches.count(example)
            yield example | {NUMBER: number}
        if not self.forms:
            losses = self.reader.losses
            causes = " ".join(map(losses.explain, losses.lost)) or "Add some examples."
            raise ConfigurationError(f"{self.source.name} has no rows to train on. {causes}")

    def of_form(self, form: Form | None) -> Iterator[Example]:
        return (each for each in self.examples() if _form_of(each) == (form or self.forms[0]))

    def findings(self) -> list[Any]:
        check, losses = self._check, self.reader.losses
        notes = self.reader.notes + (check.conclude() if check else [])
        if fit := self._reading.fit:
            notes += [f"{note} They are left out." for note in losses.notes(fit.reason)]
        has_weights = bool(check and check.untrained)
        return [self.forms, notes, losses.to_json(), has_weights, self.has_pictures, astuple(self.switches)]

    def _inspect(self, example: Example, place: str) -> Example | None:
        reading, kept = self._reading, self._check(example, place) if self._check else example
        if kept and reading.start_token and not kept.get(PICTURES):
            kept = without_start(kept, reading.start_token)
        if kept and reading.fit and reading.fit.cuts(kept):
            self.reader.losses.add(place, reading.fit.reason)
            return None
        return kept and kept | {PLACE: place}


def _streamed(reading: Reading, source: Source, form: Form, sampled: list[Form]) -> Iterator[Example]:
    seen, fit, last_lost = _Pass(reading, source), reading.answer_fit, None
    for example in seen.examples():
        if reading.limits_loss:
            if fit and example[PLACE] != last_lost and fit.cuts(example):  # a row may give two examples
                seen.reader.losses.add(last_lost := example[PLACE], fit.reason)
            seen.reader.losses.check(STREAM_SAMPLE)
        if (own := _form_of(example)) == form:
            yield example
        elif own not in sampled:
            raise ConfigurationError(
                f"{example[PLACE]} has another form than the stream's first {STREAM_SAMPLE:,} rows. "
                "Move it up among them, or don't stream."
            )
    if reading.limits_loss:
        seen.reader.losses.check()


def checked(rows: Any, check: Callable[[Example, str], None]) -> Any:
    """`check` takes each row and its place: now, or those of a stream as they come."""

    def passes(row: Example) -> bool:
        check(row, row[PLACE])
        return True

    if isinstance(rows, datasets.IterableDataset):
        return rows.filter(passes)
    for row in rows:
        passes(row)
    return rows


def _form_of(example: Example) -> Form:
    return sorted(example.keys() - {PLACE, NUMBER})


def _stored(key: str, examples: Callable[[], Iterator[Example]], findings: Callable[[], Any]) -> tuple[Any, Any, str]:
    """The rows, the `findings` of their reading, and the digest of their pictures, from the `datasets` cache.

    The trainer's tokens go there too.
    """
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
                paths = partial(pictures.paths_in, datasets.Dataset.from_file(str(staged / "rows.arrow")))
                facts = findings(), pictures.stamp(paths()), pictures.digest(paths())
                (staged / "findings.json").write_text(json.dumps(facts))
        except OSError:
            if not folder.exists():  # if it exists, another rank wrote it first
                raise
    stored = datasets.Dataset.from_file(str(folder / "rows.arrow"))
    found, then, digest = json.loads((folder / "findings.json").read_text())
    if (now := pictures.stamp(pictures.paths_in(stored))) != then:  # so check them again
        return _stored(key + now, examples, findings)
    return stored, found, digest


def _features(example: Example) -> datasets.Features:
    """Messages are kept as JSON, since one may have keys that the others lack."""

    def feature(name: str, value: Any) -> Any:
        if name in TOKEN_COLUMNS:
            return datasets.List(datasets.Value("int32"))
        if name == PICTURES:
            return datasets.List(datasets.Value("string"))
        kind = {str: "string", bool: "bool", float: "float64", int: "int64"}.get(type(value))
        return datasets.Value(kind) if kind else ExactJson()

    return datasets.Features({name: feature(name, value) for name, value in example.items()})


def _digest(path: Path) -> str:
    check_file(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
