"""Brings weights to the device a block at a time, through a few buffers that a thread keeps filled.

A buffer is valid only during a callback, so nothing that backward keeps can point into one.
The reader prefetches whatever followed the current request last time, in the same phase of a step. That finds the
order of forward, of recomputation and of backward for any model. A wrong prediction costs only the read.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from trainboost import PatchRecord
from trainboost.allocator import advise_huge_pages
from trainboost_kit.kernels.tensors import is_in_backward
from trainboost_kit.patching.threads import PerThread, in_this_thread
from trainboost_streaming.ops.stored import StoredBytes

BLOCK_BYTES = 16 << 20
BUFFERS = 3


class Request(NamedTuple):
    """Bytes `start` to `stop`, in blocks of `step`."""

    stored: StoredBytes
    start: int
    stop: int
    step: int

    def blocks(self) -> list["Request"]:
        """A request for each block."""
        stored, start, stop, step = self
        return [Request(stored, at, min(at + step, stop), step) for at in range(start, stop, step)]


class _Access(NamedTuple):
    """A request, and the phase of a step in which it is made."""

    request: Request
    is_in_backward: bool
    records_graph: bool


class Buffer:
    """For a GPU, a side stream copies each block from pinned memory to the device."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.data = self._host = new_bytes(size, device).zero_()  # touched, so that the budget sees it at once
        self._stream = None
        if device.type != "cpu":
            self._host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._stream, self._released = torch.Stream(device), torch.Event(device)
            self.release()

    def fill(self, block: Request) -> None:
        host = self._host[: block.stop - block.start]
        block.stored.read_into(block.start, host)
        if self._stream is not None:
            self._stream.wait_event(self._released)
            with self._stream:
                self.data[: len(host)].copy_(host, non_blocking=True)
            self._stream.synchronize()

    def release(self) -> None:
        """Lets the buffer be refilled once the device has finished the work queued so far."""
        if self._stream is not None:
            self._released.record(torch.accelerator.current_stream(self.data.device))


class _Read(NamedTuple):
    block: Request
    buffer: Buffer
    done: Future[None]


class BlockReader:
    _threads = PerThread(0)
    """The number that torch had, inside `adjusting_threads`."""

    def __init__(self, device: torch.device, largest: int, widest_row: int) -> None:
        """A block holds whole rows of a matrix, and needn't hold more than the `largest` weight."""
        self.device = device
        self.block_bytes = -(-max(min(BLOCK_BYTES, largest), widest_row, 1) // 8) * 8
        self.streamed, self.resident = PatchRecord("streamed_weights"), PatchRecord("resident_weights")
        self.make_room: Callable[[int], None] = lambda size: None
        """Called before that many bytes are allocated."""
        self.scratch = new_bytes(2 * self.block_bytes, device).zero_()
        """Where a block is upcast. It belongs to the callback that is running."""
        self._buffers = [Buffer(self.block_bytes, device) for _ in range(BUFFERS)]
        # One thread, so that reads into a buffer end in the order in which they were asked for.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trainboost-prefetch")
        self._lock = threading.Lock()
        self._reads: deque[_Read] = deque()
        self._successors: dict[_Access, _Access | None] = {}
        self._last: _Access | None = None

    def each_block(self, request: Request, use: Callable[[int, Tensor], None]) -> None:
        """Call `use` with each block's offset in the request, and its bytes."""
        own, resident = request.blocks(), request.stored.resident
        with self._lock:
            if resident is not None:
                self.resident.calls += 1
                for block in own:
                    use(block.start - request.start, resident[block.start : block.stop])
                return
            self.streamed.calls += 1
            wanted = [*own, *islice(self._predicted_blocks(self._record_access(request)), BUFFERS)]
            self._cancel_mispredicted(wanted)
            for index, block in enumerate(own):
                self._prefetch(wanted[index : index + BUFFERS])
                read = self._reads[0]
                try:
                    read.done.result()
                    use(block.start - request.start, read.buffer.data[: block.stop - block.start])
                except BaseException:
                    self._cancel_mispredicted([])  # they may have failed too, and a retry must read afresh
                    raise
                finally:
                    read.buffer.release()
                self._reads.popleft()
            self._prefetch(wanted[len(own) :])

    @contextmanager
    def adjusting_threads(self) -> Iterator[None]:
        """Lets `spare_threads` lower the count for all this thread's ops, after each of which OpenMP's threads spin."""
        threads = torch.get_num_threads()
        try:
            with in_this_thread(self, "_threads", threads):
                yield
        finally:
            _set_threads(threads)

    def spare_threads(self, is_read_bound: bool) -> int:
        """How many of torch's threads a product must leave idle, so that the reader has a core if it is the limit."""
        if self._threads and _set_threads(max(1, self._threads - is_read_bound)):
            return 0
        return int(is_read_bound)

    def make_resident(self, stored: StoredBytes) -> None:
        copy = new_bytes(stored.size, self.device)
        if copy.is_cpu:
            stored.read_into(0, copy)
        else:
            with torch.no_grad():
                self.each_block(
                    Request(stored, 0, stored.size, self.block_bytes), lambda at, data: fill(copy, at, data)
                )
        stored.resident = copy

    def _record_access(self, request: Request) -> _Access | None:
        access = None if request.stored.is_routed else _Access(request, is_in_backward(), torch.is_grad_enabled())
        if self._last is not None:
            self._successors[self._last] = access
        self._last = access
        return access

    def _predicted_blocks(self, access: _Access | None) -> Iterator[Request]:
        for _ in range(BUFFERS):
            if access is None or (access := self._successors.get(access)) is None:
                return
            if access.request.stored.resident is None:
                yield from access.request.blocks()

    def _cancel_mispredicted(self, wanted: list[Request]) -> None:
        while [read.block for read in self._reads] != wanted[: len(self._reads)]:
            self._reads.pop().done.cancel()

    def _prefetch(self, wanted: list[Request]) -> None:
        for block in wanted[len(self._reads) :]:
            buffer = next(each for each in self._buffers if all(each is not read.buffer for read in self._reads))
            self._reads.append(_Read(block, buffer, self._thread.submit(buffer.fill, block)))


def _set_threads(count: int) -> bool:
    """For this thread's ops, if torch has OpenMP. With `torch.set_num_threads`, a new thread would keep the count."""
    if setter := _openmp_setter():
        setter(count)
    return bool(setter)


@cache
def _openmp_setter() -> Callable[[int], object] | None:
    return getattr(ctypes.CDLL(None), "omp_set_num_threads", None)


def new_bytes(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it may outlive the caller's mode
        data = torch.empty(size, dtype=torch.uint8, device=device)
    if data.is_cpu and size >= 4 << 20:
        advise_huge_pages(data.data_ptr(), size)
    return data


def fill(target: Tensor, offset: int, part: Tensor) -> None:
    target[offset : offset + len(part)] = part
