"""Loads an AWQ, compressed-tensors, MXFP4 or FP8 checkpoint, a layer at a time."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from trainboost import UnsupportedModelError
from trainboost_kit.contracts.deferred import name_of
from trainboost_kit.models.files import REDOWNLOAD, quantization_of
from trainboost_peft.patches.experts.loader import Read
from trainboost_peft.patches.experts.split import gated_experts
from trainboost_peft.patches.layer import QuantizedLinear, is_linear, keep_head_dense, quantized_layers
from trainboost_peft.patches.prequantized import formats
from trainboost_peft.patches.quantizer import Loader, device_of, set_aside
from trainboost_peft.patches.source import Source, by_layer, by_model_names, naming_layer, open_tensors


def load_checkpoint(source: Source) -> PreTrainedModel:
    settings = quantization_of(source.config)
    if reason := formats.unsupported_reason(settings):
        raise UnsupportedModelError(
            f"The 'prequantized' section can't read {source.name}: {reason}. It reads GGUF, 4-bit AWQ in the gemm "
            "layout, compressed-tensors' packed integers, MXFP4 and FP8. Drop the section, or name another model."
        )
    with _CheckpointLoader(settings).loading(source.config):
        return source.load()


class _CheckpointLoader(Loader):
    def before_weights(self, model: PreTrainedModel, files: list[str]) -> None:
        places = by_model_names(model, {key: (file, key) for file in files for key in open_tensors([file])})
        fp8 = {key for key, each in open_tensors(files).items() if each.get_dtype().startswith("F8")}
        bits, experts = 8 if self.settings["quant_method"] == "fp8" else 4, gated_experts(model)
        self.experts.set_aside(model, files, bits, suffixes=formats.SUFFIXES)
        self._layers: dict[str, dict[str, tuple[str, str]]] = {}
        modules, skipped = dict(model.named_modules()), tuple(f"{name}." for name in experts)
        for name, parts in by_layer(places).items():
            if parts.keys() == {"scales"}:  # they are folded into the next layer, which is wrong without them
                raise UnsupportedModelError(
                    f"{name_of(model)} scales the activation {name}, which isn't supported. Use GPTQ."
                )
            is_packed = any(part.endswith(formats.SUFFIXES) or key in fp8 for part, (_, key) in parts.items())
            if name not in modules or f"{name}.".startswith(skipped) or not is_packed:
                continue  # transformers reports whatever is then missing
            if not is_linear(modules[name]):
                raise UnsupportedModelError(f"{name_of(model)} has quantised {name}, which is not a linear layer.")
            set_aside(model, name, modules[name].weight.numel() * bits // 7)
            self._layers[name] = parts

    def after_weights(self, model: PreTrainedModel) -> None:
        def build(source: nn.Module, parts: Mapping[str, Any], read: Read) -> QuantizedLinear:
            return formats.repacked(source, model.dtype, {k: read(v) for k, v in parts.items()}, self.settings)

        for name, places in self._layers.items():
            source = model.get_submodule(name)
            # The files are opened afresh, so that the pages that were read are freed.
            device, opened = device_of(source), open_tensors(sorted({file for file, _ in places.values()}))
            parts = {part: opened[key][...].to(device) for part, (_, key) in places.items()}
            with naming_layer(model, name):
                model.set_submodule(name, formats.repacked(source, model.dtype, parts, self.settings))
        self.experts.load_packed(model, build)
        if not quantized_layers(model):
            raise UnsupportedModelError(f"{name_of(model)} has quantisation settings, but dense weights. {REDOWNLOAD}")
        keep_head_dense(model)
