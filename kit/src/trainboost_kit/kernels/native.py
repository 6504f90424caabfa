"""Loads a plugin's C library. The ABI is plain C, so one build fits every torch and Python."""

import ctypes
import struct
import warnings
from collections.abc import Iterable
from functools import cached_property
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

_MATRIX = struct.Struct("P4q")  # as in matrix.h
_NO_MATRIX = bytes(_MATRIX.size)


class NativeLibrary:
    """The library `<name>.so` inside a package.

    Each of its functions returns nothing or an `int` status, and takes pointers, `int64_t` and `float`, then
    the thread count. A list or tuple of matrices arrives as an array of `Matrix`. `dtypes` are the floats it serves.
    """

    def __init__(self, package: str, name: str, dtypes: Iterable[torch.dtype] = (torch.float32,)) -> None:
        self.dtypes = frozenset(dtypes)
        self._package = package
        self._name = name
        self._noticed = False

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

    def give_notice(self) -> None:
        if not self._noticed:
            self._noticed = True
            warnings.warn(
                f"The CPU kernels of {self._package} are {self.problem}. Slower PyTorch code runs instead.",
                stacklevel=2,
            )

    def call(self, function: str, *args: Any) -> int:
        values = map(_to_c, (*args, torch.get_num_threads()))
        return getattr(self._loaded, function)(*values)


def _to_c(value: Any) -> object:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, (list, tuple)):
        return b"".join(map(_matrix, value))
    if value is None or isinstance(value, (bytes, ctypes.Array)):
        return value
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int64(value)


def _matrix(tensor: Tensor | None) -> bytes:
    """Its rows may lie any distance apart, but each must be contiguous."""
    if tensor is None:
        return _NO_MATRIX
    return _MATRIX.pack(tensor.data_ptr(), *tensor.shape, tensor.stride(0), tensor.itemsize)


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
