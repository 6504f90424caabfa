"""What a GGUF file holds. Every size in its header is checked against the file before a library reads it."""

import math
import mmap
import re
import struct
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType
from torch import Tensor
from transformers.integrations.gguf import read_gguf_metadata

from trainboost import UnsupportedModelError

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)

_WIDTHS = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


class GgufTensor(NamedTuple):
    """One tensor, unread."""

    path: str
    kind: str
    shape: tuple[int, ...]
    start: int
    size: int

    def bytes(self) -> Tensor:
        """Its raw blocks, with a row of bytes for each of its rows."""
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.start)
        return torch.from_numpy(data).view(*self.shape[:-1], -1)

    def values(self) -> Tensor:
        try:
            return torch.from_numpy(gguf.dequantize(self.bytes().numpy(), GGMLQuantizationType[self.kind]))
        except NotImplementedError:
            raise UnsupportedModelError(
                f"{self.path} has weights in {self.kind}, which the gguf package can't decode. Use another file."
            ) from None

    def zeros_at_end(self) -> int:
        """How many zero bytes it ends in. It reads little more than those."""
        end, step = self.size, 256
        while end:
            start = max(0, end - step)
            if kept := np.fromfile(self.path, np.uint8, end - start, offset=self.start + start).tobytes().rstrip(b"\0"):
                return self.size - start - len(kept)
            end, step = start, min(4 * step, 1 << 24)
        return self.size


@dataclass
class GgufFile:
    name: str
    metadata: dict[str, Any]
    types: dict[str, tuple[GGUFValueType, GGUFValueType | None]]
    """Of each value, and of an array's items."""
    tensors: dict[str, GgufTensor]


def part_names(name: str) -> list[str]:
    """All the parts of a split file, from the name of any one."""
    found = SPLIT.search(name)
    count = int(found[2]) if found else 0
    return [SPLIT.sub(rf"-{part + 1:05}-of-\2\3", name) for part in range(count)] or [name]


def read_file(paths: list[str]) -> GgufFile:
    headers = [*map(_read_header, paths)]
    try:
        metadata = read_gguf_metadata(paths[0], headers[0].types)[0]
    except ValueError as error:
        cure = "If it is part of a split file, keep its name, and the other parts beside it."
        raise UnsupportedModelError(f"Can't read {paths[0]}: {str(error).rstrip('.')}. {cure}") from None
    tensors = {name: each for header in headers for name, each in header.tensors.items()}
    has_repeats = len(tensors) != sum(len(header.tensors) for header in headers)
    if has_repeats or len(tensors) != metadata.get("split.tensors.count", len(tensors)):
        raise UnsupportedModelError(
            f"{paths[0]} is one of {metadata.get('split.count')} parts, and the others are missing or don't match. "
            "Keep all of them in one folder, with names that end as -00001-of-00002.gguf does."
        )
    return GgufFile(paths[0], metadata, headers[0].types, tensors)


def _read_header(path: str) -> "_Header":
    if not Path(path).is_file():
        raise UnsupportedModelError(f"{path} is missing. Download it, with any other parts, into one folder.")
    with Path(path).open("rb") as file:
        if file.read(4) != b"GGUF":
            raise UnsupportedModelError(f"{path} doesn't start with GGUF's magic bytes. Download it again.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Header(path, data)
            except (ValueError, struct.error) as error:
                raise UnsupportedModelError(f"{path} is truncated or damaged: {error}. Download it again.") from None


def _check_layout(table: list[tuple[str, GgufTensor]], alignment: int) -> None:
    if alignment.bit_count() != 1:
        raise ValueError(f"its alignment, {alignment}, is not a power of two")
    for name, count in Counter(name for name, _ in table).items():
        if count > 1:
            raise ValueError(f"it has {name} twice")
    for name, each in table:
        if each.start % alignment:
            raise ValueError(f"{name} doesn't begin at a multiple of {alignment} bytes")
    for (name, each), (following, after) in pairwise(sorted(table, key=lambda entry: entry[1].start)):
        if each.start + each.size > after.start:
            raise ValueError(f"{name} and {following} overlap")


class _Header:
    """Checks and skips the metadata's values, and keeps their types and the table of tensors."""

    def __init__(self, path: str, data: mmap.mmap) -> None:
        self._data, self._at = data, 4
        version, tensors, values = self._read("IQQ")
        if version not in (2, 3):
            raise UnsupportedModelError(f"{path} is not little-endian GGUF of version 2 or 3. Use another file.")
        self.types: dict[str, tuple[GGUFValueType, GGUFValueType | None]] = {}
        alignment = gguf.GGUF_DEFAULT_ALIGNMENT
        for _ in range(self._bounded(values, 13)):
            if (key := self._name()) in self.types:
                raise ValueError(f"it has {key} twice")
            self.types[key] = self._skip_value()
            if key == "general.alignment":
                (alignment,) = struct.unpack_from("<I", data, self._at - 4)
        table = [self._tensor(path) for _ in range(self._bounded(tensors, 24))]
        _check_layout(table, alignment)
        start = -(-self._at // alignment) * alignment
        self.tensors = {name: each._replace(start=start + each.start) for name, each in table}
        end = max((each.start + each.size for each in self.tensors.values()), default=0)
        if end > len(data):
            raise ValueError(f"its tensors need {end:,} bytes, and it has {len(data):,}")

    def _bounded(self, count: int, size: int) -> int:
        if count * size > len(self._data) - self._at:
            raise ValueError("its header describes more than the file holds")
        return count

    def _skip(self, size: int) -> int:
        self._at += self._bounded(size, 1)
        return self._at - size

    def _read(self, form: str) -> tuple[int, ...]:
        return struct.unpack_from(f"<{form}", self._data, self._skip(struct.calcsize(f"<{form}")))

    def _name(self) -> str:
        if (size := self._read("Q")[0]) > 0xFFFF:
            raise ValueError("a name in its header is too long")
        return self._data[self._skip(size) : self._at].decode()

    def _skip_value(self) -> tuple[GGUFValueType, GGUFValueType | None]:
        kind = GGUFValueType(self._read("I")[0])
        items, count = self._read("IQ") if kind == GGUFValueType.ARRAY else (kind, 1)
        if items == GGUFValueType.STRING:
            for _ in range(self._bounded(count, 8)):
                self._skip(self._read("Q")[0])
        elif items in _WIDTHS:
            self._skip(count * _WIDTHS[items])
        else:
            raise ValueError("it has an array of an unknown type")
        return kind, GGUFValueType(items) if kind == GGUFValueType.ARRAY else None

    def _tensor(self, path: str) -> tuple[str, GgufTensor]:
        name, (dimensions,) = self._name(), self._read("I")
        if not 0 < dimensions <= 4:
            raise ValueError(f"{name} has {dimensions} dimensions")
        *sides, number, start = self._read(f"{dimensions}QIQ")
        if number not in gguf.GGML_QUANT_SIZES:
            raise UnsupportedModelError(f"{path} has weights of the unknown type {number}. Upgrade the gguf package.")
        weights, size = gguf.GGML_QUANT_SIZES[number]
        if sides[0] % weights or not all(sides):
            raise ValueError(f"the rows of {name} are not whole blocks")
        kind, blocks = GGMLQuantizationType(number).name, math.prod(sides) // weights
        return name, GgufTensor(path, kind, tuple(sides[::-1]), start, blocks * size)
