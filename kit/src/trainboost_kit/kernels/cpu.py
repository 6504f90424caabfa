"""What this CPU multiplies fastest: in which dtype, and with which of torch's libraries."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from trainboost.errors import ConfigurationError
from trainboost_kit.compat.environment import variable_reader
from trainboost_kit.compat.torch import onednn_linear
from trainboost_kit.host.files import write_atomic

LIBRARY_VARIABLE = "TRAINBOOST_CPU_LIBRARY"
METHOD_VARIABLE = "TRAINBOOST_CPU_BFLOAT16"

_BFLOAT16_FEATURES = ("avx512_bf16", "amx_bf16", "bf16")
_SHAPES = ((384, 768, 2048), (256, 2048, 2048))  # rows, inputs and outputs
# In a step, oneDNN also compiles each new shape and can't write in place. A smaller lead doesn't pay for that.
_MIN_GAIN = 1.2
read_library_variable = variable_reader(LIBRARY_VARIABLE)
_read_method_variable = variable_reader(METHOD_VARIABLE)


def read_variables() -> Hashable:
    """Changes whenever the user's choice of products does."""
    return read_library_variable(), _read_method_variable()


def bfloat16_method() -> str:
    """How bfloat16 is multiplied: by `native` instructions, as block-scaled `int16`, or widened to `float32`."""
    return _method(_read_method_variable())


@cache
def _method(raw_value: Hashable) -> str:
    default = "native" if has_bfloat16() else "int16" if torch.cpu.get_capabilities().get("avx2") else "float32"
    return os.environ.get(METHOD_VARIABLE) or default


METHODS = ("native", "int16", "float32")


def is_method_forced() -> bool:
    return bool(_read_method_variable())


def has_method(method: str) -> bool:
    """Whether this machine can multiply bfloat16 in that way, without emulation."""
    return True if method == "int16" else has_bfloat16() if method == "native" else method == "float32"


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
def has_bfloat16() -> bool:
    """Whether it has instructions for bfloat16 products. Emulated ones are many times slower than float32."""
    features = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(features.get(name) for name in _BFLOAT16_FEATURES)


def onednn_product(left: Tensor, right: Tensor, addend: Tensor | None = None) -> Tensor:
    """`left @ right + addend`, in exact float32. `addend` is one row, or has the result's shape."""
    linear = onednn_linear()
    if addend is None or addend.ndim == 1:
        return linear.default(left, right.t(), addend, "none", [], "")
    return linear.binary(left, addend, right.t(), None, "add")


LIBRARIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"blas": torch.mm, "onednn": onednn_product}


def product_library() -> str:
    """The faster of `LIBRARIES` for float32. The two round differently, so a CPU keeps its first choice."""
    return _forced_library(read_library_variable()) or _cached_library()


@cache
def _forced_library(raw_value: Hashable) -> str | None:
    """Read once for each value of the variable, since every product asks."""
    forced = os.environ.get(LIBRARY_VARIABLE)
    if forced and forced not in LIBRARIES:
        raise ConfigurationError(f"{LIBRARY_VARIABLE} is '{forced}'. Set it to blas or onednn, or unset it.")
    return forced if torch.backends.mkldnn.is_available() else "blas"


@cache
@torch.autocast("cpu", enabled=False)
def _cached_library() -> str:
    features = torch.cpu.get_capabilities()
    identity = [features.get("cpu_name"), *sorted(name for name, value in features.items() if value is True)]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trainboost")
    path = folder / f"cpu-library-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock", timeout=60):  # ranks must agree, and must not disturb each other's timing
            choice = path.read_text(errors="replace") if path.exists() else ""
            if choice not in LIBRARIES:
                write_atomic(path, choice := _measured_library())
            return choice
    except OSError:  # a choice that can't be saved could differ on a resume
        return "blas"


def _measured_library() -> str:
    seconds = dict.fromkeys(LIBRARIES, 0.0)
    for rows, inputs, outputs in _SHAPES:
        generator = torch.Generator().manual_seed(0)  # the job's random numbers must not depend on this
        left, weight = (
            torch.rand(size, inputs, generator=generator, dtype=torch.float32, device="cpu") for size in (rows, outputs)
        )
        for right in (weight.t(), weight.t().contiguous()):  # as in forward and in backward
            try:
                torch.testing.assert_close(onednn_product(left, right), left @ right, rtol=1e-5, atol=0)
            except (AssertionError, AttributeError, RuntimeError):  # the op is private to torch
                return "blas"
            best = dict.fromkeys(LIBRARIES, math.inf)
            for name in [*LIBRARIES] * 5:
                start = time.perf_counter()
                LIBRARIES[name](left, right)
                best[name] = min(best[name], time.perf_counter() - start)
            seconds = {name: seconds[name] + best[name] for name in LIBRARIES}
    return "onednn" if seconds["blas"] > _MIN_GAIN * seconds["onednn"] else "blas"
