"""A reward for `trainboost grpo`."""

import re


def correct(completions: list[list[dict[str, str]]], answer: list[str], **columns: object) -> list[float]:
    """1 if the last number in the model's last message is the answer."""
    texts = [messages[-1]["content"] if messages[-1]["role"] == "assistant" else "" for messages in completions]
    numbers = [re.findall(r"-?\d+(?:\.\d+)?", text) for text in texts]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]
