"""Opens a checkpoint's tensors unread, and after the load chooses which of them stay that way."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainboost import ConfigurationError, PatchRecord
from trainboost_kit.compat.torch import Convolution
from trainboost_kit.contracts.head import Model
from trainboost_kit.models.weights_files import DTYPES, read_entries
from trainboost_streaming.ops.reader import BlockReader
from trainboost_streaming.ops.stored import StoredBytes
from trainboost_streaming.ops.tensor import StreamedTensor
from trainboost_streaming.ops.view import DiskView

_MOST_COEFFICIENTS = 16  # along either side


def open_weights(name: str, hub: Mapping[str, Any], filename: str | None) -> dict[str, Tensor]:
    entries = read_entries(name, filename, hub)
    layouts = {
        key: torch.empty(entry.shape, dtype=getattr(torch, DTYPES[entry.dtype][0]), device="meta")
        for key, entry in entries.items()
    }
    reader = _reader_for(list(layouts.values()), torch.device("cpu"))
    views = {key: DiskView(reader, StoredBytes([entries[key].span]), layouts[key]) for key in entries}
    # transformers writes to some biases as it loads a model, and they stay in memory anyway.
    biases = {key for key, layout in layouts.items() if layout.ndim == 1 and key.endswith(("bias", "biases"))}
    return {key: view.read() if key in biases else StreamedTensor(view) for key, view in views.items()}


def choose_device(device_map: Any) -> torch.device:
    """The device in `device_map`, or else the accelerator. A streamed model can't be moved afterwards."""
    places = (
        set(device_map.values()) if isinstance(device_map, Mapping) else {"auto" if device_map is None else device_map}
    )
    if len(places) != 1 or places & {"disk", "meta", "balanced", "balanced_low_0", "sequential"}:
        raise ConfigurationError("A streamed model runs on one device. Give device_map that device, or drop it.")
    (place,) = places
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device(accelerator or "cpu") if place == "auto" else torch.device(place)
    return torch.empty(0, device=device).device  # with its index


def place_weights(model: nn.Module, device: torch.device) -> BlockReader:
    """Freeze every weight. Matrices and packed tensors stream to `device`; the small rest is read, and moves there."""
    views = [each.disk_view for each in model.parameters() if isinstance(each, StreamedTensor)]
    reader = views[0].reader if device.type == "cpu" else _reader_for([view.layout for view in views], device)
    left = {}
    placed: dict[Tensor, nn.Parameter] = {}  # tied weights stay tied
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():
            module._buffers[name] = None if buffer is None else _in_memory(buffer).to(device)
        for name, weight in module._parameters.items():
            if weight is None:
                continue
            if weight not in placed:
                if isinstance(weight, StreamedTensor) and not _is_small(module, name, weight):
                    values: Tensor = StreamedTensor(replace(weight.disk_view, reader=reader))
                else:
                    values = _in_memory(weight).detach().to(device)
                    if weight.ndim > 1 and not _is_small(module, name, weight):
                        left[f"{prefix}.{name}"] = "its loader computes it, so it stays in memory"
                placed[weight] = nn.Parameter(values, requires_grad=False)
            module._parameters[name] = placed[weight]
    for layer in _embeddings_and_head(model):
        layer.register_load_state_dict_pre_hook(lambda *args: _before_loading_into(model, *args))
    reader.streamed = PatchRecord(reader.streamed.name, left=left)  # the load's own reads don't count
    return reader


def read_adapted_embeddings(model: Model) -> None:
    """PEFT saves the embeddings and the head beside any adapter on them, so they must be in memory."""
    for layer in _embeddings_and_head(model):
        if {"base_layer", "token_adapter"} & layer._modules.keys():
            _keep_in_memory(model, layer)


def _before_loading_into(
    model: PreTrainedModel, layer: nn.Module, state: Mapping[str, Tensor], prefix: str, *unused: Any
) -> None:
    if f"{prefix}weight" in state:  # such an adapter is being opened
        _keep_in_memory(model, layer)


def _keep_in_memory(model: nn.Module, part: nn.Module) -> None:
    for weight in [each for each in part.parameters() if isinstance(each, StreamedTensor)]:
        values = nn.Parameter(_in_memory(weight), requires_grad=False)
        for module in model.modules():
            module._parameters.update({name: values for name, each in module._parameters.items() if each is weight})


def _embeddings_and_head(model: PreTrainedModel) -> list[nn.Module]:
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]


def streamed_bytes(*modules: nn.Module | None) -> list[StoredBytes]:
    weights = (each for module in modules if module is not None for each in module.parameters())
    return list(dict.fromkeys(each.disk_view.stored for each in weights if isinstance(each, StreamedTensor)))


def _is_small(module: nn.Module, name: str, weight: Tensor) -> bool:
    """Kernels take norms, biases and convolutions by their address. Gemma 3n clamps a few coefficients in place."""
    is_vector = weight.ndim < 2 or name.endswith("bias") or max(weight.shape) <= _MOST_COEFFICIENTS
    return weight.is_floating_point() and (is_vector or isinstance(module, Convolution))


def _in_memory(tensor: Tensor) -> Tensor:
    return tensor.disk_view.read() if isinstance(tensor, StreamedTensor) else tensor


def _reader_for(layouts: list[Tensor], device: torch.device) -> BlockReader:
    rows = [4 * max(layout.shape[-2:]) for layout in layouts if layout.ndim > 1 and layout.is_floating_point()]
    return BlockReader(device, max((layout.nbytes for layout in layouts), default=0), max(rows, default=0))
