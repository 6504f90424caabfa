"""Counts what the layers keep for backward, and gives up the cheapest of it whenever that is too much.

The earliest layers go first. Backward reaches them last, when the later ones have made room.
"""

import weakref
from collections.abc import Iterator

import torch

from trainboost import PatchRecord
from trainboost_long_context.ops.frame import Frame
from trainboost_long_context.ops.offload import Store, store_for


class Ledger:
    def __init__(self, recomputed: PatchRecord, offloaded: PatchRecord, folder: str | None) -> None:
        self._recomputed, self._offloaded, self._folder = recomputed, offloaded, folder
        self._frames: list[tuple[weakref.ref[Frame], torch.device]] = []
        self._stores: dict[torch.device, Store] = {}

    def store(self, device: torch.device) -> Store:
        if device not in self._stores:
            self._stores[device] = store_for(device, self._folder)
        return self._stores[device]

    def add(self, frame: Frame, device: torch.device) -> None:
        self._frames = [*(each for each in self._frames if each[0]() is not None), (weakref.ref(frame), device)]

    def trim(self, device: torch.device, allowance: int, offloads_memos: bool) -> None:
        """Attention's outputs are kept longest. If inputs must be offloaded anyway, those may go with them."""
        self.settle()
        frames = [*self._on(device)]
        for frame in frames:
            if frame.is_whole and _size(frames) > allowance:
                frame.release()
        for frame in () if offloads_memos else frames:
            if frame.has_memos and _size(frames) > allowance:
                frame.forget_memos()
        for frame in frames:
            if frame.has_input and _size(frames) > allowance:
                frame.offload(store := self.store(device))
                self._offloaded.count()
                self._offloaded.backend = store.backend

    def settle(self) -> None:
        for store in self._stores.values():
            store.settle()

    def note_recomputation(self, frame: Frame) -> None:
        """The layer before it is next, so that one's input starts on its way back."""
        self._recomputed.count()
        self.settle()
        frames = [*self._on(None)]
        if at := frames.index(frame):
            frames[at - 1].prefetch()

    def _on(self, device: torch.device | None) -> Iterator[Frame]:
        return (frame for each, place in self._frames if device in (None, place) and (frame := each()) is not None)


def _size(frames: list[Frame]) -> int:
    return sum(frame.size for frame in frames)
