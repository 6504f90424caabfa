"""Decides, for each flat call of one backbone, whether to replay it, capture it, or run it eagerly and say why."""

import threading
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_cuda_graphs.buckets import BucketChooser
from trainboost_cuda_graphs.graph import Graph
from trainboost_cuda_graphs.obstacles import call_obstacle, model_obstacle
from trainboost_cuda_graphs.pace import Pace
from trainboost_cuda_graphs.pool import CaptureFailed, GraphPool, NoRoom, as_capture_failure
from trainboost_kit.contracts.graphs import POOL_SHARE, FlatCall, Sizes
from trainboost_kit.patching.patches import LeaveStock
from trainboost_kit.patching.state import ModuleState

_FIRST_CALLS = 2  # they compile the kernels, and show the sizes to expect
_MOST_MODES = 8
_OPTIMIZER_COPIES = 3  # Adam's two moments, and its step's temporary
_SETTINGS = {bool, int, float, str}


@dataclass(frozen=True)
class Limits:
    is_forced: bool
    graphs: int
    memory: int | None


@dataclass
class _Mode:
    """The graphs for one state of the model and one set of options, such as training, or a reference pass."""

    addresses: list[int]
    chooser: BucketChooser
    pace: Pace = field(default_factory=Pace)
    graphs: dict[Sizes, Graph] = field(default_factory=dict)
    too_large: float = float("inf")
    """The fewest tokens that there was no room for."""
    problem: str | None = None


class _Untimed(LeaveStock):
    """The call must run eagerly, to show whether the host is the limit."""

    def __init__(self, pace: Pace) -> None:
        super().__init__("the first calls show the sizes, and whether the host is the limit")
        self.pace = pace


