"""Applies the chat template to an example, as the trainer will."""

from typing import Any

from transformers import ProcessorMixin
from trl import prepare_multimodal_messages

from trainboost_cli.job.template_kwargs import TEMPLATE_KWARGS, VERBATIM
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import Message

SIDES = ("chosen", "rejected")


def turns_of(example: Example) -> list[Message]:
    """All the messages of an example. Empty if it isn't a conversation."""
    parts = [example.get(name) for name in ("messages", "prompt", "completion", *SIDES)]
    return [message for part in parts if isinstance(part, list) for message in part]


def start_token(processor: Any) -> str:
    """The token that the tokenizer puts before any text, or an empty string."""
    tokenizer = getattr(processor, "tokenizer", processor)
    first, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"][:1] for adds in (True, False))
    return tokenizer.convert_ids_to_tokens(first)[0] if first != bare else ""


def without_start(example: Example, token: str) -> Example:
    """Strip the start token from text that a template has rendered, since the tokenizer will add it again."""
    for name in ("prompt",) if "prompt" in example else ("text", *SIDES):
        if isinstance(text := example.get(name), str) and text.lstrip().startswith(token):
            example = example | {name: text.lstrip().removeprefix(token)}
    return example


class Template:
    """The chat template as the trainer applies it. `text` replaces the processor's own."""

    def __init__(self, processor: Any, text: str | None) -> None:
        self.processor, self.text = processor, text

    def render(self, messages: list[Message], example: Example, tokenize: bool = False) -> Any:
        is_processor = isinstance(self.processor, ProcessorMixin)
        kwargs = example.get(TEMPLATE_KWARGS, {})
        rendered = self.processor.apply_chat_template(
            prepare_multimodal_messages(messages, example.get("images")) if is_processor else messages,
            tools=example.get("tools"),
            tokenize=tokenize,
            return_dict=False,
            **({} if VERBATIM.items() <= kwargs.items() else {"chat_template": self.text}),
            **kwargs,
        )
        return rendered[0] if tokenize and is_processor else rendered

    def __repr__(self) -> str:
        return repr(self.text or self.processor.chat_template)
