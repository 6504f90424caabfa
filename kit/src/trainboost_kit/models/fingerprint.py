"""Identifies a model by checksums of a sample of each stored tensor, and by the settings that affect its output.

They come from the files, so they are the same however the model is loaded, quantised, sharded or streamed.
"""

import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from trainboost_kit.models.files import gguf_reader, hub_arguments, is_gguf, locate, quantization_of, read_config
from trainboost_kit.models.weights_files import DTYPES, Entry, Span, WeightsFile, read_entries

_TENSORS, _PIECES, _VALUES = 1024, 4, 16384
# Single rows of these get retrained, so every row is sampled. The stride is below any model's width.
_TOKEN_ROWS, _STRIDE, _CHUNK = re.compile(r"emb(e|d)|lm_head|wte|^output\.weight"), 31, 1 << 15
_FLOATS = ("F16", "BF16", "F32", "F64")
# Settings that change the output, and no tensor's shape.
_SETTINGS = re.compile(
    r"rope_(theta|parameters)|.*_eps(ilon)?|hidden_act.*|sliding_window|.*_(multiplier|scaling|scale|softcapping)"
    r"|num_attention_heads|num_experts_per_tok|tie_word_embeddings"
)


class Fingerprint(BaseModel):
    tensors: dict[str, str]
    """For each, the checksums of its values as they are, in bfloat16 and in float16."""
    settings: dict[str, Any] = {}

    @classmethod
    def of_model(cls, name: str, **source: Any) -> Self:
        """A model on the hub must have been loaded, so that its files are here."""
        config = read_config(name, **source)
        stated = json.loads(json.dumps(vars(config.get_text_config()), default=str))
        settings = {key: value for key, value in stated.items() if _SETTINGS.fullmatch(key)}
        settings |= settings.pop("rope_parameters", None) or {}
        settings["quant_method"] = quantization_of(config).get("quant_method")
        if is_gguf(name):
            return cls(tensors=_checksums(_gguf_tensors(name, source)), settings=settings)
        tensors = read_entries(str(locate(name, **source).parent), getattr(config, "transformers_weights", None))
        return cls(tensors=_checksums(tensors), settings=settings)

    @classmethod
    def of_adapter(cls, name: str) -> Self:
        return cls(tensors=_checksums(read_entries(name, "adapter_model.safetensors")))

    def difference(self, now: Self) -> str | None:
        """What has changed, or None. Saving a model again, in other shards or another float dtype, is no change."""
        for key, value in self.settings.items():
            if now.settings.get(key, value) != value:
                return f"{key} was {value}, and now it is {now.settings[key]}"
        before, found = _by_stem(self.tensors), _by_stem(now.tensors)
        for stem, names in before.items():
            ours, theirs = [self.tensors[name] for name in names], [now.tensors[name] for name in found.get(stem, ())]
            changed = [name for name, sums in zip(names, ours, strict=True) if not _is_among(sums, theirs)]
            if len(changed) > max(0, len(ours) - len(theirs)):  # a save may drop layers that the model doesn't use
                return f"{changed[0]} has other values"
        # A save may leave out a tied head or an old buffer, and may join the experts.
        expected = [name for name in self.tensors if "expert" not in name]
        missing = [name for name in expected if _stem(name) not in found]
        return f"{missing[0]} is missing" if 2 * len(missing) > len(expected) else None

    def is_rounded(self, now: Self) -> bool:
        """For two that have no `difference`: whether one is a 16-bit copy of the other."""
        ours, theirs = ({(_stem(name), sums.split()[0]) for name, sums in each.tensors.items()} for each in (self, now))
        return not ours <= theirs and not theirs <= ours


def _is_among(sums: str, others: list[str]) -> bool:
    """Whether the tensor is one of the others, its rounded copy, or what it was rounded from."""
    return any(each.split()[0] in sums.split() or sums.split()[0] in each.split() for each in others)


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[_stem(name)].append(name)
    return groups


def _stem(name: str) -> str:
    """A tensor's name from the layer's number on. The prefix depends on the class that saved the model."""
    found = re.search(r"\.(\d+\..*)", name)
    return found[1] if found else ".".join(name.split(".")[-2:])


def _gguf_tensors(name: str, source: Mapping[str, Any]) -> dict[str, Entry]:
    """With no shapes, which a checksum doesn't need."""
    stored = gguf_reader(name).open_file(name, **hub_arguments(source)).tensors
    files = {path: WeightsFile.of(Path(path), Path(path).stat()) for path in {each.path for each in stored.values()}}
    return {key: Entry(each.kind, (), Span(files[each.path], each.start, each.size)) for key, each in stored.items()}


def _checksums(tensors: Mapping[str, Entry]) -> dict[str, str]:
    """A large mixture has too many tensors. Its experts are then sampled, in an order that favours no layer."""
    groups = _by_stem(name for name, entry in tensors.items() if entry.span.size)
    stems = sorted(groups, key=lambda stem: ("expert" in stem, zlib.crc32(stem.encode())))[:_TENSORS]
    return {name: _checksum(name, tensors[name]) for stem in sorted(stems) for name in groups[stem]}


def _checksum(name: str, entry: Entry) -> str:
    import torch

    dtype, _, span = entry
    kind, width = DTYPES[dtype] if dtype in _FLOATS else ("uint8", 1)
    count, sums = span.size // width, dict.fromkeys((torch.float32, torch.bfloat16, torch.float16), 0)
    if count <= _PIECES * _VALUES:
        starts, length, stride = [0], count, 1
    elif _TOKEN_ROWS.search(name):
        starts, length, stride = [*range(0, count, _STRIDE * _CHUNK)], _STRIDE * _CHUNK, _STRIDE
    else:
        starts, length, stride = [(count - _VALUES) * at // (_PIECES - 1) for at in range(_PIECES)], _VALUES, 1
    for start in starts:
        buffer = bytearray(min(length, count - start) * width)
        span.file.read_into(span.offset + start * width, memoryview(buffer))
        values = torch.frombuffer(buffer, dtype=getattr(torch, kind))[::stride].contiguous()
        sums = {form: zlib.crc32(values.to(form).float().numpy().data, so_far) for form, so_far in sums.items()}
    return " ".join(dict.fromkeys(f"{each:08x}" for each in sums.values()))
