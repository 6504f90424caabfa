"""Patches that decide once what they will run, and again only when their modules have changed.

Such a patch checks its own modules on each call, so it sees a direct call, a recomputation, and whatever a hook has
just changed. Inside `planned`, one check of the whole model stands for all of those.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from trainboost.report import PatchRecord
from trainboost_kit.patching.patches import Patch, has_hooks, has_own_forward, installed_patch, running_patch
from trainboost_kit.patching.state import ModuleState, RecentStates
from trainboost_kit.patching.threads import PerThread, in_this_thread
from trainboost_kit.patching.watchers import all_modules, find_watched, has_global_hook, hook_tables, origins

Plan = TypeVar("Plan")


class PlannedPatch(Patch, Generic[Plan]):
    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        self._states = RecentStates()

    def make_plan(self, module: nn.Module) -> Plan:
        """It may depend only on the state of `module`, and hold no weight. torch.compile traces it."""
        raise NotImplementedError

    def plan(self) -> Plan:
        if torch.compiler.is_compiling():
            return self.make_plan(self.module)
        plans = _FORWARD.plans
        return plans[self] if self in plans else self._states.current(self.module).derive(self.make_plan)


class _Forward:
    plans: PerThread[Mapping[Patch, Any]] = PerThread({})


_FORWARD = _Forward()


def planned(state: ModuleState | None) -> AbstractContextManager[None]:
    """For a forward of the model whose current `state` this is. Its patches skip their checks, where that is safe.

    None makes them check again, for code that changes the model during its forward.
    """
    return in_this_thread(_FORWARD, "plans", {} if state is None else state.derive(_fixed_plans))


def _fixed_plans(model: nn.Module) -> dict[Patch, Any]:
    """The plans that nothing can outdate while the model runs."""
    modules = all_modules(model)
    if has_global_hook() or find_watched(modules) or any(map(_has_foreign_code, modules)):
        return {}
    # A hook of ours may swap the weights of the module that it is on. Those around a whole model don't.
    hooked = [each for each in modules if has_hooks(each) and not hasattr(type(each), "base_model")]
    unsettled = {each for module in hooked for each in all_modules(module)}
    plans = {}
    for module in modules:
        if module not in unsettled and (patch := installed_patch(module, PlannedPatch)) is not None:
            with suppress(Exception):  # one that never runs, as on another pipeline stage, may be in any state
                plans[patch] = patch.make_plan(module)
    return plans


def _has_foreign_code(module: nn.Module) -> bool:
    """Whether another library hooks or wraps it, as sharding and offloading do to bring in weights."""
    functions = [hook for table in hook_tables(module) for hook in table.values()]
    functions += [module.forward] if has_own_forward(module) and running_patch(module) is None else []
    return not all(next(origins(each)).startswith(("trainboost", "transformers.")) for each in functions)
