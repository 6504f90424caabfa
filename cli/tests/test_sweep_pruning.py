"""Which trials go on, and which settings come next, on made-up curves."""

from itertools import islice

import pytest

from trainboost_cli.sweep.proposing import propose
from trainboost_cli.sweep.pruning import Ranking
from trainboost_cli.sweep.record import Trial
from trainboost_cli.sweep.space import Varied, read_space


def trials_of(*curves, **settings):
    return [
        Trial(at + 1, {name: values[at] for name, values in settings.items()}, looks=[{"loss": each} for each in curve])
        for at, curve in enumerate(curves)
    ]


def kept(trials, metric="loss"):
    ranking = Ranking(metric, [Varied(name, []) for name in trials[0].settings])
    return [each.number for each in trials if not ranking.is_losing(each, trials)]


def test_a_third_go_on_and_so_does_the_best_slow_starter():
    curves = [[loss] for loss in range(1, 9)]
    assert kept(trials_of(*curves, lora_r=[8] * 4 + [4] * 4)) == [1, 2, 3]
    assert kept(trials_of(*curves, num_train_epochs=[3] * 4 + [1] * 4)) == [1, 2, 3, 5]


@pytest.mark.parametrize(("second", "expected"), [([2.2, 1.1], [1]), ([3, 1.1], [1, 2]), ([2, 1.004], [1, 2])])
def test_the_runner_up_goes_on_if_it_is_close_or_closing(second, expected):
    assert kept(trials_of([2, 1], second, [4, 1.5])) == expected


def test_a_metric_stops_no_trial_that_leads_by_the_loss():
    trials = trials_of(*([loss] for loss in range(1, 9)))
    for trial in trials:
        trial.looks[0]["exact"] = trial.number / 10
    assert kept(trials, "exact") == [1, 2, 3, 6, 7, 8]


@pytest.mark.parametrize(("end", "revived"), [(0.9, None), (1.05, 2), (None, 2)])
def test_a_stopped_trial_comes_back_if_the_leader_overfits_or_fails(end, revived):
    leader, *others = trials = trials_of([2, 1], [2.5, 1.5], [3])
    leader.state, leader.scores, leader.last_look = ("finished", *[{"loss": end}] * 2) if end else ("failed", {}, {})
    for each in others:
        each.state = "stopped"
    assert getattr(Ranking("loss", []).to_revive(trials), "number", None) == revived


def test_a_small_range_runs_out_without_a_repeat():
    space = [Varied("lora_r", [1, 3], "integer"), Varied("modules", [["q"], ["q", "v"]])]
    found = [*islice(propose(space, [], Ranking("loss", space), 16), 16)]
    assert sorted((each["lora_r"], len(each["modules"])) for each in found) == [
        (r, n) for r in (1, 2, 3) for n in (1, 2)
    ]


@pytest.mark.parametrize(
    ("text", "values", "scale"),
    [
        ('optim_args={"a": 1, "b": {"c": 2}},{}', ['{"a": 1, "b": {"c": 2}}', "{}"], None),
        ("--weight-decay=0.0..1e-1", ["0.0", "1e-1"], "linear"),
        ("lora_r=4..64:log", ["4", "64"], "integer log"),
        ("model=../a,../b", ["../a", "../b"], None),
    ],
)
def test_values_are_split(text, values, scale):
    (varied,) = read_space([text])
    assert (varied.values, varied.scale) == (values, scale)
