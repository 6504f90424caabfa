"""Turns a file into numbered lines of text, whatever its encoding and line ends, and gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trainboost.errors import ConfigurationError

ROW_LIMIT = 8 << 20
"""Characters in one row."""
TOO_LONG = f"is longer than the {ROW_LIMIT:,} characters that a row may have. Split it."
UNICODE = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")

# What Windows saves. Among all the encodings there have been, short samples are often taken for the wrong one.
_CODE_PAGES = (*(f"cp{number}" for number in (*range(1250, 1258), 874, 932, 949)), "gb18030", "big5hkscs")
_HEAD_START = 0.08  # for the commonest, since a few accents fit any of them
_SAMPLE_BYTES = 1 << 16
_UNDECODED = re.compile("[\udc80-\udcff\0]")


def find_encoding(path: Path) -> str:
    """One of `UNICODE`, or else a guess at the code page. Any line may be the first that isn't ASCII."""
    import chardet

    with _open(path) as file:
        start = _read(path, file.read, 4096)
    if b"\0" in start or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        wide = codecs.lookup(chardet.detect(start)["encoding"] or "ascii").name
        if wide not in UNICODE:
            raise ConfigurationError(f"{path} is not text: it has zero bytes. Check that its suffix is right.")
        return wide
    sample, foreign, native = bytearray(), [], int(start.startswith(codecs.BOM_UTF8))
    for number, piece in _pieces(path, "utf-8"):
        if not piece.isascii() and _UNDECODED.search(piece):
            foreign.append(number)
            sample += piece.encode(errors="surrogateescape")
        else:
            native += not piece.isascii()
        if len(sample) > _SAMPLE_BYTES or len(piece) > ROW_LIMIT:  # such a line may have no end
            break
    if not foreign:
        return "utf-8-sig"
    if 10 * native > len(foreign):  # a few lines of a code page pass for UTF-8 by chance
        raise ConfigurationError(f"{path}, line {foreign[0]} is not UTF-8, though other lines are. Mend or remove it.")
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_CODE_PAGES)
    scores = {codecs.lookup(each["encoding"] or "cp1252").name: each["confidence"] for each in guesses}
    return max(scores | {"cp1252": 0}, key=lambda name: scores.get(name, 0) + _HEAD_START * (name == "cp1252"))


def read_pieces(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Each line with its number, and with a plain newline. A line that is too long for a row comes in pieces."""
    for number, piece in _pieces(path, encoding):
        if _UNDECODED.search(piece):
            raise ConfigurationError(f"{path}, line {number} is not {encoding} text. Save the file as UTF-8.")
        yield number, piece.removeprefix("\ufeff")  # files that were joined have one at each seam


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    for number, line in read_pieces(path, encoding):
        if len(line) > ROW_LIMIT:
            raise ConfigurationError(f"{path}, line {number} {TOO_LONG}")
        yield line


def _pieces(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    number = 1
    with io.TextIOWrapper(_open(path), encoding, errors="surrogateescape") as file:
        while piece := _read(path, file.readline, ROW_LIMIT + 2):
            yield number, piece
            number += piece.endswith("\n")


def _open(path: Path) -> IO[bytes]:
    try:
        return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]
    except OSError as error:
        raise ConfigurationError(f"Can't read {path}: {error.strerror}. Check the path.") from None


def _read(path: Path, read: Any, size: int) -> Any:
    try:
        return read(size)
    except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
        raise ConfigurationError(f"{path} is damaged or cut short ({error}). Copy it again.") from None
