"""`trainboost shard`."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from trainboost import ConfigurationError
from trainboost_kit.host.commands import Parser
from trainboost_kit.host.files import publish
from trainboost_kit.host.memory import format_size
from trainboost_kit.host.progress import phase, track
from trainboost_kit.models.load_errors import check_model_path, explaining_load
from trainboost_kit.models.weights_files import DTYPES, INDEX_NAME, Entry, read_entries

PROGRESS_NAME = "trainboost_shards.json"

_FORMAT_VERSION = 1
_CHUNK_BYTES = 16 << 20
_COMPANIONS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py")


def run(argv: list[str]) -> int:
    parser = Parser("shard", "Copy a checkpoint into one safetensors file for each layer. Streaming doesn't need it.")
    parser.add_argument("--model", required=True, metavar="NAME", help="a model folder or hub name")
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="a new folder, or an unfinished one")
    flags = parser.parse_args(argv)
    check_model_path(flags.model)
    with explaining_load(flags.model), phase("Finding the weights"):
        source = _folder_of(flags.model)
        entries = read_entries(flags.model)
    written, kept = shard(source, entries, flags.output)
    print(f"Wrote {written} weights files to {flags.output}{f', and kept {kept} from before' if kept else ''}.")
    return 0


def shard(source: Path, entries: Mapping[str, Entry], output: Path) -> tuple[int, int]:
    """The index comes last, so an unfinished folder doesn't load. Returns the counts of files written and kept."""
    progress = _progress(entries)
    _check_output(source, output, progress)
    groups = _by_layer(entries)
    sizes = {
        name: len(_header(group)) + sum(each.span.size for each in group.values()) for name, group in groups.items()
    }
    to_write = [
        name for name in groups if not (output / name).is_file() or (output / name).stat().st_size != sizes[name]
    ]
    companions = [
        path
        for pattern in _COMPANIONS
        for path in source.glob(pattern)
        if not path.name.endswith(".index.json") and path.name != PROGRESS_NAME
    ]
    _check_space(output, sum(sizes[name] for name in to_write) + sum(path.stat().st_size for path in companions))
    output.mkdir(parents=True, exist_ok=True)
    _write(output / PROGRESS_NAME, [json.dumps(progress, indent=2).encode()])
    for name in track(to_write, "Writing weights files"):
        _write(output / name, _contents(groups[name]))
    for path in companions:
        _write(output / path.name, [path.read_bytes()])
    places = {key: name for name, group in groups.items() for key in group}
    index = {"metadata": {"total_size": sum(each.span.size for each in entries.values())}, "weight_map": places}
    _write(output / INDEX_NAME, [json.dumps(index, indent=2).encode()])
    return len(to_write), len(groups) - len(to_write)


def _folder_of(name: str) -> Path:
    if not Path(name).is_dir():
        from huggingface_hub import snapshot_download

        name = snapshot_download(name, allow_patterns=list(_COMPANIONS))
    if not Path(name, "config.json").is_file():
        raise ValueError("it has no config.json.")
    return Path(name)


def _progress(entries: Mapping[str, Entry]) -> dict[str, object]:
    files = {each.span.file for each in entries.values()}
    return {"format_version": _FORMAT_VERSION, "source": {file.path.name: [file.size, file.modified] for file in files}}


def _check_output(source: Path, output: Path, progress: Mapping[str, object]) -> None:
    if output.resolve().is_relative_to(source.resolve()):
        raise ConfigurationError(f"{output} lies in the source, which is never changed. Choose another --output.")
    if not output.exists() or (output.is_dir() and all(path.suffix == ".partial" for path in output.iterdir())):
        return
    try:
        earlier = json.loads((output / PROGRESS_NAME).read_bytes())
    except (OSError, ValueError):
        raise ConfigurationError(f"{output} is in use already. Choose another --output, or remove it.") from None
    if earlier != progress:
        raise ConfigurationError(
            f"{output} was begun from other weights, or by another version. Choose another --output, or remove it."
        )


def _check_space(output: Path, needed: int) -> None:
    existing = next(folder for folder in (output, *output.resolve().parents) if folder.exists())
    abandoned = sum(path.stat().st_size for path in output.glob(".*.partial"))  # they are written over
    if needed > (free := shutil.disk_usage(existing).free + abandoned):
        raise ConfigurationError(
            f"{output} needs {format_size(needed)}, but its disk has {format_size(free)} free. "
            "Free some space, or stream the source as it is."
        )


def _by_layer(entries: Mapping[str, Entry]) -> dict[str, dict[str, Entry]]:
    """A layer is whatever comes up to the first number in a name. Wider dtypes go first, which keeps all aligned."""
    groups: dict[str, dict[str, Entry]] = {}
    for key in sorted(entries, key=lambda key: (-DTYPES[entries[key].dtype][1], key)):
        layer = re.match(r"(\w[\w.]*?)\.(\d+)\.", key)
        name = f"{layer[1]}.{int(layer[2]):04}" if layer else "outside_layers"
        groups.setdefault(f"{name}.safetensors", {})[key] = entries[key]
    return dict(sorted(groups.items()))


def _header(group: Mapping[str, Entry]) -> bytes:
    described: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, (dtype, shape, span) in group.items():
        described[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start + span.size]}
        start += span.size
    text = json.dumps(described).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _contents(group: Mapping[str, Entry]) -> Iterator[bytes | memoryview]:
    yield _header(group)
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    for file, offset, size in (each.span for each in group.values()):
        for start in range(0, size, _CHUNK_BYTES):
            file.read_into(offset + start, chunk := buffer[: size - start])
            yield chunk


def _write(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Staged under a fixed name, so that a second try overwrites what an interrupted one left."""
    staged = path.with_name(f".{path.name}.partial")
    with staged.open("wb") as file:
        file.writelines(chunks)
    publish(staged, path)
