"""Reads a mixture's experts one layer at a time, without transformers' loader.

That loader would make them dense first, and keeps every page that it has read in memory until the load ends.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from trainboost import UnsupportedModelError
from trainboost_kit.compat.transformers import ignore_key
from trainboost_kit.models.files import REDOWNLOAD
from trainboost_peft.patches.experts.layer import QuantizedExperts
from trainboost_peft.patches.experts.split import (
    MIXTRAL_NAMES,
    expert_count,
    expert_parameters,
    gated_experts,
    linear_layers,
    move_to_meta,
)
from trainboost_peft.patches.layer import QuantizedLinear
from trainboost_peft.patches.source import Parts, Places, by_layer, locate_tensors, naming_layer, open_tensors

PLACEHOLDER = "_packed_placeholder"
"""An empty buffer of the packed weights' size, so that a device_map counts them and gives them a device."""

Build = Callable[[nn.Linear, Parts], QuantizedLinear]
"""Makes one layer of one expert from its tensors in the checkpoint."""

_STACKED_PARTS = {"": "weight", "_scale_inv": "weight_scale_inv"}


class ExpertsLoader:
    """It sets experts aside while the model is on the meta device, and reads them after the rest has loaded."""

    def __init__(self) -> None:
        self._places: dict[str, Places] = {}
        self._packed: set[str] = set()

    def set_aside(
        self,
        model: PreTrainedModel,
        files: list[str],
        bits: int,
        dense: Iterable[str] = (),
        suffixes: tuple[str, ...] = (".qweight",),
    ) -> None:
        """Takes packed experts, which have a tensor whose name ends in one of the `suffixes`.

        It also takes the `dense` ones that are stored stacked, as the model holds them, or expert by expert.
        """
        places = locate_tensors(model, files)
        converters = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
        dense = set(dense)
        for name, experts in gated_experts(model).items():
            own = {key.removeprefix(f"{name}."): place for key, place in places.items() if key.startswith(f"{name}.")}
            is_converted = any(each.rename_source_key(f"{name}.gate_up_proj")[1] for each in converters)
            is_stacked = own.keys() == experts._parameters.keys() and not is_converted
            is_by_expert = _weight_key(own, 0, "gate_proj") in own and not (experts.has_bias or experts.is_transposed)
            if any(key.endswith(suffixes) for key in own):
                self._packed.add(name)
            elif name not in dense or not (is_stacked or is_by_expert):
                continue
            self._places[name] = own
            size = sum(weight.numel() for weight in experts.parameters()) * bits // 7 if files else 0
            experts.register_buffer(PLACEHOLDER, torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
            move_to_meta(experts)
            ignore_key(model, re.escape(f"{name}."))

    def load_packed(self, model: PreTrainedModel, build: Build) -> None:
        for name in sorted(self._packed):
            stock, tensors, device = self._open(model, name)
            with naming_layer(model, name):
                experts = _packed_experts(stock, tensors, device, build)
                model.set_submodule(name, QuantizedExperts.of(stock, experts, model.dtype))

    def load_and_round(
        self, model: PreTrainedModel, names: Iterable[str], quantize: Callable[..., QuantizedLinear], split: bool
    ) -> None:
        """`quantize(layer, weight)` rounds one layer. Experts that were not set aside are rounded from memory."""
        for name in names:
            (stock, tensors, device), experts = self._open(model, name), []
            with naming_layer(model, name):
                for expert in range(expert_count(stock)):
                    dense = {key: _dense_part(stock, tensors, expert, key) for key in stock._parameters}
                    layers = linear_layers(stock, {k: v.to(device, model.dtype) for k, v in dense.items()}, split)
                    experts.append({part: quantize(layer, layer.weight) for part, layer in layers.items()})
                model.set_submodule(name, QuantizedExperts.of(stock, experts, model.dtype))

    def _open(self, model: PreTrainedModel, name: str) -> tuple[Any, dict[str, Tensor], torch.device]:
        """The stock module, its unread tensors, and its device."""
        stock = model.get_submodule(name)
        return stock, open_tensors(self._places.get(name, {})), stock._buffers.pop(PLACEHOLDER, stock.down_proj).device


def outside_experts(model: PreTrainedModel, places: Places) -> Places:
    prefixes = tuple(f"{name}." for name in gated_experts(model))
    return {key: place for key, place in places.items() if not key.startswith(prefixes)}


def _weight_key(tensors: Mapping[str, Any], expert: int, part: str) -> str:
    other = f"{expert}.{MIXTRAL_NAMES[part]}.weight"
    return other if other in tensors else f"{expert}.{part}.weight"


def _dense_part(stock: Any, tensors: Mapping[str, Tensor], expert: int, name: str) -> Tensor:
    whole = getattr(stock, name)
    if not tensors:
        return whole[expert]
    if name in tensors and tensors[name].shape == whole.shape:
        return tensors[name][expert]
    parts = ("down_proj",) if name == "down_proj" else ("gate_proj", "up_proj")
    keys = [_weight_key(tensors, expert, part) for part in parts]
    if all(key in tensors and tensors[key].shape == (whole.shape[1] // len(keys), whole.shape[2]) for key in keys):
        return torch.cat([tensors[key] for key in keys])
    raise UnsupportedModelError(f"expert {expert} has no {name} of the shape {[*whole.shape[1:]]}. {REDOWNLOAD}")


def _packed_experts(
    stock: Any, tensors: Mapping[str, Tensor], device: torch.device, build: Build
) -> list[dict[str, QuantizedLinear]]:
    """Each expert has tensors of its own, or a row of tensors that hold all the experts."""
    is_stacked, own, experts = any(key.startswith("down_proj") for key in tensors), by_layer(tensors), []
    stacked = {key: each for key, each in tensors.items() if each.shape[:1] == (expert_count(stock),)}
    for expert in range(expert_count(stock)):
        layers: dict[str, Any] = linear_layers(stock, expert_parameters(stock, 0), split=not is_stacked)
        for name, source in layers.items():
            if is_stacked:
                endings = {key.removeprefix(name): each for key, each in stacked.items() if key.startswith(name)}
                parts = {_STACKED_PARTS.get(ending, ending[1:]): each[expert] for ending, each in endings.items()}
            else:
                parts = own.get(f"{expert}.{MIXTRAL_NAMES[name]}") or own.get(f"{expert}.{name}", {})
            parts = {part: each.to(device) for part, each in parts.items()}
            try:
                if source.bias is not None:
                    if "bias" not in parts or parts["bias"].shape != source.bias.shape:
                        raise UnsupportedModelError(f"it has no bias that fits. {REDOWNLOAD}")
                    source.bias = nn.Parameter(parts["bias"])
                if is_stacked and stock.is_transposed and "blocks" not in parts:
                    raise UnsupportedModelError("the layout is not supported. Use the dense checkpoint.")
                layers[name] = build(source, parts)
            except UnsupportedModelError as error:
                raise UnsupportedModelError(f"in {name} of expert {expert}, {error}") from None
        experts.append(layers)
    return experts
