"""What the plugins did: the proof that a fast path ran, or the reason why it didn't."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass
class PatchRecord:
    """One kind of patch, over the whole model."""

    name: str
    """Its key in the report."""
    patched: list[str] = field(default_factory=list)
    """Names of the patched modules."""
    left: dict[str, str] = field(default_factory=dict)
    """Modules that were left stock, each with the reason."""
    calls: int = 0
    """How often the patches ran, recomputation included."""
    fallbacks: Counter[str] = field(default_factory=Counter)
    """Calls that a patched module handed to its stock forward, by reason."""
    backend: str = ""
    """The back ends that its kernels last used."""
    rows: int = 0
    """For a patch that skips rows, how many it has seen. `calls` then counts those that it skipped."""

    @property
    def active(self) -> bool:
        return self.calls > 0

    def count(self, fallback: str | None = None) -> None:
        """Note one call of the patch, or with a reason as `fallback`, one call that ran stock."""
        if fallback:
            self.fallbacks[fallback] += 1
        else:
            self.calls += 1

    def __deepcopy__(self, memo: object) -> Self:
        return self  # PEFT trains a copy of each `modules_to_save` module, whose calls count too

    def __str__(self) -> str:
        modules = _count(len(self.patched), "module")
        if self.rows:
            state = f"{self.calls:,} of {_count(self.rows, 'row')} ({self.calls / self.rows:.0%})"
        elif self.active:
            state = f"{modules}, ran {_count(self.calls, 'time')}" + (f" ({self.backend})" if self.backend else "")
        else:
            state = f"{modules}, never ran" if self.patched else "matched nothing"
        lines = [f"{self.name}: {state}"]
        for reason, count in Counter(self.left.values()).items():
            example = next(name for name in self.left if self.left[name] == reason) or "the model"
            lines.append(f"  left stock: {example}{f' and {count - 1} more' if count > 1 else ''}: {reason}")
        lines += [f"  {_count(count, 'call')} ran stock: {reason}" for reason, count in self.fallbacks.items()]
        return "\n".join(lines)


def by_name(records: Iterable[PatchRecord]) -> dict[str, PatchRecord]:
    """Records of one name, which come from several models, are added up."""
    found: dict[str, PatchRecord] = {}
    for new in records:
        if (old := found.setdefault(new.name, new)) is not new:
            backends = sorted({*old.backend.split(", "), *new.backend.split(", ")} - {""})
            found[new.name] = PatchRecord(
                new.name,
                list(dict.fromkeys(old.patched + new.patched)),
                old.left | new.left,
                old.calls + new.calls,
                old.fallbacks + new.fallbacks,
                ", ".join(backends),
                old.rows + new.rows,
            )
    return found


@dataclass
class PluginReport:
    """One plugin's distribution, its version, and its records by name."""

    package: str
    version: str
    patches: dict[str, PatchRecord]

    @property
    def backend(self) -> str:
        """The back ends that ran."""
        used = {name for record in self.patches.values() if record.active for name in record.backend.split(", ")}
        return ", ".join(sorted(used - {""}))


class Report(dict[str, PluginReport]):
    """A report for each active plugin, by class name. Print it."""

    def to_dict(self) -> dict[str, Any]:
        """The same facts, ready for JSON."""
        return {
            name: {
                "package": plugin.package,
                "version": plugin.version,
                "backend": plugin.backend,
                "patches": {key: {**vars(record), "active": record.active} for key, record in plugin.patches.items()},
            }
            for name, plugin in self.items()
        }

    def __str__(self) -> str:
        lines = []
        for name, plugin in self.items():
            lines.append(f"{name} ({plugin.package} {plugin.version})")
            lines += [f"  {line}" for record in plugin.patches.values() for line in str(record).splitlines()]
        return "\n".join(lines) or "No plugin is active."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
