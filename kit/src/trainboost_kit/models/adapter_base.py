"""The file beside an adapter that says which quantised base it was trained on. Stock PEFT ignores it."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ValidationError

from trainboost.errors import UnsupportedModelError
from trainboost_kit.host.files import write_whole

if TYPE_CHECKING:
    from transformers import PreTrainedModel


FILE_NAME = "trainboost_base.json"

_SAMPLED_WEIGHTS = 32


class AdapterBase(BaseModel):
    format_version: Literal[1] = 1
    name: str
    revision: str | None
    dtype: Literal["float32", "float16", "bfloat16"]
    """What the weights were loaded as, before any rounding."""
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

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls.model_validate_json(Path(path).read_bytes())
        except ValidationError as error:
            if any(problem["loc"] == ("format_version",) for problem in error.errors()):
                raise UnsupportedModelError(f"{path} was written by a later trainboost. Upgrade it.") from None
            problem = error.errors()[0]
            cause = ": ".join([*map(str, problem["loc"][:1]), problem["msg"]])
            raise UnsupportedModelError(f"{path} is damaged ({cause}). Copy it again from the run.") from None

    def write(self, folder: str | os.PathLike[str]) -> None:
        write_whole(Path(folder, FILE_NAME), json.dumps(self.model_dump(mode="json"), indent=2))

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
