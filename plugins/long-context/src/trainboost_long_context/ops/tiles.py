"""Runs a token-wise function, such as an MLP, on one tile of tokens at a time. It saves only its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainboost_kit.kernels.tensors import widen
from trainboost_long_context.ops.forward_state import ForwardState

Function = Callable[..., Tensor]


def in_tiles(function: Function, inputs: Sequence[Tensor], parameters: Sequence[Tensor], tile: int) -> Tensor:
    """Each input has a row for each token, and so has the result. `parameters` are those of `function` that train."""
    state, tiles = ForwardState(inputs[0].device), zip(*(each.split(tile) for each in inputs), strict=True)
    first = _without_graph(function, next(tiles))
    shape = len(inputs[0]), *first.shape[1:]
    out = _Tiles.apply((function, state, tile, parameters), len(inputs), (shape, first.dtype), *inputs, *parameters)
    # The other tiles run after `apply`: a recomputation stops once the last tensor is saved, and so skips them.
    parts = out.detach().split(tile)
    parts[0].copy_(first)
    for part, each in zip(parts[1:], tiles, strict=True):
        part.copy_(_without_graph(function, each))
    return out


def _leaves(tensors: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor]:
    return [each.detach().requires_grad_(need) for each, need in zip(tensors, needs, strict=True)]


def _without_graph(function: Function, inputs: Sequence[Tensor]) -> Tensor:
    """Not under `no_grad`, where a module may take another path, and draw its dropout differently."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):
        return function(*_leaves(inputs, [each.requires_grad for each in inputs])).detach()


class _Tiles(torch.autograd.Function):
    """The parameters' gradients arrive once, summed, as DDP and FSDP expect."""

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], count: int, output: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        """The first `count` tensors are the inputs. It only allocates the output, which `in_tiles` fills."""
        ctx.options, (shape, dtype) = options, output
        ctx.save_for_backward(*tensors[:count])
        return tensors[0].new_empty(shape, dtype=dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (function, state, tile, parameters), inputs = ctx.options, ctx.saved_tensors
        needs = ctx.needs_input_grad[3 : 3 + len(inputs)]
        grads = [torch.empty_like(each) if need else None for each, need in zip(inputs, needs, strict=True)]
        wanted, sums = [each for each in grads if each is not None], dict[int, Tensor]()
        with state.restore():
            for start in range(0, len(grad), tile):
                rows = slice(start, start + tile)
                leaves = _leaves([each[rows] for each in inputs], needs)
                out, sources = function(*leaves), [*(each for each in leaves if each.requires_grad), *parameters]
                with torch.autocast(grad.device.type, enabled=False):
                    found = (
                        torch.autograd.grad(out, sources, grad[rows], allow_unused=True) if out.requires_grad else ()
                    )
                for whole, part in zip(wanted, found, strict=False):
                    whole[rows] = 0 if part is None else part
                for index, part in enumerate(found[len(wanted) :]):
                    if part is not None:
                        sums[index] = sums[index].add_(part) if index in sums else widen(part).contiguous()
                del out, found
        return None, None, None, *grads, *map(sums.get, range(len(parameters)))
