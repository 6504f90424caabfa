"""Chooses an attention back end for each kind of layer and class of batch, by timing those that pass their check.

A choice is never revised, so a recomputed layer takes the back end that its forward pass took. Checks and timings call
the back ends' plain functions: autograd and its hooks see nothing of them, and they draw no numbers from its stream.
"""

import time
import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trainboost.errors import TrainboostError
from trainboost_kit.kernels import backends
from trainboost_kit.kernels.ops import widen
from trainboost_padding_free.ops import cudnn, own
from trainboost_padding_free.ops.backend import Backend, Kind
from trainboost_padding_free.ops.cudnn import CUDNN
from trainboost_padding_free.ops.flash import EFFICIENT, FLASH_ATTN, TORCH_VARLEN, WITH_DROPOUT
from trainboost_padding_free.ops.own import NATIVE, REFERENCE, TRITON
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

BACKENDS = {each.name: each for each in (TRITON, FLASH_ATTN, TORCH_VARLEN, EFFICIENT, CUDNN, NATIVE, REFERENCE)}

_LEAST_TIMED_TOKENS = 256
_MARGIN = 1.05  # by which a later candidate must win, so that noise seldom changes the choice from run to run
_CUDNN_LEAST_LENGTH = 512  # of equal rows. Each call takes host time, so others must be longer.
_CUDNN_MOST_WASTE = 1.25

_TIMED: dict[tuple[Any, ...], Backend] = {}


def choose(kind: Kind, spans: Spans) -> Backend:
    """The first call for a class of batch waits for the device. Later ones only look the answer up."""
    backend = spans.choices.get(kind)
    if backend is None:
        fits_window = kind.window is not None and kind.window >= spans.most_keys
        backend = spans.choices[kind] = _choose(kind._replace(window=None) if fits_window else kind, spans)
    return backend


def named(name: str, kind: Kind, spans: Spans) -> Backend:
    """That back end if it can serve, and otherwise the usual choice."""
    backend = BACKENDS[name]
    can_serve = backends.forced_backend() != "reference" and backend.takes(kind) and _drops(backend, kind)
    return backend if can_serve and _is_sound(backend, kind) else choose(kind, spans)


def has_kernel(kind: Kind) -> bool:
    """Whether anything but the reference's loop over documents can serve such a layer."""
    return backends.forced_backend() != "reference" and bool({*_candidates(kind, with_cudnn=False)} - {REFERENCE})


def forget_timings() -> None:
    """For a benchmark whose first batches shared the GPU."""
    _TIMED.clear()


def forget() -> None:
    """For tests that change what the machine seems to have."""
    _TIMED.clear()
    _passes_check.cache_clear()


def _choose(kind: Kind, spans: Spans) -> Backend:
    forced = backends.forced_backend()
    if forced == "reference":
        return REFERENCE
    # cuDNN's gradients differ from run to run, and so would a choice that is timed.
    is_fixed = torch.are_deterministic_algorithms_enabled() or kind.has_dropout or spans.queries < _LEAST_TIMED_TOKENS
    is_fixed |= kind.device.type != "cuda"
    candidates = _candidates(kind, not is_fixed and _suits_cudnn(spans))
    if spans.is_mostly_shared and candidates[:1] == [TRITON]:  # the libraries need a copy of each prefix for each row
        is_fixed = True
    if is_fixed:
        return next((each for each in candidates if _is_sound(each, kind)), REFERENCE)
    key = kind, forced, *_class_of(spans), *(each.name for each in candidates)
    if key not in _TIMED:
        _TIMED[key] = _fastest([each for each in candidates if _is_sound(each, kind)], kind, spans)
    return _TIMED[key]


def _drops(backend: Backend, kind: Kind) -> bool:
    return not kind.has_dropout or backend is REFERENCE or (backend.name in WITH_DROPOUT and not kind.has_sinks)


def _candidates(kind: Kind, with_cudnn: bool) -> list[Backend]:
    """The back ends that can serve, in order of preference."""
    if kind.heads % kind.key_heads:
        return []
    if kind.device.type != "cuda":
        return [each for each in (NATIVE, TRITON) if each.takes(kind) and not kind.has_dropout]
    libraries = [each for each in (FLASH_ATTN, TORCH_VARLEN) if each.takes(kind)]
    if not libraries and EFFICIENT.takes(kind):
        libraries = [EFFICIENT]
    if with_cudnn and CUDNN.takes(kind):
        libraries.append(CUDNN)
    ours = [TRITON] if TRITON.takes(kind) else []
    if ours and not (kind.dtype.itemsize == 2 and backends.has_triton_tensor_cores(kind.device)):
        # Without tensor cores Triton can't beat a library, and on long documents not even a loop over cuBLAS.
        ours = [] if libraries else [TRITON, REFERENCE]
    return [each for each in ours + libraries if _drops(each, kind)]


