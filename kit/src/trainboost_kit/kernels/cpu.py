"""What this CPU multiplies fastest: in which dtype, and with which library. It is measured, and remembered."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import torch
from filelock import FileLock
from torch import Tensor

from trainboost.errors import ConfigurationError
from trainboost_kit.compat.environment import variable_reader
from trainboost_kit.compat.torch import onednn_linear
from trainboost_kit.host.files import write_atomic
from trainboost_kit.kernels import int16

T = TypeVar("T")
Product = Callable[[Tensor, Tensor], Tensor]
Times = tuple[float, float]
"""The seconds that the usual product took, and those of its challenger."""

LIBRARY_VARIABLE, METHOD_VARIABLE = "TRAINBOOST_CPU_LIBRARY", "TRAINBOOST_CPU_BFLOAT16"
METHODS = ("native", "int16", "float32")

_BFLOAT16_FEATURES = ("avx512_bf16", "amx_bf16", "bf16")
_LIMIT_VARIABLES = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
_LIMITS_BELOW_BFLOAT16 = {"sse41", "avx", "avx2", "avx2_vnni", "avx2_vnni_2", "avx512_core", "avx512_core_vnni"}
_SHAPES = ((384, 768, 1024), (256, 2048, 1024))  # rows, inputs and outputs
_UNEVEN_SHAPE = (37, 811, 53)
_ROUNDS, _KEPT_ROUNDS = 5, 3
_SECONDS_BETWEEN_RACES = 24 * 3600
# In a step, oneDNN also compiles each shape and can't write in place, and bfloat16 is converted in every other op.
# A smaller lead doesn't pay for that.
_MIN_GAIN = 1.2
_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}  # of a row's largest result
_read_library_variable, _read_method_variable = map(variable_reader, (LIBRARY_VARIABLE, METHOD_VARIABLE))


def read_variables() -> Hashable:
    """Changes whenever the user's choice of products does."""
    return _read_library_variable(), _read_method_variable()


@cache
def has_bfloat16() -> bool:
    """Whether torch has instructions for bfloat16 products. Emulated ones are many times slower than float32."""
    limits, features = _limits(), torch.cpu.get_capabilities()
    onednn_limit = limits.get("ONEDNN_MAX_CPU_ISA") or limits.get("DNNL_MAX_CPU_ISA")
    if limits.get("ATEN_CPU_CAPABILITY") in ("default", "avx2") or onednn_limit in _LIMITS_BELOW_BFLOAT16:
        return False
    return torch.backends.mkldnn.is_available() and any(features.get(name) for name in _BFLOAT16_FEATURES)


def _limits() -> dict[str, str]:
    """The variables by which torch and its libraries are held to older instructions."""
    return {name: os.environ[name].lower() for name in _LIMIT_VARIABLES if os.environ.get(name)}


def bfloat16_method() -> str:
    """How bfloat16 is multiplied: by `native` instructions, as block-scaled `int16`, or widened to `float32`."""
    return _forced_method(_read_method_variable()) or _fastest_method()


def is_method_forced() -> bool:
    return bool(_read_method_variable())


def has_method(method: str) -> bool:
    """Whether this machine can multiply bfloat16 in that way, without emulation."""
    return _is_int16_right() if method == "int16" else has_bfloat16() if method == "native" else method == "float32"


@contextmanager
def use_method(method: str) -> Iterator[None]:
    """Force one of `METHODS` for a while, in every thread."""
    before = os.environ.get(METHOD_VARIABLE, "")
    os.environ[METHOD_VARIABLE] = method
    try:
        yield
    finally:
        os.environ[METHOD_VARIABLE] = before


@cache
def _forced_method(raw_value: Hashable) -> str | None:
    """Read once for each value of the variable, since every product asks."""
    forced = os.environ.get(METHOD_VARIABLE)
    if forced and forced not in METHODS:
        raise ConfigurationError(f"{METHOD_VARIABLE} is '{forced}'. Set it to native, int16 or float32, or unset it.")
    if forced == "int16" and not _is_int16_right():
        raise ConfigurationError(f"{METHOD_VARIABLE} is 'int16', but that kernel doesn't work here. Unset it.")
    return forced


@cache
def _fastest_method() -> str:
    if has_bfloat16():
        return "native"
    if not _is_int16_right():
        return "float32"
    race = partial(_race, LIBRARIES[product_library()], int16.native_product, torch.bfloat16)
    try:
        with _cache_file("bfloat16", int16.instruction_set(), version("trainboost-kit")) as path:
            times = _best_times(path, race)
    except OSError:  # a resume doesn't need the file, since a checkpoint records the choice
        times = race()
    return "int16" if _challenger_wins(times) else "float32"


