"""The contract between a plugin that flattens batches, and one that replays the flat call as a CUDA graph.

A graph freezes every size. So a call is padded to a bucket, and all that tells it from the bucket's other calls is in
one table of integers, which the graph reads on the device.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_kit.compat.torch import CALL_OVERRIDE
from trainboost_kit.contracts.recomputation import has_budget
from trainboost_kit.patching import watchers
from trainboost_kit.patching.state import ModuleState
from trainboost_kit.patching.threads import PerThread, in_this_thread

_GRAPHS = "_trainboost_graphs"
POOL_SHARE = 0.25
"""The most of a device's memory that a model's graphs hold."""
UNDER_A_BUDGET = "a memory budget leaves no room for the graphs' pool"
SHARDED = "its layers are shared among ranks"


class Sizes(NamedTuple):
    """Those of a flat batch, or the most that a bucket holds."""

    tokens: int
    documents: int
    prefix_keys: int
    """The keys that documents read from shared prefixes."""

    def holds(self, other: "Sizes") -> bool:
        return (
            self.tokens >= other.tokens and self.documents >= other.documents and self.prefix_keys >= other.prefix_keys
        )


class FlatCall(Protocol):
    """A call of the backbone on one flat row. Its methods raise `LeaveStock` if it can't be padded."""

    sizes: Sizes
    embeddings: Tensor | None
    """`[1, tokens, width]`, if it takes these in place of tokens."""

    def options(self) -> Hashable:
        """Its other arguments."""

    def run(self) -> Any:
        """The backbone's output, with no padding."""

    def table(self, bucket: Sizes) -> Tensor:
        """On the host, and as long as any other of this bucket. Padding follows the tokens, which can't see it."""

    def run_padded(self, bucket: Sizes, table: Tensor, embeddings: Tensor | None) -> Any:
        """The output for the batch in this table on the device. Its launches depend only on the bucket."""

    def variation(self) -> "FlatCall":
        """A call with other tokens and lengths, which fits wherever this one does."""


class Graphs(Protocol):
    record: PatchRecord

    def __call__(self, call: FlatCall, state: ModuleState) -> Any:
        """What `call.run()` gives. `state` is the whole model's."""

    def release(self) -> None:
        """Free the graphs and their memory."""


class _Capture:
    hooks = PerThread[list[Callable[[int], None]] | None](None)


_CAPTURE = _Capture()


def after_each_replay(hook: Callable[[int], None]) -> None:
    """For a layer that keeps counts in Python, while it runs on a bucket. Runs that aren't captured don't count.

    `hook` gets the number of tokens that aren't padding. The layer's tensors then hold that replay's values.
    """
    if _CAPTURE.hooks is not None:
        _CAPTURE.hooks.append(hook)


def collecting(hooks: list[Callable[[int], None]]) -> AbstractContextManager[None]:
    """Around a capture: `after_each_replay` adds to this list."""
    return in_this_thread(_CAPTURE, "hooks", hooks)


def replay_obstacle(model: Any) -> str | None:
    """What a replay of its backbone would skip on any device, since it runs no Python."""
    backbone = model.base_model
    if has_budget(backbone):
        return UNDER_A_BUDGET
    modules = watchers.all_modules(backbone)[1:]
    if watchers.has_global_hook() or watchers.find_watched(modules):
        return "a module has a hook or forward of yours"
    for module in modules:
        hooks = (hook for table in watchers.hook_tables(module) for hook in table.values())
        origins = {name for function in (module.forward, *hooks) for name in watchers.origins(function)}
        if any(word in name for name in origins for word in ("distributed", "tensor_parallel", "deepspeed")):
            return SHARDED
        if vars(module).get(CALL_OVERRIDE) or any("_dynamo" in name for name in (*origins, type(module).__module__)):
            return "its layers are compiled"
    if any(each.training and vars(each).get("layerdrop") for each in (backbone, *modules)):
        return "it skips layers at random"
    return None


def pool_bytes(activations: int, gradients: int, device_total: int) -> int:
    """What graphs add to a step's peak. `activations` are those of all the layers, with no checkpointing."""
    return min(activations + 3 * gradients, int(POOL_SHARE * device_total))  # as computed, stacked, and copied out


def install_graphs(backbone: nn.Module, graphs: Graphs) -> None:
    vars(backbone)[_GRAPHS] = graphs


def graphs_of(backbone: nn.Module) -> Graphs | None:
    return vars(backbone).get(_GRAPHS)
