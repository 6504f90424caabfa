"""Chooses an attention back end for each `LayerSpec` and class of batch, by timing those that pass their check.

A choice is never revised, so a recomputed layer takes the back end that its forward pass took. Checks and timings call
the back ends' plain functions, so autograd and its hooks don't see them, and they leave the global random state alone.
"""

import math
import time
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels import chooser
from trainboost_kit.kernels.first_use import assert_close
from trainboost_kit.kernels.tensors import widen
from trainboost_kit.patching.patches import LeaveStock
from trainboost_padding_free.ops import cudnn, own
from trainboost_padding_free.ops.backend import AttentionBackend, LayerSpec
from trainboost_padding_free.ops.cudnn import CUDNN
from trainboost_padding_free.ops.flash import EFFICIENT, FLASH_ATTN, TORCH_VARLEN
from trainboost_padding_free.ops.own import NATIVE, REFERENCE, TRITON
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

BACKENDS = {each.name: each for each in (TRITON, FLASH_ATTN, TORCH_VARLEN, EFFICIENT, CUDNN, NATIVE, REFERENCE)}
"""In order of preference. To add a back end, add it here."""
FASTEST: dict[tuple[Any, ...], AttentionBackend] = {}
"""The winner of each timing."""

_GENERAL = NATIVE, REFERENCE  # they serve every setting
_MIN_TIMED_TOKENS = 256


def choose(spec: LayerSpec, spans: Spans) -> AttentionBackend:
    """The first call for a class of batch waits for the device. Later ones only look the answer up."""
    backend = spans.choices.get(spec)
    if backend is None:
        fits_window = spec.window is not None and spec.window >= spans.max_keys
        backend = spans.choices[spec] = _choose(spec._replace(window=None) if fits_window else spec, spans)
    return backend


def named(name: str, spec: LayerSpec, spans: Spans) -> AttentionBackend:
    """That back end if it can serve, and otherwise the usual choice."""
    backend = BACKENDS[name]
    return backend if _supporting([backend], spec) and _is_sound(backend, spec) else choose(spec, spans)


def has_kernel(spec: LayerSpec) -> bool:
    """Whether anything but the reference's loop over documents can serve such a layer."""
    return any(each is not REFERENCE for each in _candidates(spec, with_cudnn=False))


def _for_graphs(spec: LayerSpec, spans: Spans) -> AttentionBackend:
    """These read the lengths on the device. A library would leave the gradients of a bucket's spare keys unwritten."""
    backends = [TRITON] if spans.shares_keys else [TRITON, FLASH_ATTN, TORCH_VARLEN]
    for backend in _supporting(backends, spec):
        if _is_sound(backend, spec):
            return backend
    raise LeaveStock("its attention reads each batch's lengths on the host")


def _choose(spec: LayerSpec, spans: Spans) -> AttentionBackend:
    if spans.bucket is not None:
        return _for_graphs(spec, spans)
    # cuDNN's gradients differ from run to run, and so would a choice that is timed.
    is_timed = spec.device.type == "cuda" and spans.queries >= _MIN_TIMED_TOKENS and not spec.has_dropout
    is_timed = is_timed and not torch.are_deterministic_algorithms_enabled()
    candidates = _candidates(spec, with_cudnn=is_timed and cudnn.is_worth_timing(spans))
    sound = (each for each in candidates if _is_sound(each, spec))
    # Libraries need a copy of a shared prefix for each row, and Triton doesn't.
    if not is_timed or spans.groups or (spans.is_mostly_shared and candidates[:1] == [TRITON]):
        return next(sound, REFERENCE)
    key = spec, chooser.forced_backend(), *_class_of(spans), *candidates
    if key not in FASTEST:
        arguments = cache(lambda: _random_arguments(spec, spans))
        FASTEST[key] = chooser.fastest([*sound] or [REFERENCE], lambda each: _time(each, *arguments()))
    return FASTEST[key]


