"""Our own back ends: Triton on a GPU, C++ on a CPU, and their reference."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainboost_kit.kernels import backends
from trainboost_kit.kernels.backends import Kernel
from trainboost_padding_free import native
from trainboost_padding_free.ops import blockwise
from trainboost_padding_free.ops.backend import Backend, Kind
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

_KERNELS = "trainboost_padding_free.kernels"


@cache
def trial_spans() -> Spans:
    """For first-use checks: nested prefixes, a lone query, and a document that fills a block."""
    sources = np.concatenate((np.arange(170), np.arange(140), [170], np.arange(37), np.arange(171, 211)))
    return Spans([170, 1, 40], [170, 141, 77], sources)


def trial_settings(settings: Settings, width: int) -> Settings:
    """A window and a cap that the trial's documents reach, and scores that random log-sums don't make overflow."""
    return replace(settings, scale=width**-0.5 / 2, window=settings.window and 29, softcap=settings.softcap and 1.5)


def _resized(tensor: Tensor, rows: int) -> Tensor:
    return tensor.new_empty_strided((rows, *tensor.shape[1:]), tensor.stride())


def _trial(args: tuple[Any, ...]) -> tuple[Any, ...]:
    *tensors, _, settings = args
    spans, (_, heads, width) = trial_spans(), tensors[-3].shape
    tensors = [_resized(each, spans.queries * (heads if each.ndim == 1 else 1)) for each in tensors]
    return *tensors, spans, trial_settings(settings, width)


def _copies_trial(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return *(_resized(each, trial_spans().keys) for each in args[:2]), trial_spans()


FORWARD = Kernel(blockwise.forward, rows=_trial, triton=f"{_KERNELS}.forward:forward")
BACKWARD = Kernel(blockwise.backward, rows=_trial, triton=f"{_KERNELS}.backward:backward")
sum_copies = Kernel(blockwise.sum_copies, rows=_copies_trial, triton=f"{_KERNELS}.copies:sum_copies")


def _triton_takes(kind: Kind) -> bool:
    fits = max(kind.width, kind.value_width) <= 256 and kind.dtype != torch.float64
    return fits and backends.runs_triton(kind.device)


def has_native(device: torch.device, dtype: torch.dtype) -> bool:
    return not backends.runs_triton(device) and backends.runs_native(native.LIBRARY, device, {dtype})


def _native_takes(kind: Kind) -> bool:
    return kind.width == kind.value_width and not kind.has_sinks and has_native(kind.device, kind.dtype)


TRITON = Backend("triton", _triton_takes, FORWARD, BACKWARD)
NATIVE = Backend("native", _native_takes, native.attention_forward, native.attention_backward)
REFERENCE = Backend("reference", lambda kind: True, blockwise.forward, blockwise.backward)
