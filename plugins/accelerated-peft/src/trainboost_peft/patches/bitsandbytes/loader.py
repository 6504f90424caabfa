"""bitsandbytes quantises the weights, or reads its own checkpoint. Our layers then take its tensors over."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationMethod

from trainboost import ConfigurationError, UnsupportedModelError
from trainboost_kit.compat.transformers import drop_conversions, has_own_adapter
from trainboost_kit.contracts.head import Model
from trainboost_kit.models.files import REDOWNLOAD, as_settings, quantization_of
from trainboost_peft.patches.bitsandbytes.layer import CodebookLinear
from trainboost_peft.patches.bitsandbytes.streamed import StreamedLoader
from trainboost_peft.patches.experts.layer import QuantizedExperts
from trainboost_peft.patches.experts.loader import ExpertsLoader
from trainboost_peft.patches.experts.split import gated_experts
from trainboost_peft.patches.gptq.settings import SETTINGS_FILE
from trainboost_peft.patches.layer import dequantize_model, keep_head_dense
from trainboost_peft.patches.source import Source, naming_layer

OPTION_NAMES = {"quant_type": "bnb_4bit_quant_type", "double_quant": "bnb_4bit_use_double_quant"}
"""transformers' names for the section's keys."""
DEFAULTS: dict[str, Any] = {"quant_type": "nf4", "double_quant": False}

_METHOD = "trainboost_bitsandbytes"


@register_quantizer(_METHOD)
class _Quantizer(Bnb4BitHfQuantizer):
    """transformers' own, so that the same layers are rounded, on the same devices, as in stock QLoRA."""

    _dequantize = staticmethod(dequantize_model)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.experts = ExpertsLoader()

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, *, checkpoint_files: list[str], **kwargs: Any
    ) -> None:
        super()._process_model_before_weight_loading(model, **kwargs)
        self.experts.set_aside(model, checkpoint_files, 4, _experts_to_round(model, self.quantization_config))

    def get_state_dict_and_metadata(self, model: Model) -> tuple[None, dict[str, Any]]:
        has_experts = any(isinstance(each, QuantizedExperts) for each in model.modules())
        if has_experts and not has_own_adapter(model):
            raise UnsupportedModelError(
                "transformers has no format for 4-bit bitsandbytes experts. "
                "Save the adapter, or use `trainboost quantize`."
            )
        return None, {}


def load_4bit(source: Source, chosen: dict[str, Any]) -> PreTrainedModel:
    """`chosen` has the keys that the section sets. A checkpoint that is quantised already keeps its own settings."""
    from bitsandbytes.nn import Linear4bit

    stored = quantization_of(source.config)
    if not is_4bit(stored) and (stored or source.find(SETTINGS_FILE)):
        method = "8-bit bitsandbytes" if stored.get("load_in_8bit") else stored.get("quant_method", "gptq")
        cure = "the 'auto_gptq' section, without --load_in_4bit" if method == "gptq" else "the dense checkpoint"
        raise UnsupportedModelError(f"{source.name} is quantised already, with {method}. Use {cure}.")
    if stored and source.is_streamed:
        with StreamedLoader(stored).loading(source.config):
            model = source.load(quantization_config=None)
        model.config.quantization_config = BitsAndBytesConfig.from_dict(stored)
    else:
        model = source.load(quantization_config=None if stored else _settings(source, chosen))
    for name in [name for name, module in model.named_modules() if isinstance(module, Linear4bit)]:
        with naming_layer(model, name, REDOWNLOAD):
            model.set_submodule(name, CodebookLinear(model.get_submodule(name), model.dtype))
    keep_head_dense(model)
    # transformers would try to undo this step of the load when it saves, and can't. Our state dict needs no undoing.
    drop_conversions(model, _reads_4bit)
    settings = model.config.quantization_config
    settings.quant_method = QuantizationMethod.BITS_AND_BYTES
    if stored:
        model.hf_quantizer = _Quantizer(settings, pre_quantized=True)
    rounding = partial(_rounded, settings=settings, dtype=model.dtype)
    model.hf_quantizer.experts.load_and_round(model, _experts_to_round(model, settings), rounding, split=False)
    model.quantization_method = _METHOD  # under its own name, transformers refuses `.to(dtype)`
    return model


def is_4bit(settings: dict[str, Any]) -> bool:
    return bool(settings.get("load_in_4bit"))


def _experts_to_round(model: PreTrainedModel, settings: Any) -> list[str]:
    return [name for name in gated_experts(model) if should_convert_module(name, settings.llm_int8_skip_modules)]


def _rounded(layer: nn.Linear, weight: Tensor, settings: Any, dtype: torch.dtype) -> CodebookLinear:
    from bitsandbytes.nn import Params4bit

    form = {"compress_statistics": settings.bnb_4bit_use_double_quant, "quant_type": settings.bnb_4bit_quant_type}
    layer.weight = Params4bit(weight.data.contiguous(), requires_grad=False, **form).to(weight.device)
    return CodebookLinear(layer, dtype)


def _reads_4bit(conversion: Any) -> bool:
    return any(type(step).__name__ == "Bnb4bitDeserialize" for step in getattr(conversion, "operations", ()))


def _settings(source: Source, chosen: dict[str, Any]) -> Any:
    given = as_settings(source.arguments.get("quantization_config"))
    if given and not is_4bit(given):
        raise ConfigurationError("The 'bitsandbytes' section loads 4-bit weights. Drop it, or the other quantisation.")
    dtype = source.arguments.get("dtype") or "auto"
    settings = {"load_in_4bit": True, "bnb_4bit_compute_dtype": source.config.dtype if dtype == "auto" else dtype}
    settings |= {OPTION_NAMES[key]: value for key, value in DEFAULTS.items()}
    settings |= {key: value for key, value in given.items() if key.startswith(("bnb_4bit", "llm_int8_skip"))}
    for key, value in chosen.items():
        name = OPTION_NAMES[key]
        if settings[name] not in (value, DEFAULTS[key]):  # flags can't tell a default from a choice
            raise ConfigurationError(
                f"'{key}' is {value} in the 'bitsandbytes' section, but {name} is {settings[name]}. Keep one."
            )
        settings[name] = value
    config = BitsAndBytesConfig(**settings)
    config.quant_method = _METHOD  # which picks our quantizer for the load
    return config
