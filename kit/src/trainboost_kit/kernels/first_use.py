"""Compares each GPU binary with its reference, on random values, before it first touches real ones."""

import threading
from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.compat.torch import tree_leaves, tree_map_only

Rows = dict[int, int] | Callable[[tuple[Any, ...]], tuple[Any, ...] | list[tuple[Any, ...]]]

LEADING = -2
"""In `Rows`: all dimensions but the last count tokens."""

CHECKED: dict[Hashable, Any] = {}
"""The binaries that may be launched, by specialisation."""

_CHECKED_ROWS = 37  # odd, so that the last tile is ragged
_NOISE_PERIOD = 262_147  # prime, so that no two rows or tiles hold the same values


class CheckFailed(Exception):
    """A binary didn't compile, or didn't agree with its reference."""


class _State(threading.local):
    call: tuple[Any, Callable[..., Any], tuple[Any, ...]] | None = None
    """While a `Kernel` is called: it, its back end's function, and the arguments."""
    unchecked: dict[Hashable, Any] | None = None
    """While a check runs, the new binaries that it has launched."""
    recorder: Any = None
    """While a tape is made, its `tape.Recorder`."""


STATE = _State()


def launch_new(key: Hashable, launch: Callable[[], Any]) -> None:
    """For a binary that is not in `CHECKED`. `launch` runs it, and returns it."""
    if STATE.unchecked is not None:
        STATE.unchecked[key] = launch()
    elif STATE.call is None:  # launched outside any `Kernel`, so there is no reference
        launch()
    else:
        kernel, function, args = STATE.call
        kernel.check(function, args, key)
        CHECKED[key] = launch()


def check_first_use(
    launcher: Callable[..., Any],
    reference: Callable[..., Any],
    args: tuple[Any, ...],
    rows: Rows,
    binary: Hashable | None = None,
) -> None:
    """Raise unless the two agree on a few random rows with the real call's widths, strides, dtypes and options.

    If so few rows don't launch `binary`, the check is repeated at the call's full size.
    """
    shortened, dimensions = (rows(args), {}) if callable(rows) else (args, rows)
    small: list[Any] = [(each, dimensions) for each in (shortened if isinstance(shortened, list) else [shortened])]
    full_size: list[Any] = [(args, {})]
    for checks in (small, full_size):
        launched: dict[Hashable, Any] = {}
        STATE.unchecked = launched
        try:
            for check in checks:
                _compare(launcher, reference, *check)
        finally:
            STATE.unchecked = None
        CHECKED.update(launched)
        if binary is None or binary in CHECKED:
            return
    raise ArithmeticError("its check launched another binary than the call does")


def _compare(
    launcher: Callable[..., Any], reference: Callable[..., Any], args: tuple[Any, ...], rows: dict[int, int]
) -> None:
    # Random values, because real ones may be all zero (a new adapter) or overflowed (a float16 loss scale).
    actual, expected = (_tensors(each(*sample(args, rows))) for each in (launcher, reference))
    assert_close(actual, expected, [each.dtype for each in (*_tensors(args), *expected) if each.is_floating_point()])


def assert_close(actual: Iterable[Tensor], expected: Iterable[Tensor], dtypes: Iterable[torch.dtype]) -> None:
    """To within two roundings in the coarsest of the dtypes. TF32 products, if the user allows them, need 2e-3."""
    tolerance = max(2e-3, *(2 * torch.finfo(dtype).eps for dtype in dtypes))
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.shape != theirs.shape:
            raise ArithmeticError(f"its result has the shape {[*ours.shape]}, not {[*theirs.shape]}")
        error = (ours.float() - theirs.float()).norm()
        if not error <= tolerance * theirs.float().norm():
            raise ArithmeticError(f"its result is off by {error / theirs.float().norm():.1e}")


def sample(args: tuple[Any, ...], rows: dict[int, int]) -> list[Any]:
    """The arguments with few rows, and with random values in place of floats. One may be a tuple of tensors."""
    generator = torch.Generator().manual_seed(0)  # the training run's own random stream must not move

    def replace(tensor: Tensor, dimension: int | None) -> Tensor:
        if dimension is not None:
            tensor = torch.atleast_2d(tensor).flatten(0, -2) if dimension == LEADING else tensor
            tensor = tensor.narrow(dimension, 0, min(_CHECKED_ROWS, tensor.shape[dimension]))
        return _random_like(tensor, generator) if tensor.is_floating_point() and tensor.numel() else tensor

    return [tree_map_only(Tensor, partial(replace, dimension=rows.get(place)), arg) for place, arg in enumerate(args)]


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """With the same strides and alignment, since those select the binary."""
    offset = int(tensor.storage_offset()) % (16 // tensor.element_size())
    span = offset + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(torch.randint(_NOISE_PERIOD, (), generator=generator, device="cpu"))
    noise = _noise().roll(start)[:span].to(tensor.device, tensor.dtype)
    return noise.repeat(-(-span // len(noise))).as_strided(tensor.shape, tensor.stride(), offset)


@cache
def _noise() -> Tensor:
    return torch.randn(_NOISE_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
