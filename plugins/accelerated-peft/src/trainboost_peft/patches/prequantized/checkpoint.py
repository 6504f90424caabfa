"""Loads an AWQ, compressed-tensors, MXFP4 or FP8 checkpoint, a layer at a time."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from trainboost import UnsupportedModelError
from trainboost_kit.models.files import REDOWNLOAD, quantization_of
from trainboost_peft.patches.experts.loader import ExpertsLoader, expert_key
from trainboost_peft.patches.experts.split import expert_count, gated_experts, linear_layers
from trainboost_peft.patches.layer import QuantizedLinear, is_linear, keep_head_dense, quantized_layers
from trainboost_peft.patches.prequantized import formats
from trainboost_peft.patches.prequantized.quantizer import device_of, loading_around, set_aside
from trainboost_peft.patches.source import Source, by_model_names, open_tensors

_STACKED = {"": "weight", "_scale_inv": "weight_scale_inv"}
_PARTS: tuple[str, ...] = ("qweight", "qzeros", "scales", "bias", "weight")
_PARTS += tuple(f"weight_{each}" for each in ("packed", "scale", "scale_inv", "zero_point", "g_idx"))


def load_checkpoint(source: Source) -> PreTrainedModel:
    settings = quantization_of(source.config)
    if reason := formats.unsupported_reason(settings):
        raise UnsupportedModelError(
            f"The 'prequantized' section can't read {source.name}: {reason}. It reads GGUF, 4-bit AWQ in the gemm "
            "layout, compressed-tensors' packed integers, MXFP4 and FP8. Drop the section, or name another model."
        )
    reader = _Reader(source.name, settings)
    with loading_around(source.config, reader.set_aside, reader.install):
        return source.load()


class _Reader:
    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self._name, self._settings, self._experts = name, settings, ExpertsLoader()
        self._layers: dict[str, dict[str, tuple[str, str]]] = {}

    def set_aside(self, model: PreTrainedModel, files: list[str]) -> None:
        places = by_model_names(model, {key: (file, key) for file in files for key in open_tensors([file])})
        narrow = {key for key, each in open_tensors(files).items() if each.get_dtype().startswith("F8")}
        bits, experts = 8 if self._settings["quant_method"] == "fp8" else 4, tuple(gated_experts(model))
        self._experts.set_aside(model, files, bits, marks=formats.MARKS)
        layers = defaultdict[str, dict[str, tuple[str, str]]](dict)
        for key, place in places.items():
            name, _, part = key.rpartition(".")
            layers[name][part] = place
        modules, skipped = dict(model.named_modules()), tuple(f"{name}." for name in experts)
        for name, parts in layers.items():
            if parts.keys() == {"scales"}:  # they are folded into the next layer, which is wrong without them
                raise UnsupportedModelError(
                    f"{self._name} scales the activation {name}, which isn't supported. Use GPTQ."
                )
            is_packed = any(part.endswith(formats.MARKS) or key in narrow for part, (_, key) in parts.items())
            if name not in modules or f"{name}.".startswith(skipped) or not is_packed:
                continue  # transformers reports whatever is then missing
            if not is_linear(modules[name]):
                raise UnsupportedModelError(f"{self._name} has quantised {name}, which is no linear layer.")
            set_aside(model, name, modules[name].weight.numel() * bits // 7)
            self._layers[name] = parts

    def install(self, model: PreTrainedModel, files: list[str]) -> None:
        for name, places in self._layers.items():
            source = model.get_submodule(name)
            # Afresh, so that the pages that were read go again.
            device, opened = device_of(source), open_tensors(sorted({file for file, _ in places.values()}))
            parts = {part: opened[key][...].to(device) for part, (_, key) in places.items()}
            try:
                model.set_submodule(name, formats.repacked(source, model.dtype, parts, self._settings))
            except UnsupportedModelError as error:
                raise UnsupportedModelError(f"Can't load {name} from {self._name}: {error}") from None
        self._experts.load_packed(model, partial(self._expert, model.dtype))
        if not quantized_layers(model):
            raise UnsupportedModelError(f"{self._name} has quantisation settings, but no such weights. {REDOWNLOAD}")
        keep_head_dense(model)

    def _expert(
        self, dtype: torch.dtype, stock: Any, tensors: Mapping[str, Any], device: torch.device, expert: int
    ) -> dict[str, QuantizedLinear]:
        """From tensors of its own, or from its rows of tensors that hold all the experts."""
        is_stacked = any(key.startswith("down_proj") for key in tensors)
        layers: dict[str, Any] = linear_layers(stock, lambda name: getattr(stock, name)[0], split=not is_stacked)
        for name, source in layers.items():
            if is_stacked:
                fitting = (key for key, each in tensors.items() if each.get_shape()[:1] == [expert_count(stock)])
                keys = {
                    _STACKED.get(rest := key[len(name) :], rest[1:]): key for key in fitting if key.startswith(name)
                }
            else:
                keys = {part: key for part in _PARTS if (key := expert_key(tensors, expert, name, part)) in tensors}
            parts = {part: tensors[key][expert if is_stacked else ...].to(device) for part, key in keys.items()}
            try:
                if source.bias is not None:
                    if "bias" not in parts or parts["bias"].shape != source.bias.shape:
                        raise UnsupportedModelError(f"it has no bias that fits. {REDOWNLOAD}")
                    source.bias = nn.Parameter(parts["bias"])
                if is_stacked and stock.is_transposed and "blocks" not in parts:
                    raise UnsupportedModelError("the layout is not supported. Use the dense checkpoint.")
                layers[name] = formats.repacked(source, dtype, parts, self._settings)
            except UnsupportedModelError as error:
                raise UnsupportedModelError(f"in {name} of expert {expert}, {error}") from None
        return layers
