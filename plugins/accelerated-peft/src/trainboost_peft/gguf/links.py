"""Where each of a model's tensors is in a GGUF file, and how it differs there."""

from dataclasses import dataclass
from typing import Any, Literal

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from trainboost_peft.gguf.families import FAMILIES, head_width

HEAD, EMBEDDING = "output.weight", "token_embd.weight"


@dataclass(frozen=True)
class Link:
    """Maps one of the model's tensors to its form in the file, and back."""

    name: str
    shape: tuple[int, ...]
    """In the file."""
    rows: Tensor | None = None
    """The model's row for each of the file's."""
    columns: Tensor | None = None
    form: Literal["plain", "plus one", "decay", "squeezed"] = "plain"

    def to_file(self, values: Tensor) -> Tensor:
        values = values + 1 if self.form == "plus one" else -values.exp() if self.form == "decay" else values
        values = values.reshape(self.shape) if self.rows is None else values.reshape(self.shape)[self.rows]
        return values if self.columns is None else values[:, self.columns]

    def to_model(self, values: Tensor) -> Tensor:
        values = values if self.rows is None else values[self.rows.argsort()]
        values = values if self.columns is None else values[:, self.columns.argsort()]
        values = values - 1 if self.form == "plus one" else (-values).log() if self.form == "decay" else values
        return values[:, None] if self.form == "squeezed" else values


def links_of(model: PreTrainedModel) -> dict[str, Link]:
    """For each tensor of a language model with no adapter. A classifier's head has none."""
    config, links = model.config, {}
    for key, (name, shape) in names_and_shapes(model).items():
        form: Any = "decay" if key.endswith("A_log") else "squeezed" if "conv1d" in key else "plain"
        if FAMILIES[config.model_type].has_offset_norms and key.endswith("norm.weight") and "linear_attn" not in key:
            form = "plus one"
        order, orders_columns = _order(config, key, shape), key.endswith("out_proj.weight")
        links[key] = Link(name, shape, None if orders_columns else order, order if orders_columns else None, form)
    return links


def names_and_shapes(model: PreTrainedModel) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Only the names and shapes in the file, which take no memory whatever the config says."""
    architecture = FAMILIES[model.config.model_type].architecture
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, places = gguf.get_tensor_name_map(number, model.config.num_hidden_layers), {}
    for key, tensor in model.state_dict().items():
        if not key.startswith("score."):
            name = names.get_name(key.replace(".dt_bias", ".dt_proj.bias"), try_suffixes=(".weight", ".bias"))
            places[key] = name, (tensor.shape[0], *tensor.shape[1:][-1:])
    return places


def _order(config: PreTrainedConfig, key: str, shape: tuple[int, ...]) -> Tensor | None:
    if FAMILIES[config.model_type].interleaves_pairs and key.split(".")[-2] in ("q_proj", "k_proj"):
        return torch.arange(shape[0]).view(-1, 2, head_width(config) // 2).mT.flatten()
    if ".linear_attn." not in key or ".norm." in key or config.linear_num_value_heads == config.linear_num_key_heads:
        return None
    # transformers groups the value heads by key head. llama.cpp has each group's first head, then each one's second.
    keys, first = config.linear_num_key_heads, 0
    if "in_proj_qkv" in key or "conv1d" in key:
        first = 2 * keys * config.linear_key_head_dim
    places = torch.arange(first, shape[key.endswith("out_proj.weight")])
    tiled = places.view(keys, config.linear_num_value_heads // keys, -1).transpose(0, 1)
    return torch.cat((torch.arange(first), tiled.flatten()))
