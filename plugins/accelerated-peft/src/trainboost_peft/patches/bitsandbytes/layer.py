"""A linear layer on the tensors of a bitsandbytes 4-bit layer. Its state dict is that layer's."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainboost import UnsupportedModelError
from trainboost_peft.ops.codebook import BLOCK_SIZES, CodebookWeight
from trainboost_peft.patches.layer import QuantizedLinear


class CodebookLinear(QuantizedLinear):
    nested_offset: Tensor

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

    def packed(self, whole: bool = False) -> CodebookWeight:
        qweight = self.checked("qweight").view(-1)
        qweight = qweight if qweight.dtype == torch.uint8 else qweight.view(torch.uint8)
        tensors = qweight, self.checked("quant_map"), self.checked("absmax")
        nested: tuple[Any, Any, Any] = None, None, None
        if self.nested_size:
            offset = self.nested_offset.view(torch.float32)
            nested = self.checked("nested_quant_map"), self.checked("nested_absmax"), offset
        return CodebookWeight(self.out_features, self.in_features, *tensors, *nested, self.block_size, self.nested_size)

    def after_loading(self) -> None:
        described = json.loads(bytes(self.stored("quant_state").tolist()))
        self.block_size, self.nested_size = described["blocksize"], described.get("nested_blocksize", 0)
        if self.block_size not in BLOCK_SIZES or self.nested_size not in (0, *BLOCK_SIZES):
            raise UnsupportedModelError(f"its block sizes must be among {BLOCK_SIZES}")
        if self.nested_size:  # the format keeps the offset in `quant_state`, as text
            offset = torch.tensor([described["nested_offset"]], dtype=torch.float32, device=self.qweight.device)
            self.register_buffer("nested_offset", offset.view(torch.int32), persistent=False)
        self._check_sizes(tuple(described["shape"]))

    def _check_sizes(self, shape: tuple[int, ...]) -> None:
        count = self.out_features * self.in_features
        blocks = -(-count // self.block_size)
        expected = [(-(-count // 2), torch.uint8), (16, torch.float32), (blocks, torch.float32)]
        if self.nested_size:
            nested = (256, -(-blocks // self.nested_size), 1)
            expected[2:] = [(blocks, torch.uint8), *((size, torch.float32) for size in nested)]
        found = [(tensor.numel(), tensor.dtype) for tensor in self.packed().tensors]
        if shape != (self.out_features, self.in_features) or found != expected:
            raise UnsupportedModelError(f"its tensors don't fit a weight of {self.out_features} x {self.in_features}")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, quant_type={self.quant_type}, double_quant={bool(self.nested_size)}"


def _state_dict_of(weight: Any) -> dict[str, Tensor]:
    state = getattr(weight, "quant_state", None)
    if state is None:
        raise UnsupportedModelError("its weight has no quantisation state")
    # Cloned, because layers may share their codebooks, and a saved state dict can't hold shared tensors.
    others = {f"weight.{key}": each.clone() for key, each in state.as_dict(packed=True).items()}
    return {"weight": weight.data, **others}
