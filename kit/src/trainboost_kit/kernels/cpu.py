"""What this CPU multiplies fastest: in which dtype, and with which library. It is measured once, and remembered."""

import hashlib
import os
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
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
from trainboost_kit.kernels.backends import use_backend

T = TypeVar("T")
Product = Callable[[Tensor, Tensor], Tensor]

LIBRARY_VARIABLE, METHOD_VARIABLE = "TRAINBOOST_CPU_LIBRARY", "TRAINBOOST_CPU_BFLOAT16"
METHODS = ("native", "int16", "float32")

_BFLOAT16_FEATURES = ("avx512_bf16", "amx_bf16", "bf16")
_LIMIT_VARIABLES = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
_LIMITS_BELOW_BFLOAT16 = {"sse41", "avx", "avx2", "avx2_vnni", "avx2_vnni_2", "avx512_core", "avx512_core_vnni"}
_SHAPES = ((384, 768, 1024), (256, 2048, 1024))  # rows, inputs and outputs
_UNEVEN_SHAPE = (37, 811, 53)
_ROUNDS, _KEPT_ROUNDS = 5, 3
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
    rival, kernel = LIBRARIES[product_library()], [int16.instruction_set(), version("trainboost-kit")]
    race = partial(_race, {"float32": rival, "int16": int16.product}, torch.bfloat16)
    return _remembered("bfloat16", METHODS[1:], race, kernel) or race()  # a checkpoint records this choice itself


@cache
def _is_int16_right() -> bool:
    return int16.is_available() and _in_isolation(
        lambda: all(_is_right(int16.product, *pair) for pair in _operands(_UNEVEN_SHAPE, torch.bfloat16))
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
    """A choice that can't be saved could differ on a resume."""
    return _remembered("library", (*LIBRARIES,), partial(_race, LIBRARIES, torch.float32), []) or "blas"


def _remembered(question: str, answers: tuple[str, ...], measure: Callable[[], str], facts: list[str]) -> str | None:
    """What `measure` first answered on this kind of CPU, with these `facts`. None if there is no place to keep that."""
    features = torch.cpu.get_capabilities()
    identity = [features.get("cpu_name"), *sorted(name for name, value in features.items() if value is True)]
    identity += [*_limits().items(), *facts]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trainboost")
    path = folder / f"cpu-{question}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock", timeout=60):  # ranks must agree, and must not disturb each other's timing
            answer = path.read_text(errors="replace") if path.exists() else ""
            if answer not in answers:
                write_atomic(path, answer := measure())
            return answer
    except OSError:
        return None


def _race(products: Mapping[str, Product], dtype: torch.dtype) -> str:
    """The first of two products, which takes float32, unless the second, on `dtype`, is right and clearly faster."""
    usual, challenger = products

    def run() -> str:
        seconds = dict.fromkeys(products, 0.0)
        for left, right in (pair for shape in _SHAPES for pair in _operands(shape, dtype)):
            if not _is_right(products[challenger], left, right):
                return usual
            operands = {usual: (left.float(), right.float()), challenger: (left, right)}
            rounds = [{name: _seconds(products[name], *operands[name]) for name in products} for _ in range(_ROUNDS)]
            for name in products:
                seconds[name] += sum(sorted(each[name] for each in rounds)[:_KEPT_ROUNDS])
        return challenger if seconds[usual] > _MIN_GAIN * seconds[challenger] else usual

    return _in_isolation(run)


def _in_isolation(function: Callable[[], T]) -> T:
    """On one new thread: the caller's autocast and modes don't reach it, and its clock ignores other programs' work."""

    def run() -> T:
        torch.get_num_threads()  # a thread's first call resets the count
        torch.set_num_threads(1)
        return function()

    threads = torch.get_num_threads()
    try:
        with use_backend("native"), ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()
    finally:
        torch.set_num_threads(threads)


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
