"""Ranks the trials, and chooses those that go on: successive halving, with guards for slow starters.

Of 8 trials, all take 10% of their steps, 3 go on to 30%, and 1 or 2 to the end: the steps of 2.1 or 2.8 runs.
"""

import math
from collections.abc import Sequence

from trainboost_cli.evaluation.in_training import is_higher_better
from trainboost_cli.sweep.record import Scores, Trial
from trainboost_cli.sweep.sharing import STEPS
from trainboost_cli.sweep.space import Varied, matches

LOOKS = (0.1, 0.3)
"""The shares of its own steps after which a trial pauses."""
ROUND = 8
"""The trials that begin together."""

_FIRST_KEPT, _KEPT_SHARE = 3, 1 / 3
_OVERFIT = 1.01
_NEAR, _OF_MOVEMENT = 0.005, 0.25
# These change how far along a trial is at a share of its steps, so an early lead says little.
_PACE = (*STEPS, "lr_scheduler_*", "warmup_*", "optim", "early_stopping_patience", "model_name_or_path", "use_peft")


class Ranking:
    def __init__(self, metric: str, space: Sequence[Varied]) -> None:
        self.metric, self._sign = metric, -1 if is_higher_better(metric) else 1
        self._paces = [each.name for each in space if matches(each.key, _PACE)]

    def cost(self, scores: Scores) -> tuple[float, float]:
        """Lower is better. The loss, where it can be compared, breaks a tie."""
        return self._sign * scores[self.metric], scores.get("loss", 0.0)

    def finished(self, trials: Sequence[Trial]) -> list[Trial]:
        return sorted((each for each in trials if each.state == "finished"), key=lambda each: self.cost(each.scores))

    def by_promise(self, trials: Sequence[Trial]) -> list[Trial]:
        """Those that came furthest first, and then by their last look."""
        looked = (each for each in trials if each.looks)
        return sorted(looked, key=lambda each: (-len(each.looks), self.cost(each.looks[-1])))

    def is_losing(self, trial: Trial, trials: Sequence[Trial]) -> bool:
        """Judge a trial by its last look, against all that had the same one and haven't failed."""
        at = len(trial.looks) - 1
        rivals = [each for each in trials if len(each.looks) > at and each.state != "failed"]
        ahead = [each for each in rivals if self.cost(each.looks[at]) < self.cost(trial.looks[at])]
        kept = 1 if at else max(_FIRST_KEPT, math.ceil(len(rivals) * _KEPT_SHARE))
        if len(ahead) < kept:
            return False
        if any(all(each.settings[name] != trial.settings[name] for each in ahead) for name in self._paces):
            return False  # it is the best of its pace
        loss = trial.looks[at].get("loss")
        if loss is not None and sum(each.looks[at]["loss"] < loss for each in rivals) < kept:
            return False  # a metric on few rows is noisy, so the loss must agree
        return not (at and len(ahead) == 1 and self._is_close(trial, ahead[0]))

    def to_revive(self, trials: Sequence[Trial]) -> Trial | None:
        """A stopped trial that may win after all, since those that went on have failed or got worse."""
        stopped, finished = self.by_promise([each for each in trials if each.state == "stopped"]), self.finished(trials)
        if finished and (end := finished[0].last_look):
            least = min((each.get("loss", math.inf) for each in finished[0].looks), default=math.inf)
            if not (self.metric == "loss" and end["loss"] > _OVERFIT * least):
                stopped = [each for each in stopped if self.cost(each.looks[-1]) < self.cost(end)]
        elif finished:
            return None
        return next(iter(stopped), None)

    def _is_close(self, trial: Trial, leader: Trial) -> bool:
        """Whether the runner-up's gap is tiny, or small beside how far it has moved since the look before."""
        before, now = (
            ours[self.metric] - theirs[self.metric] for ours, theirs in zip(trial.looks, leader.looks, strict=True)
        )
        return abs(now) <= max(_NEAR * abs(leader.looks[-1][self.metric]), _OF_MOVEMENT * abs(now - before))
