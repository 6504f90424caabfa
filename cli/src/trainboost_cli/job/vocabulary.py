"""The job's tokenizer: its chat template, the tokens that it gains, and whether the model will learn to stop."""

import re
from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers import (
    AddedToken,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainingArguments,
    set_seed,
)
from trl import clone_chat_template
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id, get_training_chat_template

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.template_files import SUFFIXES
from trainboost_kit.models.adapters import resize_vocabulary, trained_token_ids
from trainboost_kit.models.generation import read_generation_config, stop_tokens
from trainboost_kit.models.load_errors import explaining_load
from trainboost_kit.models.loading import skeleton
from trainboost_kit.models.saved import SavedModel
from trainboost_kit.models.templates import read_default_kwargs, with_default_kwargs, without_default_kwargs

_CLONED_MULTIPLE = 64  # TRL pads the vocabulary to this when it takes another model's template
_PLACEHOLDER = re.compile(r"[<\[].*(reserved|unused|dummy|pad).*[>\]]", re.IGNORECASE)  # no model writes these


def tokenizer_of(processor: Any) -> PreTrainedTokenizerBase:
    return getattr(processor, "tokenizer", processor)


def template_path(args: TrainingArguments) -> str | None:
    """--chat_template_path, which only some methods have."""
    return getattr(args, "chat_template_path", None) or None


def trainer_processor(processor: Any, args: TrainingArguments) -> Any:
    """The processor with the flags' template and end token. It is a copy if the trainer must still add tokens."""
    if _clones_template(args):
        with explaining_load(args.chat_template_path, "--chat_template_path"):
            source, processor = AutoTokenizer.from_pretrained(args.chat_template_path), deepcopy(processor)
            processor.chat_template, tokenizer = source.get_chat_template(), tokenizer_of(processor)
        known = tokenizer.get_vocab()
        tokenizer.add_tokens([each for each in source.added_tokens_decoder.values() if each.content not in known])
        tokenizer.eos_token = source.eos_token
        return processor
    if template_path(args):
        processor.chat_template = Path(args.chat_template_path).read_text(encoding="utf-8")
    tokenizer = tokenizer_of(processor)
    if getattr(args, "eos_token", None) and args.eos_token in tokenizer.get_vocab():
        tokenizer.eos_token = args.eos_token
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return processor


def expose_template(processor: Any, args: TrainingArguments) -> None:
    """TRL looks up a template's training form by its exact text, which an earlier run's saved defaults have changed."""
    template, needs_marks = processor.chat_template, getattr(args, "assistant_only_loss", False)
    if needs_marks and isinstance(template, str) and (kept := read_default_kwargs(template)):
        processor.chat_template = plain = without_default_kwargs(template)
        marked = get_training_chat_template(processor, require_prefix_preservation=False)
        processor.chat_template = with_default_kwargs(marked or plain, kept)


def check_teacher(teacher: SavedModel, processor: Any) -> None:
    """Each id must mean the same to both models. Their embeddings may have any number of spare rows."""
    with explaining_load(teacher.name, "--teacher_model_name_or_path"):
        tokenizers = teacher.load_tokenizer(), tokenizer_of(processor)
    # GGUF files spell SentencePiece's runs of spaces plainly.
    theirs, ours = ({at: token.replace("▁", " ") for token, at in each.get_vocab().items()} for each in tokenizers)
    for index in sorted(theirs.keys() | ours.keys()):
        tokens = theirs.get(index), ours.get(index)
        if tokens[0] != tokens[1] and not all(each is None or _PLACEHOLDER.fullmatch(each) for each in tokens):
            taught, learned = ("no token" if each is None else repr(each) for each in tokens)
            raise ConfigurationError(
                f"Id {index:,} is {taught} to the teacher {teacher.name}, and {learned} to the student. Their "
                "probabilities are compared token by token, so choose a teacher with the student's tokenizer."
            )