def _work(spans: Spans) -> int:
    """Twice the number of scores."""
    lengths = zip(spans.query_lengths, spans.key_lengths, strict=True)
    return sum(queries * (2 * keys - queries) for queries, keys in lengths)


def _suits_cudnn(spans: Spans) -> bool:
    """Even timing it costs a plan for each length, so it needs long documents that its rounding adds little to."""
    if cudnn.has_equal_rows(spans):
        return spans.most_keys >= _CUDNN_LEAST_LENGTH
    is_long = spans.queries >= _CUDNN_LEAST_LENGTH * (4 * len(spans.key_lengths) - 2)
    return is_long and sum(cudnn.rounded(keys) ** 2 for keys in spans.key_lengths) <= _CUDNN_MOST_WASTE * _work(spans)


def _class_of(spans: Spans) -> tuple[int, int, bool, bool]:
    """To within a factor of two, the tokens and their documents' length."""
    length = _work(spans) // spans.queries
    return spans.queries.bit_length(), length.bit_length(), spans.shares_keys, cudnn.has_equal_rows(spans)


def _fastest(candidates: list[Backend], kind: Kind, spans: Spans) -> Backend:
    if len(candidates) < 2:
        return candidates[0] if candidates else REFERENCE
    best, least = candidates[0], float("inf")
    with torch.no_grad():
        arguments = _random_arguments(kind, spans)
        for backend in candidates:
            try:
                seconds = _time(backend, *arguments)
            except torch.OutOfMemoryError:
                continue
            except RuntimeError as error:  # such as a shape that cuDNN has no plan for
                _report(backend, error)
                continue
            if seconds * _MARGIN < least and (backend is not TRITON or _triton_ran()):
                best, least = backend, seconds
    return best


def _time(backend: Backend, grad: Tensor, *arguments: Any) -> float:
    """Runs are queued without waiting, as a model's layers are, so the slower of the host and the device counts."""

    def seconds(runs: int) -> float:
        torch.cuda.synchronize(grad.device)
        start = time.perf_counter()
        for _ in range(runs):
            _both_ways(backend, grad, *arguments)
        torch.cuda.synchronize(grad.device)
        return (time.perf_counter() - start) / runs

    seconds(1)  # compiles, or builds plans
    once = seconds(1)
    return once if once > 0.01 else min(seconds(4), seconds(4))


def _both_ways(backend: Backend, grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    out, log_total = backend.forward(*arguments)
    return out, log_total, *backend.backward(grad, out, log_total, *arguments)


def _random_arguments(kind: Kind, spans: Spans) -> tuple[Any, ...]:
    """An upstream gradient, then the forward function's arguments."""
    generator = torch.Generator().manual_seed(0)

    def random(tokens: int, heads: int, width: int) -> Tensor:
        some = torch.randn(min(tokens, 251), heads, width, generator=generator, dtype=torch.float32, device="cpu")
        return some.to(kind.device, kind.dtype).repeat(-(-tokens // len(some)), 1, 1)[:tokens]

    sinks = random(1, kind.heads, 1).view(-1) if kind.has_sinks else None
    return (
        random(spans.queries, kind.heads, kind.value_width),
        random(spans.queries, kind.heads, kind.width),
        random(spans.key_rows, kind.key_heads, kind.width),
        random(spans.key_rows, kind.key_heads, kind.value_width),
        spans,
        Settings(0.9 * kind.width**-0.5, kind.window, 1.5 if kind.capped else None, sinks),
    )


def _triton_ran() -> bool:
    return own.FORWARD.last_backend == own.BACKWARD.last_backend == "triton"


def _is_sound(backend: Backend, kind: Kind) -> bool:
    """Whether the back end agrees with the reference. Our own kernels check themselves."""
    if backend in (TRITON, NATIVE, REFERENCE):
        return True
    return _passes_check(backend, kind._replace(window=kind.window and 29), backends.forced_backend())


@cache
def _passes_check(backend: Backend, kind: Kind, forced: str | None) -> bool:
    """`forced` is for the cache: with a forced back end, a failure must raise even after it has warned."""
    try:
        with torch.no_grad():
            grad, *tensors, spans, settings = _random_arguments(kind, own.trial_spans())
            actual = _both_ways(backend, grad, *tensors, spans, settings)
            expected = _both_ways(REFERENCE, widen(grad), *map(widen, tensors), spans, settings)
        for ours, theirs in zip(actual, expected, strict=True):
            error = (widen(ours) - theirs).norm() / theirs.norm()
            if not error <= max(2 * torch.finfo(kind.dtype).eps, 2e-3):
                raise ArithmeticError(f"its result is off by {error:.1e}")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _report(backend, error)
        return False
    return True


def _report(backend: Backend, error: Exception) -> None:
    problem = f"The attention back end '{backend.name}' failed its first-use check ({error})."
    if backends.forced_backend():
        raise TrainboostError(f"{problem} Unset {backends.BACKEND_VARIABLE} to fall back.") from error
    warnings.warn(f"{problem} Another runs instead.", stacklevel=2)