class LayerGraphs:
    """A `Graphs`. A copy or a pickle starts with none."""

    def __init__(self, backbone: nn.Module, record: PatchRecord, limits: Limits) -> None:
        self._backbone, self.record, self._limits = backbone, record, limits
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._modes: dict[Hashable, _Mode] = {}
        self._pools: WeakValueDictionary[Hashable, GraphPool] = WeakValueDictionary()
        self._captures_left = _MOST_MODES * limits.graphs
        self._longest = {False: 0, True: 0}
        """The most tokens in a call so far, without a gradient and with one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerGraphs, (self._backbone, self.record, self._limits)

    def release(self) -> None:
        """Free the graphs and their memory."""
        with self._lock:
            self._modes.clear()
            self._captures_left = _MOST_MODES * self._limits.graphs

    def __call__(self, call: FlatCall, state: ModuleState) -> Any:
        pace = None
        try:
            if reason := state.derive(model_obstacle):
                self.release()
                raise LeaveStock(reason)
            weights = state.weights()
            device = next(each.device for each in weights if each.is_cuda)
            if reason := call_obstacle(device):
                raise LeaveStock(reason)
            with self._lock:
                self._make_way(call.sizes.tokens, device)
                graph = self._graph_for(call, self._mode(call, state, weights), device)
        except LeaveStock as reason:
            self.record.count(str(reason))
            pace = reason.pace if isinstance(reason, _Untimed) else None
        else:
            self.record.count()
            return graph(call)
        try:
            return call.run() if pace is None else pace.time(call.run, call.sizes.tokens, device)
        except torch.OutOfMemoryError:
            if not self._pools:
                raise
        self.release()  # the job may fit without the graphs
        self._captures_left = 0
        return call.run()

    def _make_way(self, tokens: int, device: torch.device) -> None:
        """Free the graphs if the longest batch so far may need their memory, since its backward can't be retried."""
        longest = self._longest[torch.is_grad_enabled()]
        self._longest[torch.is_grad_enabled()] = max(longest, tokens)
        if tokens > longest > 0 and self._pools:
            working = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
            if self._held() + working * (tokens / longest - 1) > _spare(device):
                self._drop_graphs()

    def _drop_graphs(self) -> None:
        for mode in self._modes.values():
            mode.graphs.clear()

    def _mode(self, call: FlatCall, state: ModuleState, weights: list[Tensor]) -> _Mode:
        settings = [each for each in vars(self._backbone.config).values() if type(each) in _SETTINGS]
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        numerics = autocast, torch.backends.cuda.matmul.fp32_precision, torch.are_deterministic_algorithms_enabled()
        inputs = None if call.embeddings is None else (call.embeddings.dtype, call.embeddings.requires_grad)
        key = state, call.options(), torch.is_grad_enabled(), inputs, *numerics, *settings
        addresses, mode = list(map(Tensor.data_ptr, weights)), self._modes.pop(key, None)
        if mode is None or mode.addresses != addresses:
            mode = _Mode(addresses, BucketChooser(self._limits.graphs))
        self._modes[key] = mode  # last, as the most recently used
        if len(self._modes) > _MOST_MODES:
            del self._modes[next(iter(self._modes))]
        return mode

    def _graph_for(self, call: FlatCall, mode: _Mode, device: torch.device) -> Graph:
        """A trusted graph. Otherwise this raises `LeaveStock`, perhaps after a capture."""
        self._threads.add(threading.current_thread())
        if mode.problem:
            raise LeaveStock(mode.problem)
        bucket = mode.chooser.choose(call.sizes, mode.graphs)
        if bucket is None:
            raise LeaveStock("its size is far from those that were captured")
        if bucket in mode.graphs and mode.graphs[bucket].is_trusted:
            return mode.graphs[bucket]
        self._check_worth(call, mode, bucket)
        held = self._held()
        try:
            # Buffers that were made in inference mode couldn't be filled outside it.
            has_grad = torch.is_grad_enabled()
            with as_capture_failure(), torch.inference_mode(False), torch.set_grad_enabled(has_grad):
                if bucket in mode.graphs:
                    mode.graphs[bucket].check(call)
                    return mode.graphs[bucket]
                self._captures_left -= 1
                # A pass without a gradient has another pool, since it may run between a forward and its backward.
                pool = self._pools.get((device, has_grad)) or GraphPool(device)
                self._pools[device, has_grad], pool.owner = pool, None
                mode.graphs[bucket] = Graph(pool, bucket, call, self._backbone, self._room(device))
        except NoRoom:
            mode.too_large = bucket.tokens
            mode.graphs.pop(bucket, None)
            if self._held() > held:  # a pool never shrinks, and the failed capture may have filled the GPU
                self._drop_graphs()
            raise
        except CaptureFailed as failure:
            mode.problem = str(failure)
            mode.graphs.clear()  # the others may have passed by luck
            warnings.warn(f"trainboost runs calls like this one without CUDA graphs, because {failure}.", stacklevel=1)
            raise
        raise LeaveStock("its graph was captured, to be checked on the next batch")

    def _check_worth(self, call: FlatCall, mode: _Mode, bucket: Sizes) -> None:
        is_host_bound = self._limits.is_forced or mode.pace.is_host_bound(call.sizes.tokens)
        if is_host_bound is None or mode.chooser.calls <= _FIRST_CALLS:
            raise _Untimed(mode.pace)
        if not is_host_bound:
            raise LeaveStock("the GPU is the limit, not the host")
        if bucket.tokens >= mode.too_large:
            raise NoRoom
        if bucket not in mode.graphs and not self._captures_left:
            raise LeaveStock("the model changes too often, or ran out of memory, so no more is captured")
        self._threads = set(filter(threading.Thread.is_alive, self._threads))
        if len(self._threads) > 1:
            raise LeaveStock("a capture would disturb another thread that uses the model")

    def _room(self, device: torch.device) -> int:
        """The pools may hold half of what is spare, beside an optimizer's state, which may not exist yet."""
        trained = sum(each.nbytes for each in self._backbone.parameters() if each.requires_grad)
        spare, total = _spare(device) - _OPTIMIZER_COPIES * trained, torch.cuda.mem_get_info(device)[1]
        return min(spare // 2, int(POOL_SHARE * total), self._limits.memory or total) - self._held()

    def _held(self) -> int:
        return sum(pool.size for pool in self._pools.values())


def _spare(device: torch.device) -> int:
    """The bytes that the job's peak leaves."""
    free = torch.cuda.mem_get_info(device)[0]
    return free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
