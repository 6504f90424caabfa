"""Loads a GPTQ checkpoint, or rounds a dense one as it is read. The dense model never exists whole."""

import re
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from trainboost import UnsupportedModelError
from trainboost_kit.compat.transformers import ignore_key
from trainboost_kit.contracts.deferred import name_of
from trainboost_kit.contracts.head import Model
from trainboost_kit.models.files import REDOWNLOAD
from trainboost_peft.patches.experts.layer import QuantizedExperts
from trainboost_peft.patches.experts.loader import outside_experts
from trainboost_peft.patches.experts.split import disk_names, gated_experts
from trainboost_peft.patches.gptq.settings import weights_file
from trainboost_peft.patches.gptq.targets import layers_to_quantize, rounded_layer
from trainboost_peft.patches.gptq.tensors import stored_layer
from trainboost_peft.patches.layer import QuantizedLinear, is_linear, keep_head_dense, quantized_layers
from trainboost_peft.patches.quantizer import Loader
from trainboost_peft.patches.source import Parts, Source, by_layer, locate_tensors, naming_layer, open_tensors


class GptqLoader(Loader):
    is_serializable = True

    def load(self, source: Source, is_dense: bool) -> PreTrainedModel:
        self._is_dense = is_dense
        if not is_dense:
            source.config.transformers_weights = weights_file(source, self.settings)
        with self.loading(source.config, is_dense) as settings:
            return source.load(quantization_config=settings)

    def before_weights(self, model: PreTrainedModel, files: list[str]) -> None:
        self._dense_experts = list(gated_experts(model)) if self._is_dense else []
        self.experts.set_aside(model, files, self.settings["bits"], self._dense_experts)
        if self._is_dense:
            self.to_round = {f"{name}.weight" for name in layers_to_quantize(model)}
            return
        places = locate_tensors(model, files)
        if not any(key.endswith((".qweight", ".qzeros", ".B")) for key in places):
            raise UnsupportedModelError(f"{name_of(model)} has GPTQ settings, but no GPTQ weights. {REDOWNLOAD}")
        modules = dict(model.named_modules(remove_duplicate=False))
        for name, parts in by_layer(open_tensors(outside_experts(model, places))).items():
            if parts.keys() & {"qweight", "qzeros", "B"}:
                with naming_layer(model, name):
                    self._install(model, name, modules.get(name), parts)

    def after_weights(self, model: PreTrainedModel) -> None:
        for name, layer in quantized_layers(model).items():
            with naming_layer(model, name, REDOWNLOAD):
                layer.after_loading()
        keep_head_dense(model)
        self.experts.load_packed(model, partial(stored_layer, settings=self.settings))
        self.experts.load_and_round(model, self._dense_experts, self.round, split=True)
        # What is saved must read as a standard checkpoint, in files with the standard names.
        self.settings = {**self.settings, "quant_method": "gptq", "lm_head": False}
        self.settings.pop("model_file_base_name", None)
        vars(model.config).pop("transformers_weights", None)

    def round(self, layer: nn.Module, weight: Tensor) -> QuantizedLinear:
        return rounded_layer(layer, weight, self.settings)

    def state_dict(self, model: Model) -> dict[str, Tensor] | None:
        """A checkpoint holds quantised experts one by one."""
        stacked = {name: each for name, each in quantized_layers(model).items() if isinstance(each, QuantizedExperts)}
        if not stacked:
            return None
        prefixes, names = tuple(f"{name}." for name in stacked), disk_names(model)
        state = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith(prefixes)}
        for name, experts in stacked.items():
            state |= {f"{name}.{key}": tensor for key, tensor in experts.gptq_tensors(names)}
        return state

    def _install(self, model: PreTrainedModel, name: str, source: Any, parts: Parts) -> None:
        """Put an empty layer in place, if the checkpoint's tensors fit it."""
        if not is_linear(source):
            if ".experts." in name:
                raise UnsupportedModelError("this form of quantised experts is unsupported. Use the dense checkpoint.")
            raise UnsupportedModelError(f"{type(model).__name__} has no such linear layer. Check config.json.")
        model.set_submodule(name, stored_layer(source, parts, self.settings, is_empty=True))
        if "bias" in parts and source.bias is None:
            ignore_key(model, f"{re.escape(name)}.bias")
