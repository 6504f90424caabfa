"""The new forwards of layers, and of their MLPs and experts. The model's `RecomputePlanner` decides what they do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from trainboost import UnsupportedModelError
from trainboost_kit.compat.torch import tree_leaves
from trainboost_kit.compat.transformers import CHECKPOINT_FUNCTION
from trainboost_kit.models.structure import repeated_layers
from trainboost_kit.models.widths import token_by_token
from trainboost_kit.patching.patches import LeaveStock, Patch, is_plain_tensor, patch_module
from trainboost_kit.patching.threads import PerThread, in_this_thread
from trainboost_kit.patching.watchers import all_modules, find_watched
from trainboost_long_context.ops.tiles import in_tiles
from trainboost_long_context.patches.recompute_planner import RecomputePlanner

_CACHES = ("cache", "past_key_values", "layer_past")


def patch_layers(model: PreTrainedModel, planner: RecomputePlanner) -> None:
    """Call it again once adapters are in place, since those may wrap the experts."""
    names = {module: name for name, module in model.named_modules()}
    layers, tiles = repeated_layers(model), planner.tiles
    tiles.patched = []
    for layer in layers:
        try:
            patch = patch_module(layer, LayerPatch, planner.recomputed)
        except LeaveStock as reason:
            raise UnsupportedModelError(f"{names[layer]} can't be held to a budget: {reason}. Undo that.") from None
        patch.planner, patch.tiled = planner, [*token_by_token(layer).values()]
        for module in patch.tiled:
            try:
                patch_module(module, TilePatch, tiles).layer = patch
                tiles.patched.append(names[module])
            except LeaveStock as reason:
                tiles.left[names[module]] = str(reason)
    planner.attach(model, [names[each] for each in layers])


class LayerPatch(Patch):
    planner: RecomputePlanner
    tiled: list[nn.Module]
    tile: PerThread[int | None] = PerThread(None)
    """The tile size of the current call, which may be the recomputation of an earlier batch."""
    is_running = PerThread(False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.stock(*args, **kwargs)
        x, rest = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), ())
        has_mask = any(isinstance(each, Tensor) and each.ndim == 4 for each in (*rest, kwargs.get("attention_mask")))
        plan = self.planner.plan_for(self.module, x, has_mask)
        tile = plan.needs.tile if plan and plan.needs.tile and not self._is_watched() else None
        has_graph = torch.is_grad_enabled() and (self.module.training or not any(kwargs.get(name) for name in _CACHES))
        if plan is None or not has_graph:
            return self._run(tile, rest, kwargs, x) if tile else self.stock(x, *rest, **kwargs)
        # A recomputation would add to a cache again, so the cache is dropped, as under stock's checkpointing.
        kwargs |= {name: None for name in _CACHES if name in kwargs} | (
            {"use_cache": False} if "use_cache" in kwargs else {}
        )
        rest = tuple(None if isinstance(each, Cache) else each for each in rest)
        persistent = (*self.module.parameters(), *self.module.buffers(), *tree_leaves((rest, kwargs)))
        addresses = {each.untyped_storage().data_ptr() for each in persistent if is_plain_tensor(each)}
        run = partial(self._run, tile, rest, kwargs)
        return self.planner.run_layer(plan, run, x, addresses, getattr(self.module, "gradient_checkpointing", False))

    def _is_watched(self) -> bool:
        """Whether the user's code runs inside a module that would take tiles. It must see the whole batch."""
        return any(find_watched(all_modules(each)[1:]) is not None for each in self.tiled)

    def _run(self, tile: int | None, rest: tuple[Any, ...], kwargs: dict[str, Any], x: Tensor) -> Any:
        members = vars(self.module)
        if not isinstance(members.get(CHECKPOINT_FUNCTION), _StockCheckpoint | None):
            members[CHECKPOINT_FUNCTION] = _StockCheckpoint(self, members[CHECKPOINT_FUNCTION])
        with in_this_thread(self, "tile", tile), in_this_thread(self, "is_running", True):
            return self.stock(x, *rest, **kwargs)


class _StockCheckpoint:
    """A layer's own checkpointing, which steps aside for the budget's. Clearing its flag would reach other threads."""

    def __init__(self, layer: LayerPatch, function: Callable[..., Any]) -> None:
        self._layer, self._function = layer, function

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs) if self._layer.is_running else self._function(forward, *args, **kwargs)


class TilePatch(Patch):
    layer: LayerPatch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tile, inputs = self.layer.tile, [*args, *kwargs.values()]
        if tile is None or not all(isinstance(each, Tensor) for each in inputs):
            return self.stock(*args, **kwargs)
        tokens = inputs[0].shape[:-1]
        if tokens.numel() <= tile or any(each.shape[:-1] != tokens for each in inputs):
            return self.stock(*args, **kwargs)
        function = partial(self._run, len(tokens) - 1, len(args), [*kwargs])  # backward keeps it: it holds no input
        self.record.count()
        trained = [each for each in self.module.parameters() if each.requires_grad]
        return in_tiles(function, [each.flatten(0, -2) for each in inputs], trained, tile).unflatten(0, tokens)

    def _run(self, batch_dimensions: int, positional: int, names: list[str], *rows: Tensor) -> Tensor:
        shaped = [each[(None,) * batch_dimensions] for each in rows]
        return self.stock(*shaped[:positional], **dict(zip(names, shaped[positional:], strict=True))).flatten(0, -2)
