"""Replays the decode step of a rollout on a CPU, where a small model's Python would take as long as its products.

A graph lasts as long as the cache keeps its addresses, and never beyond its rollout.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainboost_kit.compat.torch import tree_map_only
from trainboost_kit.contracts.decoding import StepRunner
from trainboost_kit.contracts.graphs import replay_obstacle
from trainboost_kit.kernels.cpu_graph import CpuGraph, ReplayError, can_record
from trainboost_kit.kernels.tensors import is_traced
from trainboost_kit.patching.state import ModuleState, current_state

_RESERVED_BYTES = 64 << 20  # of the cache, so that it seldom moves
_BREAK_EVEN = 4  # steps whose replay saves as much as recording costs
_TRUSTED = WeakSet[ModuleState]()
"""The states of models whose replay has equalled their own code."""


class ReplayedSteps(StepRunner):
    """With `may_change`, the user's code runs between the steps, so each one makes sure that the model is as it was."""

    def __init__(self, model: nn.Module, may_change: bool) -> None:
        # Among ranks, FSDP may free the weights' memory after each call of the model.
        self._model, self._may_change = model, may_change or (dist.is_available() and dist.is_initialized())
        self._is_on = False
        self._rows: Tensor | None = None
        self._graph: CpuGraph | None = None
        self._age, self._wait = _BREAK_EVEN, 0
        """How many steps these rows have lasted, and how many they must last before one is recorded."""

    def begin(self) -> int:
        self._state = state = current_state(self._model)
        is_plain = can_record(state.weights()) and not (is_traced() or torch.is_grad_enabled())
        self._is_on = is_plain and not state.derive(replay_obstacle)
        self._addresses = _addresses(state) if self._is_on else []
        return _RESERVED_BYTES if self._is_on else 0

    def run(self, step: Callable[[], Any], rows: Tensor) -> Any:
        if self._is_on and self._may_change:
            self._is_on = self._state.is_current() and _addresses(self._state) == self._addresses
        if rows is not self._rows:  # while rows finish in quick succession, a graph wouldn't pay for itself
            self._wait = 0 if self._age >= _BREAK_EVEN else _BREAK_EVEN
            self._rows, self._graph, self._age = rows, None, 0
        self._age += 1
        if not self._is_on or self._age <= self._wait:
            return step()
        if self._graph is None:
            self._graph = CpuGraph(step)
            self._is_on = self._graph.problem is None
            return self._output(self._graph)
        self._is_on = False  # unless all goes well
        with suppress(ReplayError):
            self._graph.replay()
            output = self._output(self._graph)
            if self._state not in _TRUSTED:  # on tokens and lengths other than the recorded ones
                if not torch.equal(output[0], (eager := step())[0]):  # the same kernels give the same bits
                    return eager
                _TRUSTED.add(self._state)
            self._is_on = True
            return output
        return step()

    def _output(self, graph: CpuGraph) -> Any:
        """A hook of the user's may keep it."""
        return tree_map_only(Tensor, Tensor.clone, graph.output) if self._may_change else graph.output


def _addresses(state: ModuleState) -> list[int]:
    return list(map(Tensor.data_ptr, state.weights()))
