"""A reward for `trainboost grpo`."""

import re


def short_subject(completions: list[list[dict[str, str]]], **columns: object) -> list[float]:
    """Nothing unless it has the form `type(scope): text`, and then the more the shorter."""
    texts = [messages[0]["content"] for messages in completions]
    return [1 - len(text) / 100 if re.fullmatch(r"[a-z]+\(\w+\): \w+ .+", text) else 0.0 for text in texts]
