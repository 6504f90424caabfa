"""Applies the plugins as a host does, and finds out whether their fast paths ran."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from trainboost import AccelerationFramework, PatchRecord
from trainboost_devtools.gpu_check.plan import CheckSettings, cases_of
from trainboost_kit.kernels.backends import use_backend


def new_framework(
    settings: CheckSettings, *, is_mixture: bool, nf4: bool, graphs: bool = False
) -> AccelerationFramework:
    """What `trainboost train` uses by default, with `--load_in_4bit` if `nf4`, and CUDA graphs if `graphs`."""
    for package in settings.packages:  # in a source tree or a bundle, no entry point leads to them
        if find_spec(f"{package}.plugin"):
            import_module(f"{package}.plugin")
    training: dict[str, Any] = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
    training |= {"cuda_graphs": {"when": "always"}} if graphs and settings.device == "cuda" else {}
    plugins: dict[str, Any] = {"training": training | ({"moe": {"megablocks": {}}} if is_mixture else {})}
    if nf4:
        plugins["peft"] = {"quantization": {"bitsandbytes": {"quant_type": "nf4", "double_quant": True}}}
    return AccelerationFramework({"plugins": plugins})


@contextmanager
def strictly() -> Iterator[list[str]]:
    """A kernel that fails its first-use check raises. Afterwards, the list holds trainboost's warnings."""
    problems: list[str] = []
    with warnings.catch_warnings(record=True) as caught, use_backend("triton"):
        warnings.simplefilter("always")
        yield problems
    ours = [each for each in caught if "first-use" in str(each.message) or _is_ours(each)]
    problems += dict.fromkeys(f"warned: {each.message}" for each in ours)


def _is_ours(warning: warnings.WarningMessage) -> bool:
    package = warning.filename.rpartition("/trainboost")[2]
    return (
        warning.category is UserWarning
        and package.startswith("_")
        and not package.startswith(("_kit/testing", "_devtools"))
    )


def patch_records(framework: AccelerationFramework) -> dict[str, PatchRecord]:
    return {name: record for plugin in framework.report().values() for name, record in plugin.patches.items()}


def is_settled(framework: AccelerationFramework) -> bool:
    """Whether every call since this was last asked has been replayed, if graphs are on. It forgets the others."""
    record = patch_records(framework).get("cuda_graphs")
    if record is None or not record.fallbacks:
        return True
    record.fallbacks.clear()
    return False


def slow_paths(framework: AccelerationFramework, unused: Collection[str]) -> list[str]:
    """Each patch that was idle, fell back or ran its reference. `unused` names those that the job has no use for."""
    problems = []
    for plugin in framework.report().values():
        for name, record in plugin.patches.items():
            is_idle = name not in unused and (record.left or not record.active)
            if is_idle or record.fallbacks or "reference" in record.backend:
                problems.append(" ".join(str(record).split()))
    return problems


def forget_timings(settings: CheckSettings) -> None:
    """What a plugin chose by timing it while the GPU was shared, it chooses again."""
    for package in settings.packages:
        getattr(cases_of(package), "forget_timings", lambda: None)()


def backends_used(framework: AccelerationFramework) -> str:
    return ", ".join(sorted({name for each in framework.report().values() for name in each.backend.split(", ")} - {""}))
