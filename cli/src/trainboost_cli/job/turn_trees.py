"""Trains each answer on the context that it is served with, where one pass over the conversation would not."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

from datasets import Dataset
from trl.data_utils import common_prefix_length

from trainboost_cli.job.arguments import Job
from trainboost_cli.job.message_masks import message_span
from trainboost_cli.job.reasoning import ReasoningForm
from trainboost_cli.job.rendering import Template, turns_of
from trainboost_cli.job.template_kwargs import TEMPLATE_KWARGS
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_cli.methods.served import Turn, after_last_turn, served_turn, shows_all
from trainboost_cli.methods.sft import marks_answers
from trainboost_cli.methods.tokenizing import ChatEncoder, cache_key
from trainboost_cli.methods.trees import TREES, Branch, fold
from trainboost_kit.contracts.head import IGNORE_INDEX
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import WEIGHT_KEY, Message
from trainboost_kit.data.reasoning import THINK_END
from trainboost_kit.data.row_keys import text_of


def uses_trees(job: Job) -> bool:
    return job.method.is_supervised and job.data_rules > 1 and not job.no_turn_trees


def may_share_prefixes(job: Job) -> bool:
    """With pictures or noise, equal tokens may have unequal embeddings."""
    return not job.has_pictures and job.args.neftune_noise_alpha is None


class TurnTrees:
    def __init__(
        self,
        processor: Any,
        one_pass: str | None,
        only_answers: bool,
        masks_prompts: bool | None,
        processes: int | None = None,
    ) -> None:
        """`one_pass` is the template that TRL would use in place of the processor's own."""
        self._processor, self._processes = processor, processes
        self._only_answers, self._masks_prompts = only_answers, masks_prompts
        self._served, self._one_pass = Template(processor, None), Template(processor, one_pass)
        self._labels_all = only_answers and not marks_answers(processor, one_pass)
        """Whether TRL can't tell the answers in any row."""
        self._reasoning = ReasoningForm(self._served)
        self._encoder = ChatEncoder(tokenizer_of(processor))
        self._as_served: dict[object, tuple[int, ...]] = {}
        """The kinds of answer that one pass was seen to get right, with their greatest place, age and lengths."""
        self._excess = ""
        with suppress(Exception):  # the template refuses the sample
            self._excess = after_last_turn(partial(self._render, {}))

    @classmethod
    def of(cls, job: Job, processor: Any) -> Self:
        args, one_pass = job.args, job.method.template(processor, job.args)
        return cls(processor, one_pass, args.assistant_only_loss, args.completion_only_loss, args.dataset_num_proc)

    def any_in(self, rows: Any) -> bool:
        """A stream may have one later."""
        return not isinstance(rows, Dataset) or len(rows.filter(self.needs_tree, **self._map_options(rows, "find"))) > 0

    def grow(self, rows: Any) -> Any:
        """The tokenised rows, with a tree in place of each that needs one."""
        return rows.map(self._grow, **self._map_options(rows, "grow"))

    def needs_tree(self, row: Example) -> bool:
        """Trying every answer is quadratic, so where no text is dropped, only a new kind or a greater size is tried."""
        messages, answers = turns_of(row), self._trained_answers(row)
        if self._labels_all or any(self._reasoning.is_dropped(messages[at]) for at in answers):
            return True
        if not answers or not any(each["role"] == "assistant" for each in messages[:-1]):
            return False
        text = self._one_pass.render(messages, _options(row, False))
        is_whole = shows_all(text, messages) and (not self._one_pass.text or text == self._render(row, messages))
        kinds, options = [*map(_kind, messages)], repr((row.get(TEMPLATE_KWARGS), bool(row.get("tools"))))
        lengths = [len(text_of([each])) for each in messages]
        last_question = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=0)
        for at in answers:
            near = slice(max(0, at - 1), at + 2)
            kind = options, min(at, 3), at < last_question, *kinds[near]
            sizes = at, len(messages) - at, *lengths[near]
            greatest = tuple(map(max, sizes, self._as_served.get(kind, sizes)))
            if not (is_whole and greatest == self._as_served.get(kind)):
                if (turn := self._turn(row, at)) and not text.startswith(turn.context + turn.answer):
                    return not self._quotes_control_tokens(row)
                self._as_served |= {kind: greatest} if is_whole else {}
        return False

    def branches(self, row: Example) -> Iterator[tuple[int, Turn, Branch]]:
        """One for each trained answer, with labels for it and for the trained messages since the answer before."""
        messages, previous, done = turns_of(row), list[int](), self._first_trained(row) - 1
        for at, turn in self._stops(row):
            context, ids = self._encoder.encode([turn.context, turn.context + turn.answer])
            if ids[: len(context)] != context:  # tokens merge across the boundary, which they can't when served
                ids = context + self._encoder.encode([turn.answer])[0]
            labels = [IGNORE_INDEX] * len(context) + ids[len(context) :]
            tokenize = partial(self._tokenize, row, at < len(messages))
            span = partial(message_span, tokenize, tokenizer_of(self._processor), messages[:at], context)
            shared = common_prefix_length(previous, context)
            if not self._only_answers and done + 1 < at:  # the last answer, as it is rendered now, isn't trained again
                start = shared if done < 0 or 0 < shared == len(previous) else max(shared, span(done)[1])
                labels[start:] = ids[start:]
            for each in range(done + 1, at):
                if self._is_trained(messages[each]) == self._only_answers:  # unlike the messages around it
                    part = slice(*span(each))
                    labels[part] = ids[part] if self._only_answers else [IGNORE_INDEX] * len(ids[part])
            yield at, turn, Branch(ids, labels)
            previous, done = ids, at

    def _grow(self, row: Example) -> Example:
        tree = Branch(row["input_ids"], row["labels"])
        if self.needs_tree(row):
            grown = fold(branch for *_, branch in self.branches(row))
            tree = grown if grown.labels else tree._replace(labels=[IGNORE_INDEX] * len(tree.labels))
        return tree._asdict() | {TREES: True}

    def _quotes_control_tokens(self, row: Example) -> bool:
        """A few tokenizers keep those in a message as text, which can't be told from the rendered text."""
        if not getattr(tokenizer_of(self._processor), "sanitize_control_tokens", False):
            return False
        return self._served.render(turns_of(row), _options(row, True), True) != self._tokenize(row, True, turns_of(row))

    def _stops(self, row: Example) -> Iterator[tuple[int, Turn]]:
        """Where branches end: at each answer, and at the conversation's end if anything after the last is trained."""
        messages, rest = turns_of(row), self._first_trained(row)
        for at in self._trained_answers(row):
            if turn := self._turn(row, at):
                yield at, turn
                rest = at + 1
        if any(map(self._is_trained, messages[rest:])):
            yield len(messages), Turn(self._render(row, messages), "")

    def _turn(self, row: Example, at: int) -> Turn | None:
        """None for an answer that the template can't ask for, such as a greeting before any question."""
        try:
            turn = served_turn(partial(self._render, row), turns_of(row)[: at + 1])
        except Exception:  # a template is a program, and may raise anything
            return None
        return turn._replace(answer=turn.answer.removesuffix(self._excess))

    def _first_trained(self, row: Example) -> int:
        return 0 if self._masks_prompts is False else len(turns_of({"prompt": row.get("prompt")}))

    def _is_trained(self, message: Message) -> bool:
        return WEIGHT_KEY not in message and (message["role"] == "assistant" or not self._only_answers)

    def _trained_answers(self, row: Example) -> list[int]:
        numbered = [*enumerate(turns_of(row))][self._first_trained(row) :]
        return [at for at, each in numbered if each["role"] == "assistant" and self._is_trained(each)]

    def _render(self, row: Example, messages: list[Message], prompts: bool = False) -> str:
        return (self._served if prompts else self._reasoning).render(messages, _options(row, prompts))

    def _tokenize(self, row: Example, prompts: bool, messages: list[Message]) -> list[int]:
        return self._encoder.encode([self._render(row, messages, prompts)])[0]

    def _map_options(self, rows: Any, step: str) -> Example:
        if not isinstance(rows, Dataset):
            return {}
        settings = step, self._only_answers, self._masks_prompts
        key = cache_key(rows, served_turn, self._processor, settings=settings)
        return {"new_fingerprint": key, "num_proc": self._processes}


def _options(row: Example, prompts: bool) -> Example:
    kwargs = (row.get(TEMPLATE_KWARGS) or {}) | ({"add_generation_prompt": True} if prompts else {})
    return {"tools": row.get("tools") or None, TEMPLATE_KWARGS: kwargs}


def _kind(message: Message) -> object:
    """What templates look at, beside a message's place."""
    text, fields = text_of([message]), frozenset((name, bool(value)) for name, value in message.items())
    return message["role"], fields, text != text.strip(), text.startswith("<"), THINK_END in text
