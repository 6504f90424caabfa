"""Which of a dense model's layers GPTQ takes, and how each is replaced."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainboost_kit.models.structure import decoder_layers
from trainboost_peft.ops.bit_fields import pack
from trainboost_peft.patches.gptq.layer import GptqLinear
from trainboost_peft.patches.gptq.settings import zero_style
from trainboost_peft.patches.layer import is_linear
from trainboost_peft.quantizing.grid import Grid, Levels, round_to_nearest

# Routers are tiny, and an error there picks the wrong experts. Gemma 3n changes its "altup" weights in place.
_KEPT_DENSE = {"gate", "router", "shared_expert_gate", "altup"}


def layers_to_quantize(model: PreTrainedModel) -> list[str]:
    """The linear layers of the decoder's blocks."""
    return [
        f"{prefix}.{name}"
        for prefix, block in decoder_layers(model).items()
        for name, module in block.named_modules()
        if is_linear(module) and not _KEPT_DENSE & set(name.split("."))
    ]


def grid_of(settings: Mapping[str, Any]) -> Grid:
    return Grid(settings["bits"], settings["group_size"], settings["sym"])


def by_input(layer: nn.Module, weight: Tensor) -> Tensor:
    """The weight as GPTQ has it, with a row for each input."""
    return (weight if isinstance(layer, Conv1D) else weight.t()).detach().float()


def rounded_layer(source: nn.Module, weight: Tensor, settings: dict[str, Any]) -> GptqLinear:
    return packed_layer(source, round_to_nearest(by_input(source, weight), grid_of(settings)), settings)


def packed_layer(source: Any, levels: Levels, settings: dict[str, Any]) -> GptqLinear:
    bits, style = settings["bits"], zero_style(settings)
    zeros = (levels.zeros.int() - int(style != "exact")) % 2**bits
    tensors = {
        "qweight": pack(levels.levels, bits),
        "qzeros": pack(zeros.t(), bits).t().contiguous(),
        "scales": levels.scales.half().contiguous(),
        "g_idx": levels.groups.int(),
    }
    return GptqLinear(source, source.weight.dtype, tensors, bits, settings["group_size"], style)
