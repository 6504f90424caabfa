"""A tokenised conversation with several branches: how it is stored in one row, cut, and put into a batch.

The row holds each distinct token once. An id of `-1 - n` begins a branch that shares the first n tokens of the one
before it. So a tree needs no column that TRL would drop, and samplers see the length that is computed.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from datasets.fingerprint import Hasher
from trl import SFTConfig
from trl.data_utils import common_prefix_length

from trainboost_cli.methods.tokenizing import BATCH_ROWS
from trainboost_kit.compat.trl import fingerprint
from trainboost_kit.contracts.head import IGNORE_INDEX
from trainboost_kit.data.fields import Example

TREES = "trainboost_trees"
"""A column that marks the data sets that may hold trees."""
REPEATS = "trainboost_repeats"
"""A key of a batch: how many of its tokens repeat those of an earlier branch."""


class Branch(NamedTuple):
    input_ids: list[int]
    labels: list[int]

    def cut(self, kept: slice) -> "Branch":
        return Branch(self.input_ids[kept], self.labels[kept])

    @property
    def first_label(self) -> int:
        """Its length, if it has none."""
        return common_prefix_length(self.labels, [IGNORE_INDEX] * len(self.labels))


def fold(branches: Iterable[Branch]) -> Branch:
    """One row for them all. A branch that extends the one before it joins that one."""
    row, previous = Branch([], []), list[int]()
    for branch in branches:
        shared = min(common_prefix_length(previous, branch.input_ids), branch.first_label)
        forks = shared < len(previous)
        row.input_ids.extend([-1 - shared] * forks + branch.input_ids[shared:])
        row.labels.extend([IGNORE_INDEX] * forks + branch.labels[shared:])
        previous = branch.input_ids
    return row


def unfold(row: Branch) -> Iterator[Branch]:
    """Each branch from its start. A token has its label only in its first branch."""
    forks = [at for at, each in enumerate(row.input_ids) if each < 0]
    previous = list[int]()
    for fork, end in pairwise([-1, *forks, len(row.input_ids)]):
        shared, own = 0 if fork < 0 else -1 - row.input_ids[fork], row.cut(slice(fork + 1, end))
        previous = previous[:shared] + own.input_ids
        yield Branch(previous, [IGNORE_INDEX] * shared + own.labels)


def distinct_tokens(row: Branch) -> int:
    return sum(each >= 0 for each in row.input_ids)


def kept_tokens(args: SFTConfig, packing: bool) -> slice:
    """Those of a sequence that TRL keeps."""
    limit = None if packing and args.packing_strategy != "bfd" else args.max_length
    return slice(-limit, None) if limit and args.truncation_mode == "keep_end" and not packing else slice(limit)


def fit(row: Branch, args: SFTConfig, packing: bool) -> list[Branch]:
    """Cut each branch as TRL cuts a row. For packing, divide the tree into parts that a block holds whole."""
    if packing and min(row.input_ids, default=0) >= 0:
        return [row]
    block, groups = 0 if args.packing_strategy == "wrapped" else args.max_length, list[list[Branch]]()
    for branch in (each.cut(kept_tokens(args, packing)) for each in unfold(row)):
        if args.max_length and branch.first_label == len(branch.labels):
            continue
        if not groups or (packing and len(fold([*groups[-1], branch]).input_ids) > block):
            groups.append([])
        groups[-1].append(branch)
    return [*map(fold, groups)]


def fit_rows(rows: Any, args: SFTConfig, packing: bool) -> Any:
    options: Example = {"batch_size": 1}  # a stream isn't read ahead
    if isinstance(rows, Dataset):
        settings = packing, args.max_length, args.truncation_mode, args.packing_strategy
        options = {"batch_size": BATCH_ROWS, "new_fingerprint": Hasher.hash((fingerprint(rows), fit, settings))}
    return rows.select_columns([*Branch._fields]).map(partial(_fit_batch, args, packing), batched=True, **options)


def _fit_batch(args: SFTConfig, packing: bool, batch: Example) -> Example:
    rows = [each for row in map(Branch, batch["input_ids"], batch["labels"]) for each in fit(row, args, packing)]
    return {name: [getattr(each, name) for each in rows] for name in Branch._fields}


@dataclass
class TreeCollator:
    """Hands TRL's collator each branch as a row, or in a packed block as a document, so any model can run them."""

    stock: Callable[[list[Example]], Example]
    counts_repeats: bool = False

    def __call__(self, examples: list[Example]) -> Example:
        rows, repeats = list[Example](), 0
        for example in examples:
            whole = Branch(example["input_ids"], example["labels"])
            ends = accumulate(example.get("seq_lengths", [len(whole.labels)]), initial=0)
            branches = [each for span in pairwise(ends) for each in unfold(whole.cut(slice(*span)))]
            lengths = [len(each.labels) for each in branches]
            repeats += sum(lengths) - distinct_tokens(whole)
            if "seq_lengths" in example:
                joined = Branch(*([value for each in part for value in each] for part in zip(*branches, strict=True)))
                rows.append(joined._asdict() | {"seq_lengths": lengths})
            else:
                rows += [each._asdict() for each in branches]
        return self.stock(rows) | ({REPEATS: torch.tensor(repeats)} if self.counts_repeats else {})