def add_tokens(job: Job, processor: Any, config: PreTrainedConfig) -> None:
    """Add `--add_tokens` to the tokenizer, and choose the rows that an adapter trains."""
    tokenizer, ids = tokenizer_of(processor), _add_named_tokens(job, processor)
    whole = set(job.model.lora_modules_to_save or ())
    preview = tokenizer_of(trainer_processor(processor, job.args)) if _clones_template(job.args) else tokenizer
    if adds_rows := _trainer_adds_rows(job, processor, preview):
        if not getattr(config, "tie_word_embeddings", False):
            whole.add("lm_head")
        else:  # TRL would train the whole head as well as rows of the embeddings, which PEFT can't do if they are tied
            ids = list(dict.fromkeys([*ids, preview.eos_token_id, *range(len(tokenizer), len(preview))]))
    if job.adapter and (adds_rows or not set(ids) <= set(trained_token_ids(job.adapter.adapter))):
        raise ConfigurationError(
            f"{job.adapter.name} can't gain tokens. Run `trainboost merge`, and train a new adapter on the result."
        )
    if ids:
        model = skeleton(config, job.args.trust_remote_code)
        names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
        ends = [names[end] for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end]
        is_tied_whole = getattr(config, "tie_word_embeddings", False) and whole.intersection(ends)
        if is_tied_whole and job.model.use_peft:
            raise ConfigurationError(
                "The head is tied to the embeddings, so it can't train whole while new tokens train their rows. "
                "Drop it from --lora_modules_to_save: those rows train in both."
            )
        job.trained_tokens = {name: ids for name in ends if name not in whole}


def resize(job: Job, model: PreTrainedModel, processor: Any) -> None:
    """Make room in the embeddings and the head for the job's new tokens."""
    if (rows := _needed_rows(job, processor)) > len(model.get_input_embeddings().weight):
        resize_vocabulary(model, rows)
    if job.trained_tokens and _clones_template(job.args) and getattr(model.config, "tie_word_embeddings", False):
        set_seed(job.args.seed)
        clone_chat_template(model, processor, job.args.chat_template_path)  # so that the trainer finds nothing to add


def _needed_rows(job: Job, processor: Any) -> int:
    """The smallest vocabulary size that holds `--add_tokens`."""
    return 1 + max(tokenizer_of(processor).convert_tokens_to_ids(job.add_tokens or []), default=0)


def changes_vocabulary(job: Job, processor: Any, config: PreTrainedConfig) -> bool:
    rows = config.get_text_config().vocab_size
    is_cloned_apart = _clones_template(job.args) and rows != len(tokenizer_of(processor))
    return _needed_rows(job, processor) > rows or is_cloned_apart or _trainer_adds_rows(job, processor)


def stopping_advice(job: Job, processor: Any, preview: Any, config: PreTrainedConfig) -> str | None:
    """For conversations: what to add, if the model is unlikely to learn to end its answers."""
    try:
        end = get_chat_template_end_of_turn_token_id(preview)
    except Exception:  # a template that refuses the sample conversation
        return None
    if end is None:
        return template_path(job.args) and (
            "The chat template ends no answer with a special token, so the model won't learn to stop. "
            "End each with {{ eos_token }}, or name the text that ends them in --add_tokens."
        )
    adapter, token = job.peft_config(), tokenizer_of(preview).convert_ids_to_tokens(end)
    revision = None if job.adapter else job.model.model_revision
    stops = stop_tokens(config.get_text_config(), read_generation_config(job.model_name, revision=revision))
    if adapter is None or end in stops:
        return None
    is_head_trained = "lm_head" in (adapter.modules_to_save or ()) or _trainer_adds_rows(job, processor, preview)
    if is_head_trained or end in trained_token_ids(adapter):
        return None
    return (
        f"Answers end with {token}, at which this model has never stopped, and LoRA leaves that token's row frozen. "
        f"For a base model to learn to stop, add --add_tokens '{token}'."
    )


def _add_named_tokens(job: Job, processor: Any) -> list[int]:
    if not job.add_tokens:
        return []
    if not all(map(str.strip, job.add_tokens)):
        raise ConfigurationError("One of --add_tokens is blank. Put quotes around tokens such as '<|im_end|>'.")
    tokenizer, template = tokenizer_of(processor), str(trainer_processor(processor, job.args).chat_template)
    known = tokenizer.get_vocab()
    for token in (each for each in job.add_tokens if each not in known):
        is_special = token in template or token == job.args.eos_token  # decoding hides those
        tokenizer.add_tokens([AddedToken(token, normalized=False, special=is_special)], special_tokens=is_special)
    return list(dict.fromkeys(tokenizer.convert_tokens_to_ids(job.add_tokens)))


def _clones_template(args: TrainingArguments) -> bool:
    path = template_path(args)
    return path is not None and not path.endswith(SUFFIXES)


def _trainer_adds_rows(job: Job, processor: Any, preview: Any = None) -> bool:
    """Whether TRL will resize the vocabulary. Passing a `preview` saves loading the template's tokenizer again."""
    if not _clones_template(job.args):
        return False
    rows = len(tokenizer_of(trainer_processor(processor, job.args) if preview is None else preview))
    return rows != len(tokenizer_of(processor)) or rows % _CLONED_MULTIPLE != 0
