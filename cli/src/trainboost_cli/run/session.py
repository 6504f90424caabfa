"""One rank's run of a training command, from the checks to the report."""

import random
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import Trainer, TrainingArguments

from trainboost import AccelerationFramework, ConfigurationError, TrainboostError
from trainboost_cli import machine
from trainboost_cli.credentials import hide_secrets, without_secrets
from trainboost_cli.evaluation.in_training import check_metrics
from trainboost_cli.evaluation.overlap import FILE_NAME as TRAINED_ROWS
from trainboost_cli.failures import is_out_of_memory
from trainboost_cli.job.arguments import Job, changed_values, make_job
from trainboost_cli.job.loading import Inputs, gather_inputs
from trainboost_cli.job.precision import (
    PRODUCTS,
    bfloat16_products,
    describe_precision,
    precision_of,
    without_emulation,
)
from trainboost_cli.job.reading import KEY
from trainboost_cli.memory.fitting import (
    CHECKPOINTING_KEYS,
    check_budget,
    choose_checkpointing,
    choose_devices,
)
from trainboost_cli.report import page
from trainboost_cli.report.curves import curves_of, lines_of
from trainboost_cli.report.summary import Summary, summarize
from trainboost_cli.run import closing, early_stopping, output, ownership, restoring, resuming
from trainboost_cli.run.before_and_after import BeforeAndAfter
from trainboost_cli.run.building import ModelOpener, build_trainer
from trainboost_cli.run.checkpoints import SAVING_KEYS
from trainboost_cli.run.extra_state import RolloutState, SyncedReference
from trainboost_cli.run.guard import Guard
from trainboost_cli.run.held_out import count_each_row_once, evaluations_of, held_out_figures, source_key
from trainboost_cli.run.history import History
from trainboost_cli.run.kept_episodes import KeptEpisodes
from trainboost_cli.run.learning import Learning, check_flags
from trainboost_cli.run.meter import Meter
from trainboost_cli.run.progress import Progress, SkippedShares, SlowPaths
from trainboost_cli.run.result import ResultWriter
from trainboost_cli.run.rewards import RewardError
from trainboost_cli.run.uploading import Uploads
from trainboost_cli.terminal import say
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.host.files import atomic, write_atomic
from trainboost_kit.models.generation import NotFiniteError


def train(values: Mapping[str, Any]) -> None:
    job = make_job(values, **resuming.original_settings(values))
    check_flags(job.args)
    folder = Path(job.args.output_dir)
    ownership.check_inputs(job, folder)
    try:
        with ownership.claim(folder) if job.args.should_save else nullcontext(), resuming.original_products(job):
            Run(job, values).run()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise TrainboostError(closing.ways_to_save_memory(job)) from error


def read_inputs(job: Job) -> tuple[Inputs, Summary | None]:
    inputs = gather_inputs(job)
    return inputs, summarize(job, inputs.processor, inputs.splits)


