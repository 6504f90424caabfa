"""Loads a model from a GGUF file. Its matrices keep their bytes, with the rows in transformers' order."""

import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainboost import UnsupportedModelError
from trainboost_kit.compat.transformers import tie_by
from trainboost_kit.models.classifiers import head_modules
from trainboost_kit.models.files import hub_arguments, quantization_of, require_all_weights
from trainboost_kit.models.loading import skeleton
from trainboost_peft.gguf.header import GgufTensor
from trainboost_peft.gguf.links import Link, links_of
from trainboost_peft.gguf.opening import open_file
from trainboost_peft.ops.blocks import BLOCK_TYPES, RUN
from trainboost_peft.patches.blocks import BlockEmbedding, BlockLinear
from trainboost_peft.patches.quantizer import Loader, device_of, set_aside
from trainboost_peft.patches.source import FLOAT_DTYPES, Source

_FLOATS = {dtype: name for name, dtype in FLOAT_DTYPES.items()}
_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


def load_gguf(source: Source) -> PreTrainedModel:
    file, config = open_file(source.name, **hub_arguments(source.arguments)), source.config
    empty = skeleton(config)
    links = {key: link for key, link in links_of(empty).items() if link.name in file.tensors}
    packed = {key: (file.tensors[link.name], link) for key, link in links.items() if _can_pack(empty, key)}
    if decoded := Counter(stored.kind for stored, link in packed.values() if not _stays_packed(stored, link)):
        counts = ", ".join(f"{count} in {kind}" for kind, count in decoded.items())
        warnings.warn(
            f"Some matrices of {source.name} are decoded as they load, and take more memory: {counts}.", stacklevel=1
        )
    dense = {key: link.to_model(file.tensors[link.name].values()) for key, link in links.items() if key not in packed}
    arguments = {key: each for key, each in source.arguments.items() if key not in ("as_saved", "use_safetensors")}
    with _GgufLoader(quantization_of(config), packed).loading(config):
        arguments |= {"config": config, "state_dict": dense, "output_loading_info": True}
        model, source.loading_info = type(empty).from_pretrained(None, **arguments)
    require_all_weights(source.name, source.loading_info, head_modules(model))
    model.name_or_path = model.config.name_or_path = source.name
    return model


class _GgufLoader(Loader):
    def __init__(self, settings: dict[str, Any], packed: dict[str, tuple[GgufTensor, Link]]) -> None:
        super().__init__(settings)
        self._packed = {key.removesuffix(".weight"): each for key, each in packed.items()}

    def before_weights(self, model: PreTrainedModel, files: list[str]) -> None:
        self._is_tied = model.config.tie_word_embeddings and _EMBEDDING in self._packed and hasattr(model, _HEAD)
        for name, (stored, _) in self._packed.items():
            set_aside(model, name, stored.size)
        if self._is_tied:
            set_aside(model, _HEAD, 0)
            tie_by(model, {})

    def after_weights(self, model: PreTrainedModel) -> None:
        for name, (stored, link) in self._packed.items():
            stock = model.get_submodule(name)
            device, (kind, *tensors) = device_of(stock), _blocks(stored, link, model.dtype)
            layer = BlockEmbedding if name == _EMBEDDING else BlockLinear
            model.set_submodule(name, layer(stock, model.dtype, kind, *(each.to(device) for each in tensors)))
        if self._is_tied:
            embedding = model.get_submodule(_EMBEDDING)
            model.lm_head = BlockLinear(model.lm_head, model.dtype, embedding.kind, embedding.qweight)
            model.lm_head.qweight = embedding.qweight
            tie_by(model, {f"{_HEAD}.qweight": f"{_EMBEDDING}.qweight"})


def _can_pack(model: nn.Module, key: str) -> bool:
    name, _, part = key.rpartition(".")
    layer = model.get_submodule(name)
    return part == "weight" and isinstance(layer, nn.Linear | nn.Embedding) and layer.weight.shape[1] % RUN == 0


def _stays_packed(stored: GgufTensor, link: Link) -> bool:
    return stored.kind in BLOCK_TYPES and (link.columns is None or _runs(link.columns) is not None)


def _runs(columns: Tensor) -> Tensor | None:
    """Where each run of 32 inputs is stored, or None if this order of columns breaks the runs up."""
    places = columns.argsort().view(-1, RUN)
    return (places[:, 0] // RUN).int() if torch.equal(places, places[:, :1] // RUN * RUN + torch.arange(RUN)) else None


def _blocks(stored: GgufTensor, link: Link, dtype: torch.dtype) -> tuple[Any, ...]:
    """A layer's kind and tensors."""
    if not _stays_packed(stored, link):
        if dtype not in _FLOATS:
            raise UnsupportedModelError(f"A GGUF file can't be loaded as {dtype}. Choose another dtype.")
        return _FLOATS[dtype], link.to_model(stored.values()).to(dtype).contiguous().view(torch.uint8)
    blocks = stored.bytes() if link.rows is None else stored.bytes()[link.rows.argsort()]
    return stored.kind, blocks, *(() if link.columns is None else [_runs(link.columns)])
