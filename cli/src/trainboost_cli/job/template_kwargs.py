"""Counts the `chat_template_kwargs` of a job's rows as they are read, since tokenised rows no longer have them."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from trainboost import ConfigurationError
from trainboost_kit.data.fields import Example

TEMPLATE_KWARGS = "chat_template_kwargs"
RENDERED = "trainboost_rendered"
"""A key of a message: the conversation up to its end, as text."""
VERBATIM = {"chat_template": f"{{{{ messages[-1].{RENDERED} }}}}"}
"""In the kwargs of a row that is rendered already."""

_MAX_COUNTED = 64  # names, and values of each


@dataclass
class KwargsCounts:
    conversations: int = 0
    values: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each name, the number of rows with each value, as JSON."""

    def count(self, example: Example) -> None:
        if not isinstance(template_kwargs := example.get(TEMPLATE_KWARGS), dict):
            return
        self.conversations += 1
        for name, value in template_kwargs.items():
            if name not in VERBATIM and (name in self.values or len(self.values) < _MAX_COUNTED):
                counts, written = self.values.setdefault(name, {}), json.dumps(value, default=str)
                if written in counts or len(counts) < _MAX_COUNTED:
                    counts[written] = counts.get(written, 0) + 1


def with_kwargs(example: Example, **defaults: bool) -> Example:
    return example | {TEMPLATE_KWARGS: defaults | (example.get(TEMPLATE_KWARGS) or {})}


def shared_kwargs(found: Iterable[KwargsCounts], by_all: bool) -> Example:
    """The values that most conversations have, or with `by_all`, every one."""
    total, counts = 0, Counter[tuple[str, str]]()
    for each in found:
        total += each.conversations
        counts.update({(name, value): rows for name in each.values for value, rows in each.values[name].items()})
    least = total if by_all else total // 2 + 1
    return {name: json.loads(value) for (name, value), rows in counts.items() if rows >= least}


def refuse_others(template_kwargs: Example, example: Example, place: str) -> None:
    """Raise if the example's values differ from the job's: the online trainers render every prompt alike."""
    for name, value in (example.get(TEMPLATE_KWARGS) or {}).items():
        if name not in template_kwargs or template_kwargs[name] != value:
            rival = (
                f"the job has {json.dumps(template_kwargs[name])}" if name in template_kwargs else "other rows don't"
            )
            raise ConfigurationError(
                f"{place} has {name} {json.dumps(value)} in its {TEMPLATE_KWARGS}, but {rival}. "
                "This method renders all prompts alike. "
                f"Give every row the same value, or remove that column and use --{TEMPLATE_KWARGS}."
            )
