"""What a step began with, so that it can begin again."""

import torch
from torch import nn


class StepStart:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        # There are gradients only if a callback ended the last epoch between two microbatches.
        self._grads = {each: each.grad if each.grad is None else each.grad.clone() for each in model.parameters()}
        self._device, self._host_random = device, torch.get_rng_state()
        self._random = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        for parameter, grad in self._grads.items():
            parameter.grad = grad if grad is None else grad.clone()
        torch.set_rng_state(self._host_random)
        if self._random is not None:
            torch.get_device_module(self._device).set_rng_state(self._random, self._device)
