"""Decides which of each source's rows are held out, and how often the others are trained."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import datasets
import numpy

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.reading import PLACE, SourceRows
from trainboost_cli.job.sources import Source
from trainboost_kit.data.data_loss import source_of

_MAX_GROWTH = 1000  # of an epoch, by repeated rows

Parts = dict[str, Any]
"""Rows, by their source's name."""


def split_sources(job: Job, sources: Sequence[Source], found: Sequence[SourceRows]) -> tuple[Parts, Parts]:
    """Each source's training and held-out rows. No row is repeated yet, so none can be among both."""
    names, parts = [each.name for each in sources], _by_fractions(job, sources, found)
    size = job.mixture.test_split_size if job.mixture.datasets and job.data_rules > 1 else None
    if size or job.eval_fraction:
        _refuse_shared_files(sources if job.data_rules > 2 else ())
    if job.data_rules < 3 and not job.data_weights and job.mixture.datasets:
        names, parts = names[:1], [concatenate(parts)]
    seed = (job.args.data_seed or job.args.seed) if job.split_seed is None else job.split_seed
    train, held_out = dict(zip(names, parts, strict=True)), Parts()
    for name, source, each in zip(names, sources, found, strict=False):
        for share, rounded in ((size, math.ceil), (job.eval_fraction, round)):
            if not share:
                continue
            rows = train[name]
            if (count := max(1, rounded(share * len(rows)))) >= len(rows):
                each.notes.append(f"{name} has too few rows to hold any out.")
            elif source.has_documents:
                train[name], held_out[name] = _split_documents(name, rows, count, seed, each.notes)
            else:
                train[name], held_out[name] = rows.train_test_split(count, seed=seed).values()
    if (size or job.eval_fraction) and not held_out:
        flag = f"--eval_fraction {job.eval_fraction}" if job.eval_fraction else f"test_split_size {size}"
        raise ConfigurationError(f"{flag} leaves none of the {sum(map(len, parts))} rows to train. Lower it.")
    if held_out and not job.is_evaluated:
        found[0].notes.append("The rows of test_split_size are not trained. To evaluate them, add --eval_strategy.")
    return train, held_out if job.is_evaluated else {}


def join_sources(job: Job, parts: Mapping[str, Any]) -> Any:
    """An epoch. It has every row, and repeats the sources that fall short of their weight."""
    rows, weights, seed = [*parts.values()], job.data_weights, job.args.data_seed or job.args.seed
    if len(rows) == 1 or (job.mixture.datasets and not weights):  # end to end, as in TRL
        return concatenate(rows)
    shares = weights and [each / sum(weights) for each in weights]
    if isinstance(rows[0], datasets.IterableDataset):  # which isn't shuffled, so the sources must take turns
        until = "all_exhausted" if shares else "all_exhausted_without_replacement"
        return datasets.interleave_datasets(rows, shares, seed, stopping_strategy=until)
    if not shares:
        return concatenate(rows)
    total = max(len(each) / share if share else math.inf for each, share in zip(rows, shares, strict=True))
    if total > _MAX_GROWTH * (distinct := sum(map(len, rows))):
        raise ConfigurationError(
            f"--data_weights would repeat {distinct:,} rows to make an epoch of {total:,.0f}. Bring the weights closer."
        )
    repeated, draw = [], numpy.random.default_rng(seed)
    for each, share in zip(rows, shares, strict=True):
        passes, rest = divmod(round(share * total), len(each))
        whole, some = numpy.tile(numpy.arange(len(each)), passes), draw.permutation(len(each))[:rest]
        repeated.append(each.select(numpy.concatenate([whole, some])))
    return concatenate(repeated)


def concatenate(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else datasets.concatenate_datasets(parts)


def _by_fractions(job: Job, sources: Sequence[Source], found: Sequence[SourceRows]) -> list[Any]:
    """For entries with a `fraction`, their first rows, as in TRL: as many as possible with none repeated."""
    shares = [each.fraction for each in job.mixture.datasets if each.fraction is not None and job.data_rules > 1]
    if not shares:
        return [each.rows for each in found]
    total = min(len(each.rows) / share for each, share in zip(found, shares, strict=True) if share)
    parts = [each.rows.select(range(round(share * total))) for each, share in zip(found, shares, strict=True)]
    for source, each, part in zip(sources, found, parts, strict=True):
        if len(part) < len(each.rows):
            each.notes.append(
                f"To match its fraction, {source.name} gives its first {len(part):,} of {len(each.rows):,} rows."
            )
            if job.limits_loss:
                each.data_loss.check()
            each.data_loss.keep_only(part[PLACE])
    return parts


def _refuse_shared_files(sources: Sequence[Source]) -> None:
    owners: dict[object, str] = {}
    for source in sources:
        for path in source.files:
            if (owner := owners.setdefault((path.resolve(), source.columns), source.name)) != source.name:
                raise ConfigurationError(
                    f"{path} is in both {owner} and {source.name}, so its held-out rows would be trained too. "
                    "Name it once; --data_weights repeats a source."
                )


def _split_documents(name: str, rows: Any, count: int, seed: int, notes: list[str]) -> tuple[Any, Any]:
    """Hold out whole documents that have about `count` windows, or if there are none such, the last windows."""
    places = (place for batch in rows.select_columns(PLACE).iter(1024) for place in batch[PLACE])
    sizes = numpy.array([sum(1 for _ in windows) for _, windows in groupby(places, source_of)])
    is_held, total = numpy.zeros(len(sizes), bool), 0
    for at in numpy.random.default_rng(seed).permutation(len(sizes)):
        if abs(total + sizes[at] - count) < abs(total - count) and total + sizes[at] < len(rows):
            is_held[at], total = True, total + sizes[at]
    smallest = numpy.where(is_held, len(rows), sizes).argmin()
    if 2 * total < count and 3 * (total + sizes[smallest]) <= len(rows):
        is_held[smallest], total = True, total + sizes[smallest]
    if 2 * total < count:
        notes.append(f"{name} has too few documents to hold whole ones out, so its last {count:,} windows are.")
        return rows.select(range(len(rows) - count)), rows.select(range(len(rows) - count, len(rows)))
    is_held = is_held.repeat(sizes)
    return rows.select(numpy.flatnonzero(~is_held)), rows.select(numpy.flatnonzero(is_held))
