"""Opens a GGUF model by its name: a path, or OWNER/REPO/FILE on the hub. The kit finds this by an entry point."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from trainboost import ConfigurationError, TrainboostError, UnsupportedModelError
from trainboost_kit.models.files import find_file, hub_arguments
from trainboost_kit.models.load_errors import check_model_path
from trainboost_kit.models.loading import skeleton
from trainboost_peft.gguf import vocabulary
from trainboost_peft.gguf.families import config_of
from trainboost_peft.gguf.header import GgufFile, part_names, read_file
from trainboost_peft.gguf.links import HEAD, names_and_shapes
from trainboost_peft.ops.blocks import BLOCK_TYPES

_OUTPUT_PROJECTIONS = ("attn_output.weight", "ssm_out.weight", "ffn_down.weight")
_CHANCE_ZEROS = 32  # the zero bytes that a good row may end in by chance


def open_file(name: str, **hub: Any) -> GgufFile:
    paths = part_names(name)
    if not Path(name).is_file():
        check_model_path(name)
        paths = [_download(each, hub) for each in paths]
    return _read(*((each, Path(each).exists() and Path(each).stat().st_ctime_ns) for each in paths))


def read_config(name: str, **source: Any) -> PreTrainedConfig:
    """Raises unless the file's tensors fit the config."""
    file = open_file(name, **hub_arguments(source))
    with _explaining(name):
        config = config_of(file)
        config.update(vocabulary.special_ids(file.metadata))
        _check_tensors(file, config)
        _check_complete(file)
    matrices = [each for key, each in file.tensors.items() if key.startswith("blk.") and len(each.shape) == 2]
    bits = sum(8 * each.size if each.kind in BLOCK_TYPES else 32 * math.prod(each.shape) for each in matrices)
    count = sum(math.prod(each.shape) for each in matrices)
    config.quantization_config = {"quant_method": "gguf", "bits": round(bits / count, 3)}
    config.name_or_path, config.dtype = name, torch.float32  # float32 holds every decoded value exactly
    return config


def read_tokenizer(name: str, **source: Any) -> PreTrainedTokenizerFast:
    file = open_file(name, **hub_arguments(source))
    with _explaining(name):
        return vocabulary.tokenizer_of(file)


@lru_cache(1)
def _read(*stamped: tuple[str, object]) -> GgufFile:
    """Cached, since a command opens a file several times. Each path comes with the time of its last change."""
    return read_file([path for path, _ in stamped])


def _download(name: str, hub: dict[str, Any]) -> str:
    owner, repository, file = name.split("/", 2)
    try:
        path = find_file(f"{owner}/{repository}", file, **hub)
    except OSError as error:
        cause = str(error).partition("\n")[0]
        raise ConfigurationError(f"{name} is not a local file, and the hub request failed: {cause}") from None
    if path is None:
        raise ConfigurationError(f"{name} is not a local file, and {owner}/{repository} has no {file}. Check the name.")
    return path


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except TrainboostError:
        raise
    except Exception as error:  # a config, a model and a tokenizer each have errors of their own
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise UnsupportedModelError(f"Can't read {name}: {cause}. Download it again, or use another file.") from None


def _check_tensors(file: GgufFile, config: PreTrainedConfig) -> None:
    wanted = dict(names_and_shapes(skeleton(config)).values())
    for name, shape in wanted.items():
        if (name != HEAD or not config.tie_word_embeddings) and file.tensors[name].shape != shape:
            raise ValueError(f"its {name} is {[*file.tensors[name].shape]}, but its settings call for {[*shape]}")
    count = file.metadata[f"{file.metadata['general.architecture']}.block_count"]
    mtp = tuple(f"blk.{each}." for each in range(config.num_hidden_layers, count))  # multi-token prediction's layers
    known = {*wanted, "rope_freqs.weight"}
    if extra := [name for name in file.tensors if name not in known and not name.startswith(mtp)]:
        raise ValueError(f"a {config.model_type} model has no place for its {extra[0]}")


def _check_complete(file: GgufFile) -> None:
    """A download reserves the whole file, and leaves zeros where it hasn't arrived.

    Good files have some too: biases, rows that pad a matrix, and the output projections of a layer that was added to
    change nothing. So a tensor is refused if its second half is zeros, or if a file's last zeros begin inside a row.
    """
    lasts = {each.path: name for name, each in sorted(file.tensors.items(), key=lambda entry: entry[1].start)}
    for name, each in file.tensors.items():
        zeros, row = each.zeros_at_end(), each.size // math.prod(each.shape[:-1])
        if name.endswith(".bias") or (zeros == each.size and name.endswith(_OUTPUT_PROJECTIONS)):
            continue
        if 2 * zeros >= each.size or (name == lasts[each.path] and zeros > row and zeros % row > _CHANCE_ZEROS):
            raise UnsupportedModelError(
                f"{each.path} has zeros in place of the end of {name}, as an unfinished download has. "
                "Let the download finish, or download it again."
            )
