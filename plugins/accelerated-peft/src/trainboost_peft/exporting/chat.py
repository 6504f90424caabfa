"""How the trained model is prompted, as a template that a file can carry."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from trainboost_kit.models.templates import with_default_kwargs, with_fixed_kwargs
from trainboost_kit.models.training_record import PromptForm

Messages = Sequence[tuple[str, str]]
"""Roles and their texts."""

_TEMPLATES = {
    "lines": "{% for m in messages %}{{ m['content'] + ('\\n\\n' if m['role'] == 'system' else '\\n') }}{% endfor %}",
    "plain": "{% for m in messages %}{{ m['content'] }}{% endfor %}",
}
_QUESTION, _ANSWER = ("user", "a"), ("assistant", "b")
_TOOL = {"type": "function", "function": {"name": "c", "description": "d", "parameters": {}}}


class Chat:
    """Templates run only in transformers' sandbox."""

    def __init__(self, tokenizer: Any, form: PromptForm | None) -> None:
        self.tokenizer, self.form = tokenizer, form or ("chat" if tokenizer.chat_template else "plain")
        self.template: str = _TEMPLATES.get(self.form) or self.as_trained(tokenizer.get_chat_template())
        starts = self.encode([("user", "a")])[0], tokenizer("a")["input_ids"][0]
        self.adds_bos = set(starts) == {tokenizer.bos_token_id}
        """Whether llama.cpp must add the BOS token. It then drops the template's own."""

    def as_trained(self, template: str) -> str:
        """With its variables fixed as in training, since llama.cpp and Ollama turn thinking on wherever they can."""
        template = with_fixed_kwargs(template)
        on, off = (_prompts(self.tokenizer, template, enable_thinking=each) for each in (True, False))
        if on != _prompts(self.tokenizer, template) == off:  # thinking is off unless it is asked for
            return with_fixed_kwargs(with_default_kwargs(template, {"enable_thinking": False}))
        return template

    def prompts_like(self, base: Any) -> bool:
        """Whether llama.cpp and Ollama prompt as training did if they use the template of this tokenizer."""
        ours = _prompts(self.tokenizer, self.template)
        return bool(base.chat_template) and ours == _prompts(base, base.get_chat_template(), enable_thinking=True)

    def render(self, messages: Messages, **variables: Any) -> str:
        options = {"chat_template": self.template, "tokenize": False, "add_generation_prompt": True}
        return self.tokenizer.apply_chat_template(as_dicts(messages), **options, **variables)

    def encode(self, messages: Messages, **variables: Any) -> list[int]:
        return self.tokenizer(self.render(messages, **variables), add_special_tokens=self.form != "chat")["input_ids"]


def as_dicts(messages: Messages) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in messages]


def _prompts(tokenizer: Any, template: str, **variables: Any) -> list[str | None]:
    """The prompts for one turn, a system message, several turns and tools. None where the template refuses."""
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True, **variables}
    chats = [_QUESTION], [("system", "e"), _QUESTION], [_QUESTION, _ANSWER, _QUESTION]
    found: list[str | None] = []
    for messages, tools in (*((each, None) for each in chats), ([_QUESTION], [_TOOL])):
        try:
            found.append(tokenizer.apply_chat_template(as_dicts(messages), tools=tools, **options))
        except (TemplateError, TypeError):
            found.append(None)
    return found
