"""CSV, TSV and xlsx. Every cell is text, and the header is the first row with column names that the task reads."""

import csv
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from trainboost.errors import ConfigurationError
from trainboost_kit.data.cells import cell_text
from trainboost_kit.data.fields import canonical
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


def read_delimited(path: Path, encoding: str, is_header: IsHeader, is_named: bool) -> Cells:
    """The delimiter is the one that splits a line into the wanted names."""
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    with closing(read_lines(path, encoding)) as lines:  # type: ignore[type-var]
        top = list(islice(lines, _TITLE_ROWS))
        splits = [(at, *_widest_split(line)) for at, line in enumerate(top) if line.strip(f"{_DELIMITERS} \n")]
        if not splits:
            return
        # With no header, the widest row goes into the error about the columns.
        skipped, delimiter, names = _find_header(splits, is_header, is_named) or max(splits, key=_width)
        spaced = top[skipped].count(f"{delimiter} ") == len(names) - 1 > 0  # as typed by hand
        yield from _csv_rows(path, chain(top[skipped:], lines), skipped, delimiter=delimiter, skipinitialspace=spaced)


def _csv_rows(path: Path, lines: Iterator[str], skipped: int, **dialect: Any) -> Cells:
    """Each row, with the line on which it starts. `skipped` lines came before `lines`."""
    start, size = skipped + 1, 0

    def within_limit(line: str) -> str:
        nonlocal size
        size += len(line)
        if size > ROW_LIMIT:
            raise ConfigurationError(f"{path}, line {start} has a quote left open, or {TOO_LONG}")
        return line

    reader = csv.reader(map(within_limit, lines), strict=True, **dialect)
    try:
        for cells in reader:
            yield start, cells
            start, size = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        cause = "has a quote that never closes" if "end of data" in str(error) else "has a stray quote"
        raise ConfigurationError(
            f"{path}, line {start} {cause}. Put quotes around the whole cell, and double those in it."
        ) from None


def _find_header(rows: list[_Split], is_header: IsHeader, is_named: bool) -> _Split | None:
    """The first row that could be the header. Unless the user named it, a "Text" may also be a title or data."""

    def is_data(row: _Split) -> bool:
        """It qualifies by one such word alone, and continues a table whose first row could be a header too."""
        top, by_number = row, {each[0]: each for each in rows if each[1] == row[1] and _width(each) > 1}
        while (above := by_number.get(top[0] - 1)) and len(above[2]) >= len(row[2]) > 1:
            top = above
        is_continued = top is not row and not any(name.strip()[:1].isdigit() for name in top[2])
        return is_continued and not is_named and not is_header([name for name in row[2] if not is_header([name])])

    found = [row for row in rows if is_header(row[2]) and not is_data(row)]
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


def read_workbook(path: Path, sheet: str | None, is_header: IsHeader, is_named: bool) -> Cells:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            shared = sum(each.file_size for each in archive.infolist() if "sharedstrings" in each.filename.lower())
        if shared > _SHARED_TEXT_LIMIT:  # that part is read whole
            raise ConfigurationError(f"{path} holds over {_SHARED_TEXT_LIMIT >> 20} MiB of text. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            yield from _choose_sheet(path, book, sheet, is_header, is_named)
    except ConfigurationError:
        raise
    except Exception as error:
        raise ConfigurationError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx.") from None


def _choose_sheet(path: Path, book: Any, name: str | None, is_header: IsHeader, is_named: bool) -> Cells:
    sheets = [each for each in book.worksheets if (each.title == name if name else each.sheet_state == "visible")]
    if not sheets:
        raise ConfigurationError(f"{path} has no sheet '{name}', only {', '.join(map(repr, book.sheetnames))}.")
    headers, tops = {}, {}
    for sheet in sheets:
        sheet.reset_dimensions()  # some writers state them wrongly
        top = [(number, "", cells) for number, cells in islice(_sheet_rows(sheet), _TITLE_ROWS)]
        tops[sheet] = top
        if header := _find_header(top, is_header, is_named):
            headers[sheet] = header
    if len(headers) > 1:
        titles = ", ".join(repr(each.title) for each in headers)
        raise ConfigurationError(f"{path} has data on the sheets {titles}. Choose one with --dataset_config.")
    sheet = next(iter(headers), sheets[0])
    first, _, names = headers.get(sheet) or max(tops[sheet], key=_width, default=(1, "", []))
    # A stray cell far to the right would otherwise make its row as wide as the sheet.
    rows = _sheet_rows(sheet, len(names)) if names else ()
    return ((number, cells + [""] * (len(names) - len(cells))) for number, cells in rows if number >= first and cells)


def _sheet_rows(sheet: Any, width: int | None = None) -> Cells:
    """Numbered rows, without their trailing empty cells."""
    for number, row in enumerate(sheet.iter_rows(max_col=width), 1):
        cells = [cell_text(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        yield number, cells
