"""A short hash of a row's prompt, by which a row that was trained on is known again."""

import hashlib
from pathlib import Path

from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import Message
from trainboost_kit.data.pictures import IMAGES

PROMPT_FIELDS = ("prompt", "messages", "text", "text_pair", "chosen")


def text_of(turns: str | list[Message] | None) -> str:
    contents = [turns or ""] if not isinstance(turns, list) else [each.get("content") or "" for each in turns]
    return "\n".join(c if isinstance(c, str) else "".join(part.get("text", "") for part in c) for c in contents)


def key_of(example: Example, ignored_role: str = "system") -> int:
    """A hash of what the row asks. Case, white space and the answer don't count."""
    asked = next((example[name] for name in PROMPT_FIELDS if example.get(name)), str(example.get("input_ids")))
    if isinstance(asked, list):
        last = max((at for at, each in enumerate(asked) if each["role"] == "user"), default=len(asked))
        asked = [each for each in asked[: last + 1] if each["role"] != ignored_role]
    words = f"{text_of(asked)} {example.get('text_pair') or ''}".casefold().split()
    words += [Path(each).name for each in example.get(IMAGES) or ()]
    return int.from_bytes(hashlib.sha256(" ".join(words).encode()).digest()[:8], signed=True)
