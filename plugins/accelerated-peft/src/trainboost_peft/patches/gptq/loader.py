"""Loads GPTQ weights through transformers' own loader, which builds the model on the meta device.

Its registry has "gptq" taken, so the quantizer here goes by another name while it loads.
"""

import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from trainboost import UnsupportedModelError
from trainboost_kit.compat.transformers import has_own_adapter, ignore_key
from trainboost_kit.contracts.deferred import name_of
from trainboost_kit.contracts.head import Model
from trainboost_kit.models.files import REDOWNLOAD
from trainboost_peft.patches.experts.layer import QuantizedExperts
from trainboost_peft.patches.experts.loader import ExpertsLoader
from trainboost_peft.patches.experts.split import disk_names, gated_experts
from trainboost_peft.patches.gptq.settings import weights_file
from trainboost_peft.patches.gptq.targets import layers_to_quantize, rounded_layer
from trainboost_peft.patches.gptq.tensors import empty_layer
from trainboost_peft.patches.layer import Dequantizing, is_linear, keep_head_dense, quantized_layers, refuse_offloading
from trainboost_peft.patches.source import Source, by_model_names, open_tensors

_METHOD = "trainboost_gptq"


def load_quantized(source: Source, settings: dict[str, Any]) -> PreTrainedModel:
    source.config.transformers_weights = weights_file(source, settings)
    source.config.quantization_config = {**settings, "quant_method": _METHOD}
    return source.load(quantization_config=None)


def load_and_round(source: Source, settings: dict[str, Any]) -> PreTrainedModel:
    """Each weight is rounded as it is read, so the dense model never exists whole."""
    return source.load(quantization_config=GptqSettings(**{**settings, "quant_method": _METHOD}))


@register_quantization_config(_METHOD)
class GptqSettings(QuantizationConfigMixin):
    def __init__(self, **settings: Any) -> None:
        self.__dict__.update(settings)


@register_quantizer(_METHOD)
class GptqQuantizer(Dequantizing, HfQuantizer):
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        refuse_offloading(device_map)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._to_round

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Any) -> float:
        return self.quantization_config.bits / 8 if param_name in self._to_round else param.element_size()

    def get_quantize_ops(self) -> Any:
        return _Round(self.quantization_config.to_dict())

    def get_state_dict_and_metadata(self, model: Model) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        """A checkpoint holds quantised experts one by one."""
        stacked = {name: each for name, each in quantized_layers(model).items() if isinstance(each, QuantizedExperts)}
        if not stacked or has_own_adapter(model):
            return None, {}
        prefixes, names = tuple(f"{name}." for name in stacked), disk_names(model)
        state = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith(prefixes)}
        for name, experts in stacked.items():
            state |= {f"{name}.{key}": tensor for key, tensor in experts.gptq_tensors(names)}
        return state, {}

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, *, checkpoint_files: list[str], **kwargs: Any
    ) -> None:
        tensors = by_model_names(model, open_tensors(checkpoint_files))
        self._to_round = set() if self.pre_quantized else {f"{name}.weight" for name in layers_to_quantize(model)}
        self._experts, self._dense_experts = ExpertsLoader(), [] if self.pre_quantized else list(gated_experts(model))
        self._experts.set_aside(model, checkpoint_files, self.quantization_config.bits, self._dense_experts)
        if not self.pre_quantized:
            return
        layers: dict[str, dict[str, Any]] = {}
        for key, tensor in tensors.items():
            name, _, part = key.rpartition(".")
            layers.setdefault(name, {})[part] = tensor
        layers = {name: parts for name, parts in layers.items() if parts.keys() & {"qweight", "qzeros", "B"}}
        if not layers:
            raise UnsupportedModelError(f"{name_of(model)} has GPTQ settings, but no GPTQ weights. {REDOWNLOAD}")
        experts = tuple(f"{name}." for name in gated_experts(model))
        for name, parts in layers.items():
            if name.startswith(experts):
                continue
            try:
                _install(model, name, parts, self.quantization_config.to_dict())
            except UnsupportedModelError as error:
                raise UnsupportedModelError(f"Can't load {name} from {name_of(model)}: {error}") from None

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        for name, layer in quantized_layers(model).items():
            try:
                layer.after_loading()
            except UnsupportedModelError as error:
                raise UnsupportedModelError(f"Can't load {name} from {name_of(model)}: {error}. {REDOWNLOAD}") from None
        keep_head_dense(model)
        settings = self.quantization_config.to_dict()
        self._experts.load_gptq(model, settings)
        self._experts.load_and_round(
            model, self._dense_experts, lambda layer: rounded_layer(layer, layer.weight, settings), split=True
        )
        # What is saved must read as a standard checkpoint, in files with the standard names.
        self.quantization_config.__dict__.update(quant_method="gptq", lm_head=False)
        self.quantization_config.__dict__.pop("model_file_base_name", None)
        vars(model.config).pop("transformers_weights", None)


class _Round(ConversionOps):
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def convert(
        self, input_dict: dict[str, Any], *, model: PreTrainedModel, missing_keys: set[str], **kwargs: Any
    ) -> dict[str, Any]:
        for key, weight in input_dict.items():
            name, weight = key.removesuffix(".weight"), weight[0] if isinstance(weight, list) else weight
            model.set_submodule(name, rounded_layer(model.get_submodule(name), weight, self._settings))
            missing_keys.discard(key)
        return {}


def _install(model: PreTrainedModel, name: str, parts: Mapping[str, Any], settings: dict[str, Any]) -> None:
    """Put an empty layer in place, once the checkpoint's tensors are seen to fit it."""
    try:
        source = model.get_submodule(name)
    except AttributeError:
        source = None
    if not is_linear(source):
        if ".experts." in name:
            raise UnsupportedModelError("quantised experts of this form are not supported. Use the dense checkpoint.")
        raise UnsupportedModelError(f"{type(model).__name__} has no such linear layer. Check config.json.")
    model.set_submodule(name, empty_layer(source, parts, settings))
    if "bias" in parts and source.bias is None:
        ignore_key(model, f"{re.escape(name)}.bias")
