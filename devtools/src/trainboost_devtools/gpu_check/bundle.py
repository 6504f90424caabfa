"""An archive that runs gpu-check on an offline machine with only torch, Triton, transformers, PEFT and accelerate."""

import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from shutil import copytree, ignore_patterns

from trainboost_devtools.gpu_check.plan import cases_of
from trainboost_kit.host.files import atomic

PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux2014_x86_64")

# These two ask for torch, so pip must not follow what they ask for.
_WHEELS = (["pydantic>=2.7"], ["--no-deps", "liger-kernel>=0.8,<0.9", "bitsandbytes>=0.50,<0.51"])
_BITSANDBYTES_BUILDS = ("cpu", "cuda126", "cuda128", "cuda130")  # those of torch 2.11
_RUNNER = '''"""Runs gpu-check from this folder."""

import os
import sys
from pathlib import Path

os.environ["TRAINBOOST_BUFFER_POOL"] = "0"  # the bundle has none of our compiled code
sys.path.insert(0, str(Path(__file__).resolve().parent / "packages"))

from trainboost_devtools.gpu_check import main

sys.exit(main({packages!r}))
'''


def package_folders(packages: Sequence[str]) -> list[Path]:
    names = ("trainboost", "trainboost_kit", "trainboost_devtools", *packages)
    modules = [*map(import_module, names), *filter(None, map(cases_of, packages))]
    return [Path(str(module.__file__)).parent for module in modules]


def write_bundle(path: Path, packages: Sequence[str], python: str) -> int:
    """`python` is the version on the offline machine, which pydantic's wheel must match."""
    if not path.parent.is_dir():
        print(f"gpu-check: there is no folder {path.parent} to write the bundle in.", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        root = Path(scratch, "gpu-check")
        site = root / "packages"
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
        install += [f"--target={site}", f"--python-version={python}", "--only-binary=:all:"]
        for wheels in _WHEELS:
            if subprocess.run([*install, *(f"--platform={each}" for each in PLATFORMS), *wheels]).returncode:
                print(
                    "gpu-check: pip couldn't fetch the bundle's wheels. Build it on a connected machine.",
                    file=sys.stderr,
                )
                return 1
        for library in site.glob("bitsandbytes/libbitsandbytes_*"):
            if library.stem.removeprefix("libbitsandbytes_") not in _BITSANDBYTES_BUILDS:
                library.unlink()
        for folder in package_folders(packages):
            copytree(folder, site / folder.name, ignore=ignore_patterns("__pycache__", "*.so"), dirs_exist_ok=True)
        (root / "__main__.py").write_text(_RUNNER.format(packages=list(packages)))
        with atomic(path) as staged, tarfile.open(staged, "w:gz", compresslevel=6) as archive:
            archive.add(root, root.name)
    print(f"Wrote {path} ({path.stat().st_size / 2**20:.1f} MiB). On the GPU's machine, run:")
    print(f"  tar xf {path.name} && python gpu-check")
    return 0
