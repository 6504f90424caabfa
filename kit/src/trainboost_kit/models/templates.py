"""Prefixes for a chat template: a run's `chat_template_kwargs` as defaults, and support for plain-text content."""

import re
from ast import literal_eval
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainboost_kit.host.files import write_atomic

_AS_PARTS = (
    "{%- set given = namespace(messages=[]) -%}{%- for each in messages -%}"
    "{%- set given.messages = given.messages + [dict(each, content=[{'type': 'text', 'text': each.content}])"
    " if each.content is string else each] -%}{%- endfor -%}{%- set messages = given.messages -%}"
)
_MARK = "zq0qz"
_DEFAULT = re.compile(r"\{# as trained #\}\{% set (\w+) = \1 if \1 is defined else (.*) %\}\n")


def read_default_kwargs(template: str) -> dict[str, Any]:
    """The defaults that `with_default_kwargs` put into this template."""
    return {name: literal_eval(value) for name, value in _DEFAULT.findall(template)}


def without_default_kwargs(template: str) -> str:
    return _DEFAULT.sub("", template)


def with_default_kwargs(template: str, kwargs: Mapping[str, Any]) -> str:
    """The template with these `chat_template_kwargs` as defaults, so that any program renders it as training did."""
    kwargs, template = read_default_kwargs(template) | dict(kwargs), without_default_kwargs(template)
    lines = (
        f"{{# as trained #}}{{% set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in kwargs.items()
        if name.isidentifier() and re.search(rf"\b{name}\b", template)
    )
    return "".join(lines) + template


def with_fixed_kwargs(template: str) -> str:
    """The defaults made constants, for llama.cpp: it always sets `enable_thinking`, so a default would never apply."""
    return _DEFAULT.sub(lambda found: f"{{% set {found[1]} = {found[2]} %}}\n", template)


def save_default_kwargs(folder: Path, kwargs: Mapping[str, Any]) -> None:
    """Write the defaults into the templates of a saved tokenizer or processor."""
    for path in (*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")):
        write_atomic(path, with_default_kwargs(path.read_text(encoding="utf-8"), kwargs))


def accept_plain_text(tokenizer: Any) -> Any:
    """If the tokenizer's template reads only lists of parts and skips plain-text content, make it read both."""
    template = tokenizer.chat_template
    skips_text = isinstance(template, str) and not _shows_text(tokenizer, template)
    if skips_text and _shows_text(tokenizer, _AS_PARTS + template):
        tokenizer.chat_template = _AS_PARTS + template
    return tokenizer


def _shows_text(tokenizer: Any, template: str) -> bool:
    try:
        return _MARK in tokenizer.apply_chat_template(
            [{"role": "user", "content": _MARK}], chat_template=template, tokenize=False
        )
    except Exception:  # a template is a program, and may raise anything
        return False
