"""The recurrent ops beside their plain recurrences, a token at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainboost_fused_ops.ops.convolution import causal_convolution
from trainboost_fused_ops.ops.gated_norm import gated_norm
from trainboost_fused_ops.ops.scan import scan
from trainboost_kit.contracts.recurrent import Segments
from trainboost_kit.kernels.tensors import widen
from trainboost_kit.testing.cases import Case, Maker


def branching(tokens: int) -> Segments:
    """A document from an initial state, two nested branches off it, and one that begins anew."""
    previous = np.arange(tokens) - 1
    previous[[0, tokens // 2, tokens // 2 + 2, tokens - 2]] = -2, tokens // 3, tokens // 2, -1
    return Segments(previous, [tokens // 2 - 1, tokens - 1], initial=1)


def _recur(step: Callable[[int, Tensor], tuple[Tensor, Tensor]], initial: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    segments, outs, states = branching(tokens), [], {-1: torch.zeros_like(initial[0]), -2: initial[0]}
    for token, before in enumerate(segments.previous.tolist()):
        out, states[token] = step(token, states[before])
        outs.append(out)
    return torch.stack(outs), torch.stack([states[token] for token in segments.kept.tolist()])


def plain_scan(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial: Tensor, is_delta: bool
) -> tuple[Tensor, Tensor]:
    q, k = (widen(each).repeat_interleave(value.shape[1] // key.shape[1], 1).unbind() for each in (query, key))
    v, decay, betas = widen(value).unbind(), g.exp().unbind(), beta.unbind()

    def step(t: int, state: Tensor) -> tuple[Tensor, Tensor]:
        state = decay[t][:, None, None] * state
        update = v[t] - (k[t][..., None] * state).sum(1) if is_delta else v[t]
        state = state + k[t][..., None] * (betas[t][:, None] * update)[:, None]
        return (q[t][..., None] * state).sum(1).to(value.dtype), state

    return _recur(step, initial, len(value))


def scan_case(name: str, is_delta: bool, model_shape: tuple[int, ...], most_decay: float = 1.0) -> Case:
    """A shape is tokens, heads, key heads, and the widths of a key and a value. `g` lies in `[-most_decay, 0]`."""

    def inputs(make: Maker, tokens: int, heads: int, key_heads: int, width: int, values: int) -> tuple[Any, ...]:
        query, key = (make(tokens, key_heads, width, scale=width**-0.5) for _ in range(2))
        g, beta = torch.rand(2, tokens, heads, device=make.device)
        numbers = (each.requires_grad_() for each in (-most_decay * g**8, beta.clone()))
        return query, key, make(tokens, heads, values), *numbers, make(1, heads, width, values, dtype=torch.float32)

    def op(*args: Any) -> tuple[Tensor, Tensor]:
        return scan(*args, branching(len(args[0])), is_delta)

    return Case(
        name, op, partial(plain_scan, is_delta=is_delta), inputs, [(9, 1, 1, 3, 5), (71, 2, 1, 40, 18)], model_shape
    )


def _convolution_case(name: str, has_silu: bool) -> Case:
    def inputs(make: Maker, tokens: int, channels: int, width: int) -> tuple[Tensor, ...]:
        return (
            make(tokens, channels),
            make(channels, width),
            make(channels, grad=has_silu),
            make(1, width - 1, channels),
        )

    def eager(x: Tensor, weight: Tensor, bias: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
        rows = x.unbind()

        def step(t: int, state: Tensor) -> tuple[Tensor, Tensor]:
            window = torch.cat((state, rows[t][None]))
            out = (window * weight.t()).sum(0) + bias
            return functional.silu(out) if has_silu else out, window[1:]

        return _recur(step, initial, len(x))

    def op(*args: Any) -> tuple[Tensor, Tensor]:
        return causal_convolution(*args, branching(len(args[0])), has_silu)  # type: ignore[call-arg]

    return Case(name, op, eager, inputs, [(9, 5, 2), (21, 530, 4)], (512, 8192, 4))


def _gated_norm_case(name: str, gates_first: bool, model_shape: tuple[int, int]) -> Case:
    def eager(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        silu = functional.silu(widen(gate))
        groups = (widen(x) * silu if gates_first else widen(x)).unflatten(-1, (2, -1))
        normed = weight * (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + 1e-6)).flatten(-2).to(x.dtype)
        return normed if gates_first else (normed * silu).to(x.dtype)

    return Case(
        name,
        lambda x, gate, weight: gated_norm(x, gate, weight, len(weight) // 2, 1e-6, gates_first),
        eager,
        lambda make, rows, width: (make(rows, width), make(rows, width, scale=2), make(width)),
        [(1, 14), (37, 130), (5, 2102)],
        model_shape,
    )


# The recurrences keep every token's state, so their rows are short.
CASES = [
    scan_case("recurrent_delta_rule", True, (256, 32, 16, 128, 128)),
    scan_case("recurrent_mamba_scan", False, (256, 64, 1, 128, 64)),
    _convolution_case("recurrent_convolution", has_silu=True),
    _convolution_case("recurrent_plain_convolution", has_silu=False),
    _gated_norm_case("recurrent_norm_after_gate", True, (4096, 4096)),
    _gated_norm_case("recurrent_norm_before_gate", False, (4096 * 16, 256)),
]
