"""Stands in for `torch.cuda`'s streams and events. torch's generic ones do the work, on the simulated device."""

import ctypes
from typing import Any

import torch

from trainboost_devtools.pretend_gpu.installing import State

_CUDA = 1  # torch's number for this type of device


def device_index(device: Any) -> int:
    return torch.cuda._utils._get_device_index(device, optional=True)


class Event(torch.Event):
    _timer: torch.Event
    """A twin, since the generic `elapsed_time` refuses a subclass."""

    def __new__(cls, enable_timing: bool = False, *args: Any, **kwargs: Any) -> "Event":
        event = super().__new__(cls, torch.device("cuda"))
        event._timer = torch.Event(torch.device("cuda"), enable_timing=enable_timing)
        return event

    def record(self, stream: Any = None) -> None:
        self._timer.record(stream or _current_stream())
        super().record(stream or _current_stream())

    def wait(self, stream: Any = None) -> None:
        super().wait(stream or _current_stream())

    def elapsed_time(self, end: Any) -> float:
        return self._timer.elapsed_time(end._timer)


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **identity: Any) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", device_index(device)))

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)


def _current_stream(device: Any = None) -> Stream:
    index = device_index(device)
    return Stream(stream_id=State.library.pretend_current_stream(index), device_index=index, device_type=_CUDA)


def _set_stream(stream: Any) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


def install() -> None:
    mode = ctypes.c_int.in_dll(State.library, "pretend_sync_debug_mode")
    vars(torch._C).update(
        _cuda_get_sync_debug_mode=lambda: mode.value,
        _cuda_set_sync_debug_mode=lambda value: setattr(mode, "value", value),
    )
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        current_stream=_current_stream,
        default_stream=lambda device=None: Stream(stream_id=0, device_index=device_index(device), device_type=_CUDA),
        set_stream=_set_stream,
        synchronize=lambda device=None: torch.accelerator.synchronize(device_index(device)),
    )
