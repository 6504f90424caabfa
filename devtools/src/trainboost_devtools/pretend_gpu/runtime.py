"""Stands in for `torch.cuda`: devices, random state and memory figures."""

import ctypes
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from trainboost_devtools.pretend_gpu.graphs import refuse_in_capture
from trainboost_devtools.pretend_gpu.installing import State
from trainboost_devtools.pretend_gpu.streams import device_index

_MEMORY = 80 << 30
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99}


def host_view(tensor: Any) -> Any:
    """A CPU tensor on the same memory. What is done to it is neither checked nor counted."""
    is_on_gpu = isinstance(tensor, torch.Tensor) and tensor.is_cuda
    return torch.ops.pretend.host_view(tensor.detach()) if is_on_gpu else tensor


def current_device() -> int:
    return State.library.pretend_exchange_device(-1)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _exchange_device(index: int) -> int:
    if index >= State.machine.gpus:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return -1 if index < 0 else State.library.pretend_exchange_device(index)


def _properties(device: Any = None) -> SimpleNamespace:
    major, minor = divmod(State.machine.capability, 10)
    return SimpleNamespace(
        name="Pretend GPU",
        major=major,
        minor=minor,
        total_memory=_MEMORY,
        multi_processor_count=132,
        warp_size=32,
        shared_memory_per_block_optin=_SHARED_KIB.get(State.machine.capability, 227) << 10,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


def _bytes(kind: str, device: Any) -> ctypes.c_int64:
    first = ctypes.c_int64.in_dll(State.library, f"pretend_{kind}_bytes")
    return ctypes.c_int64.from_address(ctypes.addressof(first) + 8 * device_index(device))


def _reset_peak(device: Any = None) -> None:
    _bytes("peak", device).value = _bytes("live", device).value
    _bytes("peak_reserved", device).value = _bytes("reserved", device).value


def _get_rng_state(device: Any = None) -> torch.Tensor:
    """The devices draw from the CPU's random stream."""
    refuse_in_capture("get_rng_state")
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    refuse_in_capture("set_rng_state")
    torch.set_rng_state(state)


_MEMORY_FUNCTIONS = {
    "memory_allocated": lambda device=None: _bytes("live", device).value,
    "memory_reserved": lambda device=None: _bytes("reserved", device).value,
    "max_memory_allocated": lambda device=None: _bytes("peak", device).value,
    "max_memory_reserved": lambda device=None: _bytes("peak_reserved", device).value,
    "reset_peak_memory_stats": _reset_peak,
    "empty_cache": _nothing,
}
_FUNCTIONS = {
    **_MEMORY_FUNCTIONS,
    **dict.fromkeys(["_lazy_init", "init", "manual_seed", "manual_seed_all"], _nothing),
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "is_bf16_supported": lambda including_emulation=True: including_emulation or State.machine.capability >= 80,
    "device_count": lambda: State.machine.gpus,
    "current_device": current_device,
    "set_device": lambda device: _exchange_device(device_index(device)),
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": lambda index: _exchange_device(index),  # Dynamo refuses one function under two names
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties().name,
    "get_device_capability": lambda device=None: divmod(State.machine.capability, 10),
    "mem_get_info": lambda device=None: (_MEMORY - _bytes("reserved", device).value, _MEMORY),
    "get_per_process_memory_fraction": lambda device=None: 1.0,
    "get_rng_state": _get_rng_state,
    "set_rng_state": _set_rng_state,
    "get_rng_state_all": lambda: [torch.get_rng_state()] * State.machine.gpus,
    "set_rng_state_all": lambda states: torch.set_rng_state(states[0]),
}


def install() -> None:
    import_module("torch._dynamo")  # seeing a GPU, it would import names that only a CUDA build has
    State.library.pretend_take_over()
    for name, value in _FUNCTIONS.items():
        for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
            if hasattr(module, name):
                setattr(module, name, value)
    vars(torch.accelerator).update(_MEMORY_FUNCTIONS, get_memory_info=torch.cuda.mem_get_info)
    _let_storages_resize()
    _let_storages_clone()


def _let_storages_clone() -> None:
    """`copy.deepcopy` copies buffers that way."""
    stock = torch.UntypedStorage.clone

    def clone(storage: Any) -> Any:
        if storage.device.type != "cuda":
            return stock(storage)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.clone = clone  # type: ignore[method-assign]


def _let_storages_resize() -> None:
    """FSDP frees and refills its parameters that way."""
    stock = torch.UntypedStorage.resize_

    def resize(storage: Any, size: int) -> Any:
        if storage.device.type != "cuda":
            return stock(storage, size)
        holder = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (0,), (1,))
        torch.ops.pretend.resize_storage(holder, size)
        return storage

    torch.UntypedStorage.resize_ = resize  # type: ignore[method-assign, assignment]
