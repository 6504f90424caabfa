"""The files of a model folder or hub repository."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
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
INTEGER_DTYPES = {"I32": torch.int32, "I64": torch.int64}
_DTYPE_NAMES = {dtype: name for name, dtype in (FLOAT_DTYPES | INTEGER_DTYPES).items()}  # safetensors'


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


class _DeferredSlice:
    """A streamed tensor, with the methods of safetensors' slices."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        return _DTYPE_NAMES.get(self._tensor.dtype, str(self._tensor.dtype))

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._tensor[index]


def open_tensors(files: list[str]) -> dict[str, Any]:
    """Each tensor of some safetensors files, unread. A streamed load has no files, but tensors of its own."""
    if (deferred := deferred_tensors()) is not None:
        return {key: _DeferredSlice(tensor) for key, tensor in deferred.items()}
    tensors: dict[str, Any] = {}
    for path in files:
        try:
            file = safe_open(path, "pt")
        except FileNotFoundError:
            raise UnsupportedModelError(f"{path} is missing. {REDOWNLOAD}") from None
        except SafetensorError as error:
            raise UnsupportedModelError(f"{path} is truncated or damaged ({error}). {REDOWNLOAD}") from None
        tensors |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    return tensors


def by_model_names(model: PreTrainedModel, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors under the model's names for them. Some families use other names on disk."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    renamed = {}
    for key, tensor in tensors.items():
        for renaming in renamings:
            key = renaming.rename_source_key(key)[0]
        renamed[key if key.split(".")[0] in model._modules else f"{model.base_model_prefix}.{key}"] = tensor
    return renamed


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
