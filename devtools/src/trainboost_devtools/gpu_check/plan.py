"""The checks, most important first, and how they are shared out among processes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

ARMS = ("ours", "ours graphs", "ours compiled", "stock", "stock compiled", "Liger", "Unsloth")
JOBS = ("LoRA 1B", "short-row 0.6B", "LoRA 8B", "short-row 8B", "MoE 1B", "NF4 8B", "NF4 1B", "MoE 8B")
MICROBATCHES, SHORT_ROWS = 4, 2

_MODELS: dict[str, dict[str, Any]] = {
    "llama LoRA compiled": {"compiled": True},  # the slowest starts first
    "llama LoRA": {},
    "llama full": {"lora": False},
    "llama NF4": {"nf4": True},
    "llama LoRA checkpointing": {"checkpointing": True},
    "llama LoRA long rows": {"long_rows": True},
    "qwen3.5 LoRA": {"family": "qwen3_5_text", "slow_decay": True},
    "qwen3.5 LoRA float32": {"family": "qwen3_5_text", "dtype": "float32"},
    "gemma2 full": {"family": "gemma2", "lora": False},
    "gpt-oss LoRA": {"family": "gpt_oss"},
    "MoE LoRA": {"family": "qwen3_moe"},
    "MoE NF4": {"family": "qwen3_moe", "nf4": True},
    "MoE LoRA long rows": {"family": "qwen3_moe", "long_rows": True},
    "llama LoRA graphs": {"graphs": True},
    "llama full graphs": {"graphs": True, "lora": False},
    "llama NF4 graphs": {"graphs": True, "nf4": True},
    "llama LoRA float32 graphs": {"graphs": True, "dtype": "float32"},
    "MoE LoRA graphs": {"graphs": True, "family": "qwen3_moe"},
    "llama LoRA float16": {"dtype": "float16"},
    "llama LoRA float32": {"dtype": "float32"},
}
_LONG_ROWS_GIB = 14  # stock's activations in float32
_CASES_IN_A_PROCESS = 4
_FIRST_JOBS = 3  # the others wait until every op is checked, in case time runs out


@dataclass(frozen=True)
class CheckSettings:
    packages: Sequence[str]
    device: str
    small: bool
    """Tiny shapes, for a rehearsal."""
    rows: int
    length: int
    checkpoints: str
    """A folder for the weights that arms must load from files."""
    profiles: str | None


@dataclass(frozen=True)
class Check:
    """`function` is a "module:function" of this package. It takes the settings and `arguments`.

    It returns a `Result`, or a function that gives one and must have the GPU to itself.
    """

    group: str
    name: str
    function: str
    arguments: dict[str, Any]

    @property
    def is_peer(self) -> bool:
        return not self.arguments.get("arm", "ours").startswith("ours")

    def matches(self, patterns: Sequence[str]) -> bool:
        """Whether the group and name hold every word of some pattern."""
        return any(all(word in f"{self.group} {self.name}" for word in pattern.split()) for pattern in patterns)


@dataclass(frozen=True)
class Task:
    """The work of one process."""

    checks: Sequence[Check]
    gib: float = 1
    """About the most GPU memory that it holds while it shares the GPU."""
    takes_turn: bool = False
    runs_alone: bool = False


def step_name(job: str, arm: str) -> str:
    kind, size = job.split()
    return f"time a {kind} step, {size}: {arm}"


def tasks(packages: Sequence[str], only: Sequence[str], skip: Sequence[str]) -> Iterator[Task]:
    wants_ops = not only or any({"models", "steps"}.isdisjoint(pattern.split()) for pattern in only)
    cases = [(package, case.name) for package in packages for case in op_cases(package)] if wants_ops else []
    for task in (
        *_model_tasks(),
        *_step_tasks(JOBS[:_FIRST_JOBS]),
        *_op_tasks(cases, "ops", "check"),
        *_step_tasks(JOBS[_FIRST_JOBS:]),
        *_op_tasks(cases, "timings", "time"),
    ):
        if checks := [each for each in task.checks if (not only or each.matches(only)) and not each.matches(skip)]:
            yield replace(task, checks=checks)


def _model_tasks() -> Iterator[Task]:
    for name, options in _MODELS.items():
        check = Check("models", f"check {name}", "whole_models:check_gradients", options)
        yield Task([check], _LONG_ROWS_GIB if options.get("long_rows") else 1)
    for name in ("dropout", "decoding"):
        yield Task([Check("models", f"check llama {name} graphs", f"replays:check_{name}", {})])
    for name, family in (("llama", "llama"), ("MoE", "qwen3_moe")):
        waits = Check("models", f"check {name} host waits", "capture:check_waits", {"family": family})
        yield Task([waits, Check("models", f"check {name} CUDA graph", "capture:check_capture", {"family": family})])


def _step_tasks(jobs: Sequence[str]) -> Iterator[Task]:
    for job in jobs:
        for arm in sorted(ARMS, key=lambda arm: "compiled" not in arm):
            check = Check("steps", step_name(job, arm), "steps:time_step", {"job": job, "arm": arm})
            gib = 1 if arm == "stock" else 2.5 + 2 * (job[-2:] == "8B") + 4 * (arm == "stock compiled")
            yield Task([check], gib, takes_turn=True)


def cases_of(package: str) -> ModuleType | None:
    """A plugin's module of `op_cases`, a namespace package that is spread over the plugins' tests."""
    name = f"op_cases.{package.removeprefix('trainboost_')}"
    return import_module(name) if find_spec(name) else None


def op_cases(package: str) -> list[Any]:
    return getattr(cases_of(package), "CASES", [])


def _op_tasks(cases: Sequence[tuple[str, str]], group: str, verb: str) -> Iterator[Task]:
    checks = [Check(group, f"{verb} {case[1]}", f"ops:{verb}_op", {"case": case}) for case in cases]
    for start in range(0, len(checks), _CASES_IN_A_PROCESS):
        yield Task(checks[start : start + _CASES_IN_A_PROCESS], gib=5, takes_turn=True)
