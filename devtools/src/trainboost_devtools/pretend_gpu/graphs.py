"""Stands in for `torch.cuda.CUDAGraph`. `torch.cuda.graph` and `make_graphed_callables` are torch's own, on top of it.

graphs.h records ATen's ops. The kernels that Python stands in for are kept here, each with its place among those.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainboost_devtools.pretend_gpu import counts
from trainboost_devtools.pretend_gpu.installing import State
from trainboost_devtools.pretend_gpu.timing import off_host_time

_POOLS = itertools.count(1)


class CUDAGraph:
    _capturing: list[tuple[int, Callable[[], object]]]
    """The kernels of the graph that is being captured."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._id, self._is_complete = 0, False
        self._kernels: list[tuple[int, Callable[[], object]]] = []
        self._drop = State.library.pretend_drop_graph

    def capture_begin(
        self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global", **debugging: Any
    ) -> None:
        if self._id:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode: {capture_error_mode}")
        self._pool = pool or graph_pool_handle()
        self._id = torch.ops.pretend.begin_capture(self._pool[1], capture_error_mode)
        CUDAGraph._capturing, State.has_capture = self._kernels, True

    def capture_end(self) -> None:
        CUDAGraph._capturing, State.has_capture = [], False
        torch.ops.pretend.end_capture()
        self._is_complete = True

    def replay(self) -> None:
        self._check_is_complete("replay")
        for each in counts.OPEN:
            each.replays += 1
        with off_host_time(), torch._C._DisableTorchDispatch(), torch.inference_mode():
            done, nodes = 0, torch.ops.pretend.launch_graph(self._id)
            for place, kernel in self._kernels:
                torch.ops.pretend.run_nodes(self._id, done, place)
                kernel()
                done = place
            torch.ops.pretend.run_nodes(self._id, done, nodes)

    def pool(self) -> tuple[int, int]:
        self._check_is_complete("pool")
        return self._pool

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A replay draws from whichever generator the op was given."""

    def reset(self) -> None:
        if self._id:
            self._drop(self._id)
        self._id, self._is_complete, self._kernels = 0, False, []

    __del__ = reset

    def _check_is_complete(self, method: str) -> None:
        if not self._is_complete:
            raise RuntimeError(f"Called CUDAGraph::{method} without a preceding successful capture.")


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_POOLS)


def is_capturing() -> bool:
    return bool(State.library.pretend_is_capturing())


def refuse_in_capture(what: str) -> None:
    if is_capturing():
        torch.ops.pretend.refuse(what)


def record(name: str, kernel: Callable[..., object] | None, *args: Any) -> None:
    """Add a call to the capture, on CPU tensors at the addresses that its tensors have now. None computes nothing."""
    frozen = tree_map_only(Tensor, lambda tensor: torch.ops.pretend.frozen(tensor.detach(), name), args)
    place = torch.ops.pretend.add_kernel()
    if kernel:
        CUDAGraph._capturing.append((place, partial(kernel, *frozen)))


def install() -> None:
    for module in (torch.cuda, torch.cuda.graphs):
        vars(module).update(
            CUDAGraph=CUDAGraph, graph_pool_handle=graph_pool_handle, is_current_stream_capturing=is_capturing
        )
    vars(torch._C).update(_host_emptyCache=lambda: None)
