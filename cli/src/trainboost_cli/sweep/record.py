"""A sweep's folder: sweep.json, from which it goes on, a folder for each trial, and the best run."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainboost import ConfigurationError
from trainboost_cli.run import output
from trainboost_kit.host.files import write_atomic

RECORD, PAGE, BEST, CONFIG = "sweep.json", "sweep.html", "best", "config.yaml"
WRITTEN = (RECORD, PAGE, BEST, "trials")
_VERSION = 1

Scores = dict[str, float]


@dataclass
class Trial:
    number: int
    settings: dict[str, Any]
    state: Literal["waiting", "finished", "stopped", "failed"] = "waiting"
    scores: Scores = field(default_factory=dict)
    """At its end, on all held-out rows."""
    looks: list[Scores] = field(default_factory=list)
    """At each pause, on some of them."""
    last_look: Scores = field(default_factory=dict)
    """At its end, on the rows of the looks."""
    progress: list[float] = field(default_factory=list)
    """The share of its steps that it had taken at each pause."""
    is_revived: bool = False
    """It was stopped, and then given a whole run."""
    starts: list[int] = field(default_factory=list)
    """The step of each start that hasn't ended. There are several only if the process was killed."""
    seconds: float = 0.0
    error: str | None = None


class Record:
    """Make it once the folder is locked. `job` tells this sweep from another."""

    def __init__(self, folder: Path, job: dict[str, Any], overwrites: bool) -> None:
        self.folder, self._job, saved = folder, job, read_record(folder)
        # If every trial failed, nothing is lost, and the cause may have been mended since.
        if saved and (overwrites or all(each["state"] == "failed" for each in saved["trials"])):
            for name in (BEST, "trials"):
                shutil.rmtree(folder / name, ignore_errors=True)
            (folder / PAGE).unlink(missing_ok=True)
            saved = {}
        then = saved.get("job", job)
        if different := [key for key in then | job if then.get(key) != job.get(key)]:
            changes = "; ".join(f"{key} was {then.get(key)}, and now it is {job.get(key)}" for key in different)
            raise ConfigurationError(
                f"{folder} holds another sweep: {changes}. Choose another --output, or add --overwrite to replace it."
            )
        self.trials = [Trial(**each) for each in saved.get("trials", ())]
        self.before: Scores = saved.get("before", {})
        for trial in self.trials:
            is_gone = not (self.folder_of(trial).exists() or (folder / BEST).exists())
            if trial.number == saved.get("best_trial") and is_gone:  # the user has moved it
                trial.state, trial.scores, trial.is_revived = "waiting", {}, True

    def folder_of(self, trial: Trial) -> Path:
        return self.folder / "trials" / str(trial.number)

    def save(self, metric: str, finished: Sequence[Trial]) -> None:
        """Then tidy the folder, which is safe to repeat after a kill. `finished` has the best first."""
        best = finished[0] if finished else None
        found = {"best": best and best.settings, "best_trial": best and best.number, "metric": metric}
        rest = {"before": self.before, "trials": [*map(asdict, self.trials)], "job": self._job, "version": _VERSION}
        write_atomic(self.folder / RECORD, json.dumps(found | rest, indent=2))
        for trial in (each for each in self.trials if each.state != "waiting"):
            for checkpoint in output.checkpoints_after(self.folder_of(trial), 0):
                output.remove_checkpoint(checkpoint)
        if best and self.folder_of(best).exists():
            for earlier in finished[1:]:  # the one in `best` has no folder among the trials
                if (self.folder / BEST).exists() and not self.folder_of(earlier).exists():
                    (self.folder / BEST).rename(self.folder_of(earlier))
            self.folder_of(best).rename(self.folder / BEST)
        for trial in finished[1:]:  # adapters are small, and stay
            for weights in self.folder_of(trial).glob("model*.safetensors*"):
                weights.unlink()


def read_record(folder: Path) -> dict[str, Any]:
    """The saved sweep, or nothing for an empty folder. Any other folder is refused."""
    if not (names := sorted(each.name for each in folder.glob("*") if not each.name.startswith("."))):
        return {}
    try:
        saved = json.loads((folder / RECORD).read_bytes())
        if saved["version"] == _VERSION and isinstance(saved["job"], dict):
            [Trial(**each) for each in saved["trials"]]
            return saved
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise ConfigurationError(
        f"{folder} holds no sweep that this version can go on with, and has other files: {', '.join(names[:5])}. "
        "Choose a new or empty folder as --output."
    )
