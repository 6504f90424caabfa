"""Hands autograd the gradients of many parameters as a few stacks, one for each shape.

A replay then has a few inputs and not hundreds, and the nodes that part the stacks last from step to step. Each
parameter still gets its gradient from autograd, so hooks, DDP and `autograd.grad` work as usual.
"""

from collections import defaultdict
from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge


class ParameterStacks:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        groups = defaultdict(list)
        for index, each in enumerate(parameters):
            groups[each.shape, each.dtype].append(index)
        self.layouts = [((len(group), *shape), dtype) for (shape, dtype), group in groups.items()]
        self._groups = [*groups.values()]
        self._parameters: Sequence[Tensor] = ()
        self._accumulator: Any = None
        self._handles: list[Tensor] = []

    def group(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """From one tensor for each parameter, the rows of each stack."""
        return [[tensors[index] for index in group] for group in self._groups]

    def handles(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """For each stack, a tensor with no values, whose gradient goes to its parameters."""
        # A parameter gets another accumulator when its model goes to the CPU and back.
        accumulator = get_gradient_edge(parameters[0]).node if parameters else None
        if accumulator is not self._accumulator or not all(map(is_, parameters, self._parameters)):
            self._parameters, self._accumulator = parameters, accumulator
            self._handles = [*map(_handle, self.group(parameters))]
        return self._handles


def _handle(parameters: list[Tensor]) -> Tensor:
    stack = torch.stack(parameters)
    stack.data = stack.new_empty(()).expand_as(stack)
    return stack
