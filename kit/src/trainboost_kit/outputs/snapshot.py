"""A model's state at one call, so that a later computation gives what that call would have."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from trainboost import TrainboostError
from trainboost_kit.compat.hooks import ADAPTER_SWITCHES
from trainboost_kit.compat.torch import scaled_copies, version_of
from trainboost_kit.host.memory import free_memory
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.patches import is_plain_tensor
from trainboost_kit.patching.watchers import all_modules, without_user_hooks

MAX_COPIED_BYTES = 256 << 20
"""Bytes of trained weights that every call may copy."""
_SAMPLES, _SAMPLE_SIZE = 16, 64
_TOO_LATE = (
    "This output was first read after the model had changed, so it can no longer be computed. "
    "Read it before optimizer.step(), or before whatever else changes the weights."
)


class Snapshot:
    """Saves train modes, adapter settings and, if they are small, the trained weights. It detects other changes.

    With `may_use_host`, large trained weights are copied too, to host memory, if there is ample room.
    """

    def __init__(self, root: nn.Module, device: torch.device, may_use_host: bool) -> None:
        self._root, self._device, self._modules = root, device, all_modules(root)
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._has_grad = torch.is_grad_enabled()
        self._modes = [module.training for module in self._modules]
        self._adapters = [module for module in self._modules if "merged_adapters" in module.__dict__]
        self._switches = [[copy(each.__dict__.get(name)) for name in ADAPTER_SWITCHES] for each in self._adapters]
        weights = self._weights()
        plain = [each for each in weights if is_plain_tensor(each) and each.itemsize > 1]
        self._trained = [each for each in plain if each.requires_grad]
        size = sum(each.nbytes for each in self._trained)
        with torch.no_grad():
            if size <= MAX_COPIED_BYTES:
                self._copies = _copies(self._trained)
            elif may_use_host and 4 * size <= free_memory(torch.device("cpu")):
                self._copies = [each.to("cpu", copy=True) for each in self._trained]
            else:
                self._trained, self._copies = [], []
            # A change through `.data`, or by a fused optimizer, leaves a weight's version as it was.
            others = [each for each in plain if each.is_contiguous() and not (self._copies and each.requires_grad)]
            others.sort(key=lambda each: each.requires_grad)
            self._sampled = others[::-1][:_SAMPLES] + others[:: len(others) // _SAMPLES + 1]
            self._samples = _copies(_starts(self._sampled))
        self._stamp = self._make_stamp(weights)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Restore the state for a block, on a forked RNG. If older weights had to be put back, gradients are off."""
        is_same = all_modules(self._root) == self._modules and self._make_stamp(self._weights()) == self._stamp
        if not (is_same and all(map(_equal, _starts(self._sampled), self._samples))):
            raise TrainboostError(_TOO_LATE)
        changed = [pair for pair in zip(self._trained, self._copies, strict=True) if not _equal(*pair)]
        with ExitStack() as stack:
            for weight, old in changed:
                stack.callback(setattr, weight, "data", weight.data)
                weight.data = old.to(weight.device)
            for module, mode in zip(self._modules, self._modes, strict=True):
                stack.enter_context(replacing(module, "training", mode))
            for module, values in zip(self._adapters, self._switches, strict=True):
                for name, value in zip(ADAPTER_SWITCHES, values, strict=True):
                    if value is not None:
                        stack.enter_context(replacing(module, name, value))
            with (
                without_user_hooks(self._modules),
                torch.random.fork_rng([self._device] if self._device.type == "cuda" else []),
                torch.set_grad_enabled(self._has_grad and not changed),
                torch.autocast(self._device.type, *self._autocast, cache_enabled=False),
            ):
                yield

    def _weights(self) -> list[Any]:
        found = (each for module in self._modules if module._parameters for each in module._parameters.values())
        return [*{id(each): each for each in found if each is not None and not each.is_meta}.values()]

    def _make_stamp(self, weights: list[Any]) -> list[Any]:
        copied = set(map(id, self._trained))
        versions = {id(each): 0 if id(each) in copied or each.is_inference() else version_of(each) for each in weights}
        return [versions, *(copy(each.__dict__["merged_adapters"]) for each in self._adapters)]


def _starts(weights: list[Tensor]) -> list[Tensor]:
    return [each.detach().as_strided([min(each.numel(), _SAMPLE_SIZE)], [1]) for each in weights]


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [*scaled_copies(tensors, 1)] if tensors else []


def _equal(weight: Tensor, old: Tensor) -> bool:
    return weight.dtype == old.dtype and torch.allclose(weight, old.to(weight.device), 0, 0, equal_nan=True)
