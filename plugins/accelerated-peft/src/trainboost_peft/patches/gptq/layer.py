"""A linear layer on GPTQ's tensors, exactly as checkpoints hold them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainboost import UnsupportedModelError
from trainboost_peft.ops.bit_fields import word_count
from trainboost_peft.ops.gptq import GptqWeight, ZeroStyle, zero_shifts
from trainboost_peft.patches.layer import QuantizedLinear


class GptqLinear(QuantizedLinear):
    """`tensors` holds qweight, qzeros, scales and perhaps g_idx. A `group_size` of -1 means one group."""

    def __init__(
        self,
        source: Any,
        dtype: torch.dtype,
        tensors: Mapping[str, Tensor],
        bits: int,
        group_size: int,
        zeros: ZeroStyle,
    ) -> None:
        super().__init__(source, dtype, tensors)
        self.bits, self.group_size = bits, self.in_features if group_size == -1 else group_size
        self._settings = bits, self.group_size, *zero_shifts(zeros, bits)
        self._is_reordered = "g_idx" in tensors
        self.after_loading()

    def packed(self, whole: bool = False) -> GptqWeight:
        has_groups = "g_idx" in self._parameters if whole else self._is_reordered
        tensors = self.checked("qweight"), self.checked("qzeros"), self.checked("scales")
        g_idx = self.checked("g_idx") if has_groups else None
        return GptqWeight(self.out_features, self.in_features, *tensors, g_idx, *self._settings)

    def after_loading(self) -> None:
        g_idx = self._parameters.get("g_idx")
        if g_idx is None or g_idx.is_meta:
            return
        g_idx.data, groups = g_idx.data.int(), len(self.stored("scales"))
        if not 0 <= g_idx.min() <= g_idx.max() < groups:
            raise UnsupportedModelError(f"its g_idx names a group outside the {groups} that it has")
        in_order = torch.arange(self.in_features, device=g_idx.device) // self.group_size
        self._is_reordered = bool((g_idx != in_order).any())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}, group_size={self.group_size}"


def packed_shapes(out_features: int, in_features: int, bits: int, group_size: int) -> dict[str, tuple[int, ...]]:
    groups = 1 if group_size == -1 else -(-in_features // group_size)
    return {
        "qweight": (word_count(in_features, bits), out_features),
        "qzeros": (groups, word_count(out_features, bits)),
        "scales": (groups, out_features),
        "g_idx": (in_features,),
    }
