"""Reads a job's rows as its model takes them: in its template, and with or without pictures."""

from typing import Any

from transformers import PreTrainedConfig

from trainboost import ConfigurationError
from trainboost_cli.job import pictures, vocabulary
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.data import Splits, load_splits
from trainboost_cli.job.long_rows import choose_max_length
from trainboost_cli.job.rendering import Template
from trainboost_cli.job.turn_trees import uses_trees
from trainboost_cli.methods.sft import marks_answers
from trainboost_kit.models import classifiers


def read_rows(job: Job, config: PreTrainedConfig, processor: Any, problem: str | None) -> Splits:
    """A classifier's labels go into `config`. `problem` says why the processor can't prepare pictures, if it can't."""
    name = job.model.model_name_or_path
    takes_images = bool(getattr(config, "vision_config", None)) and not job.method.scores
    if job.image_column and not takes_images:
        raise ConfigurationError(f"{name} can't take pictures in this job. Drop --image_column, or change --model.")
    job.reader.pictures = pictures.settings_for(job, processor, problem) if takes_images else None
    vocabulary.add_tokens(job, processor, config)
    preview = vocabulary.trainer_processor(processor, job.args)
    rows = getattr(config.get_text_config(), "vocab_size", 0)
    job.reader.vocabulary = max(rows, len(vocabulary.tokenizer_of(preview)))
    variant = job.method.template(preview, job.args) if preview.chat_template else None
    template = Template(preview, None if uses_trees(job) else variant) if preview.chat_template else None
    note, job.config = choose_max_length(job, config), config
    splits = load_splits(job, preview, template)
    splits.notes.extend(filter(None, [note]))
    if job.limits_loss:
        splits.data_loss.check()
    first = next(iter(splits.train))
    if job.has_pictures:
        pictures.check_job(job)
    if "tools" in first:
        if job.method.is_supervised:
            splits.notes.extend(filter(None, [vocabulary.stopping_advice(job, processor, preview, config)]))
    elif template and isinstance(first.get("prompt"), str) and not job.method.is_supervised:
        splits.notes.append("As in TRL, this text gets no chat template. For the model's, add --prompt_column prompt.")
    has_completions = any({"completion", "completion_mask", "labels"}.intersection(form) for form in splits.forms)
    if getattr(job.args, "completion_only_loss", None) and not has_completions and job.data_rules > 1:
        cure = "For a conversation's answers, use --assistant_only_loss" if "tools" in first else "Drop it"
        raise ConfigurationError(f"--completion_only_loss would have no effect, as no row has a completion. {cure}.")
    if (only_answers := getattr(job.args, "assistant_only_loss", False)) and "tools" not in first:
        raise ConfigurationError("--assistant_only_loss is for conversations, and the data has none. Drop it.")
    if only_answers and not marks_answers(preview, variant) and (job.has_pictures or not uses_trees(job)):
        raise ConfigurationError(
            "For this job, --assistant_only_loss needs {% generation %} markers, and the chat template has none. "
            "Give --chat_template_path one that has them, or drop that flag."
        )
    # TRL would ignore the mask of rows that are tokenised already, and judge held-out rows by the first training row.
    held_out = () if splits.held_out is None or job.has_pictures else splits.held_out.column_names
    has_mask = "completion_mask" in first or not {"completion", "completion_mask"}.isdisjoint(held_out)
    if has_mask and job.method.is_supervised and job.args.completion_only_loss is None:
        job.args.completion_only_loss = True
    if labels := job.method.find_labels(splits.train, splits.held_out, job.known_labels, job.data_rules):
        classifiers.name_labels(config, labels)
    return splits
