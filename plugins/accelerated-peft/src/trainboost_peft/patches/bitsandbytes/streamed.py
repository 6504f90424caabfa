"""Loads a 4-bit bitsandbytes checkpoint whose tensors stay on disk. bitsandbytes' own layers would read them."""

from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module

from trainboost import UnsupportedModelError
from trainboost_kit.models.files import REDOWNLOAD
from trainboost_peft.patches.bitsandbytes.layer import CodebookLinear
from trainboost_peft.patches.experts.split import gated_experts
from trainboost_peft.patches.quantizer import Loader, set_aside
from trainboost_peft.patches.source import locate_tensors, naming_layer, open_tensors


class StreamedLoader(Loader):
    def before_weights(self, model: PreTrainedModel, files: list[str]) -> None:
        skipped = self.settings.get("llm_int8_skip_modules")
        if any(should_convert_module(name, skipped) for name in gated_experts(model)):
            raise UnsupportedModelError(
                "A bitsandbytes checkpoint holds its experts dense, and streaming can't round them. "
                "Stream the dense checkpoint, or a GPTQ one from `trainboost quantize`."
            )
        layers: dict[str, dict[str, Any]] = {}
        for key, tensor in open_tensors(locate_tensors(model, files)).items():
            name, _, rest = key.rpartition(".weight")
            layers.setdefault(name, {})[f"weight{rest}"] = tensor
        self._layers = {name: parts for name, parts in layers.items() if name and len(parts) > 1}
        for name in self._layers:
            set_aside(model, name, 0)

    def after_weights(self, model: PreTrainedModel) -> None:
        for name, parts in self._layers.items():
            with naming_layer(model, name, REDOWNLOAD):
                model.set_submodule(name, CodebookLinear(model.get_submodule(name), model.dtype, parts))
        model.is_loaded_in_4bit = True
