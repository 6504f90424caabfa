"""Finds a model's parts by their structure, with no list of families."""

from typing import Any

from torch import nn

from trainboost.errors import UnsupportedModelError
from trainboost.moved import moved_names
from trainboost_kit.patching.rebinding import global_used_by


def stock_name(name: str) -> str:
    """A module's name as it was before any adapter wrapped it."""
    return name.replace(".base_layer", "")


def decoder_layers(model: Any) -> dict[str, nn.Module]:
    """The text model's layers: the list with the most weights, of the decoder's that are as long as the config says."""
    lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList) and len(each)}
    if not lists:
        raise UnsupportedModelError(f"{type(model).__name__} has no list of layers. Use a decoder-only model.")
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    inside = set(model.get_decoder().modules())
    names = [name for name, each in lists.items() if len(each) == count and each in inside] or lists
    name = max(names, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
    return {f"{name}.{index}": layer for index, layer in enumerate(lists[name])}


def attention_layers(model: Any) -> dict[str, nn.Module]:
    """The text model's modules that use transformers' attention interface."""
    config = model.config.get_text_config()
    return {
        name: module
        for name, module in model.named_modules()
        if getattr(module, "config", None) is config and global_used_by(type(module).forward, "ALL_ATTENTION_FUNCTIONS")
    }


__getattr__ = moved_names(skeleton="trainboost_kit.models.loading:skeleton")
