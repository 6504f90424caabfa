"""The checkpoints of the layers that await backward. Whenever they hold too much, they drop or offload some of it.

The earliest layers go first. Backward reaches them last, when the later ones have made room.
"""

import weakref

import torch

from trainboost import PatchRecord
from trainboost_long_context.ops.checkpoint import LayerCheckpoint
from trainboost_long_context.ops.offload import PinnedMemory, ScratchFiles, Store


class CheckpointStack:
    def __init__(self, recomputed: PatchRecord, offloaded: PatchRecord, folder: str | None) -> None:
        self._recomputed, self._offloaded, self._folder = recomputed, offloaded, folder
        self._checkpoints: weakref.WeakKeyDictionary[LayerCheckpoint, torch.device] = weakref.WeakKeyDictionary()
        self._stores: dict[torch.device, Store] = {}

    def store(self, device: torch.device) -> Store:
        if device not in self._stores:
            self._stores[device] = ScratchFiles(self._folder) if device.type == "cpu" else PinnedMemory(device)
        return self._stores[device]

    def add(self, checkpoint: LayerCheckpoint, device: torch.device) -> None:
        self._checkpoints[checkpoint] = device

    def trim(self, device: torch.device, allowance: int, offloads_attention: bool) -> None:
        """Drops activations, then attention's outputs unless those are to be offloaded, and then offloads inputs."""
        self.finish_copies()
        checkpoints = [each for each, place in self._checkpoints.items() if place == device]
        for checkpoint in checkpoints:
            if checkpoint.has_activations and _size(checkpoints) > allowance:
                checkpoint.drop_activations()
        for checkpoint in () if offloads_attention else checkpoints:
            if checkpoint.has_attention and _size(checkpoints) > allowance:
                checkpoint.drop_attention()
        for checkpoint in checkpoints:
            if checkpoint.has_input and _size(checkpoints) > allowance:
                checkpoint.offload(store := self.store(device))
                self._offloaded.count()
                self._offloaded.backend = store.backend

    def finish_copies(self) -> None:
        for store in self._stores.values():
            store.finish_copies()

    def note_recomputation(self, checkpoint: LayerCheckpoint) -> None:
        """Counts it, and prefetches the input of the layer before, which backward reaches next."""
        self._recomputed.count()
        self.finish_copies()
        checkpoints = [*self._checkpoints]
        if at := checkpoints.index(checkpoint):
            checkpoints[at - 1].prefetch()


def _size(checkpoints: list[LayerCheckpoint]) -> int:
    return sum(checkpoint.size for checkpoint in checkpoints)
