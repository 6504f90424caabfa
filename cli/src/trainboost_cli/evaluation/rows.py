"""Reads the rows to score, as training reads them, into a temporary file."""

import hashlib
import json
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from trainboost import ConfigurationError
from trainboost_cli.evaluation.options import Options, find_option_columns
from trainboost_cli.job.sources import Source
from trainboost_kit.data.data_loss import DataLoss
from trainboost_kit.data.examples import Reader
from trainboost_kit.data.fields import WHOLE_ROW, Example, RowError
from trainboost_kit.data.pictures import IMAGES
from trainboost_kit.data.row_keys import text_of
from trainboost_kit.data.tasks import Task
from trainboost_kit.data.turns import split_last_answer
from trainboost_kit.host.progress import track


class Row(NamedTuple):
    at: int
    """Its index among the rows that are scored."""
    number: int
    """Its index in the data."""
    place: str
    example: Example
    """In one of TRL's formats. Its `completion` is the right answer, if it has one."""
    columns: Example
    options: list[str]

    @property
    def reference(self) -> str | None:
        label, answer = self.example.get("label"), self.example.get("completion")
        if isinstance(answer, list):  # only what follows the tools' results
            answer = [*takewhile(lambda each: each["role"] != "tool", answer[::-1])][::-1]
        return label if isinstance(label, str) else text_of(answer) or None


def find_reader(sources: Sequence[Source], make: Callable[[Task], Reader], tasks: Sequence[Task]) -> Reader:
    """The reader of the first task that the rows fit. If none does, the first task that takes the flags says why."""
    readers, errors = [], []
    for task in tasks:
        try:
            readers.append(make(task))
        except ConfigurationError as error:
            errors.append(error)
    for reader in readers:
        try:
            for source in sources:
                next(source.examples(replace(reader, notes=[], data_loss=DataLoss(), selected=source.columns)), None)
            return reader
        except ConfigurationError as error:
            errors.append(error)
    raise errors[-len(readers)]  # with no reader, the first


class Rows:
    """Rows on disk, so that memory doesn't grow with them. It holds the first `limit` that `keep` accepts."""

    def __init__(
        self,
        sources: Sequence[Source],
        reader: Reader,
        flags: Mapping[str, Any],
        keep: Callable[[Row], bool] = lambda row: True,
        limit: int | None = None,
    ) -> None:
        self.name, self.has_pictures, self.names = ", ".join(each.name for each in sources), False, dict[str, None]()
        self._reader = replace(reader, as_chat=True, keeps_row=True, notes=[], data_loss=DataLoss(), inspect=_placed)
        self._flags, self._format, self._count, self.skipped = flags, "", 0, 0
        self._options: Options | None = None
        self._file, digest = tempfile.TemporaryFile(), hashlib.sha256()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for row, right in track(self._read(sources), "Reading rows"):
            if self._count == limit:
                continue  # only to see how later answers are written
            if not keep(row):
                self.skipped += 1
                continue
            self._file.write(line := f"{json.dumps([*row, right], default=_as_json)}\n".encode())
            digest.update(line.replace(json.dumps(row.place).encode(), b"", 1))  # the data file may move
            self._count += 1
            self.has_pictures |= bool(row.example.get(IMAGES))
            self.names |= dict.fromkeys(row.columns)
            if self._count == limit and not self._options:
                break
        self.notes = [note.partition("; not used")[0].removesuffix(".") + "." for note in self._reader.notes]
        if self._options:
            self._format, note = self._options.settle()
            self.notes.append(note)
        self.digest = digest.hexdigest() + self._format

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        offset = 0
        for _ in range(self._count):
            self._file.seek(offset)  # another iterator may have moved it
            *fields, right = json.loads(self._file.readline())
            row, offset = Row(*fields), self._file.tell()
            if right:
                row.example.pop("messages", None)
                row.example["completion"] = row.options[right[self._format]]
            yield row

    def _read(self, sources: Sequence[Source]) -> Iterator[tuple[Row, Mapping[str, int]]]:
        flags, reader = self._flags, self._reader
        examples = (each for source in sources for each in source.examples(replace(reader, selected=source.columns)))
        for at, example in enumerate(map(_with_answer, examples)):
            place, columns, number = example.pop("place"), example.pop(WHOLE_ROW), reader.data_loss.rows.total() - 1
            if at == 0 and "prompt" in example and flags["reads_options"]:
                names = flags.get("choices_column") or find_option_columns(columns)
                self._options = (
                    Options(names, flags["completion_column"], flags.get("answer_format")) if names else None
                )
            try:
                options, right = self._options.read(columns, place) if self._options else ([], {})
            except RowError as error:
                raise ConfigurationError(f"{place} {error}") from None
            yield Row(self._count, number, place, example, columns, options), right


def read_shots(source: Source, reader: Reader, flags: Mapping[str, Any], count: int) -> list[Row]:
    """The first rows that have a right answer."""
    shots = list(Rows([source], reader, flags, lambda row: "prompt" in row.example and bool(row.reference), count))
    if len(shots) < count:
        raise ConfigurationError(f"{source.name} has {len(shots)} rows with a prompt and an answer. Lower --shots.")
    if any(each.example.get(IMAGES) for each in shots):
        raise ConfigurationError("A worked example can't have pictures. Drop --shots.")
    return shots


def _placed(example: Example, place: str) -> Example:
    return example | {"place": place}


def _with_answer(example: Example) -> Example:
    """The right answer is a conversation's last, or the better of a pair. One that is labelled bad is none."""
    example.pop("columns", None)
    if "messages" in example:
        with suppress(RowError):  # no user speaks in it
            example["prompt"], example["completion"] = split_last_answer(example["messages"])
    if "chosen" in example:
        example["completion"] = example["chosen"]
    if example.get("label") is False:
        del example["completion"]
    return example


def _as_json(value: object) -> str:
    return f"{len(value)} bytes" if isinstance(value, bytes) else str(value)
