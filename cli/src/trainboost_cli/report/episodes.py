"""Shows a conversation in a page, with its reasoning, tool calls and results."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainboost_cli.credentials import hide_secrets
from trainboost_cli.report.page import as_html
from trainboost_kit.data.messages import REASONING_KEYS

_MOST_CHARACTERS, _MOST_PARTS = 4000, 100


def episode_html(messages: Sequence[Mapping[str, Any]]) -> str:
    return parts_html(parts_of(messages))


def parts_html(parts: Sequence[tuple[str, str]]) -> str:
    rows = "".join(f"<tr><th>{as_html(who)}</th><td>{as_html(text)}</td></tr>" for who, text in parts)
    return f'<table class="episode">{rows}</table>'


def parts_of(messages: Sequence[Mapping[str, Any]]) -> list[tuple[str, str]]:
    """Each text, with what it is. The middle of a long one is left out."""
    parts = [(who[:80], _abridged(hide_secrets(text))) for message in messages for who, text in _texts_of(message)]
    if (extra := len(parts) - _MOST_PARTS) > 0:
        parts[_MOST_PARTS // 2 : -_MOST_PARTS // 2] = [("", f"({extra:,} more)")]
    return parts


def _texts_of(message: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    role, content, calls = message["role"], message.get("content") or "", message.get("tool_calls") or ()
    yield from (("reasoning", str(message[key])) for key in REASONING_KEYS if message.get(key))
    if isinstance(content, list):
        content = "".join(part.get("text") or f"({part.get('type')})" for part in content)
    if content or not calls:
        yield f"{message.get('name') or role} returned" if role == "tool" else role, str(content)
    for call in (each.get("function", each) for each in calls):
        yield f"call of {call.get('name')}", json.dumps(call.get("arguments"), ensure_ascii=False, default=str)


def _abridged(text: str) -> str:
    half, extra = _MOST_CHARACTERS // 2, len(text) - _MOST_CHARACTERS
    return f"{text[:half]}\n({extra:,} more characters)\n{text[-half:]}" if extra > 0 else text
