"""Loads a plugin's C library. The ABI is plain C, so one build fits every torch and Python."""

import ctypes
import re
import struct
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.compat.torch import without_torch_function
from trainboost_kit.kernels.first_use import STATE

_MATRIX = struct.Struct("P4q")  # as in matrix.h
_NO_MATRIX = bytes(_MATRIX.size)
_SCALARS = {
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
    "cudaStream_t": ctypes.c_void_p,
    "Multiply*": ctypes.c_void_p,
}
_POINTER_DTYPES = {
    "float*": {torch.float32},
    "int64_t*": {torch.int64},
    "int32_t*": {torch.int32},
    "uint32_t*": {torch.uint32, torch.int32},
    "uint16_t*": {torch.uint16, torch.int16, torch.float16, torch.bfloat16},
    "uint8_t*": {torch.uint8, torch.bool},
    "bool*": {torch.bool},
}


class NativeLibrary:
    """The library `<name>.so` inside a package.

    Its functions are declared with `EXPORTED` (see vector_math.h), return nothing or an `int` status, and take the
    thread count last. `dtypes` are the floats that they serve.
    """

    def __init__(self, package: str, name: str, dtypes: Iterable[torch.dtype] = (torch.float32,)) -> None:
        self.dtypes = frozenset(dtypes)
        self._package = package
        self._name = name
        self._has_warned = False
        self._functions: dict[str, Any] = {}

    @cached_property
    def _loaded(self) -> ctypes.CDLL | str:
        path = files(self._package) / f"{self._name}.so"
        if not path.is_file():
            return "not built; install a C++ compiler and reinstall the package"
        try:
            # torch is loaded first, so the library binds to torch's OpenMP runtime and shares its threads.
            return ctypes.CDLL(str(path))
        except OSError as error:
            return f"not loadable ({error}); reinstall the package"

    @property
    def problem(self) -> str | None:
        """Why the library can't run, if it can't."""
        return self._loaded if isinstance(self._loaded, str) else None

    def warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The CPU kernels of {self._package} are {self.problem}. Slower PyTorch code runs instead.",
                stacklevel=2,
            )

    def call(self, name: str, *args: Any) -> int:
        """Converts each argument to its C parameter's type, or raises. The thread count is added here.

        `int64_t`, `float`   a number
        `const Matrix&`      a 2-D tensor; a contiguous one with more dimensions; or None
        `const Matrix*`      a sequence of those
        `Multiply*`          `int16.address()`
        any other pointer    a tensor of that dtype, or None; for `const float*`, also a sequence of numbers

        A matrix parameter, or a pointer to a struct, also takes the bytes that `contiguous_matrices` gives.
        """
        function = self._functions.get(name) or self._declare(name)
        if len(args) + 1 != len(function.argtypes):  # ctypes would let extra ones through
            raise TypeError(f"The C function {name} takes {len(function.argtypes) - 1} arguments, not {len(args)}.")
        if STATE.recorder is None:
            return function(*args, torch.get_num_threads())
        STATE.recorder.add(self.call, (name, *args))
        with without_torch_function():
            return function(*args, torch.get_num_threads())

    def bind(self, name: str, *args: Any) -> Callable[[], int]:
        """`call`, with the arguments converted once. It holds the tensors' addresses, so the caller must keep them."""
        kinds = (self._functions.get(name) or self._declare(name)).argtypes
        values = [kind.from_param(each) for kind, each in zip(kinds, (*args, torch.get_num_threads()), strict=True)]
        library: Any = self._loaded
        return partial(library[name], *values)  # indexing gives a new function, which converts nothing

    def address_of(self, name: str) -> int:
        """By which another library can call that function."""
        return ctypes.c_void_p.from_buffer(getattr(self._loaded, name)).value or 0

    def _declare(self, name: str) -> Any:
        parameters = ctypes.string_at(getattr(self._loaded, f"{name}_parameters")).decode().split(",")
        function = getattr(self._loaded, name)
        function.argtypes = [_argument_type(parameter.strip()) for parameter in parameters]
        self._functions[name] = function
        return function


def _argument_type(parameter: str) -> Any:
    """What ctypes needs to convert an argument for a C parameter such as `const float* x`."""
    c_type = "".join(re.findall(r"^(?:const )?(\w+) ?([*&]?)", parameter)[0])
    if c_type in _SCALARS:
        return _SCALARS[c_type]
    converters: dict[str, Callable[[Any], object]] = {"Matrix&": _matrix, "Matrix*": _matrices}
    if c_type not in converters and not c_type.endswith("*"):
        raise TypeError(f"Python can't pass the C parameter '{parameter}'. Use int64_t, float, a Matrix or a pointer.")
    pointer = partial(_pointer, parameter, _POINTER_DTYPES.get(c_type))
    return SimpleNamespace(from_param=converters.get(c_type, pointer))


def _pointer(parameter: str, dtypes: set[torch.dtype] | None, value: Any) -> object:
    if isinstance(value, Tensor) and (dtypes is None or value.dtype in dtypes):
        return ctypes.c_void_p(value.data_ptr())
    if value is None or (dtypes is None and isinstance(value, bytes)):
        return value
    if isinstance(value, (list, tuple)) and dtypes == {torch.float32} and parameter.startswith("const"):
        return struct.pack(f"{len(value)}f", *value)
    raise TypeError(f"'{parameter}' can't point to {getattr(value, 'dtype', type(value))}")


def _matrices(values: Iterable[Tensor | None] | bytes) -> bytes:
    return values if isinstance(values, bytes) else b"".join(map(_matrix, values))


def _matrix(tensor: Tensor | bytes | None) -> bytes:
    """Its rows may lie any distance apart, but each must be contiguous."""
    if tensor is None or isinstance(tensor, bytes):
        return tensor or _NO_MATRIX
    if len(shape := tensor.shape) > 2 and tensor.is_contiguous():
        return contiguous_matrices((tensor,))
    rows, columns = shape
    return _MATRIX.pack(tensor.data_ptr(), rows, columns, tensor.stride()[0], tensor.itemsize)


def contiguous_matrices(tensors: Iterable[Tensor | None]) -> bytes:
    """An array of `Matrix` for contiguous tensors of any shape, with a row for each vector. It makes no views."""
    parts = []
    for each in tensors:
        if each is None:
            parts.append(_NO_MATRIX)
        else:
            width = each.shape[-1]
            parts.append(_MATRIX.pack(each.data_ptr(), each.numel() // width, width, width, each.itemsize))
    return b"".join(parts)
