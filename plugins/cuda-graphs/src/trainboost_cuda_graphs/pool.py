"""Captures CUDA graphs that share their memory, and turns any failure into a reason to run eagerly."""

import gc
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainboost_kit.compat.graphs import stop_allocating_to_pool
from trainboost_kit.patching.patches import LeaveStock

T = TypeVar("T")

_CAPTURING = threading.RLock()  # torch allows one capture at a time
_SPARE_STREAMS: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class CaptureFailed(LeaveStock):
    """A graph can't be captured or trusted, for the reason given."""


class NoRoom(CaptureFailed):
    """A smaller graph may still fit."""

    def __init__(self) -> None:
        super().__init__("there is no room for its graph's memory")


class GraphPool:
    """Any replay may overwrite what another graph of the pool has left, so hold `lock`, and copy results at once."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.size = 0
        """The bytes that it holds."""
        self.largest_graph = 0
        """About how many bytes that one needs. Smaller ones reuse them."""
        self.owner: object = None
        """Stands for the forward pass whose activations are in it."""
        self._handle = torch.cuda.graph_pool_handle()
        self._buffers: dict[tuple[tuple[int, ...], torch.dtype], Tensor] = {}
        # When a graph dies, torch frees its stream's cuBLAS workspace, which the stream's other graphs still use.
        # So a pool has a stream to itself, and its graphs die together.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._spare_streams = _SPARE_STREAMS[device]
        with _CAPTURING:
            self._stream = self._spare_streams.pop() if self._spare_streams else torch.cuda.Stream(device)

    def __del__(self) -> None:
        for graph in self._graphs:
            graph.reset()
        self._spare_streams.append(self._stream)

    def buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """One tensor of this shape for all the graphs. Ask for it before a capture."""
        if (shape, dtype) not in self._buffers:
            self._buffers[shape, dtype] = torch.empty(shape, dtype=dtype, device=self.device)
            self.size += self._buffers[shape, dtype].nbytes
        return self._buffers[shape, dtype]

    def warm_up(self, function: Callable[[], T]) -> T:
        """Run it eagerly, so that nothing compiles or makes a workspace during its capture. The random state stays."""
        with self._on_stream(), torch.random.fork_rng([self.device]):
            return function()

    def refuse_waits(self, function: Callable[[], object]) -> None:
        """Run it eagerly after a warm-up. torch recovers badly from a rejected capture, and a wait is the usual cause.

        The debug mode is the whole process's, so it only warns, and other threads' waits don't count.
        """
        waits, mode, thread = [], torch.cuda.get_sync_debug_mode(), threading.get_ident()

        def note(message: object, *args: object, **kwargs: object) -> None:
            waits.append("called a synchronizing" in str(message) and threading.get_ident() == thread)

        with _CAPTURING, warnings.catch_warnings(action="always"):
            warnings.showwarning = note
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self.warm_up(function)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any(waits):
            raise CaptureFailed("a layer waits for the GPU")

    def capture(self, function: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """Unlike `torch.cuda.graph`, it doesn't wait for the device, and it leaves the stream after a failure."""
        with self._on_stream(), _without_collection():
            before = torch.cuda.memory_reserved(self.device)
            try:
                return self._capture(function, self._handle)
            except BaseException:
                # If CUDA has rejected it, torch's allocator and generator may think that it is still under way.
                with suppress(RuntimeError):
                    stop_allocating_to_pool(self.device.index, self._handle)
                with suppress(RuntimeError):
                    self._capture(lambda: torch.zeros(1, device=self.device), None)
                raise
            finally:
                self.size += max(0, torch.cuda.memory_reserved(self.device) - before)

    def _capture(self, function: Callable[[], T], handle: Any) -> tuple[torch.cuda.CUDAGraph, T]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # In the default mode, a data loader's or NCCL's thread would spoil the capture.
        graph.capture_begin(handle, capture_error_mode="thread_local")
        try:
            return graph, function()
        finally:
            graph.capture_end()

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        """With no autocast cache, since a graph must cast the weights anew on each replay."""
        caller, is_cached = torch.cuda.current_stream(self.device), torch.is_autocast_cache_enabled()
        self._stream.wait_stream(caller)
        torch.set_autocast_cache_enabled(False)
        try:
            with _CAPTURING, as_capture_failure(), torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield
        finally:
            torch.set_autocast_cache_enabled(is_cached)
            caller.wait_stream(self._stream)


@contextmanager
def as_capture_failure() -> Iterator[None]:
    try:
        yield
    except LeaveStock as reason:
        raise reason if isinstance(reason, CaptureFailed) else CaptureFailed(str(reason)) from None
    except torch.OutOfMemoryError:
        raise NoRoom from None
    except Exception as error:
        cause = error.__context__ or error  # ending a spoilt capture raises too
        raise CaptureFailed(f"it can't be captured: {str(cause).partition(chr(10))[0]}") from None


@contextmanager
def _without_collection() -> Iterator[None]:
    """Collecting an old graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
