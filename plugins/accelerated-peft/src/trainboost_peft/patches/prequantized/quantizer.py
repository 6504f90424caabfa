"""Has transformers load all but the packed weights, which a reader then puts in place."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from trainboost_kit.compat.transformers import ignore_key
from trainboost_kit.models.files import quantization_of
from trainboost_peft.patches.experts.loader import ROOM
from trainboost_peft.patches.layer import Dequantizing, refuse_offloading

Step = Callable[[PreTrainedModel, list[str]], None]
"""It takes the model and the checkpoint's files."""

_METHOD = "trainboost_prequantized"
_STEPS: ContextVar[tuple[Step, Step]] = ContextVar("steps around a load")


@contextmanager
def loading_around(config: PreTrainedConfig, before: Step, after: Step) -> Iterator[None]:
    """For a load with this `config`. At the first step, the model is still on the meta device."""
    config.quantization_config = {"quant_method": _METHOD, "stated": quantization_of(config)}
    token = _STEPS.set((before, after))
    try:
        yield
    finally:
        _STEPS.reset(token)


def set_aside(model: PreTrainedModel, name: str, size: int) -> None:
    """Hide a layer's weight from the load. A device_map still counts its `size`, and shows where it belongs."""
    layer = model.get_submodule(name)
    vars(layer)["weight"] = layer._parameters.pop("weight").detach()  # for its shape
    layer.register_buffer(ROOM, torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
    ignore_key(model, rf"^{re.escape(name)}\.(?!bias)")


def device_of(layer: nn.Module) -> torch.device:
    """Of a layer that was set aside."""
    room: Any = layer._buffers.pop(ROOM)
    return room.device


@register_quantization_config(_METHOD)
class _Settings(QuantizationConfigMixin):
    def __init__(self, **settings: Any) -> None:
        self.__dict__.update(settings)


@register_quantizer(_METHOD)
class _Quantizer(Dequantizing, HfQuantizer):
    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        refuse_offloading(device_map)

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, *, checkpoint_files: list[str] | None, **kwargs: Any
    ) -> None:
        self._files = checkpoint_files or []
        _STEPS.get()[0](model, self._files)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        _STEPS.get()[1](model, self._files)
        settings: Any = vars(self.quantization_config)
        settings.update(settings.pop("stated"))
