"""A vision tower sees each distinct picture of a batch once, and a frozen one keeps nothing for backward."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_kit.compat.torch import tree_leaves
from trainboost_kit.contracts.recomputation import has_budget
from trainboost_kit.outputs.readers import Reason
from trainboost_kit.patching.patches import LeaveStock, Patch, installed_patch, patch_module
from trainboost_kit.patching.threads import PerThread, in_this_thread
from trainboost_kit.patching.watchers import find_watched, has_global_hook, is_user_code
from trainboost_padding_free.patches import checks
from trainboost_padding_free.patches.feature_cache import FeatureCache, Picture
from trainboost_padding_free.patches.interface import IGNORED_BY_ATTENTION
from trainboost_padding_free.patches.tower_attention import patch_tower_attention
from trainboost_padding_free.spans import Indices

METHOD = "get_image_features"


class TowerPatch:
    """Takes the place of one backbone's `get_image_features`."""

    found = PerThread[list[Indices | None] | None](None)
    """Each call adds, for each of its features, an ID that is equal for equal pictures; or None, if it can't tell."""
    is_unread = PerThread(False)
    """Whether only the backbone reads the output, as under a trainer's own loss."""

    def __init__(self, backbone: Any, record: PatchRecord, watcher: Callable[[], Reason | None]) -> None:
        self.backbone, self.record, self._watcher = backbone, record, watcher
        self._cache = FeatureCache()
        vars(backbone)[METHOD] = self
        for part in self._parts():
            patch_tower_attention(part)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return partial(getattr(type(self.backbone), METHOD), self.backbone)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        found = [] if self.found is None else self.found
        found.append(None)
        if watcher := self._watcher():
            self.record.count(watcher.cause)
            return self.__wrapped__(*args, **kwargs)
        parts = self._parts()
        kwargs = dict(zip(inspect.signature(self.__wrapped__).parameters, args, strict=False)) | kwargs
        is_random = any(map(checks.has_dropout, parts))
        pictures = None if is_random else _split(kwargs)
        with ExitStack() as stack:
            for part in parts:
                if not any(each.requires_grad for each in part.parameters()):
                    with suppress(LeaveStock):
                        patch = installed_patch(part, _FrozenPart) or patch_module(part, _FrozenPart, self.record)
                        stack.enter_context(in_this_thread(patch, "is_frozen", True))
            output = None
            if pictures:
                output, found[-1] = self._cached(parts, pictures, kwargs) or self._distinct(pictures, kwargs)
            reason = "the tower has dropout" if is_random else "the tower's inputs or outputs can't be split by picture"
            self.record.count(reason if output is None else None)
            return self.__wrapped__(**kwargs) if output is None else output

    def _parts(self) -> list[nn.Module]:
        return [child for child in self.backbone.children() if child is not checks.text_model(self.backbone)]

    def _cached(
        self, parts: list[nn.Module], pictures: list[Picture], kwargs: dict[str, Any]
    ) -> tuple[Any, Indices] | None:
        is_distributed = dist.is_available() and dist.is_initialized()  # all ranks must run a sharded tower
        if not self.is_unread or is_distributed or has_budget(self.backbone):
            return None
        modules = [each for part in parts for each in part.modules()]
        if find_watched(modules) is not None or has_global_hook() or is_user_code(self.__wrapped__):
            return None  # even with `always_unpad`, the user's code must run
        # Some backbones pass on the trainer's keywords, which differ from step to step and which no tower reads.
        options = {name: value for name, value in kwargs.items() if name not in {*pictures[0], *IGNORED_BY_ATTENTION}}
        tower, settings = partial(self.__wrapped__, **options), (options, self.backbone.config.to_dict())
        if (result := self._cache.run(tower, [self.backbone, *modules], pictures, settings)) is None:
            return None
        output, keys = result
        return output, np.repeat([*map(keys.index, keys)], [each.shape[:-1].numel() for each in output.pooler_output])

    def _distinct(self, pictures: list[Picture], kwargs: dict[str, Any]) -> tuple[Any, Indices | None]:
        kept, which = np.unique(_first_duplicates(pictures), return_inverse=True)
        if len(kept) < len(pictures):
            kwargs = kwargs | {name: torch.cat([pictures[at][name] for at in kept]) for name in pictures[0]}
        output = self.__wrapped__(**kwargs)
        features = getattr(output, "pooler_output", None)
        if features is None or len(features) != len(kept):
            return None if len(kept) < len(pictures) else output, None
        if len(kept) < len(pictures):
            patches = [len(pictures[at]["pixel_values"]) for at in kept]
            for name in [*output]:
                output[name] = _repeated(output[name], which.tolist(), patches, is_pooled=name == "pooler_output")
        return output, np.repeat(which, [features[at].shape[:-1].numel() for at in which])


class _FrozenPart(Patch):
    """For checkpointing, transformers makes a tower's embeddings require a gradient, which nothing uses."""

    is_frozen = PerThread(False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_frozen or any(getattr(each, "requires_grad", False) for each in tree_leaves((args, kwargs))):
            return self.stock(*args, **kwargs)
        with torch.no_grad():
            return self.stock(*args, **kwargs)


def _split(kwargs: dict[str, Any]) -> list[Picture] | None:
    """Each picture's part of the tensors. It has a row of each, or as many patches as its grid says."""
    tensors = {name: value for name, value in kwargs.items() if isinstance(value, Tensor) and value.ndim}
    grid, pixels = tensors.get("image_grid_thw"), tensors.get("pixel_values")
    if pixels is None or pixels.requires_grad or isinstance(kwargs.get("image_sizes"), list):
        return None
    patches = [1] * len(pixels) if grid is None else grid.prod(-1).tolist()
    sizes = {name: patches if name == "pixel_values" else [1] * len(patches) for name in tensors}
    if any(sum(sizes[name]) != len(each) for name, each in tensors.items()):
        return None
    parts = zip(*(each.split(sizes[name]) for name, each in tensors.items()), strict=True)
    return [dict(zip(tensors, each, strict=True)) for each in parts]


def _first_duplicates(pictures: list[Picture]) -> list[int]:
    """For each picture, the index of the first that equals it."""
    sums = torch.stack([each["pixel_values"].sum(dtype=torch.float32) for each in pictures]).tolist()

    def are_equal(a: int, b: int) -> bool:
        return a == b or (sums[a] == sums[b] and all(map(torch.equal, pictures[a].values(), pictures[b].values())))

    return [next(first for first in range(at + 1) if are_equal(first, at)) for at in range(len(pictures))]


def _repeated(value: Any, which: list[int], patches: list[int], is_pooled: bool) -> Any:
    """Expands a field of the tower's output from the distinct pictures to all, if it is by picture or by patch."""
    if isinstance(value, Tensor):
        if len(value) == len(patches) and (is_pooled or value.ndim > 2):
            return value[which]
        return torch.cat([value.split(patches)[at] for at in which]) if len(value) == sum(patches) else value
    if is_pooled:
        return type(value)(value[at] for at in which)
    if isinstance(value, list | tuple):  # by layer, as DeepStack's features are
        return type(value)(_repeated(each, which, patches, isinstance(each, list | tuple)) for each in value)
    return value


def has_tower(backbone: nn.Module) -> bool:
    return hasattr(type(backbone), METHOD) and checks.text_model(backbone) is not backbone
