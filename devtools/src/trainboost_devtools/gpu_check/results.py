"""What a check found, and the file that keeps it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Status = Literal["passed", "FAILED", "NOT RUN", "note"]

OUT_OF_MEMORY = "out of memory"


@dataclass
class Result:
    status: Status
    """A peer's failure is only a "note"."""
    text: str
    figures: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.text if self.status == "passed" else f"{self.status}: {self.text}"


def verdict(text: str, problems: list[str], **figures: Any) -> Result:
    return Result("FAILED" if problems else "passed", "; ".join([*problems, text]), figures)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class Journal:
    """One line of JSON for each result. `key` stands for the code, the machine and the settings."""

    def __init__(self, path: Path, key: str) -> None:
        self._path, self._key = path, key
        self.results: dict[str, Result] = {}
        for line in path.read_text(errors="replace").splitlines() if path.exists() else ():
            try:
                row = json.loads(line)
                if row["key"] == key:
                    self.results[row["name"]] = Result(row["status"], row["text"], row["figures"])
            except (ValueError, KeyError, TypeError):  # a run was killed as it wrote this line
                continue

    def has_passed(self, name: str) -> bool:
        return name in self.results and self.results[name].status == "passed"

    def add(self, name: str, result: Result) -> None:
        self.results[name] = result
        with self._path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            start = b"" if file.read() in (b"", b"\n") else b"\n"
            file.write(start + json.dumps({"key": self._key, "name": name, **asdict(result)}).encode() + b"\n")
