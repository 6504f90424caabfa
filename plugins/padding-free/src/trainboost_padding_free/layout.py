"""Plans a flat batch: which tokens to compute, and where each of the caller's tokens is among them.

The plan is made on the host, once a batch, so that no layer needs to wait for the device.
"""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainboost_kit.kernels.tensors import upload
from trainboost_padding_free.spans import Indices, Spans

_MIN_SHARED = 4  # a lone start-of-text token isn't worth summing gradients for


@dataclass
class Layout:
    shape: tuple[int, int]
    """The caller's batch and length."""
    sources: Tensor
    """For each flat token, its index among the caller's tokens."""
    places: Tensor
    """For each of the caller's tokens, its flat index, or -1 if it isn't computed."""
    spans: Spans
    scored: Tensor | None
    """The flat tokens whose final state is read, if not all are."""
    repeats: tuple[Tensor, Tensor] | None = None
    """The caller's tokens that repeat another, and the flat index of each."""
    is_whole: bool = False
    """Whether the flat batch is all of the caller's, in order."""
    inputs: dict[str, Tensor] = field(default_factory=dict)
    """Arguments of the model that were flattened on the host."""
    host_inputs: dict[str, Indices] = field(default_factory=dict)
    """The host's copies of those."""
    keeps_shape: bool = False
    """Whether it `is_whole`, and the layers get it in the caller's rows."""
    stays_flat: bool = False
    """Whether the outputs' only reader takes them flat, so that a shared prefix is never copied out."""

    @property
    def kept(self) -> Tensor:
        """Which of the caller's tokens are computed."""
        return (self.places >= 0).view(self.shape)

    def flatten(self, tensor: Tensor) -> Tensor:
        """`[batch, length, ...]` to `[1, tokens, ...]`."""
        rows = tensor.flatten(0, 1)
        return (rows if self.is_whole else rows.index_select(0, self.sources.to(tensor.device)))[None]

    def restore(self, flat: Tensor) -> Tensor:
        """`[1, tokens, ...]` to `[batch, length, ...]`, or `[tokens, ...]` to `[batch * length, ...]`."""
        if self.keeps_shape or self.stays_flat:
            return flat
        if flat.ndim > 2 and flat.shape[:2] == (1, self.spans.queries):
            return self._scatter(flat.squeeze(0)).unflatten(0, self.shape)
        return self._scatter(flat)

    def _scatter(self, flat: Tensor) -> Tensor:
        if flat.shape[:1] != self.sources.shape or self.is_whole:
            return flat
        rows = flat.new_zeros(self.shape[0] * self.shape[1], *flat.shape[1:])
        rows.index_copy_(0, self.sources.to(flat.device), flat)
        if self.repeats is not None:
            targets, places = (each.to(flat.device) for each in self.repeats)
            rows.index_copy_(0, targets, flat.index_select(0, places))
        return rows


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


def with_padding(documents: list[Indices], count: int) -> list[Indices]:
    """All `count` tokens, in order. Padding joins the document before it, whose own tokens don't see it."""
    return np.split(np.arange(count), sorted({each[0] for each in documents} - {0}))


def share_prefixes(
    documents: list[Indices], positions: Indices, tokens: Indices | None
) -> tuple[list[Indices], list[int]]:
    """The documents in a new order, and how many tokens each shares with the one before it, at equal positions.

    In sorted order, the longest prefix that a document shares with any earlier one is shared with the last.
    """
    if tokens is None or len(documents) < 2:
        return documents, [0] * len(documents)
    content = np.stack((tokens, positions), -1).reshape(-1, 2)
    ordered = sorted(documents, key=lambda document: content.take(document, 0).tobytes())
    shared = [0]
    for previous, own in pairwise(content.take(each, 0) for each in ordered):
        differs = np.flatnonzero(previous[: len(own)] != own[: len(previous)])
        common = int(differs[0]) // 2 if len(differs) else min(len(previous), len(own))
        shared.append(common if common >= _MIN_SHARED else 0)
    return (ordered, shared) if any(shared) else (documents, shared)


def from_zero(documents: list[Indices], positions: Indices) -> Indices:
    """The positions, with each document's moved so that they begin at zero."""
    moved = positions.flatten()
    for document in documents:
        moved[document] -= moved[document[0]]
    return moved.reshape(positions.shape)


def arrange(
    documents: list[Indices],
    shared: list[int],
    shape: tuple[int, ...],
    device: torch.device,
    scored: NDArray[np.bool_] | None,
    inputs: dict[str, Indices],
) -> Layout:
    """Lays the documents out end to end, each less its `shared` tokens, and flattens the `inputs` to match."""
    places = np.full(shape[0] * shape[1], -1)
    sources, keys, path, total = [], [], places[:0], 0
    for document, common in zip(documents, shared, strict=True):
        fresh = len(document) - common
        path = np.concatenate((path[:common], np.arange(total, total + fresh)))
        places[document] = path
        if fresh:
            sources.append(document[common:])
            keys.append(path)
            total += fresh

    spans = Spans(
        [*map(len, sources)], [*map(len, keys)], np.concatenate(keys) if sum(map(len, keys)) > total else None
    )
    order, is_repeat = np.concatenate(sources), places >= 0
    is_repeat[order] = False
    arrays = {"sources": order, "places": places, "repeats": np.flatnonzero(is_repeat), "originals": places[is_repeat]}
    if scored is not None:
        arrays["scored"] = np.flatnonzero(np.bincount(places[scored.reshape(-1)]))
    arrays |= {name: values.reshape(-1)[order] for name, values in inputs.items()}
    tensors = _upload_together(arrays, spans, device)
    return Layout(
        shape=(shape[0], shape[1]),
        sources=tensors["sources"],
        places=tensors["places"],
        spans=spans,
        scored=tensors.get("scored"),
        repeats=(tensors["repeats"], tensors["originals"]) if is_repeat.any() else None,
        is_whole=np.array_equal(order, np.arange(len(places))),
        inputs={name: tensors[name][None].detach() for name in inputs},
        host_inputs={name: arrays[name] for name in inputs},
    )


def keep_first(lengths: Indices, width: int, device: torch.device) -> Layout:
    """Lays out the first `lengths` tokens of each row."""
    documents = [row * width + np.arange(length) for row, length in enumerate(lengths)]
    return arrange(documents, [0] * len(documents), (len(documents), width), device, None, {})


def _upload_together(arrays: dict[str, Indices], spans: Spans, device: torch.device) -> dict[str, Tensor]:
    """In one copy with the table of `spans`. Each array starts on a multiple of 16 bytes."""
    table = spans.host_table.numpy()
    sizes = [-(-len(table) // 2), *map(len, arrays.values())]
    starts = list(accumulate((size + size % 2 for size in sizes), initial=0))
    packed = np.zeros(starts[-1], np.int64)
    packed.view(np.int32)[: len(table)] = table
    for values, start in zip(arrays.values(), starts[1:], strict=False):
        packed[start : start + len(values)] = values
    whole = upload(torch.from_numpy(packed), device)
    spans.tables[whole.device] = whole.view(torch.int32)[: len(table)]
    # Detached, or torch.compile would guard on the size of what they are views of.
    parts = zip(arrays, starts[1:], sizes[1:], strict=False)
    return {name: whole[start : start + size].detach() for name, start, size in parts}
