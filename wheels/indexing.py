"""Add sdists and wheels to a static PEP 503 index. It has one list for each CUDA variant, and one for CPUs."""

import argparse
import filecmp
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.utils import parse_sdist_filename, parse_wheel_filename

from matrix import VARIANTS


def add_files(site: Path, new: list[Path]) -> None:
    """Someone may have pinned a published file's hash, so none is ever replaced or dropped."""
    files = site / "files"
    for path in new:
        if variant_of(path.name) not in (None, *VARIANTS):
            sys.exit(f"{path.name} is of no variant in wheels/matrix.toml.")
        if (files / path.name).exists() and not filecmp.cmp(path, files / path.name, shallow=False):
            sys.exit(f"{path.name} is published already, with other content. Raise the package's version.")
    files.mkdir(parents=True, exist_ok=True)
    for path in new:
        if not (files / path.name).exists():
            Path(shutil.copy(path, files / ".copying")).replace(files / path.name)


def write_lists(site: Path) -> None:
    """pip ranks 0.1.0+cu130 above 0.1.0, so a variant's list has the plain files too, for other platforms."""
    published = distributions_in(site / "files")
    for variant in sorted({"cpu", *VARIANTS, *filter(None, (variant_of(path.name) for path in published))}):
        entries = [
            {"filename": path.name, "hash": f"sha256={hashlib.sha256(path.read_bytes()).hexdigest()}"}
            for path in published
            if variant_of(path.name) in (None, variant)
        ]
        with tempfile.TemporaryDirectory() as folder:
            listing = Path(folder, "files.json")
            listing.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
            flags = ["--package-list-json", str(listing), "--output-dir", folder, "--no-generate-timestamp"]
            subprocess.run(
                [sys.executable, "-m", "dumb_pypi.main", *flags, "--packages-url", "../../files/"], check=True
            )
            shutil.copytree(Path(folder, "simple"), site / variant, dirs_exist_ok=True)


def distributions_in(folder: Path) -> list[Path]:
    return sorted([*folder.rglob("*.whl"), *folder.rglob("*.tar.gz")])


def variant_of(name: str) -> str | None:
    return (parse_wheel_filename(name) if name.endswith(".whl") else parse_sdist_filename(name))[1].local


def main() -> None:
    parser = argparse.ArgumentParser("scripts/build-index", description=__doc__)
    parser.add_argument("dist", type=Path, help="the folder of new files")
    parser.add_argument("site", type=Path, help="the index, as it was last published; made if absent")
    flags = parser.parse_args()
    if not (new := distributions_in(flags.dist)):
        parser.error(f"{flags.dist} holds no wheel or sdist. Run scripts/build-wheels.")
    add_files(flags.site, new)
    write_lists(flags.site)


if __name__ == "__main__":
    main()
