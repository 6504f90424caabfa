"""What a step began with, so that it can begin again."""

import torch
from torch import Tensor, nn


class StepStart:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        # There are gradients only if a callback ended the last epoch between two microbatches.
        self._grads = {each: each.grad if each.grad is None else each.grad.clone() for each in model.parameters()}
        self._device = device
        self._random: dict[int, tuple[Tensor, Tensor | None]] = {}
        """The host's and the device's, by microbatch: the first, and any that an online trainer has just generated."""

    def keep_random_state(self, index: int) -> None:
        device = self._device
        on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        self._random.setdefault(index, (torch.get_rng_state(), on_device))

    def restore_random_state(self, index: int) -> None:
        """A second try doesn't generate again, so it must skip the numbers that generating drew."""
        on_host, on_device = self._random.get(index, (None, None))
        if on_host is not None:
            torch.set_rng_state(on_host)
        if on_device is not None:
            torch.get_device_module(self._device).set_rng_state(on_device, self._device)

    def restore_gradients(self) -> None:
        for parameter, grad in self._grads.items():
            parameter.grad = grad if grad is None else grad.clone()
