"""Our own back ends: Triton on a GPU, C++ on a CPU, and their reference."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainboost_kit.kernels.backends import Kernel, Triton, runs_native, runs_triton
from trainboost_padding_free import native
from trainboost_padding_free.ops import blockwise
from trainboost_padding_free.ops.backend import AttentionBackend, LayerSpec
from trainboost_padding_free.spans import Spans

_KERNELS = "trainboost_padding_free.kernels"
NARROW_WINDOW = 29
"""For first-use checks. In a wide window, one key too many would hardly change the result."""


@cache
def check_spans(length: int = 170) -> Spans:
    """For first-use checks: a document of this length, and three short ones that share its prefixes."""
    documents = [(0, length), (length - 30, 1), (37, 40), (5, 1)]  # shared keys, and queries
    ends = np.cumsum([queries for _, queries in documents])
    keys = [np.r_[:shared, end - queries : end] for (shared, queries), end in zip(documents, ends, strict=True)]
    return Spans([queries for _, queries in documents], [*map(len, keys)], np.concatenate(keys))


def _resized(tensor: Tensor, rows: int) -> Tensor:
    return tensor.new_empty_strided((rows, *tensor.shape[1:]), tensor.stride())


def _check_arguments(args: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Enough blocks of keys that each loop runs more often than its pipeline has stages."""
    *tensors, _, settings = args
    (_, heads, width), block = tensors[-3].shape, 64 if tensors[-3].itemsize == 2 else 32
    sizes = [(7 * block + 10, 6 * block + 5), (170, NARROW_WINDOW)] if settings.window else [(5 * block + 10, None)]
    # A cap that the scores reach, and scores so small that random log-sum-exps don't make the weights overflow.
    settings = settings._replace(scale=width**-0.5 / 2, softcap=settings.softcap and 1.5)
    checks = []
    for length, window in sizes:
        spans = check_spans(length)
        resized = [_resized(each, spans.queries * (heads if each.ndim == 1 else 1)) for each in tensors]
        checks.append((*resized, spans, settings._replace(window=window)))
    return checks


def _copies_check_arguments(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return *(_resized(each, check_spans(50).keys) for each in args[:2]), check_spans(50)


FORWARD = Kernel(blockwise.forward, Triton(f"{_KERNELS}.forward:forward"), rows=_check_arguments)
BACKWARD = Kernel(blockwise.backward, Triton(f"{_KERNELS}.backward:backward"), rows=_check_arguments)
SUM_COPIES = Kernel(blockwise.sum_copies, Triton(f"{_KERNELS}.copies:sum_copies"), rows=_copies_check_arguments)


def _triton_supports(spec: LayerSpec) -> bool:
    return max(spec.width, spec.value_width) <= 256 and spec.dtype != torch.float64 and runs_triton(spec.device)


def _native_supports(spec: LayerSpec) -> bool:
    return runs_native(native.LIBRARY, spec.device, {spec.dtype})


TRITON = AttentionBackend("triton", _triton_supports, FORWARD, BACKWARD)
NATIVE = AttentionBackend("native", _native_supports, native.forward, native.backward, sums_shared_keys=True)
REFERENCE = AttentionBackend("reference", lambda spec: True, blockwise.forward, blockwise.backward)
