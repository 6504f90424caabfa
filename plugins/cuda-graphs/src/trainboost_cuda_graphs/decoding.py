"""Replays the decode step of a rollout.

A graph lasts as long as the cache keeps its addresses, and never beyond its rollout. So training gets all the memory
back, and may change the weights in any way.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trainboost import PatchRecord
from trainboost_cuda_graphs.layers import Limits
from trainboost_cuda_graphs.obstacles import call_obstacle, model_obstacle
from trainboost_cuda_graphs.pace import Pace
from trainboost_cuda_graphs.pool import CaptureFailed, GraphPool, NoRoom
from trainboost_cuda_graphs.trust import compare
from trainboost_kit.compat.torch import tree_map_only
from trainboost_kit.contracts.decoding import StepRunner
from trainboost_kit.contracts.graphs import POOL_SHARE
from trainboost_kit.patching.patches import LeaveStock
from trainboost_kit.patching.state import ModuleState, current_state
from trainboost_kit.patching.threads import lock_of

_FIRST_STEPS = 2  # a rollout that ends by then isn't worth a capture
_FEW_ROWS = 16  # one tile of a matrix product, so fewer would be no faster


class DecodeGraphs:
    """Starts each rollout of one model, and keeps what the earlier ones have shown."""

    def __init__(self, model: PreTrainedModel, record: PatchRecord, limits: Limits) -> None:
        self.model, self.record, self.limits = model, record, limits
        self.lock, self.pace = threading.RLock(), Pace()
        self.threads: set[threading.Thread] = set()
        self.problems: WeakKeyDictionary[ModuleState, str] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return DecodeGraphs, (self.model, self.record, self.limits)

    def __call__(self, obstacle: str | None) -> StepRunner:
        with self.lock:  # waits for another thread's capture, during which CUDA lets nobody sample
            self.threads = {threading.current_thread(), *filter(threading.Thread.is_alive, self.threads)}
        return _Rollout(self, obstacle)


class _Rollout(StepRunner):
    def __init__(self, graphs: DecodeGraphs, obstacle: str | None) -> None:
        self._graphs, self._problem = graphs, obstacle
        self._device, self._steps = next(graphs.model.parameters()).device, 0
        self._graph: _StepGraph | None = None

    def begin(self) -> int:
        state = current_state(self._graphs.model)
        self._problem = self._problem or state.derive(model_obstacle) or self._graphs.problems.get(state)
        self._problem = self._problem or call_obstacle(self._device)
        if self._problem:
            return 0
        free, total = torch.cuda.mem_get_info(self._device)
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return min(int(POOL_SHARE * (free + cached)), self._graphs.limits.memory or total)

    def should_drop(self, rows: int, unfinished: int) -> bool:
        """Each drop costs a capture, so finished rows run on until they are half of the batch."""
        return self._graph is None or (rows > _FEW_ROWS and 2 * unfinished <= rows)

    def run(self, step: Callable[[], Any], rows: Tensor) -> Any:
        self._steps += 1
        if self._problem is None:
            try:
                return self._replay_or_capture(step, rows)
            except LeaveStock as reason:
                self._problem, self._graph = str(reason), None
        self._graphs.record.count(self._problem)
        return step()

    def _replay_or_capture(self, step: Callable[[], Any], rows: Tensor) -> Any:
        graphs = self._graphs
        if self._graph is not None and self._graph.rows is rows and self._graph.is_trusted:
            output = self._graph.replay()
            graphs.record.count()
            return output
        is_host_bound = graphs.limits.is_forced or graphs.pace.is_host_bound(len(rows))
        if is_host_bound is None:
            return graphs.pace.time(step, len(rows), self._device)
        if not is_host_bound:  # it may be, once rows have finished
            self._graph = None
            graphs.record.count("the GPU is the limit, not the host")
            return step()
        if self._steps <= _FIRST_STEPS:
            return step()
        state = current_state(graphs.model)
        try:
            if self._graph is not None and self._graph.rows is rows:
                return self._graph.check(step)
            self._graph = None
            with lock_of(graphs.model.base_model).exclusive(), graphs.lock:
                if reason := state.derive(model_obstacle):
                    raise LeaveStock(reason)
                if len(graphs.threads) > 1:
                    raise LeaveStock("a capture would disturb another thread that uses the model")
                self._graph = _StepGraph(step, rows, state)
        except NoRoom:
            raise
        except CaptureFailed as failure:
            graphs.problems[state] = str(failure)
            warnings.warn(f"trainboost decodes without CUDA graphs, because {failure}.", stacklevel=1)
            raise
        return step()


class _StepGraph:
    is_trusted = False

    def __init__(self, step: Callable[[], Any], rows: Tensor, state: ModuleState) -> None:
        self.rows, self._state, self._addresses = rows, state, _addresses(state)
        self._weights = [(each, each.data) for each in state.weights()]  # a replay must never read freed memory
        self._pool = GraphPool(rows.device)
        self._pool.warm_up(step)
        torch.cuda.empty_cache()  # or the pools of earlier graphs would pile up
        self._graph, self._output = self._pool.capture(step)

    def replay(self) -> Any:
        self._graph.replay()
        # Checked while the GPU is busy. The eager step that follows a failure overwrites what this one has cached.
        if not self._state.is_current() or _addresses(self._state) != self._addresses:
            raise LeaveStock("the model changed during the rollout")
        return tree_map_only(Tensor, Tensor.clone, self._output)  # a hook on the head may keep it

    def check(self, step: Callable[[], Any]) -> Any:
        """On the step after the captured one, whose tokens and lengths differ. Gives the eager output."""
        with torch.random.fork_rng([self._pool.device]):
            replayed = self.replay()
        eager = step()
        compare([replayed[0]], [eager[0]])
        self.is_trusted = True
        return eager


def _addresses(state: ModuleState) -> list[int]:
    return list(map(Tensor.data_ptr, state.weights()))
