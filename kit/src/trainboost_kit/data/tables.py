"""CSV, TSV and xlsx. Every cell is text, and the header is the first row whose names are wanted."""

import csv
import datetime
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from trainboost.errors import ConfigurationError
from trainboost_kit.data.shapes import canonical
from trainboost_kit.data.text import ROW_LIMIT, TOO_LONG, read_lines

IsHeader = Callable[[Sequence[str]], bool]
Cells = Iterator[tuple[int, list[str]]]
"""Numbered rows, the header first."""
_Split = tuple[int, str, list[str]]
"""A row's number, its delimiter and its cells."""

_TITLE_ROWS = 30
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SHARED_TEXT_LIMIT = 256 << 20


def read_delimited(path: Path, encoding: str, is_header: IsHeader) -> Cells:
    """The delimiter is the one that splits a line into the wanted names."""
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    with closing(read_lines(path, encoding)) as lines:  # type: ignore[type-var]
        top = list(islice(lines, _TITLE_ROWS))
        splits = [(at, *_widest_split(line)) for at, line in enumerate(top) if line.strip(f"{_DELIMITERS} \n")]
        if not splits:
            return
        # With none, the likeliest goes into the message about the columns.
        skipped, delimiter, names = _find_header(splits, is_header) or max(splits, key=_width)
        spaced = top[skipped].count(f"{delimiter} ") == len(names) - 1 > 0  # as typed by hand
        rows = _Rows(path, chain(top[skipped:], lines), skipped)
        reader = csv.reader(rows, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        try:
            for cells in reader:
                yield rows.take_start(), cells
        except csv.Error as error:
            cause = "has a quote that never closes" if "end of data" in str(error) else "has a stray quote"
            raise ConfigurationError(
                f"{path}, line {rows.take_start()} {cause}. Put quotes round the whole cell, and double those in it."
            ) from None


def _find_header(rows: list[_Split], is_header: IsHeader) -> _Split | None:
    """The first row that could be the header. But a lone "Text" is a title, if a header with other names follows."""
    found = [row for row in rows if is_header(row[2])]
    if found and _width(found[0]) == 1:
        wider = (row for row in found if _width(row) > 1)
        return next((row for row in wider if is_header([n for n in row[2] if canonical(n) != "text"])), found[0])
    return next(iter(found), None)


def _width(split: _Split) -> int:
    return sum(bool(name.strip()) for name in split[2])


def _widest_split(line: str) -> tuple[str, list[str]]:
    """A file of one column has no delimiter, so its commas are text."""
    splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in _DELIMITERS}
    delimiter = max(splits, key=lambda each: len(splits[each]))
    return delimiter if len(splits[delimiter]) > 1 else _NO_DELIMITER, splits[delimiter]


class _Rows:
    """Feeds lines to the CSV reader, and knows where its current row began, and how long that is."""

    def __init__(self, path: Path, lines: Iterator[str], skipped: int) -> None:
        self._path, self._lines = path, lines
        self._read, self._start, self._size = skipped, skipped + 1, 0

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self._read, self._size = self._read + 1, self._size + len(line)
            if self._size > ROW_LIMIT:
                raise ConfigurationError(f"{self._path}, line {self._start} has a quote left open, or {TOO_LONG}")
            yield line

    def take_start(self) -> int:
        start, self._start, self._size = self._start, self._read + 1, 0
        return start


def read_workbook(path: Path, sheet: str | None, is_header: IsHeader) -> Cells:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            shared = sum(each.file_size for each in archive.infolist() if "sharedstrings" in each.filename.lower())
        if shared > _SHARED_TEXT_LIMIT:  # that part is read whole
            raise ConfigurationError(f"{path} holds over {_SHARED_TEXT_LIMIT >> 20} MiB of text. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            yield from _choose_sheet(path, book, sheet, is_header)
    except ConfigurationError:
        raise
    except Exception as error:
        raise ConfigurationError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx.") from None


def _choose_sheet(path: Path, book: Any, name: str | None, is_header: IsHeader) -> Cells:
    sheets = [each for each in book.worksheets if (each.title == name if name else each.sheet_state == "visible")]
    if not sheets:
        raise ConfigurationError(f"{path} has no sheet '{name}', only {', '.join(map(repr, book.sheetnames))}.")
    headers = {}
    for sheet in sheets:
        sheet.reset_dimensions()  # some writers state them wrongly
        top = [(number, "", cells) for number, cells in islice(_sheet_rows(sheet), _TITLE_ROWS)]
        if header := _find_header(top, is_header):
            headers[sheet] = header[0]
    if len(headers) > 1:
        titles = ", ".join(repr(each.title) for each in headers)
        raise ConfigurationError(f"{path} has data on the sheets {titles}. Choose one with --dataset_config.")
    sheet, first = next(iter(headers.items()), (sheets[0], 1))
    return (row for row in _sheet_rows(sheet) if row[0] >= first and any(row[1]))


def _sheet_rows(sheet: Any) -> Cells:
    width = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        width = max(width, len(row))
        yield number, [_shown(cell) for cell in row] + [""] * (width - len(row))


def _shown(cell: Any) -> str:
    """A cell as the spreadsheet shows it, but with all its digits, and with dates in ISO form."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":  # #N/A and the like
        return ""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    pattern = re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or "")
    digits, decimals, percent = pattern.groups("") if pattern else ("", "", "")
    whole, _, fraction = f"{value * (100 if percent else 1):.15g}".partition(".")
    fraction = fraction.ljust(len(decimals), "0")
    return f"{whole.zfill(len(digits))}{'.' if fraction else ''}{fraction}{percent}"
