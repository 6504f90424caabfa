"""The parameters that the stock model would have with its LoRA merged, made one at a time. The model stays as it is."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor

from trainboost import ConfigurationError
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_peft.patches.dense_view import DenseView
from trainboost_peft.patches.experts.layer import QuantizedExperts


class _Weight(NamedTuple):
    module: Any
    name: str
    adapters: Sequence[Any]
    """PEFT's layers that change it."""

    @property
    def stored(self) -> Tensor:
        """The parameter behind it, which tied weights share."""
        parameters = self.module._parameters
        return parameters[self.name] if self.name in parameters else parameters["qweight"]

    @torch.no_grad()
    def read(self) -> Tensor:
        values = getattr(self.module, self.name).detach()
        values = values.clone() if isinstance(values, DenseView) else values
        dtype = values.dtype
        for layer in self.adapters:
            values = _add_adapter(layer, values)
        is_transposed = self.name == "weight" and getattr(self.module, "was_conv1d", False)
        return (values.t() if is_transposed else values).to(dtype).contiguous()


def merged_weights(model: Model) -> Iterator[tuple[str, Tensor]]:
    """Under the stock model's names. Tied weights come once."""
    seen: dict[int, tuple[str, _Weight]] = {}
    for name, weight in _weights(causal_lm(model), ""):
        first_name, first = seen.setdefault(id(weight.stored), (name, weight))
        if first is weight:
            yield name, weight.read()
        elif (first.adapters or weight.adapters) and not torch.equal(first.read(), weight.read()):
            raise ConfigurationError(
                f"{first_name} and {name} are one tensor in vLLM, and the adapter makes them differ. "
                "Take them out of its target modules, or drop --use_vllm."
            )


def _weights(module: Any, prefix: str) -> Iterator[tuple[str, _Weight]]:
    adapters = []
    while isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        if isinstance(module, BaseTunerLayer):
            adapters.append(module)
            module = module.base_layer
        elif isinstance(module, ModulesToSaveWrapper):
            copies = (module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save)
            module = next(copies, module.original_module)
        else:
            module = module.token_adapter
    is_packed = "qweight" in module._parameters
    for name in ("weight", "bias") if is_packed else module._parameters:
        if getattr(module, name, None) is not None:
            own = [layer for layer in adapters if getattr(layer, "parameter_name", "weight") == name]
            yield prefix + name, _Weight(module, name, own)
    for name, child in module.named_children():
        if not (isinstance(module, QuantizedExperts) and child is module.stacks):
            yield from _weights(child, f"{prefix}{name}.")


def _add_adapter(layer: Any, values: Tensor) -> Tensor:
    if not isinstance(layer, LoraLayer):  # trained token rows
        return layer.get_merged_weights(layer.active_adapters).detach()
    for name in layer.active_adapters:
        if name in layer.lora_variant:
            values = layer.lora_variant[name].merge_safe(layer, name, values)
        elif name in layer.lora_A or name in layer.lora_embedding_A:
            values = values + layer.get_delta_weight(name)
    return values
