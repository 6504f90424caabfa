"""The gated delta rule and Mamba-2's scan, which are one recurrence. Each head has a state S of `[key, value]` width:

    S = e^g S + k u^T        out = S^T q        u = beta v, or under the delta rule beta (v - e^g S^T k)

It runs a chunk at a time. With G the running sum of g in the chunk, L[i, j] = e^(G[i] - G[j]) for i >= j, and w the
last row of L:

    A = Q K^T . L        N = beta (K K^T . L), below the diagonal        R = beta (V - e^G K S)
    U = (1 + N)^-1 R        O = e^G Q S + A U        S' = e^G[last] S + K^T (w U)

Without the delta rule, U = R = beta V. Backward works the states out again, then takes the chunks in reverse:

    dR = (1 + N)^-T (A^T dO + w K dS')        dS = e^G[last] dS' + Q^T (e^G dO) - K^T (beta e^G dR)
    dA = dO U^T        dN = -dR U^T
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainboost_fused_ops import native
from trainboost_fused_ops.ops import recompute
from trainboost_kit.contracts.recurrent import CHUNK, NOTHING, PREVIOUS, Segments
from trainboost_kit.kernels.backends import Kernel
from trainboost_kit.kernels.ops import cast, widen, without_autocast

_WIDEST_TRITON_KEY = 256


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    segments: Segments,
    is_delta: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the float32 states after the kept tokens.

    Args:
        query: `[tokens, key heads, width]`, like `key`. Several heads may share each.
        value: `[tokens, heads, width]`. `g` and `beta` have a number for each of its vectors.
        initial: `[segments.initial, heads, key width, value width]`. One that needs a gradient must start one document.
    """
    fits = query.shape == key.shape and g.shape == beta.shape == value.shape[:2] and value.shape[1] % key.shape[1] == 0
    states = segments.initial, value.shape[1], key.shape[2], value.shape[2]
    fits &= initial.shape == states if initial is not None else not segments.initial
    if not (fits and len(key) == len(value) == len(segments.previous)):
        raise ValueError("The scan's tensors must have a row for each token, and the same heads and widths.")
    out, ends = _apply(query, key, value, g, beta, initial, segments, is_delta)
    return out, ends[: len(segments.kept)]


def _chunk(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, is_delta: bool) -> tuple[Any, ...]:
    """Heads come first, and `g` and `beta` are columns."""
    # Each sum is taken by itself, since a difference of running sums would cancel after a strong decay.
    decay, growth = g.expand(-1, -1, g.shape[1]).tril(-1).cumsum(1).exp().tril(), g.cumsum(1).exp()
    u = beta * v
    if is_delta:
        system = beta * (k @ k.mT) * decay
        u = torch.linalg.solve_triangular(system, u - beta * growth * (k @ state), upper=False, unitriangular=True)
    out = growth * (q @ state) + (q @ k.mT * decay) @ u
    return out, growth[:, -1:] * state + k.mT @ (decay[:, -1:].mT * u)


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    query, key, value, g, beta, initial, segments, is_delta = args
    query, key = (each.repeat_interleave(value.shape[1] // key.shape[1], 1) for each in (query, key))
    runs = segments.runs(CHUNK)
    parts = [widen(each).transpose(0, 1).split(runs[:, 1].tolist(), 1) for each in (query, key, value)]
    parts += [each.t()[..., None].split(runs[:, 1].tolist(), 1) for each in (g, beta)]
    state = zero = g.new_zeros(value.shape[1], key.shape[2], value.shape[2])
    slots, outs = {NOTHING: zero, **dict(enumerate(() if initial is None else initial))}, []
    for (source, target), *inputs in zip(runs[:, 2:].tolist(), *parts, strict=True):
        out, state = _chunk(*inputs, state if source == PREVIOUS else slots[source], is_delta)  # type: ignore[call-arg]
        slots |= {} if target == NOTHING else {target: state}
        outs.append(out)
    ends = torch.stack([zero, *(slots[segments.initial + index] for index in range(len(segments.ends)))])[1:]
    return torch.cat(outs, 1).transpose(0, 1).to(value.dtype).contiguous(), ends


def _backward(grad: Tensor, grad_ends: Tensor, *args: Any) -> tuple[Tensor, ...]:
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        leaves = [None if each is None else each.detach().requires_grad_() for each in args[:6]]
        out, ends = _forward(*leaves, *args[6:])
        total = (widen(out) * grad).sum() + (ends * grad_ends).sum()
        found = torch.autograd.grad(total, [each for each in leaves if each is not None], materialize_grads=True)
    return found if len(found) == 6 else (*found, grad_ends[:0])


def _trial(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For first-use checks: a document of several chunks, a branch off it, and one token alone."""
    *tensors, initial, _, is_delta = args
    previous = np.arange(81) - 1
    previous[[0, 70, 80]] = -1 if initial is None else -2, 40, -1
    segments = Segments(previous, [79], 0 if initial is None else 1)
    rows = [len(segments.ends) if each.ndim == 4 else 81 for each in tensors]
    tensors = [
        each.new_empty_strided((n, *each.shape[1:]), each.stride()) for n, each in zip(rows, tensors, strict=True)
    ]
    return *tensors, None if initial is None else initial[:1], segments, is_delta


def _prepare_check_inputs(*args: Any) -> None:
    _, key, _, g, beta = args[-8:-3]
    key.mul_(key.shape[2] ** -0.5), g.abs_().mul_(-0.1), beta.sigmoid_()


# Each token's heads lie side by side, and the other tensors are contiguous and at least float32.
FORWARD: Kernel[..., tuple[Tensor, Tensor]] = Kernel(
    _forward,
    rows=_trial,
    triton="trainboost_fused_ops.kernels.scan:forward",
    native=(native.LIBRARY, native.scan_forward),
    prepare_check_inputs=_prepare_check_inputs,
)
BACKWARD: Kernel[..., tuple[Tensor, ...]] = Kernel(
    _backward,
    rows=_trial,
    triton="trainboost_fused_ops.kernels.scan:backward",
    native=(native.LIBRARY, native.scan_backward),
    prepare_check_inputs=_prepare_check_inputs,
)


def _arranged(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> list[Any]:
    vectors = [x if x.stride()[1:] == (x.shape[2], 1) else _contiguous(x) for x in (query, key, value)]
    wide = torch.promote_types(value.dtype, torch.float32)
    return [*vectors, *(None if each is None else cast(each, wide).contiguous() for each in others)]


def _contiguous(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _run(kernel: Kernel[..., Any], key: Tensor, *args: Any) -> Any:
    return (kernel.reference if key.is_cuda and key.shape[2] > _WIDEST_TRITON_KEY else kernel)(*args)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        ctx.options = args[6:]
        recompute.save_all(ctx, *args[:6])
        return _run(FORWARD, args[1], *_arranged(*args[:6]), *args[6:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_ends: Tensor) -> tuple[Tensor | None, ...]:
        inputs = _arranged(*recompute.restore_all(ctx))
        found = without_autocast(_run_backward)(grad.contiguous(), grad_ends.contiguous(), *inputs, *ctx.options)
        return *(each if need else None for each, need in zip(found, ctx.needs_input_grad, strict=False)), None, None


def _run_backward(*args: Any) -> Any:
    return _run(BACKWARD, args[3], *args)


_apply = without_autocast(_Scan.apply)
