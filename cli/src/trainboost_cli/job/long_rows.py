"""Chooses --max_length, and checks each row's length as it is read: the summary sees only the start of a stream."""

from dataclasses import dataclass, field
from typing import Any, Literal

from transformers import PreTrainedConfig
from trl.data_utils import common_prefix_length

from trainboost_cli.job.arguments import Job
from trainboost_cli.job.pictures import PictureLengthCheck
from trainboost_cli.job.rendering import Template
from trainboost_cli.job.template_kwargs import TEMPLATE_KWARGS
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_kit.contracts.head import IGNORE_INDEX
from trainboost_kit.data.data_loss import LossReason
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import WEIGHT_KEY
from trainboost_kit.data.tokens import MASK_COLUMNS
from trainboost_kit.models.files import context_length, count_positions

_SPECIAL_TOKENS = 8  # more than any tokenizer adds to a text
_Needs = Literal["answer", "difference", "end"]


@dataclass
class LengthCheck:
    """A row is lost if the token it `needs` is past `limit`: its answer's first, the first to differ, or the last."""

    limit: int
    reason: LossReason
    needs: _Needs
    processor: Any = field(repr=False)
    template: Template | None
    template_kwargs: Example
    trains_only_answers: bool = False
    pictures: PictureLengthCheck | None = None
    tools: list[Example] | None = None
    """The job's own, in place of the rows'."""

    vocabulary: tuple[str, int] = field(init=False)
    """Tells tokenizers apart in the cache's key, which holds this object's `repr`."""

    def __post_init__(self) -> None:
        self.vocabulary = tokenizer_of(self.processor).name_or_path, len(tokenizer_of(self.processor))

    def cuts(self, example: Example) -> bool:
        if "input_ids" in example:
            labels, masks = example.get("labels") or example["input_ids"], example.keys() & MASK_COLUMNS
            kept = zip(labels[1 : self.limit], *(example[name][1:] for name in masks), strict=False)
            return not any(label != IGNORE_INDEX and all(bits) for label, *bits in kept)
        texts = self._texts(example)
        limit = self.limit - (self.pictures.tokens_in(example) if self.pictures else 0)
        if all(len(text.encode()) + _SPECIAL_TOKENS < limit for text in texts):  # a token has a byte or more
            return False
        ids = tokenizer_of(self.processor)(texts, add_special_tokens="tools" not in example, verbose=False)["input_ids"]
        if self.needs == "end":  # plain text gains an end token
            return max(map(len, ids)) + ("tools" not in example) > limit
        return common_prefix_length(ids[0], ids[-1]) >= limit

    def _texts(self, example: Example) -> list[str]:
        """Both sides of a pair, or else what comes before the answer."""
        if self.needs != "answer":
            return [self._text(example.get("prompt"), example[side], example) for side in ("chosen", "rejected")]
        prompt = example.get("prompt")
        if "messages" in example and self.trains_only_answers:
            turns = example["messages"]
            answers = (at for at, each in enumerate(turns) if each["role"] == "assistant" and WEIGHT_KEY not in each)
            prompt = turns[: next(answers, len(turns))]
        return [self._text(prompt, None, example)] if prompt else []

    def _text(self, prompt: Any, answer: Any, example: Example) -> str:
        whole = prompt + answer if prompt and answer else prompt or answer
        if isinstance(whole, str):
            return whole
        if self.template is None:  # the job is refused for that
            return ""
        template_kwargs = self.template_kwargs | example[TEMPLATE_KWARGS] | {"add_generation_prompt": answer is None}
        tools = self.tools or example.get("tools")
        return self.template.render(whole, example | {TEMPLATE_KWARGS: template_kwargs, "tools": tools})


def prompt_length_check(job: Job, processor: Any, template: Template | None) -> LengthCheck | None:
    """The check for an online method, if the model or a teacher has a hard limit on positions."""
    if not (job.method.generates and job.positions):
        return None
    summary = f"The {job.positions:,} positions of the model{' or its teacher' * (job.method.task == 'prompts')}"
    reason = LossReason(
        f"{summary} are too few for the prompt and completion of",
        "Lower --max_completion_length, or shorten those prompts.",
    )
    limit = job.positions - (job.args.max_completion_length or 0) + 1
    tools = job.toolbox.schemas if job.toolbox else None
    return LengthCheck(limit, reason, "answer", processor, template, job.args.chat_template_kwargs or {}, tools=tools)


def answer_length_check(
    job: Job, processor: Any, template: Template | None, pictures: PictureLengthCheck | None
) -> LengthCheck | None:
    """The check for the other methods, if --max_length can cut off an answer."""
    args, method, limit = job.args, job.method, getattr(job.args, "max_length", None)
    is_split_up = getattr(args, "packing", False) and args.packing_strategy != "bfd"
    only_answers = getattr(args, "assistant_only_loss", False)
    trains_prompts = getattr(args, "completion_only_loss", None) is False and not only_answers
    if not limit or is_split_up or trains_prompts or getattr(args, "truncation_mode", None) == "keep_end":
        return None
    reason = LossReason(f"--max_length {limit} leaves nothing to learn from", cure_for_length(job))
    needs: _Needs = "end" if method.drops_long_rows else "difference" if method.task == "pairs" else "answer"
    return LengthCheck(limit, reason, needs, processor, template, {}, only_answers, pictures)


def choose_max_length(job: Job, config: PreTrainedConfig) -> str | None:
    """Set `max_length` from the model's context. Returns a note if the user's value had to be lowered."""
    args, config = job.args, config.get_text_config()
    context = context_length(config)
    teachers = [saved.config.get_text_config() for saved, _ in job.other_models.values() if not saved.is_classifier]
    job.positions = min(filter(None, map(count_positions, [config, *teachers])), default=None)
    if job.data_rules == 1 or not hasattr(args, "max_length"):
        return None
    is_chosen = "max_length" not in job.left_to_data
    if not (is_chosen or getattr(args, "packing", False)):
        args.max_length = context
    if job.positions and (args.max_length or job.positions + 1) > job.positions:
        args.max_length = job.positions
        return f"--max_length is {job.positions:,}, since the model has no more positions." if is_chosen else None
    return None


def cure_for_length(job: Job) -> str:
    is_full = job.args.max_length == job.positions
    return "Shorten those rows: the model has no more positions." if is_full else "Raise it."
