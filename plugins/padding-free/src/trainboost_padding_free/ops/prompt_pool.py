"""The keys and values of prompts that come and go, as a prefix tree that outlasts each pass of the model.

New tokens go to the end of one buffer. When that is full, the tokens that are still needed move to its start.
"""

from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainboost_kit.kernels.tensors import product_dtype, upload
from trainboost_padding_free.ops.decoding import Pair
from trainboost_padding_free.spans import Indices, Spans

_SPARE = 1.25  # once the buffer has had to grow, so that it seldom moves


@dataclass
class Prompt:
    tokens: Indices
    path: Indices
    """Each token's row in the buffer, which the pool keeps up to date. The rows rise."""
    shared: int
    """How many of its tokens an earlier prompt brought."""


class PromptPool:
    """Takes some calls of `add`, then `start_pass`, and then `store_prompts` from each layer in order."""

    is_decoding = False

    def __init__(self, shares: bool = True) -> None:
        self._shares = shares
        self.layers: list[Pair] = []
        self.size = self.pending = 0
        """Rows in use, and tokens that wait for the next pass."""
        self._known: list[Prompt] = []
        """Sorted, so that the longest prefix of a new prompt is a neighbour's."""
        self._added: list[Prompt] = []
        self._capacity = self._start = self._layer = 0

    def add(self, tokens: Sequence[int] | Indices, first_read: int) -> Prompt:
        """The next pass computes its final states from the position `first_read` on, and whatever isn't stored."""
        ids, path = np.array(tokens, np.int64), np.zeros(0, np.int64)
        place = bisect(self._known, ids.tobytes(), key=lambda each: each.tokens.tobytes())
        for other in self._known[max(place - 1, 0) : place + 1] if self._shares else ():
            length = min(len(ids), len(other.tokens))
            common = int(np.append(ids[:length] != other.tokens[:length], True).argmax())
            if common > first_read and other.path[first_read] < self.size:  # an earlier pass kept no final states
                common = first_read
            path = max(path, other.path[:common], key=len)
        fresh = self.size + self.pending + np.arange(len(ids) - len(path))
        prompt = Prompt(ids, np.append(path, fresh), len(path))
        self.pending += len(fresh)
        self._known.insert(place, prompt)
        self._added.append(prompt)
        return prompt

    def add_answers(
        self,
        answers: Mapping[int, tuple[Sequence[int] | Indices, list[int]]],
        own: Iterable[Pair],
        kept: Iterable[Prompt],
    ) -> list[Prompt]:
        """Copies generated keys and values from each layer's `own`. `answers` has each slot's prompt and tokens.

        The prompts must be stored. Of the earlier ones, it forgets those that aren't `kept`.
        """
        added, slots, steps = [], list[int](), list[int]()
        for slot, (prompt, tokens) in answers.items():
            added.append(whole := self.add([*prompt, *tokens], len(prompt) + len(tokens)))
            steps += range(whole.shared - len(prompt), len(tokens))
            slots += [slot] * (len(whole.path) - whole.shared)
        self._make_room(kept)
        index = torch.from_numpy(np.array((slots, steps), np.int64))
        for keys, values in own:
            places = upload(index, keys.device).unbind()
            self.store(keys[places], values[places])
        return added

    def start_pass(self, kept: Iterable[Prompt]) -> tuple[Spans, Indices, Indices]:
        """Forgets the earlier prompts that aren't `kept`. Gives the pass's documents, tokens and positions."""
        new = self._make_room(kept)
        positions = [np.arange(each.shared, len(each.path)) for each in new]
        paths = [each.path for each in new]
        sources = np.concatenate(paths) if self._start or any(each.shared for each in new) else None
        spans = Spans([*map(len, positions)], [*map(len, paths)], sources)
        return spans, np.concatenate([each.tokens[each.shared :] for each in new]), np.concatenate(positions)

    def places(self, prompt: Prompt, first: int) -> Indices:
        """Where its tokens from the position `first` on lie in the pass that has started."""
        return prompt.path[first:] - self._start

    def store_prompts(self, key: Tensor, value: Tensor) -> Pair:
        """Takes the pass's keys and values, and gives all that are stored, each as `[1, heads, tokens, width]`."""
        keys, values = self.store(*(each[0].transpose(0, 1).flatten(1) for each in (key, value)))
        keys, values = (each[: self.size].unflatten(1, (key.shape[1], -1)).transpose(0, 1) for each in (keys, values))
        return keys[None], values[None]

    def store(self, key: Tensor, value: Tensor) -> Pair:
        """The same for `[tokens, heads * width]`. It gives the layer's whole buffers."""
        if self._layer == len(self.layers):
            dtype = product_dtype(value)
            self.layers.append((self._new_buffer(key, dtype), self._new_buffer(value, dtype)))
        keys, values = self.layers[self._layer]
        keys[self._start : self.size], values[self._start : self.size] = key, value
        self._layer += 1
        return keys, values

    def _make_room(self, kept: Iterable[Prompt]) -> list[Prompt]:
        """For the pending tokens. Gives the prompts that have any."""
        needed = set(map(id, (*kept, *self._added)))
        self._known = [each for each in self._known if id(each) in needed]
        if self.size + self.pending > self._capacity:
            self._compact()
        new, self._added = [each for each in self._added if each.shared < len(each.path)], []
        self._start, self.size, self.pending, self._layer = self.size, self.size + self.pending, 0, 0
        return new

    def _compact(self) -> None:
        rows = np.unique(np.concatenate([each.path for each in self._known]))
        for prompt in self._known:
            prompt.path = rows.searchsorted(prompt.path)
        self.size = len(rows) - self.pending
        if len(rows) > self._capacity:
            self._capacity = int(_SPARE * len(rows)) if self.layers else len(rows)
        kept = torch.from_numpy(rows[: self.size])
        for layer, (keys, values) in enumerate(self.layers):
            self.layers[layer] = self._keep(keys, kept), self._keep(values, kept)

    def _keep(self, buffer: Tensor, rows: Tensor) -> Tensor:
        """In place if it can, since a recorded decode step reads that address."""
        target = buffer if len(buffer) == self._capacity else self._new_buffer(buffer, buffer.dtype)
        target[: len(rows)] = buffer.index_select(0, upload(rows, buffer.device))
        return target

    def _new_buffer(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        """Zeros, since the decoding kernel's reference multiplies the rows that it masks."""
        return like.new_zeros(self._capacity, like.shape[1], dtype=dtype)
