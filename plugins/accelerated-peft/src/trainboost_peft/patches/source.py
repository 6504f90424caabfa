"""The files of a model folder or hub repository."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from trainboost import UnsupportedModelError
from trainboost_kit.contracts.deferred import deferred_tensors, name_of
from trainboost_kit.models.classifiers import head_modules
from trainboost_kit.models.files import (
    REDOWNLOAD,
    check_files,
    find_file,
    hub_arguments,
    require_all_weights,
    without_hub_kernels,
)
from trainboost_kit.models.loading import load_model, take_config

FLOAT_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}

Places = dict[str, tuple[str, str]]
"""For each of some tensors, its file and its key there."""
Parts = Mapping[str, Tensor]
"""A layer's tensors, by the last part of their names."""


class Source:
    """A checkpoint. It takes what `from_pretrained` takes, and reads the config first, for loaders to change."""

    def __init__(self, name: Any, arguments: Mapping[str, Any]) -> None:
        self.name, self.arguments = str(name), {"use_safetensors": True, **without_hub_kernels(arguments)}
        self._hub = hub_arguments(arguments)
        self.config = take_config(self.name, self.arguments)
        self.is_streamed = "open_weights" in arguments

    def find(self, filename: str) -> str | None:
        return find_file(self.name, filename, **self._hub)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            return dict(json.loads(Path(path).read_bytes()))
        except (ValueError, TypeError) as error:
            raise UnsupportedModelError(f"{path} is not a JSON object ({error}). {REDOWNLOAD}") from None

    def load(self, **overrides: Any) -> PreTrainedModel:
        arguments = {**self.arguments, **overrides, "config": self.config, "output_loading_info": True}
        try:
            model, self.loading_info = load_model(self.name, **arguments)
        except SafetensorError as error:
            check_files(Path(self.find("config.json") or self.name).parent)
            raise UnsupportedModelError(f"A weights file of {self.name} is damaged ({error}). {REDOWNLOAD}") from None
        require_all_weights(self.name, self.loading_info, head_modules(model))
        return model


def locate_tensors(model: PreTrainedModel, files: list[str]) -> Places:
    """Under the model's names, since some families use others on disk. A streamed load has no files."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    stored = {key: file for file in files for key in _open(file).keys()}  # noqa: SIM118
    places = {}
    for key, file in (stored or dict.fromkeys(deferred_tensors() or (), "")).items():
        name = key
        for renaming in renamings:
            name = renaming.rename_source_key(name)[0]
        places[name if name.split(".")[0] in model._modules else f"{model.base_model_prefix}.{name}"] = file, key
    return places


def open_tensors(places: Places) -> dict[str, Tensor]:
    """Memory-mapped, and so unread. Each call maps the files anew, so that pages that were read go with its tensors."""
    if (deferred := deferred_tensors()) is not None:
        return {name: deferred[key] for name, (_, key) in places.items()}
    files = {file: _open(file) for file in {file for file, _ in places.values()}}
    return {name: files[file].get_tensor(key) for name, (file, key) in places.items()}


def _open(path: str) -> Any:
    try:
        return safe_open(path, "pt")
    except FileNotFoundError:
        raise UnsupportedModelError(f"{path} is missing. {REDOWNLOAD}") from None
    except SafetensorError as error:
        raise UnsupportedModelError(f"{path} is truncated or damaged ({error}). {REDOWNLOAD}") from None


def require_tensor(
    parts: Parts, name: str, shape: Sequence[float], *dtypes: torch.dtype, suspect: str = "config.json"
) -> Tensor:
    """`suspect` is what the user should check if the tensor doesn't fit."""
    if name not in parts:
        raise UnsupportedModelError(f"it has no {name}. {REDOWNLOAD}")
    if tuple(parts[name].shape) != tuple(shape) or parts[name].dtype not in dtypes:
        raise UnsupportedModelError(
            f"its {name} is {parts[name].dtype}{[*parts[name].shape]}, but the model and its settings call for "
            f"{dtypes[0]}{[*map(int, shape)]}. Check {suspect}, and that the files belong together."
        )
    return parts[name]


def by_layer(tensors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Groups the tensors by all but the last part of their names."""
    layers: dict[str, dict[str, Any]] = {}
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        layers.setdefault(name, {})[part] = tensor
    return layers


@contextmanager
def naming_layer(model: PreTrainedModel, name: str, cure: str = "") -> Iterator[None]:
    """Adds the layer and the checkpoint to the message of an `UnsupportedModelError`."""
    try:
        yield
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"Can't load {name} from {name_of(model)}: {error}{cure and '. '}{cure}") from None
