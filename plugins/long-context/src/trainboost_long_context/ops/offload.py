"""Offloads tensors: to a scratch file from a CPU, and to pinned host memory from a GPU."""

import shutil
import tempfile
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from trainboost.errors import TrainboostError
from trainboost_kit.host.memory import format_size, free_memory


class Offloaded(Protocol):
    def prefetch(self) -> None: ...

    def fetch(self) -> Tensor: ...


class ScratchFiles:
    """Its files never have a name, so none outlives the process."""

    backend = "scratch file"

    def __init__(self, folder: str | None) -> None:
        self.folder = folder or tempfile.gettempdir()

    def room(self) -> int:
        return shutil.disk_usage(self.folder).free

    def put(self, tensor: Tensor) -> Offloaded:
        try:
            return _InFile(tensor, self.folder)
        except OSError as error:
            raise TrainboostError(
                f"Can't write {format_size(tensor.nbytes)} of activations to {self.folder}: {error.strerror}. "
                "Free some space, name another folder in TMPDIR or scratch_dir, or raise the activation budget."
            ) from None

    def finish_copies(self) -> None:
        """Nothing to do: `put` returns only once the file is written."""


class _InFile:
    def __init__(self, tensor: Tensor, folder: str) -> None:
        self._shape, self._dtype = tensor.shape, tensor.dtype
        self._file: Any = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)
        self._file.write(_bytes_of(tensor.contiguous()))
        self._file.flush()

    def prefetch(self) -> None:
        """The system reads ahead by itself, and most of the file is still in its cache."""

    def fetch(self) -> Tensor:
        tensor = torch.empty(self._shape, dtype=self._dtype, device="cpu")
        self._file.seek(0)
        if self._file.readinto(_bytes_of(tensor)) != tensor.nbytes:
            raise TrainboostError("A scratch file of activations was cut short. Check the disk, and resume the run.")
        return tensor


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()


class PinnedMemory:
    """Copies run on a stream of their own. Device memory is only allocated and freed on the compute stream."""

    backend = "pinned memory"

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._stream = self._streams.Stream(device)
        self._leaving: list[tuple[Tensor, Any]] = []

    def room(self) -> int:
        return free_memory(torch.device("cpu")) // 2  # torch rounds pinned blocks up to a power of two

    def put(self, tensor: Tensor) -> Offloaded:
        try:
            host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        except RuntimeError as error:
            raise TrainboostError(
                f"The host has no {format_size(tensor.nbytes)} left to pin for activations. "
                "Raise the activation budget, or use fewer or shorter rows."
            ) from error
        self._leaving.append((tensor, self.copy(host, tensor)))
        return _OnHost(host, self)

    def finish_copies(self) -> None:
        """Has the compute stream wait for the copies that `put` began, and frees their sources."""
        while self._leaving:
            self.wait_for(self._leaving.pop()[1])

    def copy(self, target: Tensor, source: Tensor) -> Any:
        """Queues the copy behind the compute stream's work so far, and returns the event that marks its end."""
        self._stream.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(self._stream):
            target.copy_(source, non_blocking=True)
            return self._stream.record_event()

    def wait_for(self, event: Any) -> None:
        self._streams.current_stream(self._device).wait_event(event)

    def bring_back(self, host: Tensor) -> tuple[Tensor, Any]:
        tensor = torch.empty(host.shape, dtype=host.dtype, device=self._device)
        return tensor, self.copy(tensor, host)


class _OnHost:
    def __init__(self, host: Tensor, store: PinnedMemory) -> None:
        self._host, self._store = host, store
        self._arriving: tuple[Tensor, Any] | None = None

    def prefetch(self) -> None:
        self._arriving = self._arriving or self._store.bring_back(self._host)

    def fetch(self) -> Tensor:
        (tensor, event), self._arriving = self._arriving or self._store.bring_back(self._host), None
        self._store.wait_for(event)
        return tensor

    def __del__(self) -> None:
        if self._arriving is not None:  # its memory must not be reused while the copy is under way
            self._store.wait_for(self._arriving[1])


Store = ScratchFiles | PinnedMemory
