"""Puts each stand-in in place as its library is imported, so that a process without torch pays nothing."""

import ctypes
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from trainboost_devtools.pretend_gpu.building import build_library, torch_folder

_VARIABLE = "TRAINBOOST_PRETEND_GPU"
_STAND_INS = {
    "torch": ["runtime", "streams", "graphs", "ops", "flash", "attention", "nccl"],
    "triton": ["triton_driver"],
    "kernels": ["hub"],
    "trainboost_kit.kernels.backends": ["triton_modes"],
}
"""For each library, the modules of this package whose `install` follows its import."""


@dataclass(frozen=True)
class Machine:
    gpus: int = 1
    triton: str = "interpret"
    """`interpret` computes each launch. `stub` only counts it, and leaves zeros. `off` keeps our kernels out."""
    capability: int = 90

    def environment(self) -> dict[str, str]:
        """The variables under which Python starts on this machine."""
        paths = [str(Path(__file__).with_name("startup")), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        return {_VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(filter(None, dict.fromkeys(paths)))}


class State:
    machine = Machine()
    library: Any = None
    has_capture = is_slow = False
    """Without either, a Triton launch needn't call the library, which would add to the host time that is measured."""


def is_installed() -> bool:
    return _Finder in sys.meta_path


def install(machine: Machine | None = None) -> None:
    """Give this process and its children simulated GPUs. A later call changes the machine, if it hasn't been used."""
    if not is_installed():
        if "torch" in sys.modules:
            raise RuntimeError("The simulated GPU must be installed before torch is imported.")
        sys.meta_path.insert(0, _Finder)
    State.machine = machine or Machine(**json.loads(os.environ.get(_VARIABLE, "{}")))
    os.environ.update(State.machine.environment())
    if State.library:
        _configure_library()


def _configure_library() -> None:
    ctypes.c_int.in_dll(State.library, "pretend_device_count").value = State.machine.gpus
    # All bits set is NaN, or -1. A stub writes no results, and zeros keep indices in range.
    ctypes.c_int.in_dll(State.library, "pretend_fresh_byte").value = 0 if State.machine.triton == "stub" else 255


@contextmanager
def _importing(name: str) -> Iterator[None]:
    if name == "torch":
        library, folder = build_library(), torch_folder() / "lib"
        ctypes.CDLL(str(folder / "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
        ctypes.CDLL(str(folder / "libtorch.so"))  # first, so that our registrations replace a CUDA build's
        State.library = ctypes.CDLL(str(library))
        _configure_library()
    if name == "bitsandbytes":  # seeing no GPU, it keeps the kernels that serve any device
        with mock.patch.object(import_module("torch").cuda, "is_available", lambda: False):
            yield
        return
    yield
    for module in _STAND_INS[name]:
        import_module(f"{__package__}.{module}").install()


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _STAND_INS or name == "bitsandbytes" else None
        if spec is None:
            return None
        loader: Any = spec.loader
        loader.exec_module = _importing(name)(loader.exec_module)
        return spec
