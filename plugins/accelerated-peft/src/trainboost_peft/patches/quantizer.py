"""Loads packed weights through transformers' own loader, which builds the model on the meta device.

One quantizer serves every format, and runs the steps of that format's `Loader`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from trainboost import UnsupportedModelError
from trainboost_kit.compat.transformers import has_own_adapter, ignore_key
from trainboost_kit.contracts.head import Model
from trainboost_peft.patches.experts.loader import PLACEHOLDER, ExpertsLoader
from trainboost_peft.patches.layer import dequantize_model

_METHOD = "trainboost"  # transformers has its own quantizers under the formats' names
_LOADER: ContextVar["Loader"] = ContextVar("loader")


class Loader:
    """One load. `settings` become the loaded model's `quantization_config`."""

    is_serializable = False

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings, self.experts = settings, ExpertsLoader()
        self.to_round: set[str] = set()
        """The names of the dense weights that go to `round` as they are read."""

    def before_weights(self, model: PreTrainedModel, files: list[str]) -> None:
        """The model is still on the meta device."""

    def after_weights(self, model: PreTrainedModel) -> None:
        """transformers has loaded all that wasn't set aside."""

    def round(self, layer: nn.Module, weight: Tensor) -> nn.Module:
        raise NotImplementedError

    def state_dict(self, model: Model) -> dict[str, Tensor] | None:
        """What `save_pretrained` writes, if that isn't the model's own state dict."""
        return None

    @contextmanager
    def loading(self, config: PreTrainedConfig, is_dense: bool = False) -> Iterator[Any]:
        """Around a load with this `config`. Yields the `quantization_config` to pass to it."""
        token = _LOADER.set(self)
        if not is_dense:
            config.quantization_config = {"quant_method": _METHOD}
        try:
            yield _Settings(quant_method=_METHOD) if is_dense else None
        finally:
            _LOADER.reset(token)


def set_aside(model: PreTrainedModel, name: str, size: int) -> None:
    """Hide a layer's weight from the load. A device_map still counts its `size`, and places the layer."""
    layer = model.get_submodule(name)
    vars(layer)["weight"] = layer._parameters.pop("weight").detach()  # for its shape
    layer.register_buffer(PLACEHOLDER, torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
    ignore_key(model, rf"^{re.escape(name)}\.(?!bias)")


def device_of(layer: Any) -> torch.device:
    """Where the load placed a layer that was set aside."""
    return layer._buffers.pop(PLACEHOLDER).device


@register_quantization_config(_METHOD)
class _Settings(QuantizationConfigMixin):
    def __init__(self, **settings: Any) -> None:
        self.__dict__.update(settings)


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loader = _LOADER.get()

    def is_serializable(self) -> bool:
        return self._loader.is_serializable

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise UnsupportedModelError(
                "Packed layers can't be offloaded by device_map. Free GPU memory, or add a GPU."
            )

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._loader.to_round

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Any) -> float:
        return self._loader.settings["bits"] / 8 if param_name in self._loader.to_round else param.element_size()

    def get_quantize_ops(self) -> Any:
        return _Round(self._loader)

    def get_state_dict_and_metadata(self, model: Model) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        return None if has_own_adapter(model) else self._loader.state_dict(model), {}

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, *, checkpoint_files: list[str] | None, **kwargs: Any
    ) -> None:
        self._loader.before_weights(model, checkpoint_files or [])

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        self._loader.after_weights(model)
        self.quantization_config.__dict__.update(self._loader.settings)

    _dequantize = staticmethod(dequantize_model)


class _Round(ConversionOps):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def convert(
        self, input_dict: dict[str, Any], *, model: PreTrainedModel, missing_keys: set[str], **kwargs: Any
    ) -> dict[str, Any]:
        for key, weight in input_dict.items():
            name, weight = key.removesuffix(".weight"), weight[0] if isinstance(weight, list) else weight
            model.set_submodule(name, self._loader.round(model.get_submodule(name), weight))
            missing_keys.discard(key)
        return {}
