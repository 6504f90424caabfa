"""A linear layer on the tensors of a bitsandbytes 4-bit layer. Its state dict is that layer's."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainboost import UnsupportedModelError
from trainboost_peft.ops.codebook import BLOCK_SIZES
from trainboost_peft.ops.linear import Packed
from trainboost_peft.patches.layer import QuantizedLinear


class CodebookLinear(QuantizedLinear):
    def __init__(self, source: Any, dtype: torch.dtype, stored: Mapping[str, Tensor] | None = None) -> None:
        """`stored` is the layer's part of a checkpoint. Without it, the tensors are those of `source`."""
        stored = stored or _state_dict_of(source.weight)
        names = {"qweight" if key == "weight" else key.split(".")[1]: key for key in stored}
        if absent := {"qweight", "quant_state", "quant_map", "absmax"} - names.keys():
            raise UnsupportedModelError(f"its weight has no {min(absent)}")
        super().__init__(source, dtype, {name: stored[key] for name, key in names.items()})
        self.quant_type = names["quant_state"].rpartition("__")[2]
        self.stored_names = names
        self.after_loading()

    def packed(self, whole: bool = False) -> Packed:
        qweight = self.checked("qweight").view(-1)
        qweight = qweight if qweight.dtype == torch.uint8 else qweight.view(torch.uint8)
        tensors = [qweight, self.checked("quant_map"), self.checked("absmax")]
        if self._settings[1]:
            offset = self.nested_offset.view(torch.float32)
            tensors += [self.checked("nested_quant_map"), self.checked("nested_absmax"), offset]
        return Packed("codebook", self.out_features, self.in_features, self._settings, tensors)

    def after_loading(self) -> None:
        described = json.loads(bytes(self.stored("quant_state").tolist()))
        block_size, nested_size = described["blocksize"], described.get("nested_blocksize", 0)
        if block_size not in BLOCK_SIZES or nested_size not in (0, *BLOCK_SIZES):
            raise UnsupportedModelError(f"its block sizes must be among {BLOCK_SIZES}")
        self._settings = [block_size, nested_size]
        if nested_size:  # the format keeps it in `quant_state`, as text
            offset = torch.tensor(
                [described["nested_offset"]], dtype=torch.float32, device=self.stored("absmax").device
            )
            self.nested_offset: Tensor
            self.register_buffer("nested_offset", offset.view(torch.int32), persistent=False)
        self._check_sizes(tuple(described["shape"]))

    def _check_sizes(self, shape: tuple[int, ...]) -> None:
        (block_size, nested_size), count = self._settings, self.out_features * self.in_features
        blocks = -(-count // block_size)
        expected = [(-(-count // 2), torch.uint8), (16, torch.float32), (blocks, torch.float32)]
        if nested_size:
            nested = (256, -(-blocks // nested_size), 1)
            expected[2:] = [(blocks, torch.uint8), *((size, torch.float32) for size in nested)]
        found = [(tensor.numel(), tensor.dtype) for tensor in self.packed().tensors]
        if shape != (self.out_features, self.in_features) or found != expected:
            raise UnsupportedModelError(f"its tensors don't fit a weight of {self.out_features} x {self.in_features}")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, quant_type={self.quant_type}, double_quant={bool(self._settings[1])}"


def _state_dict_of(weight: Any) -> dict[str, Tensor]:
    state = getattr(weight, "quant_state", None)
    if state is None:
        raise UnsupportedModelError("its weight has no quantisation state")
    # Cloned, because layers may share their codes, and a state dict mustn't.
    return {
        "weight": weight.data,
        **{f"weight.{key}": each.clone() for key, each in state.as_dict(packed=True).items()},
    }
