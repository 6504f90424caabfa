"""Reads a mixture's experts one layer at a time, past transformers' loader.

That loader would make them dense first, and keeps every page that it has read in memory until the load ends.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from trainboost import UnsupportedModelError
from trainboost_kit.compat.transformers import ignore_key
from trainboost_kit.contracts.deferred import name_of
from trainboost_kit.models.files import REDOWNLOAD
from trainboost_peft.patches.experts.layer import QuantizedExperts
from trainboost_peft.patches.experts.split import OTHER_NAMES, empty_out, expert_count, gated_experts, linear_layers
from trainboost_peft.patches.gptq.tensors import empty_layer
from trainboost_peft.patches.layer import QuantizedLinear
from trainboost_peft.patches.source import by_model_names, open_tensors

ROOM = "_room_for_packed_weights"


class ExpertsLoader:
    """Made while the model is still on the meta device. It takes over the experts whose files it can read itself."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, tuple[str, str]]] = {}
        self._packed: set[str] = set()

    def set_aside(
        self,
        model: PreTrainedModel,
        files: list[str],
        bits: int,
        dense: Iterable[str] = (),
        marks: tuple[str, ...] = (".qweight",),
    ) -> None:
        """Takes packed ones, which have a tensor with one of the `marks` at the end of its name.

        It also takes those of the `dense` ones that are stored as in memory or expert by expert.
        """
        places = by_model_names(model, {key: (file, key) for file in files or [""] for key in open_tensors([file])})
        converters = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
        dense = set(dense)
        for name, experts in gated_experts(model).items():
            own = {key.removeprefix(f"{name}."): place for key, place in places.items() if key.startswith(f"{name}.")}
            is_converted = any(each.rename_source_key(f"{name}.gate_up_proj")[1] for each in converters)
            is_stacked = own.keys() == experts._parameters.keys() and not is_converted
            is_by_expert = expert_key(own, 0, "gate_proj", "weight") in own and not (
                experts.has_bias or experts.is_transposed
            )
            if any(key.endswith(marks) for key in own):
                self._packed.add(name)
            elif name not in dense or not (is_stacked or is_by_expert):
                continue
            self._places[name] = own
            # So that a device_map counts their size, and shows where they belong.
            size = sum(weight.numel() for weight in experts.parameters()) * bits // 7 if files else 0
            experts.register_buffer(ROOM, torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
            empty_out(experts)
            ignore_key(model, re.escape(f"{name}."))

    def load_gptq(self, model: PreTrainedModel, settings: dict[str, Any]) -> None:
        self.load_packed(model, partial(_gptq_layers, settings=settings))

    def load_packed(self, model: PreTrainedModel, layers: Callable[..., Mapping[str, QuantizedLinear]]) -> None:
        """`layers(stock, tensors, device, expert)` gives one expert."""
        for name in sorted(self._packed):
            self._install(model, name, layers)

    def load_and_round(
        self,
        model: PreTrainedModel,
        names: Iterable[str],
        quantize: Callable[[nn.Linear], QuantizedLinear],
        split: bool,
    ) -> None:
        """Experts that were not set aside are rounded from memory."""

        def layers(stock: Any, tensors: Mapping[str, Any], device: torch.device, expert: int) -> dict[str, Any]:
            def read(name: str) -> Tensor:
                return _dense_part(stock, tensors, expert, name).to(device, model.dtype)

            return {part: quantize(layer) for part, layer in linear_layers(stock, read, split).items()}

        for name in names:
            self._install(model, name, layers)

    def _install(self, model: PreTrainedModel, name: str, layers: Callable[..., Mapping[str, QuantizedLinear]]) -> None:
        stock, places = model.get_submodule(name), self._places.get(name, {})
        device = stock._buffers.pop(ROOM, stock.down_proj).device
        opened = open_tensors(sorted({file for file, _ in places.values()}))  # afresh, so that their pages go again
        tensors = {key: opened[stored] for key, (_, stored) in places.items()}
        try:
            experts = [layers(stock, tensors, device, expert) for expert in range(expert_count(stock))]
            model.set_submodule(name, QuantizedExperts.of(stock, experts, model.dtype))
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"Can't load {name} from {name_of(model)}: {error}") from None


def expert_key(tensors: Mapping[str, Any], expert: int, part: str, suffix: str) -> str:
    other = f"{expert}.{OTHER_NAMES[part]}.{suffix}"
    return other if other in tensors else f"{expert}.{part}.{suffix}"


def _dense_part(stock: Any, tensors: Mapping[str, Any], expert: int, name: str) -> Tensor:
    whole = getattr(stock, name)
    if not tensors:
        return whole[expert]
    if name in tensors:
        found = tensors[name][expert] if tensors[name].get_shape() == [*whole.shape] else None
    else:
        keys = [
            expert_key(tensors, expert, part, "weight")
            for part in (("down_proj",) if name == "down_proj" else ("gate_proj", "up_proj"))
        ]
        shape = [whole.shape[1] // len(keys), whole.shape[2]]
        fits = all(key in tensors and tensors[key].get_shape() == shape for key in keys)
        found = torch.cat([tensors[key][:] for key in keys]) if fits else None
    if found is None:
        raise UnsupportedModelError(f"expert {expert} has no {name} of the shape {[*whole.shape[1:]]}. {REDOWNLOAD}")
    return found


def _gptq_layers(
    stock: Any, tensors: Mapping[str, Any], device: torch.device, expert: int, settings: dict[str, Any]
) -> dict[str, QuantizedLinear]:
    layers: dict[str, Any] = linear_layers(stock, lambda name: getattr(stock, name)[0], split=True)
    for part, source in layers.items():
        keys = {
            suffix: expert_key(tensors, expert, part, suffix)
            for suffix in ("qweight", "qzeros", "scales", "g_idx", "bias")
        }
        parts = {suffix: tensors[key] for suffix, key in keys.items() if key in tensors}
        try:
            layers[part] = layer = empty_layer(source, parts, settings)
            if source.bias is not None and ("bias" not in parts or parts["bias"].get_shape() != [*source.bias.shape]):
                raise UnsupportedModelError(f"it has no bias that fits. {REDOWNLOAD}")
            layer.load_state_dict({key: parts[key][:].to(device) for key in layer.state_dict()}, assign=True)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"in {part} of expert {expert}, {error}") from None
    return layers
