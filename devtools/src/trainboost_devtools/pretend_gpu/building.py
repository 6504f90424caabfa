"""Compiles the device against the installed torch, once for each source and torch version."""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from trainboost_kit.host.files import publish

_SOURCE = Path(__file__).with_name("device.cpp")


def torch_folder() -> Path:
    spec = find_spec("torch")
    assert spec
    return Path(str(spec.origin)).parent


def find_problem() -> str | None:
    """Why there can be no simulated GPU here, if so."""
    if sys.platform != "linux":
        return "The simulated GPU needs Linux."
    if not _library_path().exists() and not _compiler():
        return "The simulated GPU needs a C++ compiler. Install g++, or set CXX."
    return None


def build_library() -> Path:
    from filelock import FileLock

    library, torch = _library_path(), torch_folder()
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", f"{torch}/include", f"-L{torch}/lib"]
            command = [str(_compiler()), *flags, str(_SOURCE), "-o", str(unfinished), "-ltorch_cpu", "-lc10"]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"The simulated GPU didn't compile:\n{result.stderr[-4000:]}")
            publish(unfinished, library)
    return library


def _compiler() -> str | None:
    return shutil.which(os.environ.get("CXX") or "c++")


def _library_path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    sources = [_SOURCE, *sorted(_SOURCE.parent.glob("*.h"))]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
    return cache / "trainboost" / f"pretend-gpu-{version('torch')}-{digest}.so"