class Run:
    def __init__(
        self,
        job: Job,
        values: Mapping[str, Any],
        read: Callable[[Job], tuple[Inputs, Summary | None]] = read_inputs,
        open_base: ModelOpener | None = None,
    ) -> None:
        """Get ready for step 1. Whatever can be checked without the weights is checked before they load.

        A caller with many runs passes a `read` and an `open_base` that share their work.
        """
        self._job, self._values, self._folder = job, values, Path(job.args.output_dir)
        self._sections: dict[str, str] = {}
        if job.early_stopping_patience:
            early_stopping.set_up(job)
        early_stopping.refuse_scored_metric(job)
        self._resume = output.find_resume(job.args.resume_from_checkpoint, self._folder)

        stale_checkpoints = ownership.check_output(job, self._folder, self._resume)
        inputs, self._summary = self._read_inputs(read)
        self.inputs = inputs
        record = resuming.JobRecord(job, self._summary, inputs)
        self._is_changed = self._resume is not None and record.check(self._resume)
        self._fit_into_memory(inputs)
        self._uploads = Uploads(job) if job.args.push_to_hub else None

        self.trainer, self._framework = build_trainer(job, inputs=inputs, open_base=open_base)
        self._correct_trainer(record)
        self._add_callbacks(inputs, record)
        for folder in stale_checkpoints if job.args.should_save else ():  # only now that every check has passed
            output.remove_checkpoint(folder)

    def _read_inputs(self, read: Callable[[Job], tuple[Inputs, Summary | None]]) -> tuple[Inputs, Summary | None]:
        job = self._job
        if job.sample_prompt and job.method.scores:
            raise ConfigurationError("This model scores texts, and can't answer a prompt. Drop --sample_prompt.")
        inputs, summary = read(job)
        ownership.check_inputs(job, self._folder)  # now with its teachers or reward model
        if job.sample_prompt and inputs.framework and inputs.framework.provides(Capability.PIPELINE_STAGES):
            raise ConfigurationError("A model in pipeline stages can't generate. Drop --sample_prompt.")
        check_metrics(job, inputs)
        if summary:
            self._show("Data", str(summary))
            job.longest_row = max(summary.lengths)
        return inputs, summary

    def _fit_into_memory(self, inputs: Inputs) -> None:
        job, framework, config, summary = self._job, inputs.framework, inputs.config, self._summary
        if framework:
            if all(self._values[name] is None for name in CHECKPOINTING_KEYS):
                say(f"Checkpointing is {choose_checkpointing(job, framework, config, summary)}.")
            say(check_budget(job, framework, config, summary))
        say(choose_devices(job, framework, config, summary))

    def _correct_trainer(self, record: resuming.JobRecord) -> None:
        """Mend what a stock trainer gets wrong about secrets, held-out rows and resuming."""
        job, trainer, resume = self._job, self.trainer, self._resume
        _remove_secrets(job.args)
        _check_batches(trainer)
        count_each_row_once(trainer, job.method)
        restoring.load_renamed_weights(trainer)
        if resume:
            resuming.check_adapter(resume, trainer.model)
            restoring.prepare_to_resume(trainer, self._values, record.has_other_held_out(resume))
        if job.method.generates:
            RolloutState(trainer, resume)
        if getattr(job.args, "sync_ref_model", False) and getattr(trainer, "ref_model", None):
            SyncedReference(trainer, resume)

    def _add_callbacks(self, inputs: Inputs, record: resuming.JobRecord) -> None:
        """Most of these add themselves to the trainer. They run in this order, so each can read those above it."""
        job, trainer, resume = self._job, self.trainer, self._resume
        self._result = ResultWriter(job, inputs, trainer)
        self._result.check_savable()
        self._result.check_start(resume)
        self.guard = Guard(trainer, rolls=changed_values(self._values).keys().isdisjoint(SAVING_KEYS))
        if job.early_stopping_patience:
            early_stopping.EarlyStopping(trainer, job.early_stopping_patience, self.guard.checkpoints)
        self._held_out = BeforeAndAfter(job, inputs, trainer, resume)
        if self._uploads:
            self._uploads.follow(trainer, self.guard.checkpoints)
        self._meter = Meter(trainer, job.method)
        self._history = History(trainer, job.method, self.guard, self._meter)
        self._history.load(output.step_of(resume) if resume else 0)
        self._progress = None if job.verbose else Progress(trainer, job.method, self._history)
        if self._framework:
            trainer.add_callback(SlowPaths(self._framework))
            trainer.add_callback(SkippedShares(trainer, self._framework))
        self._learning = record.learning = Learning(trainer, resuming.has_learned(resume))
        self._episodes = KeptEpisodes(trainer, resume)
        trainer.add_callback(record)

    def run(self, evaluates_first: bool = True) -> None:
        """The same is learned with or without the evaluation before training."""
        with without_emulation(self._job, self._framework):
            self._run(evaluates_first)

    def _run(self, evaluates_first: bool) -> None:
        job, args, trainer = self._job, self._job.args, self.trainer
        setting = f"in {describe_precision(precision_of(job))} on {machine.describe(args.device)}"
        start = f", from {self._resume}" if self._resume else ""
        say(f"Training {job.model_name} {setting}{start}.")
        if products := bfloat16_products(job, self._framework):
            is_default = not (self._resume or self._values["bf16"] or self._values["dtype"])
            exact = " For exact float32, add --dtype float32." if is_default else ""
            say(f"bfloat16 is multiplied {PRODUCTS[products]}.{exact}")
        with keeping_random_state(args.device):
            if evaluates_first and not self._resume and (before := self._evaluate_and_sample()):
                self._show("Before training", before)
        try:
            with self.guard.catching_signals():
                self.guard.train(self._resume, self._is_changed)
                accelerated = _accelerated(self._framework)  # now, since the calls below aren't training
                self._result.sample_logits()
                with self.guard.checkpoints.explaining_write("the result"):
                    saved = output.save_result(trainer, self._folder, self._complete_result)
        except BaseException as error:
            if self._progress:
                self._progress.close()
            if isinstance(error, Exception) and self._learning.has_learned and not isinstance(error, NotFiniteError):
                self._save_after_error(error)
            with suppress(OSError):  # don't hide the first error
                self._write_report(f"Not finished, {setting}. {str(error) or 'Interrupted.'}")
            raise
        if self._progress:  # a finished run that was resumed has not ended it
            self._progress.close()
        self._show("Accelerated", accelerated, start="\n")
        if kept := early_stopping.describe_kept(trainer, job.early_stopping_patience):
            self._show("Best checkpoint", kept)
        if after := self._evaluate_and_sample():
            self._show("After training", after)
            if args.should_save:  # the result was saved first, so that no failure here can lose it
                with atomic(self._folder / "trainer_state.json") as path:
                    trainer.state.save_to_json(path)
        self._write_report(f"Finished, {setting}.")
        closing.print_totals(job, self._values, self._meter, self._page)
        if self._uploads:
            self._uploads.send_result(name for name in saved if name != TRAINED_ROWS)
        trainer.end()

    def _complete_result(self, folder: Path) -> None:
        self._result.write(folder)
        splits = self.inputs.splits
        is_stream = not hasattr(splits.train, "__len__")  # of which only the first rows are known
        keys = () if is_stream else splits.origins.with_format("arrow")[KEY].to_numpy()
        numpy.save(folder / TRAINED_ROWS, numpy.unique(keys))

    def _save_after_error(self, error: Exception) -> None:
        self.guard.checkpoints.save_after_error(error)
        last = output.last_checkpoint(self._folder)
        if isinstance(error, RewardError) and last and self._job.args.should_save:
            with suppress(OSError):
                resuming.allow_other_rewards(last)

    def _evaluate_and_sample(self) -> str:
        lines = self._held_out.evaluate()
        if self._job.sample_prompt:
            lines += self._held_out.sample(self._result.record.prompt_form, self._result.template_kwargs)
        return "\n".join(lines)

    def _write_report(self, outcome: str) -> None:
        args, framework = self._job.args, self._framework
        if not args.should_save:
            return
        method, history = self._job.method, self._history
        evaluations, losses = evaluations_of(self.trainer.state), {point.step: point.loss for point in history.points}
        last = evaluations.get(early_stopping.kept_step(self.trainer)) or evaluations.get(max(evaluations, default=0))
        curves = curves_of(method, {"loss": losses, **history.metrics}, evaluations)
        for name, key in method.figures.items() if self.inputs.splits.held_out_parts else ():
            keys = {hide_secrets(source): source_key(source, key) for source in self.inputs.splits.held_out_parts}
            curves[f"Held-out {name}, by source"] = lines_of(keys, evaluations)
        html = page.render(
            f"{self._folder.resolve().name}: {self._job.model.model_name_or_path}",
            outcome,
            history.points,
            held_out_figures(method, last or {}),
            curves,
            {"Accelerated": _accelerated(framework), **self._sections},
            changed_values(self._values)
            | {"activation_checkpointing": args.activation_checkpointing}
            | (framework.configuration() if framework else {}),
            args.to_dict(),
            self._summary.picture if self._summary else None,
            self._episodes.html(),
        )
        self._history.write()
        write_atomic(self._page, html)

    @property
    def _page(self) -> Path:
        """The report shows a row of the data, and other tools' uploads skip names that begin with an underscore."""
        return self._folder / ("_report.html" if self._uploads else "report.html")

    def _show(self, title: str, text: str, start: str = "") -> None:
        """Print a section, and keep it for the report."""
        self._sections[title] = text
        say(f"{start}{title}\n{textwrap.indent(text, '  ')}\n")


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """An evaluation draws random numbers, which would change the dropout and the samples of the steps after it."""
    plain, arrays = random.getstate(), numpy.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
    random.setstate(plain)
    numpy.random.set_state(arrays)


def _remove_secrets(args: TrainingArguments) -> None:
    """The trainer saves its arguments, and gives them to loggers."""
    plain = {name: value for name, value in vars(args).items() if type(value) in (str, dict)}
    vars(args).update(dict.fromkeys(plain) | without_secrets(plain))


def _check_batches(trainer: Trainer) -> None:
    args, rows = trainer.args, trainer.train_dataset
    needed = args.per_device_train_batch_size * args.world_size
    if args.dataloader_drop_last and (count := sum(1 for _ in islice(rows, needed))) < needed:
        raise ConfigurationError(
            f"--dataloader_drop_last leaves no batch: one takes {needed} rows, and the data has {count}. "
            "Drop that flag, or lower --per_device_train_batch_size."
        )


def _accelerated(framework: AccelerationFramework | None) -> str:
    return str(framework.report()) if framework else "Nothing: this was a stock run."
