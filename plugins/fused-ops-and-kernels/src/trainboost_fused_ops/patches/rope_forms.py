"""The signatures and layouts of transformers' RoPE functions. A `Form` returns the result, or a fallback reason."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainboost_fused_ops.ops.rope import argument_problem, rope, rope_pair
from trainboost_kit.patching.patches import is_plain_tensor
from trainboost_kit.patching.probing import agree, random_tensor, stand_in

Form = Callable[..., Any]

_UNKNOWN = "the rotation has arguments that the patch doesn't know"
_NARROW = "cos and sin are narrower than a head"


def _pair(arrange: Callable[..., Any] | None, may_be_partial: bool, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or not all(map(is_plain_tensor, args)):
        return _UNKNOWN
    query, key, cos, sin = args if arrange is None else arrange(*args)
    if not (may_be_partial or query.shape[-1] == key.shape[-1] == cos.shape[-1]):
        return _NARROW
    return argument_problem(query, cos, sin) or argument_problem(key, cos, sin) or rope_pair(query, key, cos, sin)


def _from_half_tables(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """As in gpt-oss."""
    return query, key, torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)


def _from_interleaved(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """As in DeepSeek-V3, whose pairs are neighbours on the way in, and halves on the way out."""
    query, key = (x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in (query, key))
    return _from_half_tables(query, key, cos.chunk(2, -1)[0], sin.chunk(2, -1)[0])


def _single(*args: Any, unsqueeze_dim: int = 1, **kwargs: Any) -> Any:
    """As in Gemma 4. `unsqueeze_dim` is that of the heads."""
    if kwargs or len(args) != 3 or unsqueeze_dim not in (1, 2) or not all(map(is_plain_tensor, args)):
        return _UNKNOWN
    x, cos, sin = args[0].transpose(1, unsqueeze_dim), args[1], args[2]
    if x.shape[-1] != cos.shape[-1]:
        return _NARROW
    return argument_problem(x, cos, sin) or rope(x, cos, sin).transpose(1, unsqueeze_dim)


def find_form(stock: Callable[..., Any]) -> Form | None:
    """The one that agrees with a family's own function. Call it while `probing`."""
    if isinstance(stock, nn.Module):  # transformers' wrapper, which may hold a hub kernel for GPUs only
        stock = stand_in(stock)
    query, key = random_tensor(2, 4, 3, 8), random_tensor(2, 2, 3, 8)
    whole, half = ((query, key, *random_tensor(2, 2, 3, width).detach()) for width in (8, 4))
    calls: dict[Form, list[tuple[Any, ...]]] = {
        partial(_pair, None, True): [whole, half],
        partial(_pair, None, False): [whole],
        partial(_pair, _from_half_tables, False): [half],
        partial(_pair, _from_interleaved, False): [whole],
    }
    if form := next((form for form, each in calls.items() if all(_agrees(stock, form, *args) for args in each)), None):
        return form
    agrees = all(_agrees(stock, _single, query.transpose(1, at), *whole[2:], unsqueeze_dim=at) for at in (1, 2))
    return _single if agrees else None


def _agrees(stock: Callable[..., Any], form: Form, *args: Tensor, **kwargs: int) -> bool:
    def run(function: Callable[..., Any]) -> Tensor:
        result = function(*args, **kwargs)
        return torch.cat(result, 1) if isinstance(result, tuple) else result

    with suppress(RuntimeError, TypeError, IndexError):  # a family's function takes only its own form
        return agree(partial(run, stock), partial(run, form), args[:-2])
    return False
