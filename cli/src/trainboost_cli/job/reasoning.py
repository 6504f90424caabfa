"""Puts an answer's reasoning where the model writes it.

Most templates have a field for it. Some, such as DeepSeek-R1's, only know the `<think>` tags, and drop what is between
them even from the last answer, since they are made for serving.
"""

from contextlib import suppress
from functools import cached_property

from trainboost_cli.job.rendering import Template
from trainboost_cli.job.template_kwargs import with_kwargs
from trainboost_cli.methods.served import MARK, QUESTION, THOUGHT_TAGS, common_start
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import REASONING_KEYS, Message
from trainboost_kit.data.reasoning import THINK_END, THINK_START, split_reasoning


class ReasoningForm:
    """How one template holds reasoning."""

    def __init__(self, template: Template) -> None:
        self._template = template

    def is_dropped(self, answer: Message) -> bool:
        """Whether the template would drop this last answer's reasoning, which `render` then puts back."""
        form = "field" if any(answer.get(key) for key in REASONING_KEYS) else "text"
        is_tagged = bool(self._tag) and answer["role"] == "assistant"
        return is_tagged and not self._shows[form] and bool(split_reasoning(answer)[0])

    def render(self, messages: list[Message], example: Example) -> str:
        """A conversation that ends in an answer, with that answer's reasoning."""
        *earlier, answer = messages
        if not self.is_dropped(answer):
            return self._template.render(messages, example)
        reasoning, bare = split_reasoning(answer)
        prompt = self._template.render(earlier, with_kwargs(example, add_generation_prompt=True))
        is_open = prompt.rstrip().endswith(self._tag)  # the template opens it for the model
        before, opened = (prompt.rpartition(self._tag)[0], prompt) if is_open else (prompt, f"{prompt}{self._tag}\n")
        whole = self._template.render([*earlier, bare], example)
        return f"{opened}{reasoning}\n{THOUGHT_TAGS[self._tag].lstrip()}{whole[len(common_start(whole, before)) :]}"

    def with_thinking_on(self, example: Example) -> Example:
        """For a row with reasoning: a template whose default is not to think would serve it another prompt."""
        return with_kwargs(example, enable_thinking=True) if self._is_off_by_default else example

    @cached_property
    def is_held(self) -> bool:
        """Whether it has any form for reasoning."""
        return bool(self._tag) or self._shows["field"]

    @cached_property
    def _tag(self) -> str:
        """The one that opens its reasoning, if it knows one."""
        text = repr(self._template)
        return next((start for start, end in THOUGHT_TAGS.items() if start in text or end.strip() in text), "")

    @cached_property
    def _shows(self) -> dict[str, bool]:
        answers = {
            "field": {"content": "!", REASONING_KEYS[0]: MARK},
            "text": {"content": f"{THINK_START}{MARK}{THINK_END}!"},
        }
        return {form: MARK in self._sample({"role": "assistant", **each}) for form, each in answers.items()}

    @cached_property
    def _is_off_by_default(self) -> bool:
        return self._sample() != self._sample(enable_thinking=True)

    def _sample(self, *answer: Message, **options: bool) -> str:
        with suppress(Exception):  # a template is a program, and may raise anything
            example = with_kwargs({}, add_generation_prompt=not answer, **options)
            return self._template.render([QUESTION, *answer], example)
        return MARK
