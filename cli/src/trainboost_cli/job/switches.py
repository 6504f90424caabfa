"""Counts the `chat_template_kwargs` of a job's rows as they are read, since tokenised rows no longer have them."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from trainboost import ConfigurationError
from trainboost_kit.data.fields import Example

KEY = "chat_template_kwargs"

_MOST_COUNTED = 64  # names, and values of each


@dataclass
class Switches:
    conversations: int = 0
    values: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each name, the number of rows with each value, as JSON."""

    def count(self, example: Example) -> None:
        if not isinstance(switches := example.get(KEY), dict):
            return
        self.conversations += 1
        for name, value in switches.items():
            if name in self.values or len(self.values) < _MOST_COUNTED:
                counts, written = self.values.setdefault(name, {}), json.dumps(value, default=str)
                if written in counts or len(counts) < _MOST_COUNTED:
                    counts[written] = counts.get(written, 0) + 1


def shared_switches(found: Iterable[Switches], by_all: bool) -> Example:
    """Those that all conversations have, or else most."""
    total, counts = 0, Counter[tuple[str, str]]()
    for each in found:
        total += each.conversations
        counts.update({(name, value): rows for name in each.values for value, rows in each.values[name].items()})
    least = total if by_all else total // 2 + 1
    return {name: json.loads(value) for (name, value), rows in counts.items() if rows >= least}


def refuse_others(switches: Example, example: Example, place: str) -> None:
    """The online trainers render every prompt with the same switches."""
    for name, value in (example.get(KEY) or {}).items():
        if name not in switches or switches[name] != value:
            rival = f"the job has {json.dumps(switches[name])}" if name in switches else "other rows don't"
            raise ConfigurationError(
                f"{place} has {name} {json.dumps(value)} in its {KEY}, but {rival}. This method renders all prompts "
                f"alike. Give every row the same value, or remove that column and use --{KEY}."
            )
