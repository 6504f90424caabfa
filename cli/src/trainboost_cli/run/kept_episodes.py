"""Keeps a few whole episodes for the report: from the first batch of rollouts, and from the latest."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback

from trainboost_cli.report.episodes import parts_html, parts_of
from trainboost_cli.report.page import as_html
from trainboost_kit.compat import trainer as internals
from trainboost_kit.host.files import write_atomic

_FILE = "_episodes.json"  # it has rows of the data, and uploads skip names that begin with an underscore
_VERSION = 1


class KeptEpisodes(TrainerCallback):
    def __init__(self, trainer: Trainer, resume: Path | None) -> None:
        self._trainer, self._kept = trainer, dict[str, Any]()
        with suppress(OSError, ValueError, KeyError):  # the episodes then start at the resume
            if resume and (saved := json.loads((resume / _FILE).read_bytes()))["format_version"] == _VERSION:
                self._kept = saved["episodes"]
        if hasattr(trainer, "reward_funcs") and trainer.args.should_save:
            internals.rebind(trainer, "rewards", partial(self._keep, internals.method(trainer, "rewards")))
            trainer.add_callback(self)

    def _keep(self, stock: Callable[..., Tensor], rows: Any, prompts: Any, completions: Any, *more: Any) -> Tensor:
        """The best, a middle and the worst of this rank's."""
        trainer, rewards = self._trainer, stock(rows, prompts, completions, *more)
        if not trainer.model.training:
            return rewards
        own = rewards.view(trainer.args.world_size, len(prompts), -1)[trainer.args.process_index]
        totals, found = (own * trainer.reward_weights.to(own)).nansum(1), []
        ranked = totals.argsort(descending=True, stable=True).tolist()
        for at in dict.fromkeys((ranked[0], ranked[len(ranked) // 2], ranked[-1])):
            title = f"Step {trainer.state.global_step + 1}: reward {float(totals[at]):.3g}"
            each = ", ".join(map("{} {:.3g}".format, trainer.reward_func_names, own[at].tolist()))
            is_text = isinstance(prompts[at], str)
            plain = [{"role": "prompt", "content": prompts[at]}, {"role": "completion", "content": completions[at]}]
            found.append([f"{title} ({each})", parts_of(plain if is_text else prompts[at] + completions[at])])
        self._kept["last" if self._kept else "first"] = found
        return rewards

    def on_checkpoint(self, folder: Path) -> None:
        write_atomic(folder / _FILE, json.dumps({"format_version": _VERSION, "episodes": self._kept}))

    def html(self) -> str:
        sections = [
            f"<details{' open' * (at == 0)}><summary>{as_html(title)}</summary>{parts_html(parts)}</details>"
            for episodes in self._kept.values()
            for at, (title, parts) in enumerate(episodes)
        ]
        about = "<h2>Episodes</h2><p>The best, a middle and the worst, of the first rollouts and of the last.</p>"
        return about + "".join(sections) if sections else ""
