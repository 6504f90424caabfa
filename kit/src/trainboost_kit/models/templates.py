"""What trainboost puts before a chat template: the switches of a run, and a way to take plain text."""

import re
from ast import literal_eval
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainboost_kit.host.files import write_whole

_AS_PARTS = (
    "{%- set given = namespace(messages=[]) -%}{%- for each in messages -%}"
    "{%- set given.messages = given.messages + [dict(each, content=[{'type': 'text', 'text': each.content}])"
    " if each.content is string else each] -%}{%- endfor -%}{%- set messages = given.messages -%}"
)
_MARK = "zq0qz"
_SWITCH = re.compile(r"\{# as trained #\}\{% set (\w+) = \1 if \1 is defined else (.*) %\}\n")


def read_switches(template: str) -> dict[str, Any]:
    """The defaults that `with_switches` gave it."""
    return {name: literal_eval(value) for name, value in _SWITCH.findall(template)}


def without_switches(template: str) -> str:
    return _SWITCH.sub("", template)


def with_switches(template: str, switches: Mapping[str, Any]) -> str:
    """With these `chat_template_kwargs` as its defaults, so that whatever renders it prompts as training did."""
    switches, template = read_switches(template) | dict(switches), without_switches(template)
    lines = (
        f"{{# as trained #}}{{% set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in switches.items()
        if name.isidentifier() and re.search(rf"\b{name}\b", template)
    )
    return "".join(lines) + template


def with_fixed_switches(template: str) -> str:
    """For llama.cpp, which always gives `enable_thinking` a value of its own, so that a default would never apply."""
    return _SWITCH.sub(lambda found: f"{{% set {found[1]} = {found[2]} %}}\n", template)


def save_switches(folder: Path, switches: Mapping[str, Any]) -> None:
    """Into the templates of a saved tokenizer or processor."""
    for path in (*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")):
        write_whole(path, with_switches(path.read_text(encoding="utf-8"), switches))


def accept_plain_text(tokenizer: Any) -> Any:
    """Give the tokenizer a template that takes both, if its own reads only lists of parts and skips plain text."""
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
