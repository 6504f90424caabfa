"""A sweep's loop. Each next move follows from sweep.json alone, so it goes on from there after any interrupt."""

import gc
import math
import time
from itertools import islice

from trainboost import TrainboostError
from trainboost_cli.failures import Interrupted, is_out_of_memory
from trainboost_cli.run import output, ownership
from trainboost_cli.run.checkpoints import WriteError
from trainboost_cli.sweep import results
from trainboost_cli.sweep.jobs import Jobs
from trainboost_cli.sweep.proposing import grid_size, propose
from trainboost_cli.sweep.pruning import LOOKS, ROUND, Ranking
from trainboost_cli.sweep.record import Record, Trial, read_record
from trainboost_cli.sweep.running import advance
from trainboost_cli.terminal import printable, say

_TRIALS_OF_RANGES = 16
_MOST_KILLS = 3


class Search:
    def __init__(self, jobs: Jobs, trials: int | None, seconds: float | None, prunes: bool) -> None:
        self._jobs, self._ranking = jobs, Ranking(jobs.metrics[0], jobs.space)
        self._deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        size = grid_size(jobs.space)
        self._limit = min(size, trials or (_TRIALS_OF_RANGES if size == math.inf and seconds is None else math.inf))
        self._prunes = prunes and self._limit > 1
        self._go_on = f"Run the same command{', without --overwrite,' * jobs.overwrites} to go on."

    def run(self) -> None:
        jobs = self._jobs
        read_record(jobs.folder)  # the quickest check first
        identity = jobs.check()
        with ownership.claim(jobs.folder):
            self._record = record = Record(jobs.folder, identity, jobs.overwrites)
            count = f"up to {self._limit} settings" if self._limit < math.inf else "settings until the time is up"
            start = f", going on from {jobs.folder}" if record.trials else ""
            say(f"Trying {count}, ranked by the held-out {self._ranking.metric}{start}.")
            try:
                while trial := self._next():
                    self._advance(trial)
            except KeyboardInterrupt as stop:
                raise Interrupted(f"interrupted. {self._go_on}", getattr(stop, "status", 130) - 128) from None
            self._save()
            results.show(record, self._ranking, jobs)

    def _next(self) -> Trial | None:
        trials, ranking = self._record.trials, self._ranking
        waiting = [each for each in trials if each.state == "waiting"]
        if time.monotonic() > self._deadline and trials:
            if ranking.finished(trials):
                return None
            trial = next(iter(ranking.by_promise(waiting) or waiting), None) or ranking.to_revive(trials)
            return trial and self._revive(trial)
        if waiting:
            level = min(len(each.looks) for each in waiting)
            due = [each for each in waiting if len(each.looks) == level]
            judged = (each for each in due if self._prunes and level and not each.is_revived)
            losers = [each for each in judged if ranking.is_losing(each, trials)]
            for each in losers:
                each.state = "stopped"
            say(f"Stopped early: {', '.join(f'trial {each.number}' for each in losers)}." if losers else None)
            return self._next() if losers else (ranking.by_promise(due) or due)[0]
        stopped = (each for each in trials if each.state == "stopped")
        if trial := ranking.to_revive(trials) if self._prunes else next(stopped, None):
            say(f"Trial {trial.number} may win after all, so it gets a whole run.")
            return self._revive(trial)
        count = max(0, min(ROUND, self._limit - len(trials)))
        new = [*islice(propose(self._jobs.space, trials, ranking, self._limit), int(count))]
        trials += [Trial(number, settings) for number, settings in enumerate(new, len(trials) + 1)]
        return self._next() if new else None

    def _revive(self, trial: Trial) -> Trial:
        trial.state, trial.is_revived = "waiting", True
        return trial

    def _advance(self, trial: Trial) -> None:
        pauses = self._prunes and not trial.is_revived and len(trial.looks) < len(LOOKS)
        start, signal, last = time.monotonic(), 0, output.last_checkpoint(self._record.folder_of(trial))
        trial.starts.append(step := output.step_of(last) if last else 0)
        self._save()
        try:
            if trial.starts.count(step) > _MOST_KILLS:
                raise TrainboostError(
                    "The process was killed again and again in this trial, perhaps for lack of memory."
                )
            signal = advance(self._jobs, self._record, trial, LOOKS[len(trial.looks)] if pauses else math.inf)
        except (WriteError, output.NoRoomError, OSError) as error:  # the disk's fault, and not the setting's
            error.__notes__ = [self._go_on]
            raise
        except Exception as error:
            cause = "It ran out of memory." if is_out_of_memory(error) else str(error) or type(error).__name__
            trial.state, trial.error = "failed", printable(" ".join(cause.split()))
        finally:
            trial.starts, trial.seconds = [], round(trial.seconds + time.monotonic() - start, 1)
            self._save()
        gc.collect()  # the trainer is in cycles, and holds the weights
        say(results.describe(trial))
        if signal:
            raise Interrupted(self._go_on, signal)

    def _save(self) -> None:
        self._record.save(self._ranking.metric, self._ranking.finished(self._record.trials))
