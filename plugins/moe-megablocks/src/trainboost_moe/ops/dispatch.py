"""One layer's routing, and which implementation takes each of its products."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from trainboost_kit.kernels import backends
from trainboost_moe.ops import gate as gates
from trainboost_moe.ops import looped
from trainboost_moe.ops.gate import Gate
from trainboost_moe.ops.products import (
    FILL,
    OUTER,
    PACKED_PRODUCT,
    PRODUCT,
    SPARSE_OUTER,
    SPARSE_PRODUCT,
    Flow,
    PackedWeight,
)
from trainboost_moe.ops.routing import MOST_COMPARISONS, SORT

DECODED_BYTES = 512 << 20
"""The most that packed experts hold dense at a time, unless one expert is larger."""

RAN: dict[str, str] = {}
"""Under "backend", what multiplied by the experts' weights most recently."""


@dataclass
class Routing:
    order: Tensor
    offsets: Tensor
    top_k: int
    sparse: bool

    def __post_init__(self) -> None:
        self._on_gpu, self._loops = _gpu_and_loop(self.order)

    @classmethod
    def sort(cls, indices: Tensor, weights: Tensor, weight: Any, sparse: bool) -> tuple[Self, Tensor]:
        """For experts like `weight`. It also gives the router's `weights`, sorted."""
        experts, (_, loops) = weight.shape[0], _gpu_and_loop(indices)
        # Where the host waits for the result, one launch in place of several gains nothing.
        waits = sparse or loops or (isinstance(weight, PackedWeight) and weight.stack is None)
        sort = SORT.reference if waits or indices.numel() * experts > MOST_COMPARISONS else SORT
        order, offsets, scales = sort(weights.contiguous(), indices.contiguous(), experts)
        return cls(order, offsets, indices.shape[1], sparse), scales

    @cached_property
    def _on_host(self) -> Tensor:
        """The one wait, for all the products that loop over experts."""
        return self.offsets.cpu()

    def shrink(self, x: Tensor, flow: Flow, factor: Tensor | None) -> Any:
        if factor is None:
            return None
        if self._loops:
            return self._in_groups(x, flow, factor)
        return PRODUCT(x, self.order, self.offsets, self.top_k, flow, factor)

    def product(self, x: Tensor, flow: Flow, weight: Tensor | PackedWeight, *others: Any) -> Any:
        kernel, offsets = SPARSE_PRODUCT if self.sparse else PRODUCT, self.offsets
        if isinstance(weight, PackedWeight):
            if weight.stack is None or not self._on_gpu:
                kernel, offsets = PACKED_PRODUCT, self._on_host
            elif self._loops or _group_size(weight) < weight.shape[0]:
                kernel = FILL
            else:
                kernel, weight = PRODUCT, weight.group(slice(None), offsets)
        elif self._loops:
            kernel = FILL
        if kernel is FILL:
            out = self._in_groups(x, flow, weight, *others)
        else:
            out = kernel(x, self.order, offsets, self.top_k, flow, weight, *others)
        backend = kernel.last_backend
        RAN["backend"] = "stk" if kernel is SPARSE_PRODUCT and backend == "triton" else backend
        return out

    def outer(
        self, x: Tensor, flow: Flow, out: Tensor, other: Tensor, scale: float = 1.0, is_thin: bool = True
    ) -> Tensor:
        if self._loops:
            return looped.outer(x, self.order, self._on_host, self.top_k, flow, out, other, scale)
        kernel = SPARSE_OUTER if self.sparse and not is_thin else OUTER
        return kernel(x, self.order, self.offsets, self.top_k, flow, out, other, scale)

    def _in_groups(
        self,
        x: Tensor,
        flow: Flow,
        weight: Tensor | PackedWeight,
        bias: Tensor | None = None,
        thin: Tensor | None = None,
        wide: Tensor | None = None,
        scales: Tensor | None = None,
        gate: Gate | None = None,
    ) -> Any:
        """The same product, as many experts at a time as may be dense."""
        experts, width, _ = weight.shape
        size, offsets = _group_size(weight), self._on_host if self._loops else self.offsets
        out = x.new_empty(len(self.order), width)
        for first in range(0, experts, size):
            group, bounds = slice(first, first + size), slice(first, first + size + 1)
            dense = weight if isinstance(weight, Tensor) else weight.group(group, self.offsets[bounds])
            small = None if bias is None else bias[group], thin, None if wide is None else wide[group], scales
            FILL(x, self.order, offsets[bounds], self.top_k, flow, dense, *small, out)
            del dense  # before the next group's is made
        if flow == "scatter":
            return out.view(-1, self.top_k, width).sum(1)
        return out if gate is None else (out, gates.FORWARD(out, gate))


def _gpu_and_loop(like: Tensor) -> tuple[bool, bool]:
    """Whether Triton serves this device, and whether it must leave the products to cuBLAS."""
    on_gpu = backends.runs_triton(like.device)
    return on_gpu, on_gpu and not backends.has_triton_tensor_cores(like.device)


def _group_size(weight: Tensor | PackedWeight) -> int:
    experts, outputs, inputs = weight.shape
    if isinstance(weight, Tensor):
        return experts
    most = max(1, DECODED_BYTES // (outputs * inputs * weight.dtype.itemsize))
    groups = -(-experts // most)
    return -(-experts // groups)  # even groups, so that the last one fills the GPU too
