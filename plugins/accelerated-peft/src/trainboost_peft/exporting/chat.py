"""How the trained model is prompted, as a template that a file can carry."""

from collections.abc import Sequence
from typing import Any

from trainboost_kit.models.training_record import PromptForm

Messages = Sequence[tuple[str, str]]
"""Roles and their texts."""

_TEMPLATES = {
    "lines": "{% for m in messages %}{{ m['content'] + ('\\n\\n' if m['role'] == 'system' else '\\n') }}{% endfor %}",
    "plain": "{% for m in messages %}{{ m['content'] }}{% endfor %}",
}


class Chat:
    """Templates run only in transformers' sandbox."""

    def __init__(self, tokenizer: Any, form: PromptForm | None) -> None:
        self.tokenizer, self.form = tokenizer, form or ("chat" if tokenizer.chat_template else "plain")
        self.template: str = _TEMPLATES.get(self.form) or tokenizer.get_chat_template()
        starts = self.encode([("user", "a")])[0], tokenizer("a")["input_ids"][0]
        self.adds_bos = set(starts) == {tokenizer.bos_token_id}
        """Whether llama.cpp is to add that token. It then leaves out the template's own."""

    def render(self, messages: Messages, **variables: Any) -> str:
        options = {"chat_template": self.template, "tokenize": False, "add_generation_prompt": True}
        return self.tokenizer.apply_chat_template(as_dicts(messages), **options, **variables)

    def encode(self, messages: Messages, **variables: Any) -> list[int]:
        return self.tokenizer(self.render(messages, **variables), add_special_tokens=self.form != "chat")["input_ids"]


def as_dicts(messages: Messages) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in messages]
