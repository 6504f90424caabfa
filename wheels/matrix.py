"""What there is to test and build. As a program, it prints that as JSON for the workflows, with no dependencies."""

import argparse
import json
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "scripts"))

from workspace import members, released_members  # noqa: E402

VARIANTS: dict[str, Any] = tomllib.loads((ROOT / "wheels/matrix.toml").read_text())

_RUNNERS = ("ubuntu-24.04", "ubuntu-24.04-arm")


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    folder: Path

    @property
    def is_native(self) -> bool:
        return any(self.folder.glob("csrc/*.cpp"))

    @property
    def has_cuda(self) -> bool:
        return any(self.folder.glob("csrc/*.cu"))


def packages() -> dict[str, Package]:
    folders = released_members()
    projects = {folder: tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in folders}
    return {each["name"]: Package(each["name"], each["version"], folder) for folder, each in projects.items()}


def affected(paths: list[str]) -> list[str]:
    """The folders of the packages whose tests these changed files may break. Every package's tests use devtools."""
    folders = [each.relative_to(ROOT).as_posix() for each in members()]
    code = [path for path in paths if not path.endswith(".md") and not path.startswith(("docs/", "tests/"))]
    owners = {next((each for each in folders if path.startswith(f"{each}/")), "framework") for path in code}
    return folders if owners & {"framework", "kit", "devtools"} else [each for each in folders if each in owners]


def builds(tag: str | None) -> list[dict[str, str]]:
    """For the package that a tag such as trainboost-moe-v0.2.0 releases, or else for all."""
    chosen = [each for each in packages().values() if not tag or tag == f"{each.name}-v{each.version}"]
    if not chosen:
        tags = ", ".join(f"{each.name}-v{each.version}" for each in packages().values())
        sys.exit(f"{tag} names no package at its version. Set that in its pyproject.toml first. Now there are: {tags}.")
    return [
        {"package": package.name, "variant": variant, "runner": runner}
        for package in chosen
        for variant in ("cpu", *(VARIANTS if package.has_cuda else ()))
        for runner in (_RUNNERS if package.is_native else _RUNNERS[:1])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list", choices=["tests", "wheels"])
    parser.add_argument(
        "reference", nargs="?", help="for tests, the commit to compare with; for wheels, a release's tag"
    )
    flags = parser.parse_args()
    if flags.list == "wheels":
        print(json.dumps(builds(flags.reference)))
        return
    command = ["git", "diff", "--name-only", "--end-of-options", f"{flags.reference}...HEAD"]
    changes = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    is_known = flags.reference and not changes.returncode  # a new branch has nothing to compare with
    print(json.dumps(affected(changes.stdout.splitlines() if is_known else ["framework/"])))


if __name__ == "__main__":
    main()
