"""JSON Lines, or one JSON array, a row at a time. Libraries that stream an array don't say on which line a row is."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainboost.errors import ConfigurationError
from trainboost_kit.data.fields import SpelledFloat
from trainboost_kit.data.text import ROW_LIMIT, TOO_LONG, read_pieces

_BLOCK = 1 << 18
_BETWEEN_ROWS = re.compile(r"[\s,]*")
# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(parse_float=SpelledFloat, parse_constant=lambda name: None)


def read_json(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """Each row, with the line on which it starts."""
    window = _Window(path, encoding)
    is_array = window.peek() == "["
    if is_array:
        window.move_to(window.at + 1)
    while (first := window.peek()) and not (is_array and first == "]"):
        yield window.line, window.take()
    if is_array and not first:
        raise ConfigurationError(f"{path} ends on line {window.line}, with its array still open. Copy it again.")
    window.move_to(window.at + 1)
    if window.peek():
        raise ConfigurationError(
            f"{path}, line {window.line} goes on after the array has ended. Use one array, or an object on each line."
        )


class _Window:
    """The part of the file that is in memory, and the parser's position in it."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._path, self._pieces = path, read_pieces(path, encoding)
        self._text, self.at, self.line = "", 0, 1

    def peek(self) -> str:
        """Go to the next row or bracket, and give its first character."""
        while True:
            between = _BETWEEN_ROWS.match(self._text, self.at)
            self.move_to(between.end() if between else self.at)
            if self.at < len(self._text) or not self._read_more():
                return self._text[self.at : self.at + 1]

    def take(self) -> Any:
        while True:
            try:
                row, end = _DECODER.raw_decode(self._text, self.at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 8
                if is_cut and len(self._text) - self.at > ROW_LIMIT:
                    raise ConfigurationError(f"{self._path}, line {self.line} {TOO_LONG}") from None
                if not (is_cut and self._read_more()):
                    raise self._invalid(error) from None
            except (RecursionError, ValueError):
                raise ConfigurationError(
                    f"{self._path}, line {self.line} is nested too deeply, or has too long a number. Remove it."
                ) from None
            else:
                self.move_to(end)
                return row

    def move_to(self, at: int) -> None:
        self.line += self._text.count("\n", self.at, at)
        self.at = at

    def _read_more(self) -> bool:
        more, wanted = [], max(_BLOCK, len(self._text) - self.at)
        for _, piece in self._pieces:
            more.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        if more:
            self._text, self.at = "".join([self._text[self.at :], *more]), 0
        return bool(more)

    def _invalid(self, error: json.JSONDecodeError) -> ConfigurationError:
        line = self.line + self._text.count("\n", self.at, error.pos)
        row = f", in the row that starts on line {self.line}" if line != self.line else ""
        cause = error.msg.removesuffix(" at")
        return ConfigurationError(
            f"{self._path}, line {line}, column {error.colno} is not valid JSON ({cause}){row}. Fix or remove it."
        )
