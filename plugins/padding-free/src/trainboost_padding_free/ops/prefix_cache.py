"""The keys and values of a rollout: one copy of each distinct prefix, and what each row has generated since."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainboost_kit.kernels.tensors import cast, upload
from trainboost_padding_free.ops.decoding import ATTEND_NEW_TOKENS, Pair, store_new_tokens
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Indices

_MIN_GROWTH = 64  # steps


class Tables(NamedTuple):
    """What a step reads on one device. They keep their addresses until rows are dropped or a buffer grows."""

    rows: Tensor
    slots: Tensor
    runs: Tensor
    counters: Tensor
    """Each step adds one to all of these. The rest are its parts, with a number for each running row."""
    steps: Tensor
    positions: Tensor
    places: Tensor
    """Where the new key and value go."""


class PrefixCache:
    """`paths` has the rows of each prompt in a `PromptPool`. Layers must call it in order."""

    is_decoding = True

    def __init__(self, paths: list[Indices], max_steps: int) -> None:
        self.steps = np.zeros(len(paths), np.int64)
        """Tokens that each row has been given since its prompt."""
        self._ends = np.zeros_like(self.steps)
        self.running: Indices = np.argsort([path[-1] for path in paths], kind="stable")
        """The unfinished rows. Those that share a prefix are neighbours."""
        self._runs, self._max_steps = _find_runs(paths), max_steps
        self._prompts: list[Pair] = []
        self.own: list[Pair] = []
        self._tables: dict[torch.device, Tables] = {}
        self._layer = self._capacity = 0

    def admit(self, prompts: list[Pair], paths: dict[int, Indices], new: list[int]) -> None:
        """Takes the pool's layers. `paths` has every unfinished row, of which the `new` ones begin."""
        self.own = self.own or [self._new_own(*pair) for pair in prompts]
        if not paths:
            return
        runs, rows = _find_runs([*paths.values()]), [*paths]
        depth = max(runs.shape[1], self._runs.shape[1])
        if depth > self._runs.shape[1] or not self._prompts or prompts[0][0] is not self._prompts[0][0]:
            self._tables = {}
        self._prompts, self._runs = [*prompts], np.zeros((len(self._runs), depth, 2), np.int32)
        self._runs[rows, : runs.shape[1]] = runs
        self.steps[new], self._ends[rows] = 0, [len(path) - 1 for path in paths.values()]
        self._update_tables()

    def release(self, rows: list[int]) -> None:
        """These rows run on with no prompt and from the first position, so they cost little and overrun nothing."""
        self._runs[rows], self.steps[rows], self._ends[rows] = 0, 0, -1
        self._update_tables()

    def drop(self, finished: NDArray[np.bool_]) -> None:
        """Takes a mask over all rows. One row always stays, since other ranks may need this rank to run its layers."""
        running = self.running[~finished[self.running]]
        if len(running) < len(self.running):
            self.running, self._tables = running if len(running) else self.running[:1], {}

    def reserve(self, size: int) -> None:
        """Makes room now for as many steps as fit in that many bytes."""
        step_bytes = len(self._runs) * sum(each[0].nbytes for pair in self._prompts for each in pair)
        self._grow(min(size // max(step_bytes, 1), self._max_steps))

    def start_step(self, device: torch.device) -> Tables:
        """Each layer must then `attend` with the new tokens of the running rows."""
        self._layer = 0
        self.steps[self.running] += 1
        if self._capacity < (steps := int(self.steps.max())):
            wanted = min(self._capacity + max(_MIN_GROWTH, self._capacity // 4), self._max_steps)
            self._grow(max(wanted, steps))
        for tables in self._tables.values():
            tables.counters.add_(1)
        return self._tables_on(device)

    def rewind(self) -> None:
        """To the first layer, so that this step can run again."""
        self._layer = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Tensor:
        """From `[rows, heads, 1, width]` to `[rows, 1, heads, width]`."""
        prompt, own, rows = self._prompts[self._layer], self.own[self._layer], len(query)
        self._layer += 1
        tables, dtype = self._tables_on(query.device), prompt[0].dtype
        store_new_tokens(own, [cast(each, dtype).reshape(rows, -1) for each in (key, value)], tables.places)
        query = cast(query.squeeze(2), dtype).contiguous()
        return ATTEND_NEW_TOKENS(query, prompt, own, tables.slots, tables.runs, tables.steps, settings).unsqueeze(1)

    def _grow(self, capacity: int) -> None:
        if capacity > self._capacity:
            for layer, (keys, values) in enumerate(self.own):
                self.own[layer] = _grown(keys, capacity), _grown(values, capacity)
            self._capacity, self._tables = capacity, {}

    def _tables_on(self, device: torch.device) -> Tables:
        if device not in self._tables:
            rows, runs, counters = (upload(torch.from_numpy(x), device) for x in self._host_tables())
            self._tables[device] = Tables(rows, rows.int(), runs, counters, *counters)
        return self._tables[device]

    def _update_tables(self) -> None:
        """In place, so that a recorded step stays valid."""
        for device, tables in self._tables.items():
            for table, values in zip((tables.rows, tables.runs, tables.counters), self._host_tables(), strict=True):
                table.copy_(upload(torch.from_numpy(values), device))

    def _host_tables(self) -> tuple[np.ndarray, ...]:
        rows, steps = self.running, self.steps[self.running]
        return rows, self._runs, np.stack((steps, self._ends[rows] + steps, rows * self._capacity + steps - 1))

    def _new_own(self, keys: Tensor, values: Tensor) -> Pair:
        return _new_buffer(keys, len(self._runs), 0), _new_buffer(values, len(self._runs), 0)


def _grown(stored: Tensor, capacity: int) -> Tensor:
    larger = _new_buffer(stored, len(stored), capacity)
    larger[:, : stored.shape[1]] = stored
    return larger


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
