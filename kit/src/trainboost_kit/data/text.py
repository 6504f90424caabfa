"""Turns a file into numbered lines of text, whatever its encoding and line ends, and gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, AnyStr

from trainboost.errors import ConfigurationError
from trainboost_kit.data.fields import DATA_RULES

ROW_LIMIT = 8 << 20
"""Characters in one row."""
TOO_LONG = f"is longer than the {ROW_LIMIT:,} characters that a row may have. Split it."
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")

_DETECTED_BYTES = 16 << 20
_ASCII = bytes([*b"\t\n\r", *range(32, 127)])
# Below `_SURE`, a guess is accepted only if its close rivals decode to the same text. Windows-1252, the commonest,
# needs a smaller lead, except over Turkish, which differs from it only in the places of Icelandic's letters.
_SURE, _CLOSE, _CLOSE_TO_WESTERN = 0.25, 0.6, 0.9
_WESTERN, _TURKISH = ("Windows-1252", "ISO-8859-1"), "Windows-1254"
_MIN_CONFIDENCE = 0.01  # the least confidence for a guess that isn't Western
_CURE = "Check that its suffix is right, and save the file as UTF-8, or name its encoding with --data_encoding."
_UNDECODED = re.compile("[\udc80-\udcff\0]")


def find_encoding(path: Path, rules: int = DATA_RULES) -> str:
    """Guess the encoding from the start of the file, with chardet. An ASCII start means UTF-8."""
    import chardet

    with _open(path) as file:
        start = whole = _read(path, file.read, _DETECTED_BYTES)
    if rules > 1:  # plain lines read the same in every code page, and would outvote the others
        start = b"".join(line for line in start.splitlines(keepends=True) if line.translate(None, _ASCII))
    guesses = chardet.detect_all(start, True, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=_DETECTED_BYTES)
    found, confidence = guesses[0]["encoding"], guesses[0]["confidence"]
    # One stray NUL is enough for a guess of UTF-16, in which the file would lose most of its line ends.
    is_wide = (
        rules > 2 and found and found.lower().startswith("utf-16-") and "\ufffd" not in whole.decode(errors="replace")
    )
    if found in (None, "ascii") or (is_wide and 2 * whole.decode(found, "replace").count("\n") < whole.count(b"\n")):
        return "utf-8"
    if rules > 1 and confidence < _SURE:
        least = confidence * (_CLOSE_TO_WESTERN if found in _WESTERN else _CLOSE)
        rivals = (
            each["encoding"]
            for each in guesses
            if each["confidence"] > (confidence * _CLOSE if each["encoding"] == _TURKISH else least)
        )
        close = [codecs.lookup(str(each)).name for each in rivals]
        is_wild = confidence < _MIN_CONFIDENCE and found not in _WESTERN
        if is_wild or len({start.decode(each, "replace") for each in close}) > 1:
            raise ConfigurationError(
                f"{path} is not UTF-8, and may be {'in any code page' if is_wild else ' or '.join(close[:3])}. "
                "Save it as UTF-8, or name its encoding with --data_encoding: "
                "Windows uses cp1252 for Western languages."
            )
    return codecs.lookup(found).name


def read_pieces(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Each line with its number, and with a plain newline. A line that is too long for a row comes in pieces."""
    number = 1
    with io.TextIOWrapper(_open(path), encoding, errors="surrogateescape") as file:
        while piece := _read(path, file.readline, ROW_LIMIT + 2):
            if _UNDECODED.search(piece):
                raise ConfigurationError(f"{path}, line {number} is not {encoding} text. {_CURE}")
            yield number, piece.removeprefix("\ufeff")  # files that were joined have one at each seam
            number += piece.endswith("\n")


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    for number, line in read_pieces(path, encoding):
        if len(line) > ROW_LIMIT:
            raise ConfigurationError(f"{path}, line {number} {TOO_LONG}")
        yield line


def _open(path: Path) -> IO[bytes]:
    try:
        return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]
    except OSError as error:
        raise ConfigurationError(f"Can't read {path}: {error.strerror}. Check the path.") from None


def _read(path: Path, read: Callable[[int], AnyStr], size: int) -> AnyStr:
    try:
        return read(size)
    except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
        raise ConfigurationError(f"{path} is damaged or cut short ({error}). Copy it again.") from None
