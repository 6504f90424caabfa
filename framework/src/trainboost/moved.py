"""Keeps the modules that moved to `trainboost-kit` importable at their old paths, as the same module objects."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

KIT = "trainboost_kit"
INSTALL_KIT = "needs the package trainboost-kit. Install it from where you got trainboost."

MOVED = {
    "adapter_base": "models.adapter_base",
    "allocator": "host.allocator",
    "commands": "host.commands",
    "data": "data",
    "files": "host.files",
    "kit.backends": "kernels.backends",
    "kit.deferred": "contracts.deferred",
    "kit.each_expert": "contracts.each_expert",
    "kit.experts": "contracts.experts",
    "kit.head": "contracts.head",
    "kit.native": "kernels.native",
    "kit.ops": "kernels.ops",
    "kit.patching": "patching.patches",
    "kit.plugin": "patching.plugin",
    "kit.probing": "patching.probing",
    "kit.rebinding": "patching.rebinding",
    "kit.structure": "models.structure",
    "memory": "host.memory",
    "model_files": "models.files",
    "saved": "models.saved",
    "staging": "host.staging",
    "testing": "testing",
}
"""From a path under `trainboost` to one under `trainboost_kit`. A package's submodules move with it."""


def moved_names(**targets: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for names that now live elsewhere. Each target is "module:name"."""

    def find(name: str) -> Any:
        if name not in targets:
            raise AttributeError(f"The module has no attribute '{name}'.")
        return resolve_name(targets[name])

    return find


def _new_path(name: str) -> str | None:
    for old, new in MOVED.items():
        if f"{name}.".startswith(f"trainboost.{old}."):
            return name.replace(f"trainboost.{old}", f"{KIT}.{new}", 1)
    return None


class MovedModules(MetaPathFinder, Loader):
    """It must come first in `sys.meta_path`, or Python would load a moved package's submodules a second time."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        new = _new_path(name) if name.startswith("trainboost.") else None
        if new is None and name != "trainboost.kit":
            return None
        if find_spec(KIT) is None:
            raise ModuleNotFoundError(f"{name} {INSTALL_KIT}", name=KIT)
        return ModuleSpec(name, self, is_package=new is None) if new is None or find_spec(new) else None

    def exec_module(self, module: ModuleType) -> None:
        if new := _new_path(module.__name__):  # `trainboost.kit` itself stays an empty package
            sys.modules[module.__name__] = import_module(new)
