"""Evaluates and scores the held-out rows before and after training, and keeps the results in the trainer's log."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from textwrap import indent
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from trainboost_cli.evaluation import in_training
from trainboost_cli.evaluation.encoding import Settings
from trainboost_cli.evaluation.scores import Scores, compare
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.loading import Inputs
from trainboost_cli.methods.online import with_own_columns
from trainboost_cli.run.answers import answers
from trainboost_cli.run.early_stopping import check_best_metric, kept_step
from trainboost_cli.run.episodes import Agent, describe_calls
from trainboost_cli.run.held_out import held_out_figures
from trainboost_kit.host.files import write_atomic
from trainboost_kit.host.progress import phase
from trainboost_kit.models.training_record import PromptForm

_SCORES = "scores_before.json"


class BeforeAndAfter(TrainerCallback):
    """Each checkpoint holds the first scores, since a resumed run no longer has the weights that gave them."""

    def __init__(self, job: Job, inputs: Inputs, trainer: Trainer, resume: Path | None) -> None:
        self._job, self._inputs, self._trainer = job, inputs, trainer
        self._first_entry: dict[str, Any] | None = None
        self._first_scores: Scores | None = None
        if job.metric:
            rows = in_training.held_out_rows(job, inputs)
            self._scored = {"format_version": 1, "rows": rows.digest, "metrics": sorted(job.metric)}
            with suppress(OSError, ValueError):  # the run began without --metric
                if resume and (saved := json.loads((resume / _SCORES).read_bytes())).items() >= self._scored.items():
                    self._first_scores = Scores.from_json(saved)
        trainer.add_callback(self)

    def evaluate(self) -> list[str]:
        """The lines to show. Call it on every rank."""
        job, trainer = self._job, self._trainer
        if trainer.eval_dataset is None:
            return []
        with phase("Evaluating"):
            logs = trainer.evaluate()
        entry = trainer.state.log_history[-1]
        entry["step"] = kept_step(trainer)
        if not entry["step"]:
            check_best_metric(job.args, logs)
            self._first_entry = entry
        lines = [f"held-out {name}: {value:.3f}" for name, value in held_out_figures(job.method, logs).items()]
        for source in self._inputs.splits.held_out_parts:
            figures = (f"{name} {value:.3f}" for name, value in held_out_figures(job.method, logs, source).items())
            lines.append(f"  {source}: {', '.join(figures)}")
        return [*lines, "By --metric:", indent(self._score(entry), "  ")] if job.metric else lines

    def sample(self, form: PromptForm | None, template_kwargs: Mapping[str, Any]) -> list[str]:
        """The lines of --sample_prompt, with any calls of tools."""
        job, model, processor = self._job, self._trainer.model, self._trainer.processing_class
        example, calls = {"prompt": job.sample_prompt, "chat_template_kwargs": template_kwargs}, list[str]()
        with phase("Answering the sample prompt"):
            if job.toolbox:
                agent = Agent(processor, self._inputs.config, job.toolbox, job.args.max_tool_calling_iterations)
                # An environment's `reset` may need columns, so it gets the first row's.
                columns = next(iter(with_own_columns(self._inputs.splits.train)[0]))
                episode = agent.begin(example, job.args.max_completion_length or Settings().max_new_tokens, columns)
                (text,) = agent.answers(model, [episode])
                calls = describe_calls(episode.messages)
            else:
                (text,) = answers(model, processor, [example], form=form, max_new_tokens=60)
        return [" ".join(each.split()) for each in (f"prompt: {job.sample_prompt}", *calls, f"answer: {text}")]

    def _score(self, entry: dict[str, Any]) -> str:
        scores, first = in_training.score_trainer(self._job, self._inputs, self._trainer), self._first_scores
        for name, value in scores.means.items():  # the trainer may have a figure of that name, computed otherwise
            entry[f"eval_metric_{name}" if f"eval_{name}" in entry else f"eval_{name}"] = _number(value)
        if not entry["step"]:
            self._first_scores = scores
            return str(scores)
        if first is None:
            return f"{scores}\nThe run began with other metrics or held-out rows, so there is no change to show."
        for name in scores.values:
            change = compare(first, scores, name)
            entry[f"change_in_{name}"] = {key: _number(getattr(change, key)) for key in ("value", "low", "high")}
            entry[f"change_in_{name}"]["verdict"] = str(change)
        return f"{scores}\n{in_training.describe_change(first, scores)}"

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        if self._first_entry:  # training begins with an empty log
            state.log_history.insert(0, self._first_entry)

    def on_checkpoint(self, folder: Path) -> None:
        if self._first_scores and self._job.args.should_save:
            write_atomic(folder / _SCORES, json.dumps(self._scored | self._first_scores.to_json()))


def _number(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
