"""Token-budget batches, balanced across ranks."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import seed_worker

from trainboost import ConfigurationError

if TYPE_CHECKING:
    from transformers import Trainer


class MultipackSampler:
    """Yields every rank's batches in turn, as accelerate expects: rank r takes every `ranks`-th, from the r-th.

    Each epoch has every example once, and the same number of batches, since the trainer counts them only once.
    The batches depend on nothing but the seed and the epoch, so a resumed run finds the same ones.
    """

    def __init__(
        self, lengths: Sequence[int], max_tokens: int, ranks: int, seed: int, epoch: Callable[[], int]
    ) -> None:
        self._lengths = np.asarray(lengths)
        self._max_tokens, self._ranks, self._seed, self._epoch = max_tokens, ranks, seed, epoch
        if self._lengths.max() > max_tokens:
            raise ConfigurationError(
                f"multipack's max_tokens is {max_tokens}, but an example has {self._lengths.max()} tokens. "
                "Raise max_tokens, or lower the trainer's max_length."
            )
        self._count = self._fewest_batches()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[list[int]]:
        random = np.random.default_rng((self._seed, self._epoch()))
        shuffled = random.permutation(len(self._lengths))
        # Noise in the order of lengths varies the batches. The last try has none, and is known to fit.
        for noise in (0.5, 0.1, 0):
            noisy = self._lengths[shuffled] * random.uniform(1 - noise, 1 + noise, len(shuffled))
            batches = self._assign(shuffled[np.argsort(-noisy, kind="stable")], self._count)
            if batches[-1][0] <= self._max_tokens:
                break
        # Batches of similar size run in the same step, so that no rank waits for another.
        for step in random.permutation(self._count // self._ranks):
            for rank in random.permutation(self._ranks):
                yield batches[step * self._ranks + rank][2]

    def _fewest_batches(self) -> int:
        longest_first = np.argsort(-self._lengths)
        most = len(self._lengths) // self._ranks * self._ranks  # no batch may be empty
        count = self._lengths.sum() / self._max_tokens
        while most:
            count = min(most, max(1, math.ceil(count / self._ranks)) * self._ranks)
            if self._assign(longest_first, count)[-1][0] <= self._max_tokens:
                return count
            if count == most:
                break
            count *= 1.01
        raise ConfigurationError(
            f"multipack can't divide {len(self._lengths)} examples among {self._ranks} ranks in batches of "
            f"{self._max_tokens} tokens. Raise max_tokens, or use fewer ranks."
        )

    def _assign(self, order: Any, count: int) -> list[tuple[int, int, list[int]]]:
        """Give each example to the lightest batch so far. The batches come back lightest first, with their sizes."""
        batches: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
        for index, length in zip(order.tolist(), self._lengths[order].tolist(), strict=True):
            size, number, members = batches[0]
            members.append(index)
            heapq.heapreplace(batches, (size + max(length, 1), number, members))
        return sorted(batches)


def install_multipack(trainer: "Trainer", max_tokens: int | None) -> None:
    """Have this trainer instance draw its training batches from a `MultipackSampler`."""
    args, dataset = trainer.args, trainer.train_dataset
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise ConfigurationError("multipack must know every length in advance. Load the data without streaming.")
    if args.accelerator_config.split_batches or args.accelerator_config.dispatch_batches:
        raise ConfigurationError("multipack assigns batches to ranks itself. Unset split_batches and dispatch_batches.")
    lengths = _lengths(dataset)
    # By default, as many tokens as an ordinary batch holds on average.
    budget = max_tokens or max(max(lengths), math.ceil(args.per_device_train_batch_size * np.mean(lengths)))
    seed = args.seed if args.data_seed is None else args.data_seed
    # From the trainer's state, because `set_epoch` doesn't reach a sharded sampler after a resume.
    sampler = MultipackSampler(lengths, budget, args.world_size, seed, lambda: int(trainer.state.epoch or 0))
    stock_loader = trainer.get_train_dataloader

    def get_train_dataloader() -> Any:
        stock = stock_loader()  # for its data set and collator, which have unused columns removed
        kept = ("collate_fn", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
        loader = DataLoader(
            stock.dataset,
            batch_sampler=sampler,
            worker_init_fn=partial(seed_worker, num_workers=stock.num_workers, rank=args.process_index),
            **{name: getattr(stock, name) for name in kept},
        )
        return trainer.accelerator.prepare(loader)

    trainer.get_train_dataloader = get_train_dataloader


def _lengths(dataset: Any) -> list[int]:
    if "input_ids" not in dataset[0]:
        raise ConfigurationError("multipack needs tokenised examples. Give the data set an 'input_ids' column.")
    if not hasattr(dataset, "with_format") or dataset.format["type"] == "custom":
        return [len(dataset[index]["input_ids"]) for index in range(len(dataset))]
    tables = dataset.select_columns("input_ids").with_format("arrow").iter(batch_size=10_000)
    return [length for table in tables for length in table["input_ids"].combine_chunks().value_lengths().to_pylist()]
