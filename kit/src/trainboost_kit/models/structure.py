"""Finds a model's parts by their structure, with no list of families."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from trainboost.errors import UnsupportedModelError
from trainboost_kit.compat.rebinding import global_used_by

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ROUTED_COUNTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "top_k")


def backbone_name(model: PreTrainedModel) -> str | None:
    """The name of the child that feeds the head. Llama 4's `base_model_prefix` names no child."""
    if (stated := getattr(model, "base_model_prefix", None)) in model._modules:
        return stated
    models = [name for name, child in model.named_children() if isinstance(child, PreTrainedModel)]
    return models[0] if len(models) == 1 else None


def decoder_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The text model's layers: of the decoder's lists with `num_hidden_layers` modules, the one with most weights."""
    lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList) and len(each)}
    if not lists:
        raise UnsupportedModelError(f"{type(model).__name__} has no list of layers. Use a decoder-only model.")
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    inside = set(model.get_decoder().modules())
    names = [name for name, each in lists.items() if len(each) == count and each in inside] or lists
    name = max(names, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
    return {f"{name}.{index}": layer for index, layer in enumerate(lists[name])}


def repeated_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The outermost repeated modules: the decoder's layers, and those of any vision tower."""
    decoder = set(decoder_layers(model).values())

    def search(module: nn.Module) -> list[nn.Module]:
        if module in decoder or isinstance(module, GradientCheckpointingLayer):
            return [module]
        return [layer for child in module.children() for layer in search(child)]

    return search(model)


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """A config for each layer if they differ, as in Gemma 4, whose own config then raises for per-layer sizes."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def has_experts(config: PreTrainedConfig) -> bool:
    """Whether the model is a mixture of experts. `contracts.experts.find_experts` gives those that plugins can run."""
    return any(getattr(config.get_text_config(), name, None) for name in _EXPERT_COUNTS)


def experts_per_token(config: PreTrainedConfig) -> int | None:
    counts = (getattr(config.get_text_config(), name, None) for name in _ROUTED_COUNTS)
    return next((count for count in counts if isinstance(count, int)), None) if has_experts(config) else None


def attention_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The text model's modules that use transformers' attention interface."""
    config = model.config.get_text_config()
    return {
        name: module
        for name, module in model.named_modules()
        if getattr(module, "config", None) is config and global_used_by(type(module).forward, "ALL_ATTENTION_FUNCTIONS")
    }