def _best_times(path: Path, race: Callable[[], Times]) -> Times:
    """The least so far, with one more race each day. Noise only adds time, so a disturbed race is soon outdone."""
    try:
        usual, challenger = map(float, path.read_text().split())
        if abs(time.time() - path.stat().st_mtime) < _SECONDS_BETWEEN_RACES:
            return usual, challenger
    except (OSError, ValueError):
        usual = challenger = math.inf
    usual, challenger = map(min, race(), (usual, challenger))
    write_atomic(path, f"{usual} {challenger}")
    return usual, challenger


@cache
def _is_int16_right() -> bool:
    return int16.is_available() and _in_isolation(
        lambda: all(_is_right(int16.native_product, *pair) for pair in _operands(_UNEVEN_SHAPE, torch.bfloat16))
    )


def onednn_product(left: Tensor, right: Tensor, addend: Tensor | None = None) -> Tensor:
    """`left @ right + addend`, in exact float32. `addend` is one row, or has the result's shape."""
    linear = onednn_linear()
    if addend is None or addend.ndim == 1:
        return linear.default(left, right.t(), addend, "none", [], "")
    return linear.binary(left, addend, right.t(), None, "add")


LIBRARIES: dict[str, Product] = {"blas": torch.mm, "onednn": onednn_product}


def product_library() -> str:
    """The faster of `LIBRARIES` for float32. The two round differently, so a CPU keeps its first choice."""
    return _forced_library(_read_library_variable()) or _fastest_library()


@cache
def _forced_library(raw_value: Hashable) -> str | None:
    forced = os.environ.get(LIBRARY_VARIABLE)
    if forced and forced not in LIBRARIES:
        raise ConfigurationError(f"{LIBRARY_VARIABLE} is '{forced}'. Set it to blas or onednn, or unset it.")
    return forced if torch.backends.mkldnn.is_available() else "blas"


@cache
def _fastest_library() -> str:
    try:
        with _cache_file("library") as path:
            library = path.read_text(errors="replace") if path.exists() else ""
            if library not in LIBRARIES:
                times = _race(LIBRARIES["blas"], LIBRARIES["onednn"], torch.float32)
                write_atomic(path, library := "onednn" if _challenger_wins(times) else "blas")
            return library
    except OSError:  # a choice that can't be saved could differ on a resume
        return "blas"


@contextmanager
def _cache_file(question: str, *facts: str) -> Iterator[Path]:
    """For this kind of CPU and these `facts`. It is locked: ranks must agree, and not disturb each other's timing."""
    features = torch.cpu.get_capabilities()
    identity = [features.get("cpu_name"), *sorted(name for name, value in features.items() if value is True)]
    identity += [*_limits().items(), *facts]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trainboost")
    path = folder / f"cpu-{question}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", timeout=60):
        yield path


def _race(usual: Product, challenger: Product, dtype: torch.dtype) -> Times:
    """The usual product takes float32, and its challenger `dtype`. Both times are infinite if the challenger errs."""

    def run() -> Times:
        usual_total = challenger_total = 0.0
        for left, right in (pair for shape in _SHAPES for pair in _operands(shape, dtype)):
            if not _is_right(challenger, left, right):
                return math.inf, math.inf
            widened = left.float(), right.float()
            rounds = [(_seconds(usual, *widened), _seconds(challenger, left, right)) for _ in range(_ROUNDS)]
            usual_seconds, challenger_seconds = (sum(sorted(each)[:_KEPT_ROUNDS]) for each in zip(*rounds, strict=True))
            usual_total += usual_seconds
            challenger_total += challenger_seconds
        return usual_total, challenger_total

    return _in_isolation(run)


def _challenger_wins(times: Times) -> bool:
    usual, challenger = times
    return usual > _MIN_GAIN * challenger


def _in_isolation(function: Callable[[], T]) -> T:
    """On one new thread: the caller's autocast and modes don't reach it, and its clock ignores other programs' work."""
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(1, initializer=torch.get_num_threads) as pool:  # a thread's first call resets its count
        try:
            pool.submit(torch.set_num_threads, 1).result()
        finally:
            torch.set_num_threads(threads)  # at once, since any thread that starts takes the count that was set last
        return pool.submit(function).result()


def _operands(shape: tuple[int, int, int], dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
    """With the weight laid out as in forward, and as in backward."""
    rows, inputs, outputs = shape
    generator = torch.Generator().manual_seed(0)  # the job's random numbers must not depend on this
    left, weight = (torch.randn(size, inputs, generator=generator, dtype=dtype) for size in (rows, outputs))
    return [(left, weight.t()), (left, weight.t().contiguous())]


def _is_right(product: Product, left: Tensor, right: Tensor) -> bool:
    expected = left.float() @ right.float()
    try:
        errors = (product(left, right) - expected).abs()
    except (AttributeError, RuntimeError):  # oneDNN's op is private to torch
        return False
    return bool((errors <= _TOLERANCE[left.dtype] * expected.abs().amax(1, keepdim=True)).all())


def _seconds(product: Product, left: Tensor, right: Tensor) -> float:
    start = time.thread_time()
    product(left, right)
    return time.thread_time() - start
