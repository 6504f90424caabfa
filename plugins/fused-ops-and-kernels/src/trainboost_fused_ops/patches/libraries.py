"""Times our scan against flash-linear-attention's or mamba-ssm's, where transformers would call one of those.

A choice is never revised, so a recomputed layer takes what its forward pass took.
"""

import time
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.contracts.recurrent import Segments
from trainboost_kit.kernels.chooser import forced_backend

Scan = Callable[..., Tensor]

WINNERS: dict[tuple[Any, ...], str | None] = {}
"""For each device, dtype and size of call: the library if it was faster, or None."""
_TOLERANCE = 0.05  # they round their states to 16 bits


def faster_of(ours: Scan, theirs: Scan, library: str, segments: Segments, *inputs: Tensor) -> Tensor:
    """Runs the faster scan. That is ours for a shared prefix or a rollout, which the libraries can't serve."""
    first = inputs[0]
    is_fixed = forced_backend() or torch.are_deterministic_algorithms_enabled()
    if not (first.is_cuda and is_installed(library) and segments.are_independent) or is_fixed:
        return ours(*inputs)
    key = library, first.device, first.dtype, len(segments.previous).bit_length(), *(each.shape[2:] for each in inputs)
    if key not in WINNERS:
        WINNERS[key] = library if _wins(theirs, ours, inputs) else None
    return (theirs if WINNERS[key] else ours)(*inputs)


@cache
def is_installed(library: str) -> bool:
    return find_spec(library) is not None


def _wins(theirs: Scan, ours: Scan, inputs: tuple[Tensor, ...]) -> bool:
    our_time, expected = _measure(ours, inputs)
    try:
        their_time, found = _measure(theirs, inputs)
    except Exception:  # such as a shape or a GPU that it doesn't serve
        return False
    errors = ((a.float() - b).norm() <= _TOLERANCE * b.float().norm() for a, b in zip(found, expected, strict=True))
    return their_time < our_time and all(errors)


def _measure(scan: Scan, inputs: tuple[Tensor, ...]) -> tuple[float, list[Tensor]]:
    """The best time of forward and backward, and their results. Saved-tensor hooks hide it from checkpointing."""
    times, device = [], inputs[0].device
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [each.detach().clone().requires_grad_() for each in inputs]
        for _ in range(4):
            torch.cuda.synchronize(device)
            start = time.perf_counter()
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
                out = scan(*leaves)
            grads = torch.autograd.grad(out, leaves, out.detach())
            torch.cuda.synchronize(device)
            times.append(time.perf_counter() - start)
    return min(times), [out.detach(), *grads]