def _supporting(backends: list[AttentionBackend], spec: LayerSpec) -> list[AttentionBackend]:
    if spec.has_bias or not spec.is_causal:
        backends = [each for each in backends if each in _GENERAL]
    if spec.has_dropout:
        backends = [each for each in backends if each in _GENERAL or (each.with_dropout and not spec.has_sinks)]
    return [] if spec.heads % spec.key_heads else chooser.supporting(backends, spec)


def _candidates(spec: LayerSpec, with_cudnn: bool) -> list[AttentionBackend]:
    """The back ends that can serve, less those that are known to be slower than another of them."""
    found = _supporting([each for each in BACKENDS.values() if with_cudnn or each is not CUDNN], spec)
    slower = {REFERENCE, EFFICIENT} if FLASH_ATTN in found or TORCH_VARLEN in found else {REFERENCE}
    if TRITON in found and not spec.is_half_from_ampere:
        # Without tensor cores Triton can't beat a library, and on long documents not even the reference's cuBLAS.
        slower = {TRITON, REFERENCE} if any(each.is_library for each in found) else set()
    return [each for each in found if each not in slower]


def _class_of(spans: Spans) -> tuple[int, int, bool, bool]:
    """To within a factor of two, the tokens and their documents' length."""
    length = spans.work // spans.queries
    return spans.queries.bit_length(), length.bit_length(), spans.shares_keys, cudnn.has_equal_rows(spans)


def _time(backend: AttentionBackend, grad: Tensor, *arguments: Any) -> float:
    """Runs are queued without waiting, as a model's layers are, so the slower of the host and the device counts."""

    def seconds(runs: int) -> float:
        torch.cuda.synchronize(grad.device)
        start = time.perf_counter()
        for _ in range(runs):
            _forward_and_backward(backend, grad, *arguments)
        torch.cuda.synchronize(grad.device)
        return (time.perf_counter() - start) / runs

    seconds(1)  # compiles, or builds plans
    if backend is TRITON and not own.FORWARD.last_backend == own.BACKWARD.last_backend == "triton":
        return math.inf  # a kernel failed its check, and its reference ran
    once = seconds(1)
    return once if once > 0.01 else min(seconds(4), seconds(4))


@torch.no_grad()
def _forward_and_backward(backend: AttentionBackend, grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    out, lse = backend.forward(*arguments)
    return out, lse, *backend.backward(grad, out, lse, *arguments)


def _random_arguments(spec: LayerSpec, spans: Spans) -> tuple[Any, ...]:
    """An upstream gradient, then the forward function's arguments."""
    generator = torch.Generator().manual_seed(0)

    def random(tokens: int, heads: int, width: int) -> Tensor:
        some = torch.randn(min(tokens, 251), heads, width, generator=generator, dtype=torch.float32, device="cpu")
        return some.to(spec.device, spec.dtype).repeat(-(-tokens // len(some)), 1, 1)[:tokens]

    sinks = random(1, spec.heads, 1).view(-1) if spec.has_sinks else None
    return (
        random(spans.queries, spec.heads, spec.value_width),
        random(spans.queries, spec.heads, spec.width),
        random(spans.key_rows, spec.key_heads, spec.width),
        random(spans.key_rows, spec.key_heads, spec.value_width),
        spans,
        Settings(0.9 * spec.width**-0.5, spec.window, 1.5 if spec.has_softcap else None, sinks),
    )


def _is_sound(backend: AttentionBackend, spec: LayerSpec) -> bool:
    if not backend.is_library:
        return True
    return _passes_check(backend, spec._replace(window=spec.window and own.NARROW_WINDOW), chooser.forced_backend())


@cache
def _passes_check(backend: AttentionBackend, spec: LayerSpec, forced: str | None) -> bool:
    """`forced` is for the cache: with a forced back end, a failure must raise even after it has warned."""

    def check() -> None:
        grad, *tensors, spans, settings = _random_arguments(spec, own.check_spans())
        actual = _forward_and_backward(backend, grad, *tensors, spans, settings)
        expected = _forward_and_backward(REFERENCE, widen(grad), *map(widen, tensors), spans, settings)
        assert_close(actual, expected, [spec.dtype])

    return chooser.passes(backend, check)
