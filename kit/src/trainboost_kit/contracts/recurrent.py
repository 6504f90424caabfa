"""How recurrent and convolutional layers learn where documents begin, and which prefix each continues.

A plugin that flattens a batch passes `Segments` to the backbone as `seq_idx`, which transformers passes on to those
layers. Stock code refuses it, so a layer that no plugin serves can't mix documents unnoticed.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainboost_kit.kernels.tensors import upload

Indices = NDArray[np.int64]

KEYWORD = "seq_idx"
CHUNK = 32
"""The most tokens that a scan takes at once."""
NOTHING, PREVIOUS = -1, -2
"""The sources of a chunk's first state that aren't slots: a zero state, and the last state of the chunk before."""

_MARK = "_trainboost_takes_segments"


class Segments:
    """The order of a flat batch's tokens, as trees: documents that share a prefix branch off it.

    `previous` has the index of each token's predecessor: -1 for none, or `-2 - i` for the initial state i.

    The tokens of one tree are contiguous. States are numbered in slots: the `initial` ones,
    then those after the `kept` tokens, then those at which documents branch.

    In a rollout, each layer takes its initial states from the left of `carried`, and adds its kept ones on the right.
    """

    def __init__(
        self,
        previous: Indices,
        kept: Sequence[int] | Indices = (),
        initial: int = 0,
        carried: deque[Tensor] | None = None,
    ) -> None:
        self.previous, self.kept, self.initial, self.carried = previous, np.array(kept, np.int64), initial, carried
        self.readers: set[int] = set()
        """The `id` of each module that has been given these."""
        self._tables: dict[Any, Tensor] = {}

    @staticmethod
    def of_lengths(lengths: Sequence[int] | Indices) -> "Segments":
        previous = np.arange(sum(lengths)) - 1
        previous[np.cumsum(lengths) - lengths] = -1
        return Segments(previous)

    @staticmethod
    @lru_cache(maxsize=4)
    def of_rows(rows: int, length: int) -> "Segments":
        return Segments.of_lengths([length] * rows)

    @cached_property
    def ends(self) -> Indices:
        """The tokens whose states have slots, after the initial ones."""
        forks = self.previous[(self.previous >= 0) & (self.previous != np.arange(len(self.previous)) - 1)]
        return np.concatenate((self.kept, np.setdiff1d(forks, self.kept)))

    @property
    def are_independent(self) -> bool:
        """Whether these are plain documents, each from a zero state, of which no state is wanted."""
        return not (self.initial or len(self.ends))

    def runs(self, most: int) -> Indices:
        """For each run of up to `most` tokens: its start, its length, its state's source, and the slot for its end."""
        count, previous = len(self.previous), self.previous
        tokens, slots = np.arange(count), np.full(count, NOTHING)
        slots[self.ends] = self.initial + np.arange(len(self.ends))
        follows = (previous == tokens - 1) & (previous >= 0)
        begins = ~follows | (np.roll(slots, 1) >= 0)
        starts = np.flatnonzero((tokens - np.maximum.accumulate(tokens * begins)) % most == 0)
        lengths, before = np.diff(starts, append=count), previous[starts]
        sources = np.select([follows[starts], before >= 0], [PREVIOUS, slots[before.clip(0)]], -2 - before)
        return np.stack((starts, lengths, sources, slots[starts + lengths - 1]), 1)

    def chunks(self, device: torch.device) -> Tensor:
        return self._table("chunks", device, lambda: self.runs(CHUNK))

    def trees(self, device: torch.device) -> Tensor:
        """The index of each tree's first chunk, and then the number of chunks."""

        def find() -> Indices:
            starts = self.runs(CHUNK)[:, 0]
            return np.append(np.flatnonzero(self.previous[starts] < 0), len(starts))

        return self._table("trees", device, find)

    def bounds(self, device: torch.device) -> Tensor:
        """For documents that `are_independent`: where each begins, and then where the last ends."""
        return self._table("bounds", device, lambda: np.append(np.flatnonzero(self.previous < 0), len(self.previous)))

    def numbers(self, device: torch.device) -> Tensor:
        """For documents that `are_independent`: the document of each token."""
        return self._table("numbers", device, lambda: np.cumsum(self.previous < 0) - 1)

    def taps(self, width: int, device: torch.device) -> Tensor:
        """The rows that a convolution reads for each token, or -1. Each initial state's `width - 1` come first."""
        return self._table(("taps", width), device, lambda: self._taps(width))

    def kept_taps(self, width: int, device: torch.device) -> Tensor:
        return self._table(("kept", width), device, lambda: self._taps(width)[self.kept, 1:])

    def readers_of_rows(self, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The inverse of `taps`, in CSR form: where each input row's entries start, and each entry's flat index."""

        def starts() -> Indices:
            rows = self.initial * (width - 1) + len(self.previous)
            return np.bincount(self._taps(width).reshape(-1) + 1, minlength=rows + 1).cumsum()

        places = self._table(("places", width), device, lambda: self._taps(width).argsort(None, kind="stable"))
        return self._table(("starts", width), device, starts), places

    def _taps(self, width: int) -> Indices:
        first, previous = self.initial * (width - 1), self.previous
        own = np.where(previous >= 0, previous + first, (-1 - previous) * (width - 1) - 1)
        before = np.concatenate((np.arange(first) - 1, own, [-1]))
        columns = [np.arange(len(previous)) + first]
        for _ in range(width - 1):
            columns.insert(0, before[columns[0]])
        return np.stack(columns, 1)

    def _table(self, name: object, device: torch.device, make: Callable[[], Indices]) -> Tensor:
        if (name, device) not in self._tables:
            self._tables[name, device] = upload(torch.from_numpy(make().astype(np.int32)), device)
        return self._tables[name, device]


def mark_as_taking_segments(module: nn.Module) -> None:
    """Everything in this module that mixes tokens keeps to the `Segments` that it is given."""
    vars(module)[_MARK] = True


def takes_segments(module: nn.Module) -> bool:
    return _MARK in vars(module)
