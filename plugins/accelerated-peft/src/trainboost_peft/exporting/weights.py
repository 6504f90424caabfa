"""A trained model's tensors as a GGUF file has them, each made only when it is asked for."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn

from trainboost import ConfigurationError
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.models.adapters import Shapes, changes_embeddings_or_head, rewrites_base
from trainboost_peft.gguf.links import EMBEDDING, HEAD, Link
from trainboost_peft.patches.dense_view import DenseView
from trainboost_peft.patches.layer import dequantize_layer, quantized_layers


class PendingTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def whole_tensors(model: Model, links: dict[str, Link], is_merged: bool = True) -> list[PendingTensor]:
    """A head that equals the embeddings is left out."""

    def read(key: str) -> Tensor:
        module = _module(model, key)
        values = merged_tensor(module if is_merged else getattr(module, "base_layer", module), key.rpartition(".")[2])
        return links[key].to_file(values if links[key].form == "plain" else values.float())

    found = {link.name: PendingTensor(link.name, link.shape, partial(read, key)) for key, link in links.items()}
    if torch.equal(found[HEAD].read(), found[EMBEDDING].read()):
        del found[HEAD]
    return [*found.values()]


def merged_tensor(module: Any, name: str) -> Tensor:
    values = getattr(_merged(module), name).detach()
    return values.clone() if isinstance(values, DenseView) else values


def check_lora(config: Any, shapes: Shapes, name: str) -> None:
    """Raise unless the adapter is only pairs of matrices on the layers, which is all that a GGUF LoRA holds."""
    is_lora = config.peft_type == "LORA" and not getattr(config, "alora_invocation_tokens", None)
    is_plain = is_lora and not (changes_embeddings_or_head(config) or rewrites_base(config) or config.target_parameters)
    others = [key for key in shapes if not key.endswith((".lora_A.weight", ".lora_B.weight"))]
    if others or not is_plain:
        held = f", such as {others[0]}" if others else ""
        raise ConfigurationError(f"{name} changes more than a GGUF LoRA can hold{held}. Drop --adapter_only.")


def adapted_layers(model: Model, links: dict[str, Link]) -> Iterator[tuple[Any, Link]]:
    layers = ((_module(model, key), link) for key, link in links.items() if key.endswith(".weight"))
    return ((layer, link) for layer, link in layers if "default" in getattr(layer, "lora_A", ()))


def check_all_held(model: Model, links: dict[str, Link], name: str) -> None:
    """Raise if the adapter changes a layer outside the language model, such as a vision tower's."""
    held = {layer for layer, _ in adapted_layers(model, links)}
    for path, layer in causal_lm(model).named_modules():
        if isinstance(layer, BaseTunerLayer) and layer not in held and layer.get_delta_weight("default").any():
            raise ConfigurationError(f"{name} changes {path}, which a GGUF LoRA can't hold. Drop --adapter_only.")


def lora_tensors(model: Model, links: dict[str, Link], alpha: float) -> Iterator[PendingTensor]:
    """llama.cpp scales each product by `alpha` over its rank. Any other scale goes into B."""
    for layer, link in adapted_layers(model, links):
        down, up = (each["default"].weight.detach().float() for each in (layer.lora_A, layer.lora_B))
        down = down if link.columns is None else down[:, link.columns]
        up = (up if link.rows is None else up[link.rows]) * (layer.scaling["default"] * len(down) / alpha)
        yield PendingTensor(f"{link.name}.lora_a", (*down.shape,), down.detach)
        yield PendingTensor(f"{link.name}.lora_b", (*up.shape,), up.detach)


def _module(model: Model, key: str) -> Any:
    """`key` is a name in the bare language model, which here may be nested beside a vision tower."""
    inner, name = causal_lm(model), key.rpartition(".")[0].removeprefix("model.")
    return inner.get_output_embeddings() if name == "lm_head" else inner.get_decoder().get_submodule(name)


@torch.no_grad()
def _merged(module: Any) -> Any:
    """PEFT merges a float32 copy, so the model stays as it is."""
    if isinstance(module, AuxiliaryTrainingWrapper):
        module = module.modules_to_save["default"] if isinstance(module, ModulesToSaveWrapper) else module.token_adapter
    if not isinstance(module, BaseTunerLayer):
        return module
    holder: Any = nn.ModuleDict({"copy": deepcopy(module)})
    for name in quantized_layers(holder):
        dequantize_layer(holder, name, torch.float32)
    for layer in [each for each in holder.float().modules() if isinstance(each, BaseTunerLayer)]:
        layer.merge()
    return holder["copy"].get_base_layer()
