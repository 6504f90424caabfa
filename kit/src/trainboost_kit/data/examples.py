"""Converts a data file, or any rows, to examples in TRL's formats. It holds one row at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from trainboost.errors import ConfigurationError
from trainboost_kit.data import tables, tasks, text
from trainboost_kit.data.data_loss import DataLoss, LossReason
from trainboost_kit.data.documents import Windows, is_document, suffix_of
from trainboost_kit.data.fields import (
    DATA_RULES,
    WHOLE_ROW,
    BlankCell,
    Example,
    RowError,
    UselessRow,
    canonical,
    is_blank,
    is_structured,
    parse_json,
    without_nulls,
)
from trainboost_kit.data.forms import to_common_form
from trainboost_kit.data.json_rows import read_json
from trainboost_kit.data.message_weights import with_weights
from trainboost_kit.data.messages import has_answer
from trainboost_kit.data.pictures import Pictures, refuse_unused_pictures
from trainboost_kit.data.prompts import Prompts
from trainboost_kit.data.reasoning import REASONING_COLUMNS
from trainboost_kit.data.row_shapes import with_shapes
from trainboost_kit.data.shapes import CONVERSATIONS, MEDIA, OTHER_METHODS, Columns, Shape, refuse_other_methods

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
    ".xlsx": "workbook",
    ".parquet": "parquet",
    ".txt": "text",
}

NumberedRows = Iterable[tuple[int, Any]]

_LEFT_OUT = {
    BlankCell: LossReason("Something is missing from", "Fill it in, or remove those rows."),
    UselessRow: LossReason("Nothing can be learned from", "Correct those rows, or remove them."),
}
_MAX_NOTES = 20
_MAX_METADATA_BYTES = 1 << 16
_TEMPLATE_KWARGS = "chat_template_kwargs"


def format_of(path: Path) -> str | None:
    return FORMATS.get(suffix_of(path))


def check_file(path: Path, takes_documents: bool = False) -> None:
    if not path.is_file():
        raise ConfigurationError(f"The data file {path} doesn't exist. Check the path.")
    if format_of(path) is None and not (takes_documents and is_document(path)):
        raise ConfigurationError(f"Can't tell the format of {path}. Use one of {', '.join(FORMATS)}.")
    if path.stat().st_size == 0:
        raise ConfigurationError(f"{path} is empty. Put one example on each line.")


@dataclass
class Reader:
    columns: Columns = field(default_factory=Columns)
    as_chat: bool = True
    encoding: str | None = None
    sheet: str | None = None
    notes: list[str] = field(default_factory=list)
    """For the user: how it read the columns, what it guessed, and what it left out."""
    vocabulary: int | None = None
    """The number of tokens that the model has, for checking rows that are tokenised already."""
    for_training: bool = True
    """Whether to refuse another method's data, and leave out conversations with no answer."""
    inspect: Callable[[Example, str], Example | None] | None = field(default=None, repr=False)
    """Called with each example and its place. It returns the example to keep, or None to drop it."""
    task: tasks.Task = "answers"
    pictures: Pictures | None = None
    """Set for a vision-language model. Every example then has a list of its pictures' paths."""
    selected: tuple[str, ...] = ()
    """If set, the only columns that are read."""
    fields: tuple[str, ...] = ()
    """If set, every example is converted to the form that holds these fields."""
    keeps_row: bool = False
    """Whether each example also has its row, as the file spells it, under `WHOLE_ROW`."""
    whole_files: bool = False
    """Whether a text file that is named on its own is one document."""
    windows: Windows | None = field(default=None, repr=False)
    """How documents are cut."""
    rules: int = DATA_RULES
    data_loss: DataLoss = field(default_factory=DataLoss, repr=False)
    _folder: Path = field(default=Path(), init=False, repr=False)

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], task: tasks.Task = "answers") -> Self:
        named = {field: flags[flag] for field, flag in tasks.COLUMN_FLAGS.items() if flags.get(flag)}
        prompt, encoding, taken = named.get("prompt"), flags.get("data_encoding"), tasks.TASKS[task].fields
        for unused in sorted(named.keys() - taken):
            others = ", ".join(f"--{tasks.COLUMN_FLAGS[each]}" for each in taken)
            raise ConfigurationError(f"This method has no use for --{tasks.COLUMN_FLAGS[unused]}. It takes {others}.")
        if task == "answers" and bool(prompt) != ("completion" in named):
            raise ConfigurationError("--prompt_column and --completion_column go together. Add the other.")
        if len(named.keys() & {"prompt", "messages", "text"}) > 1:
            raise ConfigurationError("Choose one of --prompt_column, --messages_column and --dataset_text_field.")
        try:
            "a".encode(str(encoding or "utf-8"))
        except LookupError:
            raise ConfigurationError(
                f"{encoding} is not an encoding. Give --data_encoding one such as cp1252."
            ) from None
        named["prompt"] = tuple(prompt) if isinstance(prompt, list) else (prompt,) if prompt else ()
        if (whole_files := bool(flags.get("documents"))) and task != "answers":
            raise ConfigurationError("This method can't learn from raw text. Drop --documents.")
        sheet = flags.get("dataset_config")
        return cls(Columns(**named), encoding=encoding, sheet=sheet, task=task, whole_files=whole_files)

    def read_file(self, path: Path) -> Iterator[Example]:
        kind, wanted, self._folder = format_of(path), self._is_header, path.parent
        is_named = self.columns != Columns()
        if kind == "parquet":
            return self.convert(_parquet_rows(path), f"{path}, row")
        if kind == "workbook":
            return self._convert_table(tables.read_workbook(path, self.sheet, wanted, is_named), f"{path}, row")
        encoding, place = self._encoding_of(path), f"{path}, line"
        if kind == "delimited":
            return self._convert_table(tables.read_delimited(path, encoding, wanted, is_named), place)
        if kind == "json":
            return self.convert(self._unwrapped(read_json(path, encoding)), place)
        lines = (line.removesuffix("\n") for line in text.read_lines(path, encoding))
        shape = Shape("text", ("text",)) if self.task == "answers" else None
        return self.convert(enumerate(({"text": line} for line in lines), 1), place, shape)

    def read_document(self, path: Path) -> Iterator[Example]:
        """The whole file, as rows of tokens. It needs `windows`."""
        assert self.windows
        self._note(f"Read as documents, in windows of up to {self.windows.length:,} tokens.")
        pieces = (piece for _, piece in text.read_pieces(path, self._encoding_of(path)))
        for number, ids in enumerate(self.windows.cut(pieces), 1):
            example: Example = {"input_ids": ids, WHOLE_ROW: {}} if self.keeps_row else {"input_ids": ids}
            self.data_loss.read(here := f"{path}, window {number}")
            yield from filter(None, [self.inspect(example, here) if self.inspect else example])

    def is_metadata(self, path: Path) -> bool:
        """Whether it is one small JSON object that is no row and holds none, such as a data set's statistics."""
        if path.suffix.lower() != ".json" or path.stat().st_size > _MAX_METADATA_BYTES:
            return False
        try:
            found = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            return False
        if not isinstance(found, dict):
            return False
        inner = (each[0] if isinstance(each, list) and each else each for each in found.values())
        return not any(isinstance(each, dict) and self._is_header(list(each)) for each in (found, *inner))

    def convert(self, rows: NumberedRows, place: str, shape: Shape | None = None) -> Iterator[Example]:
        """`place` and a row's number locate it in messages. Without a `shape`, each row's own is detected."""
        shaped = ((*each, shape) for each in rows) if shape else with_shapes(rows, place, self._find_shape, self.rules)
        left: dict[type, tuple[str, int]] = {}
        kept: Sequence[Example | None]
        try:
            for number, row, own in shaped:
                here = f"{place} {number}"
                try:
                    if (example := self._example(row, own)) is None:
                        continue
                    _check(example)
                    examples = to_common_form(example, self.fields) if self.fields else [example]
                    examples = [each | {WHOLE_ROW: dict(row)} for each in examples] if self.keeps_row else examples
                    kept = [self.inspect(each, here) for each in examples] if self.inspect else examples
                except (BlankCell, UselessRow) as error:
                    kept, cause = [], f"has no {error}" if isinstance(error, BlankCell) else str(error)
                    first, count = left.get(type(error), (f"{here} {cause}", 0))
                    left[type(error)] = first, count + 1
                    self.data_loss.add(here, _LEFT_OUT[type(error)], cause)
                except RowError as error:
                    raise ConfigurationError(f"{here} {error}") from None
                self.data_loss.read(here)
                yield from filter(None, kept)
        finally:  # also where only the first rows are read
            for first, count in left.values():
                self._note(f"{first}. Such rows are left out: {count:,}.")

    def _encoding_of(self, path: Path) -> str:
        encoding = self.encoding or text.find_encoding(path, self.rules)
        if not self.encoding and encoding not in text.UNICODE:
            self._note(f"{path} is not UTF-8, and was read as {encoding}. If that is wrong, add --data_encoding.")
        return encoding

    def _example(self, row: Mapping[str, Any], shape: Shape) -> Example | None:
        fields = {canonical(name): row[name] for name in self._seen(row)}
        for name in shape.needed + getattr(shape, "prompt", ()) if self.rules > 1 else ():
            is_conversation = name in CONVERSATIONS or shape.kind == "messages"
            turns = parse_json(fields.get(name), name) if is_conversation else fields.get(name)
            if isinstance(turns, list | dict):
                fields[name] = turns if shape.kind == "tokens" else with_weights(turns, name)
        found = self.pictures.extract(fields, self._folder, self.rules) if self.pictures else ([], [])
        if self._guesses_columns(shape):
            refuse_other_methods((name for name in self._foreign if not is_blank(fields.get(name))), shape)
            if self.pictures and self.rules > 1 and found == ([], []):
                refuse_unused_pictures(
                    {name: value for name, value in fields.items() if not shape.uses(name)}, self._folder
                )
        for name in ("history", "functions"):  # ordinary words, which may head a column of prose
            is_prose = not (is_blank(fields.get(name)) or is_structured(fields[name]))
            if is_prose and shape.uses(name) and name not in shape.needed + shape.optional:
                del fields[name]
                self._note(f"'{name}' is not used where it holds no list.")
        example = shape.convert(fields)
        if example and self.rules > 1 and isinstance(shape, Prompts) and "tools" in example:
            example[_TEMPLATE_KWARGS] = parse_json(fields.get(_TEMPLATE_KWARGS), _TEMPLATE_KWARGS) or {}
        turns = example and (example.get("messages") or example.get("completion"))
        if self.for_training and isinstance(turns, list) and not has_answer(turns):
            raise BlankCell("answer, or an empty one")
        return self.pictures.attach(example, *found, self._folder) if self.pictures and example else example

    @property
    def _foreign(self) -> Mapping[str, str]:
        """The columns that show that the data is not for this task."""
        return OTHER_METHODS if self.task == "answers" else MEDIA

    def _is_header(self, names: Sequence[str]) -> bool:
        return tasks.is_header(self._task, self._seen(names), self.columns)

    @property
    def _task(self) -> tasks.Task:
        return "classes of one text" if self.task == "classes" and self.rules == 1 else self.task

    def _seen(self, names: Iterable[str]) -> list[str]:
        selected = set(map(canonical, self.selected))
        return [name for name in names if canonical(name) in selected] if selected else list(names)

    def _guesses_columns(self, shape: Shape | None) -> bool:
        is_default = self.columns == Columns(text="text") and not (shape and shape.kind == "text")
        return self.for_training and (self.columns == Columns() or is_default)

    def _convert_table(self, rows: tables.Cells, place: str) -> Iterator[Example]:
        for number, header in rows:
            try:
                shape = self._find_shape(header)
            except RowError as error:
                raise ConfigurationError(f"{place} {number} {error}") from None
            if number > 1:
                self._note(f"{place} {number} is the header. The rows above it are not used.")
            kept = [
                at
                for at, name in enumerate(header)
                if self._uses(shape, name)
                or (self.keeps_row and name.strip())
                or (self.pictures and self.rules > 1)
                or shape.passes_on(name)
                or canonical(name) in self._foreign
            ]
            yield from self.convert(_under_header(rows, header, kept, place), place, shape)

    def _uses(self, shape: Shape, name: str) -> bool:
        return shape.uses(name) or (self.pictures is not None and self.pictures.may_be_in(name))

    def _find_shape(self, names: list[str]) -> Shape:
        columns, known = self.columns, set(map(canonical, names := self._seen(names)))
        if self.pictures and self.pictures.column and canonical(self.pictures.column) not in known:
            raise RowError(f"has no column '{self.pictures.column}'. Check --image_column.")
        if self.pictures and self.task == "answers" and "caption" in known and not self._is_header(names):
            columns = Columns(text="caption") if self._guesses_columns(None) else columns
        try:
            shape = replace(tasks.find_shape(self._task, names, columns, self.as_chat), vocabulary=self.vocabulary)
        except RowError:
            if self.task == "answers" and self._guesses_columns(None):
                is_judged = tasks.is_header("verdicts", names, self.columns)
                others = [name for name in names if not (self.pictures and self.pictures.may_be_in(name))]
                refuse_other_methods(others, Shape("messages", ()) if is_judged else None)
            raise
        if self.for_training and self.rules > 1 and type(shape) is Shape and shape.kind not in ("text", "tokens"):
            shape = replace(shape, reasoning=tuple(name for name in REASONING_COLUMNS if not shape.uses(name)))
        used, others = ([n for n in names if self._uses(shape, n) == each and str(n).strip()] for each in (True, False))
        parts = [f"Read as {shape.kind}, from {', '.join(map(repr, used))}"]
        for fate, is_passed in (("passed to the rewards", True), ("not used", False)):
            if found := [repr(name) for name in others if shape.passes_on(name) == is_passed]:
                parts.append(f"{fate}: {', '.join(found[:10])}")
        if len(self.notes) < _MAX_NOTES:
            self._note(f"{'; '.join(parts)}.")
        return shape

    def _unwrapped(self, rows: NumberedRows) -> NumberedRows:
        """Some files hold their rows in one field, as in {"data": [...]}. A row that is a string is plain text."""
        for at, (number, row) in enumerate(rows):
            is_wrapper = at == 0 and isinstance(row, dict) and not self._is_header(list(row))
            lists = [each for each in row.values() if isinstance(each, list) and each] if is_wrapper else []
            inner = lists[0] if len(lists) == 1 and isinstance(lists[0][0], dict) else None
            if inner and self._is_header(list(inner[0])):
                yield from ((number, each) for each in inner)
            else:
                yield number, {"text": row} if isinstance(row, str) else row

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _check(example: Example) -> None:
    try:
        written = json.dumps(example, ensure_ascii=False, default=str)
        written.encode()
    except (UnicodeError, RecursionError):
        raise RowError(
            "has half of a character (an unpaired surrogate), or is nested too deeply. Fix it, or remove the row."
        ) from None
    if len(written) > text.ROW_LIMIT:
        raise RowError(text.TOO_LONG)


def _under_header(rows: tables.Cells, header: list[str], kept: list[int], place: str) -> NumberedRows:
    named = max(at for at, name in enumerate(header, 1) if name.strip())
    for number, cells in rows:
        if any(cell.strip() for cell in cells[named:]) or (len(cells) < named and any(map(str.strip, cells))):
            raise ConfigurationError(
                f"{place} {number} has {len(cells)} cell{'s' if len(cells) > 1 else ''}, but the header names {named}. "
                "Fix it: a cell with a delimiter or a line break in it needs quotes."
            )
        if cells != header or named == 1:  # files that were joined repeat it
            row = {header[at]: cells[at] for at in kept if at < len(cells)}
            # A row with text only in unused columns counts as lost. A bare number or a footer is skipped.
            is_lost = all(map(is_blank, row.values())) and any(map(str.isalpha, "".join(cells[1:])))
            yield number, row | {"": "words"} if is_lost else row


def _parquet_rows(path: Path) -> NumberedRows:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from enumerate((without_nulls(row) for each in file.iter_batches(256) for row in each.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigurationError(f"Can't read {path} as Parquet ({error}). Export it again.") from None
