"""Turns OpenAI's, ShareGPT's and Alpaca's conversations into the messages that chat templates take."""

from collections.abc import Mapping
from typing import Any

from trainboost_kit.data.fields import RowError, as_text, canonical, is_blank, parse_json

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEY = "weight"
"""The key that is 0 in a message that is only context. Other messages lack it."""

_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(turns: Any, name: str) -> list[Message]:
    if not isinstance(turns, list) or not turns or not all(isinstance(each, dict) for each in turns):
        raise RowError(f"must have a list of messages in '{name}', each with a role and content.")
    return [_message(turn, f"message {number} of '{name}'") for number, turn in enumerate(turns, 1)]


def read_history(pairs: Any) -> list[Message]:
    """Alpaca's earlier questions and answers."""
    pairs = parse_json(pairs, "history") or []
    if isinstance(pairs, list) and all(isinstance(each, list) and len(each) == 2 for each in pairs):
        roles = ("user", "assistant")
        pairs = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return read_messages(pairs, "history") if pairs else []


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    tools = parse_json(tools, "tools") or []
    tools = [parse_json(each, "tools") for each in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(each, dict) for each in tools):
        raise RowError("must have a list of objects in 'tools'. Fix it, or remove the row.")
    return [_as_function(each) if "name" in each else each for each in tools] or None


def has_answer(messages: list[Message]) -> bool:
    """Whether the conversation has an answer, and no empty one."""
    answers = [each for each in messages if each["role"] not in ("system", "user", "tool")]
    return bool(answers) and not any(
        all(is_blank(each.get(key)) for key in ("content", "tool_calls", *REASONING_KEYS)) for each in answers
    )


def _message(turn: Mapping[str, Any], place: str) -> Message:
    rest = {canonical(key): value for key, value in turn.items() if value is not None}
    role, content = rest.pop("role", None) or rest.pop("from", None), rest.pop("content", rest.pop("value", None))
    if not isinstance(role, str):
        raise RowError(f"has no role in {place}. Add it, or remove the row.")
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if canonical(role) in ("function_call", "tool_call") and not calls:
        content, calls = None, content
    if calls := parse_json(calls, "tool_calls"):
        rest["tool_calls"] = [_call(each, place) for each in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise RowError(f"has no content in {place}. Add it, or remove the row.")
    weights = [rest.pop(key) for key in ("weight", "train") if key in rest]
    if any(each not in (0, 1) for each in weights):
        raise RowError(f"has a weight of {weights[0]!r} in {place}. Make it 1 to train on the message, or 0 not to.")
    role = _ROLES.get(canonical(role), canonical(role))
    message = {"role": role, "content": _content(content, role, place), **rest}
    return message if all(weights) else {**message, WEIGHT_KEY: 0}


def _content(content: Any, role: str, place: str) -> str | list[Any]:
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in _listed(content)]
    kinds = [each.get("type") if isinstance(each, dict) else None for each in parts]
    if parts and all(kind in _TEXT_PARTS for kind in kinds) and not (role == "tool" and _has_bare_text(content)):
        texts = [next((each[key] for key in ("text", "value", "content") if each.get(key)), "") for each in parts]
        return "".join(map(as_text, texts))
    if role == "tool" or not isinstance(content, list):  # structured data, which is trained as JSON
        return "" if content is None else as_text(content)
    for kind in kinds:
        if kind not in (*_TEXT_PARTS, *REASONING_KEYS):
            raise RowError(
                f"has a part of type {kind!r} in {place}, where text belongs. Remove it. "
                "Images need a model that takes them."
            )
    return parts or ""


def _has_bare_text(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(each, str) for each in content)


def _listed(content: Any) -> list[Any]:
    if isinstance(content, dict) and content.get("type") in _TEXT_PARTS and len(content) == 2:
        content = [content]
    return content if isinstance(content, list) else []


def _call(call: Any, place: str) -> dict[str, Any]:
    call = parse_json(call, "tool_calls")
    if isinstance(call, dict) and not call.get("function"):
        call = _as_function({key: call.get(key) for key in ("name", "arguments", "parameters")}, id=call.get("id"))
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"has a tool call with no name in {place}. Add it, or remove the row.")
    arguments = parse_json(function.get("arguments") or function.get("parameters"), "arguments") or {}
    if not isinstance(arguments, dict):
        raise RowError(f"has a tool call whose arguments are not a JSON object in {place}. Fix it, or remove the row.")
    kept = {key: value for key, value in call.items() if value is not None}
    return {"type": "function", **kept, "function": {"name": function["name"], "arguments": arguments}}


def _as_function(function: Mapping[str, Any], **others: Any) -> dict[str, Any]:
    return {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}, **others}
