"""Loads a 4-bit bitsandbytes checkpoint whose tensors stay on disk. bitsandbytes' own layers would read them."""

import re
from typing import Any

from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from trainboost import UnsupportedModelError
from trainboost_kit.compat.transformers import ignore_key
from trainboost_kit.contracts.deferred import deferred_tensors, name_of
from trainboost_kit.models.files import REDOWNLOAD
from trainboost_peft.patches.bitsandbytes.layer import CodebookLinear
from trainboost_peft.patches.experts.split import gated_experts
from trainboost_peft.patches.source import Source, by_model_names

_METHOD = "trainboost_streamed_4bit"


def load_streamed(source: Source, settings: dict[str, Any]) -> PreTrainedModel:
    source.config.quantization_config = {"quant_method": _METHOD, "skipped": settings.get("llm_int8_skip_modules")}
    model = source.load(quantization_config=None)
    model.config.quantization_config = BitsAndBytesConfig.from_dict(settings)
    model.is_loaded_in_4bit = True
    return model


@register_quantization_config(_METHOD)
class _Settings(QuantizationConfigMixin):
    def __init__(self, quant_method: str, skipped: list[str] | None) -> None:
        self.quant_method, self.skipped = quant_method, skipped


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        """The packed weights are hidden from transformers, which loads only their layers' biases."""
        if any(should_convert_module(name, self.quantization_config.skipped) for name in gated_experts(model)):
            raise UnsupportedModelError(
                "A bitsandbytes checkpoint holds its experts dense, and streaming can't round them. "
                "Stream the dense checkpoint, or a GPTQ one from `trainboost quantize`."
            )
        layers: dict[str, dict[str, Any]] = {}
        for key, tensor in by_model_names(model, deferred_tensors() or {}).items():
            name, _, rest = key.rpartition(".weight")
            layers.setdefault(name, {})[f"weight{rest}"] = tensor
        self._layers = {name: parts for name, parts in layers.items() if name and len(parts) > 1}
        for name in self._layers:
            layer = model.get_submodule(name)
            vars(layer)["weight"] = layer._parameters.pop("weight").detach()  # for its shape
            ignore_key(model, re.escape(f"{name}.weight"))

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        for name, parts in self._layers.items():
            try:
                model.set_submodule(name, CodebookLinear(model.get_submodule(name), model.dtype, parts))
            except UnsupportedModelError as error:
                raise UnsupportedModelError(f"Can't load {name} from {name_of(model)}: {error}. {REDOWNLOAD}") from None
