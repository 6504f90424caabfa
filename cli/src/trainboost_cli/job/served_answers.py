"""Gives a judged answer the context that it is served with, where one pass over the conversation would not.

DPO's and KTO's trainers render each row themselves, so such a row carries its texts, and a template that prints them.
"""

from contextlib import suppress

from trainboost_cli.job.reasoning import ReasoningForm
from trainboost_cli.job.rendering import SIDES, Template
from trainboost_cli.job.template_kwargs import RENDERED, TEMPLATE_KWARGS, VERBATIM, with_kwargs
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_cli.methods.served import Render, served_turn, shows_all
from trainboost_kit.data.data_loss import LossReason
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import Message

SEVERAL_CONTEXTS = LossReason(
    "The chat template rewrites a turn once the next follows, so no one text has the answers of",
    "Move all but the last answer into the prompt, or add --no_turn_trees to train on contexts that are never served.",
)


class ServedAnswers:
    def __init__(self, template: Template) -> None:
        self._template, self._reasoning = template, ReasoningForm(template)

    def __call__(self, example: Example) -> Example | None:
        """None if a completion has several answers, and no one text holds each of them on its context."""
        prompt, known = example["prompt"], dict[object, str]()
        options = {False: example, True: with_kwargs(example, add_generation_prompt=True)}

        def render(messages: list[Message], prompts: bool) -> str:
            if (key := (repr(messages[len(prompt) :]), len(messages), prompts)) not in known:
                known[key] = (self._template if prompts else self._reasoning).render(messages, options[prompts])
            return known[key]

        wholes = {name: prompt + example[name] for name in ("completion", *SIDES) if example.get(name)}
        texts = {}
        for name, messages in wholes.items():
            if (text := _served_text(render, messages, len(prompt))) is None:
                return None
            texts[name] = self._apart(render(prompt, True), text)
        is_dropped = any(self._reasoning.is_dropped(each[-1]) for each in wholes.values())
        if not is_dropped and all(texts[name] == render(each, False) for name, each in wholes.items()):
            return example
        texts["prompt"] = render(prompt, True)
        marked = {name: [*example[name][:-1], example[name][-1] | {RENDERED: text}] for name, text in texts.items()}
        return example | marked | {TEMPLATE_KWARGS: example[TEMPLATE_KWARGS] | VERBATIM}

    def _apart(self, prompt: str, text: str) -> str:
        """Without the answer's first line breaks, if they would merge with the prompt's last token and so change it."""
        if not (prompt.endswith("\n") and text.startswith(f"{prompt}\n")):
            return text
        alone, joined = tokenizer_of(self._template.processor)([prompt, text], add_special_tokens=False)["input_ids"]
        return text if joined[: len(alone)] == alone else prompt + text[len(prompt) :].lstrip("\n")


def _served_text(render: Render, messages: list[Message], start: int) -> str | None:
    turns = {}
    for at in (at for at in range(start, len(messages)) if messages[at]["role"] == "assistant"):
        with suppress(Exception):  # the template can't ask for this answer, as when no question came before
            turns[at] = served_turn(render, messages[: at + 1])
    last = turns.pop(len(messages) - 1, None)
    text = "".join(last) if last else render(messages, False)
    for at, turn in turns.items():
        if not text.startswith(turn.context) or not shows_all(text[len(turn.context) :], [messages[at]]):
            return None
    return text
