"""Loads an AWQ, compressed-tensors, MXFP4 or FP8 checkpoint, a layer at a time."""

from torch import nn
from transformers import PreTrainedModel

from trainboost import UnsupportedModelError
from trainboost_kit.contracts.deferred import name_of
from trainboost_kit.models.files import REDOWNLOAD, quantization_of
from trainboost_peft.patches.experts.loader import outside_experts
from trainboost_peft.patches.layer import QuantizedLinear, is_linear, keep_head_dense, quantized_layers
from trainboost_peft.patches.prequantized import formats
from trainboost_peft.patches.quantizer import Loader, device_of, set_aside
from trainboost_peft.patches.source import Parts, Places, Source, by_layer, locate_tensors, naming_layer, open_tensors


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
        bits = 8 if self.settings["quant_method"] == "fp8" else 4
        self.experts.set_aside(model, files, bits, suffixes=formats.SUFFIXES)
        self._layers: dict[str, Places] = {}
        modules, places = dict(model.named_modules()), outside_experts(model, locate_tensors(model, files))
        for name, parts in by_layer(open_tensors(places)).items():
            if parts.keys() == {"scales"}:  # they are folded into the next layer, which is wrong without them
                raise UnsupportedModelError(
                    f"{name_of(model)} scales the activation {name}, which isn't supported. Use GPTQ."
                )
            is_fp8 = any(each.is_floating_point() and each.itemsize == 1 for each in parts.values())
            if name not in modules or not (is_fp8 or any(part.endswith(formats.SUFFIXES) for part in parts)):
                continue  # transformers reports whatever is then missing
            if not is_linear(modules[name]):
                raise UnsupportedModelError(f"{name_of(model)} has quantised {name}, which is not a linear layer.")
            set_aside(model, name, modules[name].weight.numel() * bits // 7)
            self._layers[name] = {part: places[f"{name}.{part}"] for part in parts}

    def after_weights(self, model: PreTrainedModel) -> None:
        def build(source: nn.Module, parts: Parts) -> QuantizedLinear:
            return formats.repacked(source, model.dtype, parts, self.settings)

        for name, places in self._layers.items():
            device = device_of(source := model.get_submodule(name))
            parts = {part: each.to(device) for part, each in open_tensors(places).items()}
            with naming_layer(model, name):
                model.set_submodule(name, build(source, parts))
        self.experts.load_packed(model, build)
        if not quantized_layers(model):
            raise UnsupportedModelError(f"{name_of(model)} has quantisation settings, but dense weights. {REDOWNLOAD}")
        keep_head_dense(model)
