"""A model's state at one call, so that a later computation gives what that call would have."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from trainboost import TrainboostError
from trainboost_kit.compat.graphs import versions_of
from trainboost_kit.compat.hooks import ADAPTER_SWITCHES
from trainboost_kit.host.memory import free_memory
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.patches import is_plain_tensor
from trainboost_kit.patching.plans import planned
from trainboost_kit.patching.threads import SharedLock
from trainboost_kit.patching.watchers import all_modules, without_user_hooks

MAX_COPIED_BYTES = 256 << 20
"""Bytes of trained weights that every call may copy."""
_SAMPLES, _SAMPLE_SIZE = 16, 64
_TOO_LATE = (
    "This output was first read after the model had changed, so it can no longer be computed. "
    "Read it before optimizer.step(), or before whatever else changes the weights."
)

Place = tuple[dict[str, Any], str]
"""A module's attributes, and the name of one of its parameters."""


class ModelParts:
    """The settings of a module and all within it, and where their weights are. It lasts as long as a `ModuleState`."""

    def __init__(self, root: nn.Module) -> None:
        self.root, self.modules = root, all_modules(root)
        self.adapters = [module for module in self.modules if "merged_adapters" in vars(module)]
        self.merged = self.merged_now()
        self.settings = [(module, "training", module.training) for module in self.modules]
        switches = ((module, name, vars(module).get(name)) for module in self.adapters for name in ADAPTER_SWITCHES)
        self.settings += [(module, name, copy(value)) for module, name, value in switches if value is not None]
        found = ((module, name, each) for module in self.modules for name, each in module._parameters.items())
        weights = {each: (vars(module), name) for module, name, each in found if each is not None and not each.is_meta}
        plain = [each for each in weights if is_plain_tensor(each) and each.itemsize > 1]
        self.trained_bytes = sum(each.nbytes for each in plain if each.requires_grad)
        trained = [each for each in plain if each.requires_grad]
        self.with_copies, self.without_copies = (_Checks(weights, plain, each) for each in (trained, []))

    def merged_now(self) -> list[list[str]]:
        return [copy(vars(each)["merged_adapters"]) for each in self.adapters]


class _Checks:
    """Which weights are copied, and how a change of the others is noticed."""

    def __init__(self, weights: dict[Any, Place], plain: list[Any], copied: list[Any]) -> None:
        self.copied, skipped = _alike(weights, copied), set(copied)
        self.versioned = [place for each, place in weights.items() if each not in skipped]
        # A change through `.data`, or by a fused optimizer, leaves a weight's version as it was.
        others = [each for each in plain if each.is_contiguous() and each not in skipped]
        others.sort(key=lambda each: each.requires_grad)
        sampled = dict.fromkeys(others[::-1][:_SAMPLES] + others[:: len(others) // _SAMPLES + 1])
        self.sampled = _alike(weights, sampled, by_shape=False)

    def versions(self) -> tuple[list[int], list[int]]:
        weights = _weights(self.versioned)
        return [*map(id, weights)], versions_of(filterfalse(Tensor.is_inference, weights))

    def samples(self) -> list[Tensor]:
        return [torch.cat([*map(_start, _weights(places))]) for places in self.sampled]


class Snapshot:
    """Saves train modes, adapter settings and, if they are small, the trained weights. It detects other changes.

    With `may_use_host`, large trained weights are copied too, to host memory, if there is ample room.
    """

    def __init__(self, parts: ModelParts, device: torch.device, may_use_host: bool) -> None:
        self._parts, self._device = parts, device
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._has_grad = torch.is_grad_enabled()
        is_small = parts.trained_bytes <= MAX_COPIED_BYTES
        has_room = is_small or (may_use_host and 4 * parts.trained_bytes <= free_memory(torch.device("cpu")))
        self._checks = parts.with_copies if has_room else parts.without_copies
        self._trained = [*map(_weights, self._checks.copied)]
        with torch.no_grad():
            self._copies = [_stack(each) if is_small else _host_copies(each) for each in self._trained]
            self._samples, self._versions = self._checks.samples(), self._checks.versions()

    @contextmanager
    def restored(self, lock: SharedLock) -> Iterator[None]:
        """Restore the state for a block, on a forked RNG. If older weights had to be put back, gradients are off."""
        if not self._is_restorable():
            raise TrainboostError(_TOO_LATE)
        pairs = (pair for group in zip(self._trained, self._copies, strict=True) for pair in zip(*group, strict=True))
        changed = [pair for pair in pairs if not _equal(*pair)]
        settings = [(module, name, old) for module, name, old in self._parts.settings if vars(module)[name] != old]
        with ExitStack() as stack:
            if changed or settings:
                stack.enter_context(lock.exclusive())
            for weight, old in changed:
                stack.callback(setattr, weight, "data", weight.data)
                weight.data = old.to(weight.device, copy=True)  # a row of a stack may be misaligned for a kernel
            for setting in settings:
                stack.enter_context(replacing(*setting))
            with (
                planned(None),
                without_user_hooks(self._parts.modules),
                torch.random.fork_rng([self._device] if self._device.type == "cuda" else []),
                torch.set_grad_enabled(self._has_grad and not changed),
                torch.autocast(self._device.type, *self._autocast, cache_enabled=False),
            ):
                yield

    @torch.no_grad()
    def _is_restorable(self) -> bool:
        parts, checks = self._parts, self._checks
        places = [*checks.versioned, *(place for group in checks.copied for place in group)]
        return (
            all_modules(parts.root) == parts.modules
            and all(members["_parameters"].get(name) is not None for members, name in places)
            and (parts.merged_now(), checks.versions()) == (parts.merged, self._versions)
            and [[*map(id, _weights(each))] for each in checks.copied] == [[*map(id, each)] for each in self._trained]
            and all(map(_equal, checks.samples(), self._samples))
        )


def _alike(places: dict[Any, Place], weights: Iterable[Tensor], by_shape: bool = True) -> list[list[Place]]:
    """The weights' places, in groups that one op can copy."""
    groups = defaultdict(list)
    for each in weights:
        groups[each.device, each.dtype, by_shape and each.shape].append(places[each])
    return [*groups.values()]


def _weights(places: list[Place]) -> list[Any]:
    return [members["_parameters"][name] for members, name in places]


def _stack(weights: list[Tensor]) -> Tensor:
    """`torch.stack` would first make a view of each."""
    return torch.cat(weights).view(len(weights), *weights[0].shape) if weights[0].ndim else torch.stack(weights)


def _host_copies(weights: list[Tensor]) -> list[Tensor]:
    return [each.to("cpu", copy=True) for each in weights]


def _start(weight: Tensor) -> Tensor:
    return weight.as_strided([min(weight.numel(), _SAMPLE_SIZE)], [1])


def _equal(weight: Tensor, old: Tensor) -> bool:
    is_alike = (weight.dtype, weight.shape) == (old.dtype, old.shape)
    return is_alike and torch.allclose(weight, old.to(weight.device), 0, 0, equal_nan=True)
