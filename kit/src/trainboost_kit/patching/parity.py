"""What "equals stock" means."""

from collections.abc import Mapping

from torch import Tensor

TOLERANCE = 1e-4
"""For `relative_errors`, in float32."""
STOCK_ERROR_FACTOR = 1.5
"""In 16 bits, our error may be this many times stock's own."""


def relative_errors(ours: Mapping[str, Tensor], stock: Mapping[str, Tensor]) -> dict[str, float]:
    """For each tensor, `|ours - stock| / (|stock| + 0.01 * the largest norm)`. Missing or NaN counts as infinite."""
    floor = 0.01 * max((tensor.double().norm().item() for tensor in stock.values()), default=0)
    errors = dict.fromkeys(ours.keys() | stock.keys(), float("inf"))
    for name in ours.keys() & stock.keys():
        if ours[name].shape == stock[name].shape and floor > 0:  # all-zero results would agree about nothing
            error = (ours[name].double() - stock[name].double()).norm() / (stock[name].double().norm() + floor)
            errors[name] = error.nan_to_num(nan=float("inf"), posinf=float("inf")).item()
    return errors
