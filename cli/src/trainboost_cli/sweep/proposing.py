"""Chooses the next settings, with Optuna."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import create_trial

from trainboost_cli.sweep.pruning import ROUND, Ranking
from trainboost_cli.sweep.record import Trial
from trainboost_cli.sweep.space import Varied

_MOST_REPEATS = 200


def grid_size(space: Sequence[Varied]) -> float:
    return math.prod(math.inf if each.scale else len(each.values) for each in space)


def propose(
    space: Sequence[Varied], trials: Sequence[Trial], ranking: Ranking, limit: float
) -> Iterator[dict[str, Any]]:
    """Settings that haven't been tried: a whole grid in order, or else those that the results so far suggest."""
    tried = [each.settings for each in trials]
    if grid_size(space) > limit or any(each.scale for each in space):
        return _sample(space, trials, ranking, tried)
    grid = itertools.product(*([(each.name, value) for value in each.values] for each in space))
    return (settings for settings in map(dict, grid) if settings not in tried)


def _sample(
    space: Sequence[Varied], trials: Sequence[Trial], ranking: Ranking, tried: list[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {each.name: _distribution(each) for each in space}
    study = optuna.create_study(sampler=TPESampler(n_startup_trials=ROUND, seed=len(trials)))
    # The sampler only needs an order, in which a stopped trial comes after those that went on.
    order = [*ranking.finished(trials), *ranking.by_promise([each for each in trials if each.state == "stopped"])]
    for trial in trials:
        params = {each.name: _convert(each, trial.settings, each.values.index) for each in space}
        place = order.index(trial) if trial in order else len(trials)
        study.add_trial(create_trial(params=params, distributions=distributions, value=place))
    repeats = 0
    while repeats < _MOST_REPEATS:
        params = study.ask(distributions).params
        settings = {each.name: _convert(each, params, each.values.__getitem__) for each in space}
        if settings not in tried:
            tried.append(settings)
            yield settings
        elif (repeats := repeats + 1) == _MOST_REPEATS // 10:
            study.sampler = RandomSampler(len(trials))


def _distribution(varied: Varied) -> BaseDistribution:
    if not varied.scale:
        return CategoricalDistribution(range(len(varied.values)))  # by place, since a value may be a list
    kind = IntDistribution if "integer" in varied.scale else FloatDistribution
    return kind(varied.values[0], varied.values[1], log="log" in varied.scale)


def _convert(varied: Varied, values: dict[str, Any], for_list: Callable[[Any], Any]) -> Any:
    """Between Optuna's values and the job's. A range's are rounded to a thousandth of it, so that they are short."""
    value = values[varied.name]
    if not varied.scale or isinstance(value, int):
        return value if varied.scale else for_list(value)
    low, high = varied.values
    digits = 2 - math.floor(math.log10(value if "log" in varied.scale else high - low))
    return min(max(round(value, digits), low), high)
