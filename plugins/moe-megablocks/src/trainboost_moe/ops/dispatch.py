"""One layer's routing, and which implementation takes each of its products."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self, get_args

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import runs_triton
from trainboost_kit.kernels.devices import describe
from trainboost_moe.operands import Epilogue, Flow, Groups
from trainboost_moe.ops import gate, looped, products
from trainboost_moe.ops.products import LazyWeight, StreamedStack
from trainboost_moe.ops.routing import MOST_COMPARISONS, SORT

DECODED_BYTES = 512 << 20
"""The most memory that dequantised experts take at a time, unless one expert is larger."""

REPORTED = SimpleNamespace(backend="")
"""The back end of the latest product by experts' weights, in any layer."""

_FLOWS, _NO_EPILOGUE = get_args(Flow), Epilogue()


@dataclass
class Routing:
    order: Tensor
    offsets: Tensor
    host_offsets: Tensor | None
    """A copy for the products that loop over experts, so that forward and backward together wait only once."""
    top_k: int
    sparse: bool

    def __post_init__(self) -> None:
        self._uses_cublas = _uses_cublas(self.order.device)
        self._groups = {flow: Groups(self.order, self.offsets, self.top_k, flow) for flow in _FLOWS}

    @classmethod
    def sort(cls, indices: Tensor, weights: Tensor, weight: Any, sparse: bool) -> tuple[Self, Tensor]:
        """The routing for the experts of `weight`, and the router's `weights` in its order."""
        experts, loops = weight.shape[0], _loops_over_experts(weight, indices.device)
        # Where the host waits for the result, one launch in place of several gains nothing.
        sort = SORT.reference if sparse or loops or indices.numel() * experts > MOST_COMPARISONS else SORT
        order, offsets, scales = sort(weights.contiguous(), indices.contiguous(), experts)
        return cls(order, offsets, offsets.cpu() if loops else None, indices.shape[1], sparse), scales

    @classmethod
    def empty(cls, indices: Tensor, weight: Any, sparse: bool) -> Self:
        """What `sort` gives, uninitialised."""
        order, offsets = (indices.new_empty(size, dtype=torch.int32) for size in (indices.numel(), weight.shape[0] + 1))
        host_offsets = offsets.cpu() if _loops_over_experts(weight, indices.device) else None
        return cls(order, offsets, host_offsets, indices.shape[1], sparse)

    def low_rank(self, x: Tensor, flow: Flow, factor: Tensor | None) -> Any:
        """The product by one of LoRA's factors, if there is one. It is never block-sparse."""
        if factor is None:
            return None
        if self._uses_cublas:
            return self._in_chunks(x, flow, factor, _NO_EPILOGUE)
        return products.PRODUCT(x, self._groups[flow], factor, _NO_EPILOGUE)

    def product(self, x: Tensor, flow: Flow, weight: Tensor | LazyWeight, epilogue: Epilogue) -> Any:
        if isinstance(weight, LazyWeight) and _is_read_by_expert(weight.stack, x.device):
            kernel: Any = products.LAZY_PRODUCT
            out = kernel(x, self._on_host(flow), weight, epilogue)
        elif self._uses_cublas or (isinstance(weight, LazyWeight) and _chunk_size(weight) < weight.shape[0]):
            kernel, out = products.PRODUCT_INTO, self._in_chunks(x, flow, weight, epilogue)
        elif isinstance(weight, LazyWeight):
            kernel = products.PRODUCT
            out = kernel(x, self._groups[flow], weight.dense(slice(None), self.offsets), epilogue)
        else:
            kernel = products.SPARSE_PRODUCT if self.sparse else products.PRODUCT
            out = kernel(x, self._groups[flow], weight, epilogue)
        backend = kernel.last_backend
        REPORTED.backend = "stk" if kernel is products.SPARSE_PRODUCT and backend == "triton" else backend
        return out

    def weight_grad(
        self, x: Tensor, flow: Flow, out: Tensor, other: Tensor, scale: float = 1.0, is_low_rank: bool = True
    ) -> Tensor:
        if self._uses_cublas:
            return looped.weight_grad(x, self._on_host(flow), out, other, scale)
        kernel = products.SPARSE_WEIGHT_GRAD if self.sparse and not is_low_rank else products.WEIGHT_GRAD
        return kernel(x, self._groups[flow], out, other, scale)

    def _on_host(self, flow: Flow) -> Groups:
        return Groups(self.order, self.offsets if self.host_offsets is None else self.host_offsets, self.top_k, flow)

    def _in_chunks(self, x: Tensor, flow: Flow, weight: Tensor | LazyWeight, epilogue: Epilogue) -> Any:
        """The product, for as many experts at a time as may be dense."""
        (experts, width, _), size = weight.shape, _chunk_size(weight)
        offsets = self._on_host(flow).offsets if self._uses_cublas else self.offsets
        out = x.new_empty(len(self.order), width)
        for first in range(0, experts, size):
            chunk, bounds = slice(first, first + size), slice(first, first + size + 1)
            dense = weight if isinstance(weight, Tensor) else weight.dense(chunk, self.offsets[bounds])
            bias, factor = (None if each is None else each[chunk] for each in (epilogue.bias, epilogue.factor))
            groups = Groups(self.order, offsets[bounds], self.top_k, flow)
            products.PRODUCT_INTO(x, groups, dense, Epilogue(bias, epilogue.low_rank, factor, epilogue.scales), out)
            del dense  # before the next chunk's is made
        if flow == "scatter":
            return out.view(-1, self.top_k, width).sum(1)
        return out if epilogue.gate is None else (out, gate.FORWARD(out, epilogue.gate))


def _is_read_by_expert(weight: Any, device: torch.device) -> bool:
    """Whether the weight is packed or streamed, and no kernel can dequantise many of its experts at once."""
    return not isinstance(weight, Tensor) and (isinstance(weight, StreamedStack) or not runs_triton(device))


def _loops_over_experts(weight: Any, device: torch.device) -> bool:
    return _is_read_by_expert(weight, device) or _uses_cublas(device)


def _uses_cublas(device: torch.device) -> bool:
    return describe(device).is_before_ampere and runs_triton(device)


def _chunk_size(weight: Tensor | LazyWeight) -> int:
    experts, outputs, inputs = weight.shape
    if isinstance(weight, Tensor):
        return experts
    most = max(1, DECODED_BYTES // (outputs * inputs * weight.dtype.itemsize))
    chunks = -(-experts // most)
    return -(-experts // chunks)  # even chunks, so that the last one fills the GPU too
