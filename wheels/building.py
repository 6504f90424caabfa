"""Build each package's sdist, and its wheel from that sdist."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from matrix import VARIANTS, Package, packages

_HERE = Path(__file__).resolve().parent
_LEFTOVERS = ("__pycache__", ".*", "build", "dist")


def build(package: Package, output: Path, variant: str | None = None, portable: bool = False) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # An sdist would hold the links to shared files as links, which lead nowhere. A copy has the files.
        tree = shutil.copytree(package.folder, scratch / "tree", ignore=shutil.ignore_patterns(*_LEFTOVERS))
        _run("build", "--sdist", "--no-isolation", "--outdir", scratch / "dist", tree)
        (sdist,) = (scratch / "dist").iterdir()
        with tarfile.open(sdist) as archive:
            archive.extractall(scratch, filter="data")
        source = scratch / sdist.name.removesuffix(".tar.gz")
        variables = {"TRAINBOOST_CUDA_ARCHITECTURES": "", "TRAINBOOST_CUDA_VERSION": ""}
        if variant:
            sdist.unlink()  # the plain build has it
            _add_local_version(source, package.version, variant)
            variables["TRAINBOOST_CUDA_ARCHITECTURES"] = ";".join(VARIANTS[variant]["architectures"])
            variables["TRAINBOOST_CUDA_VERSION"] = VARIANTS[variant]["cuda"]
        if portable and package.is_native:
            shutil.copy(_HERE / "install-cuda", source)
            settings = "--config-file", _HERE / "cibuildwheel.toml", "--platform", "linux"
            _run("cibuildwheel", *settings, "--output-dir", scratch / "dist", cwd=source, **variables)
        else:
            _run("build", "--wheel", "--no-isolation", "--outdir", scratch / "dist", cwd=source, **variables)
        for wheel in (scratch / "dist").glob("*.whl"):
            _check_libraries(wheel, ["cpu_kernels.so"] * package.is_native + ["cuda_kernels.so"] * bool(variant))
        output.mkdir(parents=True, exist_ok=True)
        for path in (scratch / "dist").iterdir():
            print(shutil.move(path, output / path.name), flush=True)


def local_variant() -> str | None:
    """The one that the nvcc on the path builds."""
    if not shutil.which("nvcc"):
        return None
    release = re.search(r"release (\d+)\.(\d+)", subprocess.check_output(["nvcc", "--version"], text=True))
    return f"cu{release[1]}{release[2]}" if release else None


def _add_local_version(source: Path, version: str, variant: str) -> None:
    (source / "PKG-INFO").unlink()
    project = source / "pyproject.toml"
    project.write_text(project.read_text().replace(f'version = "{version}"', f'version = "{version}+{variant}"', 1))


def _check_libraries(wheel: Path, libraries: list[str]) -> None:
    """Without a compiler the build succeeds, as an install should. But such a wheel mustn't be published."""
    with zipfile.ZipFile(wheel) as archive:
        held = {Path(name).name for name in archive.namelist()}
    for library in set(libraries) - held:
        sys.exit(f"{wheel.name} was built without {library}. Install GCC or Clang.")


def _run(module: str, *arguments: object, cwd: Path | None = None, **variables: str) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"  # for CMake and Ninja
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, "PATH": path, **variables}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\n{module} failed.")


def main() -> None:
    known = packages()
    parser = argparse.ArgumentParser("scripts/build-wheels", description=__doc__)
    parser.add_argument("packages", nargs="*", metavar="PACKAGE", help=f"(default: all of {', '.join(known)})")
    parser.add_argument(
        "--variant", choices=["cpu", *VARIANTS], default="cpu", help="builds only packages with CUDA code"
    )
    parser.add_argument("--portable", action="store_true", help="manylinux wheels, by cibuildwheel; needs Docker")
    parser.add_argument("--output", type=Path, default=Path("dist"), help="(default: dist)")
    flags = parser.parse_args()
    for name in set(flags.packages) - known.keys():
        parser.error(f"{name} is none of {', '.join(known)}")
    variant = None if flags.variant == "cpu" else flags.variant
    if variant and not flags.portable and (found := local_variant()) != variant:
        have = f"The nvcc on PATH builds {found}" if found else "nvcc was not found"
        parser.error(f"{have}, and {variant} needs that of CUDA {VARIANTS[variant]['cuda']}. Put it on PATH.")
    for package in (known[name] for name in flags.packages or known):
        if package.has_cuda or not variant:
            build(package, flags.output.resolve(), variant, flags.portable)


if __name__ == "__main__":
    main()
