"""`--metric` in a training job: scores the trainer's model on the held-out rows, as `evaluate` would."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from datasets import Dataset
from transformers import Trainer

from trainboost import ConfigurationError
from trainboost_cli.evaluation import metrics
from trainboost_cli.evaluation.encoding import Encoder, Settings
from trainboost_cli.evaluation.metrics import is_higher_better
from trainboost_cli.evaluation.rows import Row, Rows, find_reader
from trainboost_cli.evaluation.scores import Scores, compare
from trainboost_cli.evaluation.scoring import Scorer
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.loading import Inputs
from trainboost_cli.job.template_kwargs import TEMPLATE_KWARGS
from trainboost_cli.job.vocabulary import trainer_processor
from trainboost_cli.methods.tokenizing import each_row
from trainboost_cli.run.result import prompt_form
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.data.pictures import IMAGES
from trainboost_kit.data.row_keys import PROMPT_FIELDS, key_of
from trainboost_kit.data.tasks import Task
from trainboost_kit.host.progress import track
from trainboost_kit.models.classifiers import labels_of
from trainboost_kit.patching.probing import evaluating

__all__ = ["Scores", "check_metrics", "describe_change", "held_out_rows", "is_higher_better", "score_trainer"]

_SPLIT = (Capability.SHARDED_WEIGHTS, Capability.TENSOR_PARALLELISM, Capability.EXPERT_PARALLELISM)
_ROWS = WeakKeyDictionary[Any, dict[bool, Rows]]()  # by held-out data set, which a sweep's trials share


def check_metrics(job: Job, inputs: Inputs) -> None:
    """Raise if the job's metrics can't be scored. It needs no weights."""
    is_split = job.args.fsdp or job.args.deepspeed or (inputs.framework and any(map(inputs.framework.provides, _SPLIT)))
    if job.toolbox and (job.metric or job.sample_prompt) and is_split:  # a tool may answer each rank differently
        raise ConfigurationError(
            "With tools, --metric and --sample_prompt need the whole model on a rank. Run `trainboost evaluate` later."
        )
    if not job.metric:
        return
    if not isinstance(held_out := inputs.splits.held_out, Dataset):
        cure = "Add --eval_data or --eval_fraction." if held_out is None else "Give --eval_data a file, not a stream."
        raise ConfigurationError(f"--metric scores held-out rows. {cure}")
    if (
        job.args.fsdp
        or job.args.deepspeed
        or (inputs.framework and inputs.framework.provides(Capability.PIPELINE_STAGES))
    ):
        raise ConfigurationError(
            "--metric needs the whole model on a rank. Drop it, and run `trainboost evaluate` later."
        )
    if "reward" in job.metric:
        raise ConfigurationError("--metric reward is for `trainboost evaluate`. Name a function, as file.py:function.")
    scorer = _scorer(job, inputs, trainer_processor(inputs.processor, job.args))
    scorer.check(job.model_name, labels_of(inputs.config) if job.method.scores else ())


def score_trainer(job: Job, inputs: Inputs, trainer: Trainer) -> Scores:
    """The model as it is now. Call it on every rank."""
    scorer, rows = _scorer(job, inputs, trainer.processing_class), held_out_rows(job, inputs)
    scores = Scores(list(dict.fromkeys(job.metric)), len(rows))
    with evaluating(trainer.model), trainer.accelerator.autocast():
        for run in scorer.passes.values():
            for row, result in track(run(trainer.model, rows), "Scoring held-out rows", len(rows)):
                scores.add(row.at, result)
    return scores


def describe_change(before: Scores, after: Scores) -> str:
    return "\n".join(f"change in {metric}: {compare(before, after, metric)}" for metric in after.values)


def _scorer(job: Job, inputs: Inputs, processor: Any) -> Scorer:
    kind, args = metrics.kind_of(job.method.scores), vars(job.args)
    metrics.check_names(job.metric, kind)
    metrics.check_rows(job.metric, kind, rows := held_out_rows(job, inputs))
    settings = Settings(
        args.get("max_completion_length") or Settings().max_new_tokens,
        max_length=args.get("max_length"),
        assistant_only_loss=args.get("assistant_only_loss", False),
        template_kwargs=inputs.splits.template_kwargs,
        toolbox=job.toolbox,
        max_tool_calling_iterations=args.get("max_tool_calling_iterations"),
    )
    return Scorer(kind, job.metric, Encoder(processor, inputs.config, prompt_form(job, inputs), settings), rows)


def held_out_rows(job: Job, inputs: Inputs) -> Rows:
    """They are read again, since the trainer's lack the other columns."""
    splits, reads_options = inputs.splits, "choice" in job.metric
    if reads_options not in (known := _ROWS.setdefault(splits.held_out, {})):
        places, keys = set(splits.places[1]), _prompt_keys(splits.held_out)
        flags = {"reads_options": reads_options, "completion_column": job.reader.columns.completion}

        def is_held_out(row: Row) -> bool:  # all rows of a JSON array may be on one line, and so in one place
            return row.place in places and (not keys or key_of(row.example) in keys)

        tasks: list[Task] = ["answers"] if job.method.generates else []  # its own reader takes no answer
        tasks.append(job.reader.task)
        reader = find_reader(splits.held_out_sources, lambda task: replace(job.reader, task=task), tasks)
        rows = Rows(splits.held_out_sources, reader, flags, is_held_out)
        if len(rows) > len(splits.places[1]):
            raise ConfigurationError("--metric can't tell the held-out rows from the others. Give them as --eval_data.")
        known[reads_options] = rows
    return known[reads_options]


def _prompt_keys(rows: Dataset) -> set[int]:
    """Empty if the prompts can't be read: beside pictures, or once only their tokens are left."""
    if IMAGES in rows.column_names or ("input_ids" in rows.column_names and TEMPLATE_KWARGS not in rows.column_names):
        return set()
    prompts = rows.select_columns([each for each in PROMPT_FIELDS if each in rows.column_names])
    return set(map(key_of, each_row(prompts)))
