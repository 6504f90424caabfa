"""The random state and autocast of a forward pass, so that its recomputation runs as it did."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class ForwardState:
    def __init__(self, device: torch.device) -> None:
        self._kind, self._devices = device.type, [] if device.type == "cpu" else [device]
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._host = torch.get_rng_state()
        self._states = [torch.get_device_module(each).get_rng_state(each) for each in self._devices]

    @contextmanager
    def restore(self) -> Iterator[None]:
        with (
            torch.random.fork_rng(self._devices, device_type=self._kind if self._devices else "cuda"),
            torch.autocast(self._kind, *self._autocast),
            torch.enable_grad(),
        ):
            torch.set_rng_state(self._host)
            for device, state in zip(self._devices, self._states, strict=True):
                torch.get_device_module(device).set_rng_state(state, device)
            yield
