"""The file beside an adapter that says which quantised base it was trained on. Stock PEFT ignores it."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Self

from trainboost_kit.models.records import Record

if TYPE_CHECKING:
    from transformers import PreTrainedModel


FILE_NAME = "trainboost_base.json"

_SAMPLED_WEIGHTS = 32


class AdapterBase(Record):
    file_name = FILE_NAME

    format_version: Literal[1] = 1
    name: str
    revision: str | None
    dtype: Literal["float32", "float16", "bfloat16"]
    """The dtype in which the weights were loaded, before quantisation."""
    sections: dict[str, dict[str, Any]]
    """What goes under `peft.quantization` to load the base the same way again."""
    quantization: dict[str, Any]
    """The base's `quantization_config`."""
    sample: dict[str, list[float]]
    """A few weights of a few layers. Not a hash, since another device may round a rare tie the other way."""

    @classmethod
    def of(cls, model: "PreTrainedModel", layers: Iterable[str], **facts: Any) -> Self:
        sample = {name: _sample(model, name) for name in layers}
        return cls.model_validate({"dtype": str(model.dtype).removeprefix("torch."), "sample": sample, **facts})

    def describes(self, model: "PreTrainedModel") -> bool:
        """Whether nearly all the sampled weights are the same in `model`, to 16-bit precision."""
        try:
            pairs = [
                pair for name, kept in self.sample.items() for pair in zip(kept, _sample(model, name), strict=True)
            ]
        except (AttributeError, ValueError):
            return False
        return sum(math.isclose(*pair, rel_tol=0.02) for pair in pairs) >= 0.9 * len(pairs)


def _sample(model: "PreTrainedModel", layer: str) -> list[float]:
    from trainboost_kit.kernels.backends import unrecorded_references  # it imports torch

    module = model.get_submodule(layer)
    with unrecorded_references():  # the record must not depend on a kernel, which may also need compiling
        weights = getattr(module, "base_layer", module).weight.flatten()
    return weights[:: len(weights) // _SAMPLED_WEIGHTS + 1].tolist()
