"""Finds a checkpoint's safetensors files, and says where in them each tensor lies. It needs no torch."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from trainboost.errors import TrainboostError
from trainboost_kit.models.files import REDOWNLOAD, find_file

INDEX_NAME = "model.safetensors.index.json"
DTYPES = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "I16": ("int16", 2),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "I32": ("int32", 4),
    "U32": ("uint32", 4),
    "F32": ("float32", 4),
    "I64": ("int64", 8),
    "F64": ("float64", 8),
}
"""For each safetensors dtype, torch's name and its size in bytes."""

_LONGEST_HEADER = 100_000_000  # the format's own limit


class CheckpointError(TrainboostError):
    """A weights file is missing, damaged, or no longer what it was when the model was loaded."""


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    size: int
    modified: int
    inode: int

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> Self:
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ino)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            with self.path.open("rb", buffering=0) as file:
                file.seek(offset)
                while buffer and (count := file.readinto(buffer)):
                    buffer = buffer[count:]
                now = self.of(self.path, os.fstat(file.fileno()))  # afterwards, so that a write meanwhile shows
        except FileNotFoundError:
            raise CheckpointError(f"{self.path} is missing. Streamed weights must stay in place. Restore it.") from None
        except OSError as error:
            raise CheckpointError(f"Can't read {self.path}: {error.strerror}. Check the disk.") from None
        if buffer or now != self:
            change = "was truncated" if now.size < self.size else "has changed"
            raise CheckpointError(f"{self.path} {change} since it was opened. Restore it, and load the model again.")


class Span(NamedTuple):
    file: WeightsFile
    offset: int
    size: int


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    span: Span


def read_entries(name: str, filename: str | None = None, hub: Mapping[str, Any] | None = None) -> dict[str, Entry]:
    """Every tensor of a folder or hub repository. `filename` names its one weights file, or its index."""
    path = _find_weights(name, filename, hub or {})
    if path.suffix != ".json":
        return _read_header(path)
    try:
        places = dict(json.loads(path.read_bytes())["weight_map"])
        shards = sorted({str(shard) for shard in places.values()})
    except (ValueError, TypeError, KeyError):
        raise CheckpointError(f"{path} is not an index of weights files. {REDOWNLOAD}") from None
    headers = {shard: _read_header(_find(name, shard, hub or {}) or path.parent / shard) for shard in shards}
    for key, shard in places.items():
        if key not in headers[str(shard)]:
            raise CheckpointError(f"{path.parent / str(shard)} lacks {key}, which the index puts there. {REDOWNLOAD}")
    unlisted = {key: entry for header in headers.values() for key, entry in header.items()}
    return unlisted | {key: headers[str(shard)][key] for key, shard in places.items()}


def _find_weights(name: str, filename: str | None, hub: Mapping[str, Any]) -> Path:
    for each in [filename] if filename else ["model.safetensors", INDEX_NAME]:
        if path := _find(name, each, hub):
            return path
    folder = Path(name, hub.get("subfolder") or "")
    if not filename and len(found := list(folder.glob("*.safetensors"))) == 1 and "-of-" not in found[0].name:
        return found[0].absolute()
    raise CheckpointError(
        f"{name} has no {filename or f'model.safetensors or {INDEX_NAME}'}. Only safetensors files are read."
    )


def _find(name: str, filename: str, hub: Mapping[str, Any]) -> Path | None:
    if Path(name).is_dir():
        path = Path(name, hub.get("subfolder") or "", filename)
        return path.absolute() if path.is_file() else None
    found = find_file(name, filename, **hub)
    return Path(found) if found else None


def _read_header(path: Path) -> dict[str, Entry]:
    try:
        with path.open("rb") as opened:
            file = WeightsFile.of(path, os.fstat(opened.fileno()))
            length = int.from_bytes(opened.read(8), "little")
            if not 0 < length <= min(_LONGEST_HEADER, file.size - 8):
                raise ValueError("its header is incomplete")
            header = dict(json.loads(opened.read(length)))
        header.pop("__metadata__", None)
        return {key: _entry(file, 8 + length, key, described) for key, described in header.items()}
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. {REDOWNLOAD}") from None
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). {REDOWNLOAD}") from None


def _entry(file: WeightsFile, data_start: int, key: str, described: Any) -> Entry:
    dtype, shape, (start, end) = described["dtype"], tuple(described["shape"]), described["data_offsets"]
    if dtype not in DTYPES:
        raise ValueError(f"{key} has the unknown dtype {dtype}")
    if any(type(n) is not int or n < 0 for n in (start, *shape)) or end - start != math.prod(shape) * DTYPES[dtype][1]:
        raise ValueError(f"the bytes of {key} don't fit its shape")
    if data_start + end > file.size:
        raise ValueError(f"it ends before {key} does")
    return Entry(dtype, shape, Span(file, data_start + start, end - start))
