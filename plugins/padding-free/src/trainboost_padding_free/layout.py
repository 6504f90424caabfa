"""Plans a flat batch: which tokens to compute, and where each of the caller's tokens is among them.

The plan is made on the host, once a batch, so that no layer needs to wait for the device.
"""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]

_LEAST_SHARED = 4  # a lone start-of-text token isn't worth gathering keys for


@dataclass
class Spans:
    """The queries and keys of each document. Its queries are its last tokens: a shared prefix brings keys only."""

    query_lengths: list[int]
    key_lengths: list[int]
    _starts: dict[tuple[torch.device, torch.dtype], Tensor] = field(default_factory=dict, init=False)

    def starts(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Running totals from zero: a row for queries and a row for keys."""
        if (device, dtype) not in self._starts:
            totals = [list(accumulate(lengths, initial=0)) for lengths in (self.query_lengths, self.key_lengths)]
            self._starts[device, dtype] = torch.tensor(totals, dtype=dtype, device=device)
        return self._starts[device, dtype]


@dataclass
class Layout:
    shape: tuple[int, int]
    """The caller's batch and length."""
    sources: Tensor
    """For each flat token, its index among the caller's tokens."""
    places: Tensor
    """For each of the caller's tokens, its flat index, or -1 if it isn't computed."""
    spans: Spans
    key_sources: Tensor | None
    """The flat index of every document's every key, if some are shared."""
    scored: Tensor | None
    """The flat tokens whose final state is read, if not all are."""

    def flatten(self, tensor: Tensor) -> Tensor:
        """`[batch, length, ...]` to `[1, tokens, ...]`."""
        return tensor.flatten(0, 1).index_select(0, self.sources.to(tensor.device))[None]

    def restore(self, flat: Tensor) -> Tensor:
        """`[1, tokens, ...]` to `[batch, length, ...]`, or `[tokens, ...]` to `[batch * length, ...]`."""
        if flat.ndim > 2 and flat.shape[:2] == (1, len(self.sources)):
            return self.restore(flat[0]).unflatten(0, self.shape)
        if flat.shape[:1] != self.sources.shape:
            return flat
        places = self.places.to(flat.device)
        absent = (places < 0).view(-1, *[1] * (flat.ndim - 1))
        return flat.index_select(0, places.clamp(min=0)).masked_fill_(absent, 0)


def find_documents(positions: Indices, mask: NDArray[np.bool_] | None) -> list[Indices]:
    """Each document's tokens, as indices into the batch read row by row."""
    documents = []
    for row, row_positions in enumerate(positions):
        if mask is None:  # transformers' own rule for packed rows
            columns = np.arange(len(row_positions))
            starts = np.flatnonzero(np.diff(row_positions) != 1) + 1
        else:
            columns = np.flatnonzero(mask[row])
            starts = np.flatnonzero(row_positions[columns[1:]] == 0) + 1
        documents += np.split(columns + row * len(row_positions), starts)
    return [document for document in documents if len(document)]


def without_unscored_tails(documents: list[Indices], scored: NDArray[np.bool_]) -> list[Indices]:
    """No score depends on what follows a document's last scored token."""
    last = (np.flatnonzero(scored.reshape(-1)[document])[-1:] for document in documents)
    return [document[: end[0] + 1] for document, end in zip(documents, last, strict=True) if len(end)]


def plan(
    documents: list[Indices],
    positions: Indices,
    device: torch.device,
    shareable_tokens: Indices | None = None,
    scored: NDArray[np.bool_] | None = None,
) -> Layout:
    """With `shareable_tokens`, documents that begin with the same tokens at the same positions share that prefix."""
    shared = [0] * len(documents)
    if shareable_tokens is not None:
        documents, shared = _sort_by_content(documents, np.stack((shareable_tokens, positions), -1).reshape(-1, 2))
    places = np.full(positions.size, -1)
    sources, keys, path, total = [], [], places[:0], 0
    for document, common in zip(documents, shared, strict=True):
        fresh = len(document) - common
        path = np.concatenate((path[:common], np.arange(total, total + fresh)))
        places[document] = path
        if fresh:
            sources.append(document[common:])
            keys.append(path)
            total += fresh

    def tensor(values: Any) -> Tensor:
        return torch.from_numpy(values).to(device, non_blocking=True)

    return Layout(
        shape=(positions.shape[0], positions.shape[1]),
        sources=tensor(np.concatenate(sources)),
        places=tensor(places),
        spans=Spans([*map(len, sources)], [*map(len, keys)]),
        key_sources=tensor(np.concatenate(keys)) if any(shared) else None,
        scored=None if scored is None else tensor(np.unique(places[scored.reshape(-1)])),
    )


def _sort_by_content(documents: list[Indices], content: Indices) -> tuple[list[Indices], list[int]]:
    """In sorted order, the longest prefix that a document shares with any earlier one is shared with the last."""
    ordered = sorted(documents, key=lambda document: content[document].tobytes())
    shared = [0]
    for previous, document in pairwise(ordered):
        length = min(len(previous), len(document))
        differs = (content[previous[:length]] != content[document[:length]]).any(-1)
        common = int(differs.argmax()) if differs.any() else length
        shared.append(common if common >= _LEAST_SHARED else 0)
    return (ordered, shared) if any(shared) else (documents, shared)
