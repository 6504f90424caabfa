"""Keeps what a frozen vision tower gave for each picture, for later epochs and evaluations.

It is for CPUs, where the tower is most of a step, and hashing a picture waits for no device.
"""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainboost_kit.host.memory import MIB, free_memory
from trainboost_kit.kernels.tensors import product_dtype
from trainboost_kit.patching.patches import is_plain_tensor

MOST_BYTES, _SHARE_OF_FREE = 512 * MIB, 1 / 16
# Of these, a backbone reads only `pooler_output`. It may need any other field, such as DeepStack's.
_FIELDS = {"pooler_output", "last_hidden_state", "hidden_states", "attentions"}
_STATEFUL = {"base_layer", "original_module", "running_mean"}  # adapters can be switched off; batch norms mix pictures

Picture = dict[str, Tensor]


class FeatureCache:
    """Once full, it keeps what it has: an epoch visits every picture, so evicting one would gain nothing."""

    def __init__(self) -> None:
        self._features: dict[bytes, Any] = {}
        self._weights: list[int] = []
        self._size = 0
        self._output_type: Any = None
        self._is_usable = True

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureCache, ()

    def run(
        self, tower: Callable[..., Any], modules: Sequence[nn.Module], pictures: list[Picture], settings: Any
    ) -> tuple[Any, list[bytes]] | None:
        """An output with only the features, and each picture's key. None if the `modules` of `tower` can't be cached.

        `settings` is whatever else the features depend on. A new picture runs alone, so that its features don't depend
        on the batch in which it first came, and a resumed run gets the same.
        """
        # A row without a picture is given as zeros, on which alone a tower may fail.
        can_run_alone = all(each["pixel_values"].is_cpu and each["pixel_values"].any() for each in pictures)
        if not (weights := self._is_usable and can_run_alone and _checksums(modules)):
            return None
        room = min(MOST_BYTES, _SHARE_OF_FREE * free_memory(torch.device("cpu")))
        if weights != self._weights or self._size > 2 * room:
            self._features, self._weights, self._size = {}, weights, 0
        keys = [_key(picture, (settings, [each.training for each in modules])) for picture in pictures]
        kept, found = self._features, {}
        for key, picture in dict(zip(keys, pictures, strict=True)).items():
            if (features := kept.get(key)) is None:
                if (features := self._compute(tower, picture)) is None:
                    return None
                if self._size + features[0].nbytes <= room and not torch.is_inference_mode_enabled():
                    kept[key], self._size = features, self._size + features[0].nbytes
            found[key] = features
        copies = [found[key][0].clone() for key in keys]
        joined = torch.stack(copies) if isinstance(features, Tensor) else copies
        return self._output_type(pooler_output=joined), keys

    def _compute(self, tower: Callable[..., Any], picture: Picture) -> Any:
        """A sequence of one tensor of features. None, from now on, if this tower's can't be reused."""
        state, output = torch.get_rng_state(), tower(**picture)
        features, self._output_type = getattr(output, "pooler_output", None), type(output)
        if is_random := not torch.equal(state, torch.get_rng_state()):
            torch.set_rng_state(state)  # the whole batch will now run, and must draw what stock draws
        if is_random or features is None or len(features) != 1 or features[0].requires_grad or {*output} - _FIELDS:
            self._features, self._is_usable = {}, False
            return None
        return features


def _checksums(modules: Sequence[nn.Module]) -> list[int] | None:
    """Of each weight and buffer, since a write through `.data` leaves no other trace. None unless they are frozen."""
    if any(_STATEFUL & {*each._modules, *each._buffers} for each in modules):
        return None
    tables = (table for module in modules for table in (module._parameters, module._buffers))
    tensors = [each for table in tables for each in table.values() if each is not None]
    if not all(is_plain_tensor(each) and each.is_cpu and not each.requires_grad for each in tensors):
        return None
    return [zlib.crc32(_bytes(each).data) for each in tensors]


def _key(picture: Picture, settings: Any) -> bytes:
    found = hashlib.sha256(repr((settings, product_dtype(picture["pixel_values"]))).encode())
    for name, tensor in picture.items():
        while tensor.ndim > 3 and tensor.shape[1] > 1 and not tensor[:, -1].any():  # tiles that pad it to its batch
            tensor = tensor[:, :-1]
        found.update(repr((name, tensor.shape, tensor.dtype)).encode())
        found.update(_bytes(tensor).data)
    return found.digest()


def _bytes(tensor: Tensor) -> np.ndarray:
    return tensor.flatten().contiguous().view(torch.uint8).numpy()
