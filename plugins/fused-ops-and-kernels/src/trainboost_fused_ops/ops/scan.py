"""The gated delta rule and Mamba-2's scan, which are one recurrence. Each head has a state S of `[key, value]` width:

    S = e^g S + k u^T        out = S^T q        u = beta v, or under the delta rule beta (v - e^g S^T k)

It runs a chunk at a time. With G the running sum of g in the chunk, L[i, j] = e^(G[i] - G[j]) for i >= j, and w the
last row of L:

    A = Q K^T . L        N = beta (K K^T . L), below the diagonal        R = beta (V - e^G K S)
    U = (1 + N)^-1 R        O = e^G Q S + A U        S' = e^G[last] S + K^T (w U)

Without the delta rule, U = R = beta V. Backward recomputes the states, then takes the chunks in reverse:

    dR = (1 + N)^-T (A^T dO + w K dS')        dS = e^G[last] dS' + Q^T (e^G dO) - K^T (beta e^G dR)
    dA = dO U^T        dN = -dR U^T
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_fused_ops.operands import Recurrence
from trainboost_fused_ops.ops import recompute
from trainboost_kit.contracts.recurrent import CHUNK, NOTHING, PREVIOUS, Segments
from trainboost_kit.kernels.backends import Kernel, Native, Triton
from trainboost_kit.kernels.op import Gradients, Op
from trainboost_kit.kernels.tensors import cast, widen

_WIDEST_TRITON_KEY = 256


def scan(*inputs: Any) -> tuple[Tensor, Tensor]:
    """From the fields of a `Recurrence`, the output, and the float32 states after the kept tokens."""
    query, key, value, g, beta, initial, segments, _ = recurrence = Recurrence(*inputs)
    fits = query.shape == key.shape and g.shape == beta.shape == value.shape[:2] and value.shape[1] % key.shape[1] == 0
    states = segments.initial, value.shape[1], key.shape[2], value.shape[2]
    fits &= initial.shape == states if initial is not None else not segments.initial
    if not (fits and len(key) == len(value) == len(segments.previous)):
        raise ValueError("The scan's tensors must have a row for each token, and the same heads and widths.")
    packed = [recompute.pack(each) if isinstance(each, Tensor) else each for each in recurrence]
    out, ends = _scan(query, recurrence, packed=packed)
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


def _forward(recurrence: Recurrence) -> tuple[Tensor, Tensor]:
    query, key, value, g, beta, initial, segments, is_delta = recurrence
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


def _backward(recurrence: Recurrence, grad: Tensor, grad_ends: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the recurrence's tensors, in their order."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        leaves = [each.detach().requires_grad_() if isinstance(each, Tensor) else each for each in recurrence]
        out, ends = _forward(Recurrence._make(leaves))
        total = (widen(out) * grad).sum() + (ends * grad_ends).sum()
        found = torch.autograd.grad(
            total, [each for each in leaves if isinstance(each, Tensor)], materialize_grads=True
        )
    return (*found, grad_ends[:0]) if recurrence.initial is None else found


def _check_arguments(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For first-use checks: a document of several chunks, a branch off it, and one token alone."""
    (*tensors, initial, _, is_delta), *grads = args
    previous = np.arange(81) - 1
    previous[[0, 70, 80]] = -1 if initial is None else -2, 40, -1
    segments = Segments(previous, [79], 0 if initial is None else 1)

    def resized(x: Tensor) -> Tensor:
        return x.new_empty_strided((len(segments.ends) if x.ndim == 4 else 81, *x.shape[1:]), x.stride())

    fields = *map(resized, tensors), None if initial is None else initial[:1], segments, is_delta
    return Recurrence._make(fields), *map(resized, grads)


def _prepare_check_inputs(recurrence: Recurrence, *grads: Tensor) -> None:
    recurrence.key.mul_(recurrence.key.shape[2] ** -0.5)
    recurrence.g.abs_().mul_(-0.1)
    recurrence.beta.sigmoid_()


FORWARD = Kernel(
    _forward,
    Triton("trainboost_fused_ops.kernels.scan:forward"),
    Native(native.LIBRARY, native.scan_forward),
    rows=_check_arguments,
    prepare_check_inputs=_prepare_check_inputs,
)
BACKWARD = Kernel(
    _backward,
    Triton("trainboost_fused_ops.kernels.scan:backward"),
    Native(native.LIBRARY, native.scan_backward),
    rows=_check_arguments,
    prepare_check_inputs=_prepare_check_inputs,
)


def _run(kernel: Kernel[..., Any], recurrence: Recurrence, *grads: Tensor) -> Any:
    """The kernels need each token's heads side by side, and the other tensors contiguous and at least float32."""
    query, key, value, *others, segments, is_delta = recurrence
    wide = torch.promote_types(value.dtype, torch.float32)
    vectors = [x if x.stride()[1:] == (x.shape[2], 1) else _contiguous(x) for x in (query, key, value)]
    numbers = [None if each is None else cast(each, wide).contiguous() for each in others]
    function = kernel.reference if key.is_cuda and key.shape[2] > _WIDEST_TRITON_KEY else kernel
    return function(Recurrence._make((*vectors, *numbers, segments, is_delta)), *grads)


def _contiguous(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


@Op
def _scan(query: Tensor, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
    """An op's first argument is a tensor, which gives the device."""
    return _run(FORWARD, recurrence)


@_scan.register_backward
def _(grad: Tensor | None, grad_ends: Tensor | None, packed: list[Any]) -> Gradients:
    recurrence = Recurrence._make(map(recompute.unpack, packed))
    (_, heads, width), ends = recurrence.value.shape, len(recurrence.segments.ends)
    if grad is None:
        grad = torch.zeros_like(recurrence.value)
    if grad_ends is None:
        wide = torch.promote_types(grad.dtype, torch.float32)
        grad_ends = grad.new_zeros(ends, heads, recurrence.key.shape[2], width, dtype=wide)
    return {"recurrence": (*_run(BACKWARD, recurrence, grad.contiguous(), grad_ends.contiguous()), None, None)}
