"""Where a flat batch's documents lie, as one table of integers that the host and each device have a copy of.

Everything that varies from batch to batch is in that table, so compiled code needs no Python number about a batch.
"""

from collections import deque
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainboost_kit.contracts.context import most_copied_keys
from trainboost_kit.contracts.graphs import Sizes
from trainboost_kit.kernels.tensors import upload
from trainboost_kit.patching.patches import LeaveStock

Indices = NDArray[np.int64]
Section = list[int] | Indices

TILE = 128
"""Tokens in one entry of a kernel's work list."""
TILE_FIELDS = 5

QUERY_STARTS, KEY_STARTS, QUERY_TILES, KEY_TILES, KEY_SOURCES, COPY_STARTS, COPIES = range(7)
"""The table's sections. Its header holds the offset of each, and then the table's length."""
_HEADER = 8

_LIVE: WeakValueDictionary[int, "Spans"] = WeakValueDictionary()
_RECENT: deque["Spans"] = deque(maxlen=1)  # compiled code's backward pass outlives the layers' arguments


class Spans:
    """The queries and keys of each document. Its queries are its last tokens: a shared prefix brings keys only.

    `key_sources` gives the row of every document's every key. Without it, each document's keys follow the last one's.
    With a `bucket`, the totals, the maxima and the sections' places are the bucket's, as a CUDA graph needs.
    """

    def __init__(
        self,
        query_lengths: list[int],
        key_lengths: list[int],
        key_sources: Indices | None = None,
        bucket: Sizes | None = None,
    ) -> None:
        self.query_lengths, self.key_lengths, self.bucket = query_lengths, key_lengths, bucket
        self.queries, self.keys = sum(query_lengths), sum(key_lengths)
        self.max_queries, self.max_keys = max(query_lengths), max(key_lengths)
        self.shares_keys = key_sources is not None
        self.is_mostly_shared = self.shares_keys and self.keys > 2 * self.queries
        """Whether a copy of its prefix for each document would more than double the keys."""
        self.key_rows = self.keys if key_sources is None else int(key_sources.max(initial=self.queries - 1)) + 1
        """More than the queries, if a cache has the keys of earlier passes."""
        sections = _sections(query_lengths, key_lengths, key_sources)
        if bucket is not None:
            self.keys = bucket.tokens + bucket.prefix_keys
            self.max_queries = self.max_keys = bucket.tokens
        self.places = list(accumulate(map(len, sections) if bucket is None else _capacities(bucket), initial=_HEADER))
        """Where each section of the table begins."""
        self.host_table = _table(sections, self.places)
        self.tables: dict[torch.device, Tensor] = {}
        self.choices: dict[Any, Any] = {}
        """The attention back end for each `LayerSpec`."""
        self.ran: dict[Any, Any] = {}
        """The same, of the layers that have run."""
        self.memo: dict[Any, Any] = {}
        """Tensors that one layer has derived from the table, for the other layers."""
        _LIVE[self.host_table.data_ptr()] = self

    @classmethod
    def of(cls, host_table: Tensor) -> "Spans":
        """The spans that have this table. If they are gone, or it is a copy, they are made again."""
        spans = _LIVE.get(host_table.data_ptr())
        if spans is None and _RECENT and torch.equal(_RECENT[0].host_table, host_table):
            return _RECENT[0]
        if spans is None:
            values = host_table.cpu().numpy().astype(np.int64)
            sections = np.split(values, values[: _HEADER - 1])[1:]
            queries, keys = (np.diff(sections[part]).tolist() for part in (QUERY_STARTS, KEY_STARTS))
            spans = cls(queries, keys, sections[KEY_SOURCES] if len(sections[COPIES]) else None)
        _RECENT.append(spans)
        return spans

    def padded(self, bucket: Sizes) -> "Spans":
        """With the bucket's spare tokens as further documents, each of one tile so that they cost little."""
        padding = [min(TILE, bucket.tokens - start) for start in range(self.queries, bucket.tokens, TILE)]
        sources = np.append(self._key_sources, np.arange(self.queries, bucket.tokens)) if bucket.prefix_keys else None
        return Spans(self.query_lengths + padding, self.key_lengths + padding, sources, bucket)

    @property
    def _key_sources(self) -> Indices:
        return self.host_table.numpy()[self.places[KEY_SOURCES] : self.places[KEY_SOURCES + 1]]

    @cached_property
    def bounds(self) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        """Each document's range of queries, and of keys."""
        if self.bucket is not None:
            raise LeaveStock("its attention reads each batch's lengths on the host")
        queries, keys = (pairwise(accumulate(each, initial=0)) for each in (self.query_lengths, self.key_lengths))
        return list(zip(queries, keys, strict=True))

    @cached_property
    def groups(self) -> list[tuple[slice, "Spans"]]:
        """Runs of documents, each with its queries, if a copy of the prefix for all at once would be too large."""
        limit = most_copied_keys(self.queries)
        if not self.shares_keys or self.bucket is not None or self.keys <= limit:
            return []
        starts = [0]
        for at, (_, (_, end)) in enumerate(self.bounds[1:], 1):
            starts += [at] * (end - self.bounds[starts[-1]][1][0] > limit)
        groups = []
        for first, end in pairwise([*starts, len(self.bounds)]):
            queries, keys = (slice(a[0], b[1]) for a, b in zip(self.bounds[first], self.bounds[end - 1], strict=True))
            lengths = self.query_lengths[first:end], self.key_lengths[first:end]
            groups.append((queries, Spans(*lengths, self._key_sources[keys])))
        return groups

    @cached_property
    def work(self) -> int:
        """Twice the number of scores."""
        lengths = zip(self.query_lengths, self.key_lengths, strict=True)
        return sum(queries * (2 * keys - queries) for queries, keys in lengths)

    @cached_property
    def previous(self) -> Indices:
        """For each query, the one before it in its document, or -1."""
        sources, previous = self._key_sources, np.arange(self.queries) - 1
        for (first, end), (first_key, end_key) in self.bounds:
            own = end_key - (end - first)
            previous[first] = sources[own - 1] if own > first_key else -1
        return previous

    def table(self, device: torch.device) -> Tensor:
        if device not in self.tables:
            self.tables[device] = upload(self.host_table, device)
        return self.tables[device]

    def section(self, part: int, device: torch.device) -> Tensor:
        if (part, device) not in self.memo:
            self.memo[part, device] = self.table(device)[self.places[part] : self.places[part + 1]]
        return self.memo[part, device]

    def starts(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Running totals from zero: a row for queries and a row for keys."""
        if (device, dtype) not in self.memo:
            self.memo[device, dtype] = self.table(device)[_HEADER : self.places[QUERY_TILES]].view(2, -1).to(dtype)
        return self.memo[device, dtype]

    def gather(self, keys: Tensor) -> Tensor:
        """Keys or values, with a copy of its shared prefix for each document."""
        return keys.index_select(0, self.section(KEY_SOURCES, keys.device)) if self.shares_keys else keys


def _sections(queries: list[int], keys: list[int], sources: Indices | None) -> list[Section]:
    """Documents and tiles are few, so lists take less host time than arrays."""
    query_starts, key_starts = [0, *accumulate(queries)], [0, *accumulate(keys)]
    documents = [
        (start, count, key_end - count, length - count)
        for start, count, key_end, length in zip(query_starts, queries, key_starts[1:], keys, strict=False)
    ]
    sections: list[Section] = [query_starts, key_starts, *_tiles(documents)]
    if sources is None:
        return [*sections, np.arange(key_starts[-1]), [], []]
    # And the other way: for each row, which of the documents' keys are copies of it.
    return [*sections, sources, np.append(0, np.bincount(sources).cumsum()), sources.argsort(kind="stable")]


def _tiles(documents: list[tuple[int, int, int, int]]) -> tuple[list[int], list[int]]:
    """For each: its first token; its document's first query, number of queries, first own key, and prefix's length.

    Tokens count from a document's first query, so a prefix's are negative, and have only key tiles. Tiles with the most
    work come first, so that a GPU ends evenly.
    """
    tiles = [(first, *each) for each in documents for first in range(-each[3] // TILE * TILE, each[1], TILE)]
    of_queries = sorted((tile for tile in tiles if tile[0] >= 0), key=lambda tile: -tile[0] - tile[4])
    of_keys = sorted(tiles, key=lambda tile: max(tile[0], 0) - tile[2])
    return [*chain.from_iterable(of_queries)], [*chain.from_iterable(of_keys)]


def _capacities(bucket: Sizes) -> list[int]:
    """Each section's greatest length in this bucket."""
    tiles = bucket.tokens // TILE + bucket.documents + 2  # each document may end in a part of one, and so may padding
    prefix_tiles = bucket.prefix_keys and bucket.prefix_keys // TILE + bucket.documents
    keys = bucket.tokens + bucket.prefix_keys
    copies = [bucket.tokens + 1, keys] if bucket.prefix_keys else [0, 0]
    return [tiles, tiles, tiles * TILE_FIELDS, (tiles + prefix_tiles) * TILE_FIELDS, keys, *copies]


def _table(sections: list[Section], places: list[int]) -> Tensor:
    """Spare documents and tiles are empty, so kernels skip them."""
    table = np.zeros(places[-1], np.int32)
    table[:_HEADER] = places
    for part in (QUERY_STARTS, KEY_STARTS):
        table[places[part] : places[part + 1]] = sections[part][-1]
    for start, values in zip(places, sections, strict=False):
        table[start : start + len(values)] = values
    return torch.from_numpy(table)
