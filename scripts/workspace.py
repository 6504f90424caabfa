"""Sets up `.venv` for the other scripts, with nothing but the standard library."""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")

_INSTALL = ("python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check")
_TOOLS = ("build", "cibuildwheel", "cmake", "dumb-pypi", "hatchling", "ninja", "scikit-build-core")


def members() -> list[Path]:
    """Every package. devtools is only for tests, and is never released."""
    return [*released_members(), ROOT / "devtools"]


def released_members() -> list[Path]:
    patterns = ("framework/pyproject.toml", "kit/pyproject.toml", "cli/pyproject.toml", "plugins/*/pyproject.toml")
    return [path.parent for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def run(tool: str | Path, *args: object, **variables: str) -> None:
    """Run one of the environment's tools from the repository's root, and stop if it fails."""
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ.get('PATH', '')}", **variables}
    try:
        status = subprocess.run([str(BIN / tool), *map(str, args)], cwd=ROOT, env=environment).returncode
    except KeyboardInterrupt:
        status = 130
    if status:
        sys.exit(status)


def set_up() -> None:
    """Install the pinned versions and every package of the workspace, unless that is done already."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"trainboost needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    pins = ROOT / "requirements.txt"
    stamp, digest = VENV / "trainboost.stamp", _digest([pins]) + _build_digest(members())
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Setting up {VENV}. The first time, this takes some minutes.", flush=True)
    _create()
    # torch first, so that no other package's open range picks a different build of it.
    run(*_INSTALL, "--constraint", pins, "torch")
    run(*_INSTALL, "--requirement", pins)
    run(*_INSTALL, "--no-deps", "--no-build-isolation", *(f"--editable={member}" for member in members()))
    stamp.write_text(digest)


def set_up_tools() -> None:
    """Only what builds wheels and the index."""
    _create()
    run(*_INSTALL, "--constraint", ROOT / "requirements.txt", *_TOOLS)


def set_up_other(requirements: list[str], packages: list[Path]) -> Path:
    """The Python of an environment with other versions than the pinned ones. Remove its folder to get newer ones."""
    folder = VENV / "others" / hashlib.sha256(" ".join(requirements).encode()).hexdigest()[:12]
    python, stamp, digest = folder / BIN.name / "python", folder / "trainboost.stamp", _build_digest(packages)
    if not stamp.exists() or stamp.read_text() != digest:
        print(f"Installing {', '.join(requirements)} into {folder}.", flush=True)
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        run(python, *_INSTALL[1:], *requirements)
        if packages:
            run(python, *_INSTALL[1:], "--no-deps", *(f"--editable={each}" for each in packages))
        stamp.write_text(digest)
    return python


def set_up_oracles() -> None:
    """Install each peer of the slow checks into `.venv/oracles/<name>`, since their pins would replace torch."""
    for pins in sorted(ROOT.glob("scripts/oracles/*.txt")):
        folder = VENV / "oracles" / pins.stem
        stamp, digest = folder / "trainboost.stamp", _digest([pins])
        if stamp.exists() and stamp.read_text() == digest:
            continue
        print(f"Setting up {folder}.", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        run(
            *_INSTALL,
            "--no-deps",
            "--no-build-isolation",
            "--target",
            folder,
            "--requirement",
            pins,
            BUILD_CUDA_EXT="0",
        )
        if pins.stem == "auto_gptq":
            # This file fails on transformers 5, but the quantiser and the layers run without it.
            (folder / "auto_gptq/__init__.py").write_text("")
        stamp.write_text(digest)
    _set_up_llama_cpp(VENV / "oracles/llama.cpp")


def _set_up_llama_cpp(folder: Path) -> None:
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        print("There is no micromamba, mamba or conda to install llama.cpp with, so its tests are skipped.")
    elif not (folder / "bin/llama-server").exists():
        print(f"Setting up {folder}.", flush=True)
        flags = "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"
        run(installer, "create", *flags, "--prefix", folder, "llama.cpp=*=cpu*")


def _create() -> None:
    if not any(BIN.glob("pip*")):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")


def _build_digest(packages: list[Path]) -> str:
    sources = [path for each in packages for path in (each / "pyproject.toml", *sorted(each.glob("csrc/*.*")))]
    settings = "TRAINBOOST_CUDA_ARCHITECTURES", "CXXFLAGS"
    return _digest(sources) + "".join(os.environ.get(name, "") for name in settings)


def _digest(paths: list[Path]) -> str:
    return hashlib.sha256(b"".join([os.fsencode(ROOT), *(path.read_bytes() for path in paths)])).hexdigest()
