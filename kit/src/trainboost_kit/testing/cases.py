"""A case is one op beside the eager code that it replaces. Both are judged against float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.patching.parity import STOCK_ERROR_FACTOR

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# For when stock is luckily exact: one rounding of a 16-bit result, or a few of a float32 one.
_ERROR_FLOORS = {torch.float32: 2e-6, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}


@dataclass(frozen=True)
class Maker:
    """Makes a case's random inputs."""

    dtype: torch.dtype
    device: str = "cpu"

    def __call__(self, *shape: int, scale: float = 1, grad: bool = True, dtype: torch.dtype | None = None) -> Tensor:
        return (scale * torch.randn(shape, device=self.device)).to(dtype or self.dtype).requires_grad_(grad)

    def labels(self, rows: int, vocab: int) -> Tensor:
        """Every third row has no label."""
        labels = torch.randint(vocab, (rows,), device=self.device)
        labels[2::3] = -100
        return labels


@dataclass(frozen=True)
class Case:
    name: str
    op: Callable[..., Any]
    eager: Callable[..., Any]
    inputs: Callable[..., Sequence[Any]]
    """Takes a `Maker` and a shape's numbers, and gives the arguments of `op` and `eager`."""
    awkward_shapes: Sequence[tuple[int, ...]]
    model_shape: tuple[int, ...]
    """The shape in Llama-3-8B at 4,096 tokens."""
    peer: Callable[..., Any] | None = None
    """Liger's version, for timing only."""


def run_both_ways(function: Callable[..., Any], inputs: Sequence[Any], seed: int = 0) -> list[Tensor]:
    """The outputs, then each input's gradient under an uneven upstream gradient."""
    torch.manual_seed(seed)
    leaves = [_leaf(value) for value in inputs]
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    torch.manual_seed(seed)
    # Exact in every dtype, so that each run gets the same upstream gradient.
    upstream = [torch.randint(1, 17, out.shape, device=out.device).to(out.dtype).sub_(8.5).div_(8) for out in outputs]
    wanted = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
    return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, wanted, upstream)]


def check_case(case: Case, shape: tuple[int, ...], dtype: torch.dtype, device: str = "cpu") -> float:
    """Raise unless every output and gradient is about as near float64 as stock's. Gives the largest error."""
    torch.manual_seed(0)
    inputs = case.inputs(Maker(dtype, device), *shape)
    exact = run_both_ways(case.eager, [_leaf(value, torch.float64) for value in inputs])
    stock, ours = run_both_ways(case.eager, inputs), run_both_ways(case.op, inputs)
    errors = []
    for index, (actual, eager, truth) in enumerate(zip(ours, stock, exact, strict=True)):
        where = f"{case.name}{shape} in {dtype}, result {index}"
        if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
            raise AssertionError(f"{where}: {actual.dtype}{[*actual.shape]}, not {eager.dtype}{[*eager.shape]}")
        errors.append(relative_error(actual, truth))
        allowed = max(STOCK_ERROR_FACTOR * relative_error(eager, truth), _ERROR_FLOORS[dtype])
        if not errors[-1] <= allowed:
            raise AssertionError(f"{where}: the error {errors[-1]:.2e} exceeds {allowed:.2e}")
    return max(errors)


def relative_error(actual: Tensor, truth: Tensor) -> float:
    return ((actual.double() - truth).norm() / truth.norm().clamp(min=1e-30)).item()


def _leaf(value: Any, dtype: torch.dtype | None = None) -> Any:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    return value.detach().to(dtype or value.dtype).requires_grad_(value.requires_grad)
