"""Ollama's Modelfile. Its template language is Go's, so the chat template is translated by what it renders."""

import json
import re
from collections.abc import Sequence

from jinja2 import TemplateError

from trainboost_peft.exporting.chat import Chat

_MARK = "zq0qz"
_CAPABILITIES = ("tools", "tool_call", "</think>")


def modelfile(
    model: str, adapter: str | None, chat: Chat, stops: Sequence[str], context: int, tower: str | None = None
) -> str:
    model = model if is_quotable(model) else "./base.gguf"
    lines = [*(f'FROM "{each}"' for each in (model, tower) if each), *([f'ADAPTER "{adapter}"'] if adapter else [])]
    template = go_template(chat)
    lines.append(f'TEMPLATE """{template}"""' if template else "# Add a TEMPLATE, unless Ollama knows the file's own.")
    # The format can't escape a quote or a line break. The file itself names its stop tokens too.
    lines += [f'PARAMETER stop "{each}"' for each in stops if is_quotable(each)]
    # Ollama's default penalty would change even a greedy answer.
    return "\n".join([*lines, "PARAMETER repeat_penalty 1", f"PARAMETER num_ctx {min(context, 4096)}", ""])


def ollama_uses_ours(chat: Chat, files_template: str) -> bool:
    """Whether Ollama takes the Modelfile's template. It prefers the file's if it sees tools or thinking in that."""
    return go_template(chat) is not None and not any(word in files_template for word in _CAPABILITIES)


def is_quotable(text: str) -> bool:
    return text.isprintable() and '"' not in text


def go_template(chat: Chat) -> str | None:
    """For a system message and turns of text. None if the template is more than fixed text between them."""
    one, three, five = (_text_around(chat, ["user", *["assistant", "user"] * turns]) for turns in range(3))
    if not (one and three) or five != [one[0], *three[1:3] * 2, one[1]]:
        return None
    with_system = _text_around(chat, ["system", "user"]) or [one[0], "\n\n"]  # or it goes into the first question
    start, asked, answered, end, before_system, after_system = map(_literal, (*three[:3], one[1], *with_system[:2]))
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{start}{{{{ end }}}}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        f"{asked}{{{{ .Content }}}}{answered}{{{{ end }}}}{{{{ end }}}}{end}"
    )


def _text_around(chat: Chat, roles: Sequence[str]) -> list[str] | None:
    """The text around these messages."""
    try:
        text = chat.render([(role, f"{_MARK}{index}") for index, role in enumerate(roles)])
    except TemplateError:
        return None
    parts = re.split(f"{_MARK}(\\d)", text.removeprefix(chat.tokenizer.bos_token) if chat.adds_bos else text)
    return parts[::2] if parts[1::2] == [*map(str, range(len(roles)))] else None


def _literal(text: str) -> str:
    """As a Go string, in which nothing is an action, and no quote or line break can end the Modelfile's value."""
    escaped = "".join(each if is_quotable(each) and each != "\\" else _escape(each) for each in text)
    return f'{{{{ "{escaped}" }}}}' if text else ""


def _escape(character: str) -> str:
    return json.dumps(character)[1:-1] if character in "\n\t\\" else f"\\U{ord(character):08x}"
