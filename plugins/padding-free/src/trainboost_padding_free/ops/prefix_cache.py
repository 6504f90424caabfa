"""The keys and values of a rollout: one copy of each distinct prefix, and what each row has generated since."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainboost_kit.kernels.tensors import cast, product_dtype, upload
from trainboost_padding_free.ops.decoding import ATTEND_NEW_TOKENS, Pair
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Indices

_MIN_GROWTH = 64  # steps


class PrefixCache:
    """`paths` has the flat indices of each row's prompt. The layers must call it in order."""

    def __init__(self, paths: list[Indices], max_steps: int) -> None:
        self.steps = 0
        """Tokens that each running row has been given since its prompt."""
        self.running: Indices = np.argsort([path[-1] for path in paths], kind="stable")
        """The unfinished rows. Those that share a prefix are neighbours."""
        self._runs, self._max_steps = _find_runs(paths), max_steps
        self._prompts: list[Pair] = []
        self._own: list[Pair] = []
        self._tables: dict[torch.device, tuple[Tensor, Tensor, Tensor]] = {}
        self._layer = 0

    def store_prompts(self, key: Tensor, value: Tensor) -> None:
        """Takes a layer's keys and values for the flat prompts, as `[1, heads, tokens, width]`."""
        dtype = product_dtype(value)
        keys, values = (cast(each[0].transpose(0, 1).flatten(1), dtype).contiguous() for each in (key, value))
        self._prompts.append((keys, values))
        self._own.append((_new_buffer(keys, len(self._runs), 0), _new_buffer(values, len(self._runs), 0)))

    def drop(self, finished: NDArray[np.bool_]) -> None:
        """Takes a mask over all rows. One row always stays, since other ranks may need this rank to run its layers."""
        running = self.running[~finished[self.running]]
        if len(running) < len(self.running):
            self.running, self._tables = running if len(running) else self.running[:1], {}

    def start_step(self, device: torch.device) -> Tensor:
        """Gives the running rows, whose new tokens each layer must then `attend` with."""
        self.steps, self._layer = self.steps + 1, 0
        return self._tables_on(device)[2]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Tensor:
        """From `[rows, heads, 1, width]` to `[rows, 1, heads, width]`."""
        prompt, own, rows = self._prompts[self._layer], self._own[self._layer], len(query)
        if own[0].shape[1] < self.steps:
            own = self._own[self._layer] = self._grown(own[0]), self._grown(own[1])
        self._layer += 1
        (slots, runs, indices), dtype = self._tables_on(query.device), prompt[0].dtype
        for stored, new in zip(own, (key, value), strict=True):
            stored.select(1, self.steps - 1).index_copy_(0, indices, cast(new, dtype).reshape(rows, -1))
        query = cast(query.squeeze(2), dtype).contiguous()
        return ATTEND_NEW_TOKENS(query, prompt, own, slots, runs, self.steps, settings).unsqueeze(1)

    def _grown(self, stored: Tensor) -> Tensor:
        rows, capacity, _ = stored.shape
        wanted = min(capacity + max(_MIN_GROWTH, capacity // 4), self._max_steps)
        larger = _new_buffer(stored, rows, max(wanted, self.steps))
        larger[:, :capacity] = stored
        return larger

    def _tables_on(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        if device not in self._tables:
            running, runs = (upload(torch.from_numpy(each), device) for each in (self.running, self._runs))
            self._tables[device] = running.int(), runs, running
        return self._tables[device]


def _new_buffer(like: Tensor, rows: int, steps: int) -> Tensor:
    return like.new_empty(rows, steps, like.shape[-1])


def _find_runs(paths: list[Indices]) -> np.ndarray:
    """Cuts each path wherever another branches off, so that rows with a common prefix have the same runs for it."""
    users = np.bincount(np.concatenate(paths))
    starts = [np.append(0, np.flatnonzero((np.diff(path) != 1) | (np.diff(users[path]) != 0)) + 1) for path in paths]
    runs = np.zeros((len(paths), max(map(len, starts)), 2), np.int32)
    for row, (path, first) in enumerate(zip(paths, starts, strict=True)):
        runs[row, : len(first)] = np.stack((path[first], np.diff(first, append=len(path))), 1)
    return runs
