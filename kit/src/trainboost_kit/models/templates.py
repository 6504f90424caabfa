"""Some vision models' chat templates read a message only as a list of parts, and silently skip plain text."""

from typing import Any

_AS_PARTS = (
    "{%- set given = namespace(messages=[]) -%}{%- for each in messages -%}"
    "{%- set given.messages = given.messages + [dict(each, content=[{'type': 'text', 'text': each.content}])"
    " if each.content is string else each] -%}{%- endfor -%}{%- set messages = given.messages -%}"
)
_MARK = "zq0qz"


def accept_plain_text(tokenizer: Any) -> Any:
    """Give the tokenizer a template that takes both, if its own takes only parts."""
    template = tokenizer.chat_template
    if (
        isinstance(template, str)
        and not _shows_text(tokenizer, template)
        and _shows_text(tokenizer, _AS_PARTS + template)
    ):
        tokenizer.chat_template = _AS_PARTS + template
    return tokenizer


def _shows_text(tokenizer: Any, template: str) -> bool:
    try:
        return _MARK in tokenizer.apply_chat_template(
            [{"role": "user", "content": _MARK}], chat_template=template, tokenize=False
        )
    except Exception:  # a template is a program, and may raise anything
        return False
