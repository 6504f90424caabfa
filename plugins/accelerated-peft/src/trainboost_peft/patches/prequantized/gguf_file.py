"""Loads a model from a GGUF file. Its matrices keep their bytes, with the rows in transformers' order."""

import warnings
from collections import Counter
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainboost import UnsupportedModelError
from trainboost_kit.compat.transformers import tie_by
from trainboost_kit.models.classifiers import head_modules
from trainboost_kit.models.files import hub_arguments, require_all_weights
from trainboost_kit.models.loading import skeleton
from trainboost_peft.gguf.header import Stored
from trainboost_peft.gguf.links import Link, links_of
from trainboost_peft.gguf.opening import open_file
from trainboost_peft.ops.blocks import BLOCK_TYPES, RUN
from trainboost_peft.patches.blocks import BlockEmbedding, BlockLinear
from trainboost_peft.patches.prequantized.quantizer import device_of, loading_around, set_aside
from trainboost_peft.patches.source import Source

_FLOATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


def load_gguf(source: Source) -> PreTrainedModel:
    file, config = open_file(source.name, **hub_arguments(source.arguments)), source.config
    empty = skeleton(deepcopy(config))
    links = {key: link for key, link in links_of(empty).items() if link.name in file.tensors}
    stored = {key: file.tensors[link.name] for key, link in links.items()}
    packed = [key for key in links if _can_pack(empty, key)]
    is_tied = config.tie_word_embeddings and f"{_EMBEDDING}.weight" in packed and hasattr(empty, _HEAD)
    decoded = Counter(each.kind for key, each in stored.items() if key in packed and not _is_kept(each, links[key]))
    if decoded:
        counts = ", ".join(f"{count} in {kind}" for kind, count in decoded.items())
        warnings.warn(
            f"Some matrices of {source.name} are decoded as they load, and take more memory: {counts}.", stacklevel=1
        )

    def before(model: PreTrainedModel, files: list[str]) -> None:
        for key in packed:
            set_aside(model, key.removesuffix(".weight"), stored[key].size)
        if is_tied:
            set_aside(model, _HEAD, 0)
            tie_by(model, {})

    def after(model: PreTrainedModel, files: list[str]) -> None:
        for key in packed:
            stock = model.get_submodule(name := key.removesuffix(".weight"))
            device, (kind, *tensors) = device_of(stock), _blocks(stored[key], links[key], model.dtype)
            layer = BlockEmbedding if name == _EMBEDDING else BlockLinear
            model.set_submodule(name, layer(stock, model.dtype, kind, *(each.to(device) for each in tensors)))
        if is_tied:
            embedding = model.get_submodule(_EMBEDDING)
            model.lm_head = BlockLinear(model.lm_head, model.dtype, embedding.kind, embedding.qweight)
            model.lm_head.qweight = embedding.qweight
            tie_by(model, {f"{_HEAD}.qweight": f"{_EMBEDDING}.qweight"})

    dense = {key: link.to_model(stored[key].values()) for key, link in links.items() if key not in packed}
    arguments = {key: each for key, each in source.arguments.items() if key not in ("as_saved", "use_safetensors")}
    with loading_around(config, before, after):
        arguments |= {"config": config, "state_dict": dense, "output_loading_info": True}
        model, source.loading_info = type(empty).from_pretrained(None, **arguments)
    require_all_weights(source.name, source.loading_info, head_modules(model))
    model.name_or_path = model.config.name_or_path = source.name
    return model


def _can_pack(model: nn.Module, key: str) -> bool:
    name, _, part = key.rpartition(".")
    layer = model.get_submodule(name)
    return part == "weight" and isinstance(layer, nn.Linear | nn.Embedding) and layer.weight.shape[1] % RUN == 0


def _is_kept(stored: Stored, link: Link) -> bool:
    return stored.kind in BLOCK_TYPES and (link.columns is None or _runs(link.columns) is not None)


def _runs(columns: Tensor) -> Tensor | None:
    """Where each run is stored, if these columns keep runs whole."""
    places = columns.argsort().view(-1, RUN)
    return (places[:, 0] // RUN).int() if torch.equal(places, places[:, :1] // RUN * RUN + torch.arange(RUN)) else None


def _blocks(stored: Stored, link: Link, dtype: torch.dtype) -> tuple[Any, ...]:
    """A layer's kind and tensors."""
    if not _is_kept(stored, link):
        if dtype not in _FLOATS:
            raise UnsupportedModelError(f"A GGUF file can't be loaded as {dtype}. Choose another dtype.")
        return _FLOATS[dtype], link.to_model(stored.values()).to(dtype).contiguous().view(torch.uint8)
    blocks = stored.bytes() if link.rows is None else stored.bytes()[link.rows.argsort()]
    return stored.kind, blocks, *(() if link.columns is None else [_runs(link.columns)])
