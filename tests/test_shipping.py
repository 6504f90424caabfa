"""Wheels, the index and new plugins, each used in a new environment outside the checkout."""

import hashlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import threading
import tomllib
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainboost_cli.installing import install_line
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer

ROOT = Path(__file__).parent.parent
FOLDERS = [ROOT / "framework", ROOT / "kit", ROOT / "cli", *sorted(ROOT.glob("plugins/*"))]
PROJECTS = {folder: tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in FOLDERS}
NAMES = [project["name"] for project in PROJECTS.values()]
VARIANTS = tomllib.loads((ROOT / "wheels/matrix.toml").read_text())

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="wheels are built for Linux")


def run(*command, cwd=ROOT, fails=False, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PIP_"))}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr


def tool(name, *arguments, **options):
    return run(sys.executable, ROOT / f"wheels/{name}.py", *arguments, **options)


class Environment:
    """It has what `requirements` declare, and nothing of ours. Those are links, to spare the downloads."""

    def __init__(self, folder, *requirements):
        self.folder, self.python = folder, folder / "bin/python"
        venv.create(folder, symlinks=True)
        site, seen = Path(sysconfig.get_path("purelib", vars={"base": folder})), set()
        waiting = [Requirement(each) for each in requirements]
        while waiting:
            needed = waiting.pop()
            if (key := (canonicalize_name(needed.name), *sorted(needed.extras))) in seen:
                continue
            seen.add(key)
            found = metadata.distribution(needed.name)
            for each in map(Requirement, found.requires or ()):
                if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *needed.extras)):
                    waiting.append(each)
            for top in {path.parts[0] for path in found.files} - {"..", "__pycache__"}:
                if not needed.name.startswith("trainboost") and not (site / top).exists():
                    (site / top).symlink_to(found.locate_file(top))

    def pip(self, *arguments):
        tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return run(sys.executable, "-m", "pip", "--python", self.python, "--isolated", *arguments, PATH=tools)

    def install(self, dist, *names):
        self.pip("install", "--no-index", "--find-links", dist, *names)

    def follow_install_line(self, index, names, cuda=None, others=None, fails=False):
        """`others` stands for PyPI, and for any extra index that the user has set up."""
        (shim := self.folder / "bin/pip").write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -m pip --python "{self.python}" --disable-pip-version-check "$@"\n'
        )
        shim.chmod(0o755)
        indexes = {"PIP_INDEX_URL": others, "PIP_EXTRA_INDEX_URL": others} if others else {"PIP_NO_INDEX": "1"}
        variables = {"PATH": f"{shim.parent}:{os.environ['PATH']}", "PIP_CONFIG_FILE": os.devnull, **indexes}
        return run("sh", "-c", install_line(names, cuda), fails=fails, TRAINBOOST_INDEX=index, **variables)

    def train(self, *flags, family="llama"):
        for part in (tiny_model(family), tiny_tokenizer()):
            part.save_pretrained(self.folder / "model")
        job = ["--model", "model", "--data", ROOT / "examples/commits/export.csv", "--use_peft", "--max_steps", 1]
        job += ["--lora_target_modules", "q_proj"]
        return run(self.folder / "bin/trainboost", "train", *job, "--overwrite", *flags, cwd=self.folder)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    tool("building", "--output", folder := tmp_path_factory.mktemp("dist"))
    return folder


@pytest.fixture
def serve():
    servers = []

    def start(folder):
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.slow
def test_train_runs_from_the_built_wheels(dist, tmp_path):
    assert len(list(dist.glob("*.tar.gz"))) == len(FOLDERS)
    for folder, project in PROJECTS.items():
        (wheel,) = dist.glob(f"{project['name'].replace('-', '_')}-{project['version']}-py3-none-*.whl")
        assert wheel.name.endswith("-any.whl") != (folder / "csrc").exists()
        assert any(name.endswith("/py.typed") for name in zipfile.ZipFile(wheel).namelist())
    environment = Environment(tmp_path, "trainboost-cli[all]")
    environment.install(dist, "trainboost-cli[all]")
    assert re.search(r"rms_norm: .* \(native\)", environment.train())


@pytest.mark.slow
def test_train_runs_from_the_index_and_outlives_an_uninstall(dist, tmp_path, serve):
    tool("indexing", dist, tmp_path / "site")
    environment = Environment(tmp_path / "env", "trainboost-cli[all]")
    environment.follow_install_line(serve(tmp_path / "site"), NAMES)
    environment.pip("uninstall", "--yes", "trainboost-fused-ops")
    out = environment.train()
    assert re.search(r"unpadding: .* \(native\)", out)
    assert "FusedOps" not in out


def write_empty_wheel(folder, name, version, *requirements):
    folder.mkdir(exist_ok=True)
    stem, needs = f"{name.replace('-', '_')}-{version}", "".join(f"Requires-Dist: {each}\n" for each in requirements)
    described = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", described)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.mark.slow
@pytest.mark.parametrize("released", ["0.1.0", "0.2.0"], ids=["in range", "ahead of the plugin"])
def test_the_install_line_never_takes_a_strangers_package(tmp_path, serve, released):
    write_empty_wheel(tmp_path / "ours", "trainboost", released)
    write_empty_wheel(tmp_path / "ours", "trainboost-moe", "0.1.0", "trainboost<0.2", "library")
    for name, version in (("trainboost", "0.1.99"), ("trainboost", "9.0"), ("trainboost-moe", "9.0"), ("library", "1")):
        write_empty_wheel(tmp_path / "others", name, version)
    for name in ("ours", "others"):
        tool("indexing", tmp_path / name, tmp_path / f"site/{name}")
    environment, address, fits = Environment(tmp_path / "env"), serve(tmp_path / "site"), released == "0.1.0"
    names = ["trainboost", "trainboost-moe"]
    environment.follow_install_line(f"{address}/ours", names, others=f"{address}/others/cpu", fails=not fits)
    installed = re.findall(r"^\S+==\S+", environment.pip("list", "--format=freeze"), re.MULTILINE)
    assert installed == [*["library==1"] * fits, f"trainboost=={released}", "trainboost-moe==0.1.0"]


@pytest.mark.slow
def test_train_runs_from_a_git_url(tmp_path):
    """Of the last commit."""
    environment = Environment(tmp_path, "trainboost-cli", "hatchling", "scikit-build-core")
    urls = [
        f"git+{ROOT.as_uri()}#subdirectory={each}"
        for each in ("framework", "kit", "cli", "plugins/fused-ops-and-kernels")
    ]
    environment.pip("install", "--no-index", "--no-build-isolation", *urls)
    assert re.search(r"rms_norm: .* \(native\)", environment.train())


ALONE = """
import sys, torch, transformers, trainboost
plugins = trainboost.installed_plugins()
assert plugins and all(each.plugin and each.package == sys.argv[1] for each in plugins), plugins
section = next(each.configuration_paths[0] for each in plugins if each.configuration_paths[0].endswith(
    ("kernels", "padding_free", "gptq", "megablocks", "ddp", "streaming")))
config = {"from_quantized": False} if "gptq" in section else {}
for key in reversed(section.split(".")):
    config = {key: config}
framework = trainboost.AccelerationFramework({"plugins": config})
stock = transformers.AutoModelForCausalLM.from_pretrained
model = (framework.model_loader if framework.requires_custom_loading else stock)("model")
model = model if framework.requires_adapters else framework.augmentation(model.train())[0]
ids = torch.tensor([[5, 6, 7], [8, 9, 0]])
assert model(input_ids=ids, attention_mask=ids.ne(0).long(), labels=ids.where(ids > 0, -100), use_cache=False).loss > 0
records = [each for plugin in framework.report().values() for each in plugin.patches.values()]
assert "ddp" in section or any(each.active for each in records)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [f"trainboost-{each}" for each in ("fused-ops", "padding-free", "peft", "moe", "distributed", "streaming")]
)
def test_a_plugin_works_with_only_what_it_declares(dist, tmp_path, name):
    environment = Environment(tmp_path, name)
    environment.install(dist, name)
    tiny_model("mixtral").save_pretrained(tmp_path / "model")
    run(environment.python, "-c", ALONE, name, cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_pip_picks_the_cuda_wheel_which_has_its_architectures_and_falls_back(dist, tmp_path, serve):
    import triton

    variant = "cu" + "".join(re.search(r"release (\d+)\.(\d+)", run("nvcc", "--version")).groups())
    other = min(VARIANTS.keys() - {variant})
    assert f"builds {variant}" in tool("building", "--variant", other, fails=True)
    tool("building", "--variant", variant, "--output", tmp_path / "dist")
    for folder in (dist, tmp_path / "dist"):
        tool("indexing", folder, tmp_path / "site")
    environment, address = Environment(tmp_path / "env", "trainboost-cli[moe]"), serve(tmp_path / "site")
    for each in ("cpu", other, variant):
        cuda = VARIANTS.get(each, {}).get("cuda")
        out = environment.follow_install_line(address, ["trainboost", "trainboost-kit", "trainboost-moe"], cuda)
        assert ("+cu" in out) == (each == variant)
    environment.install(dist, "trainboost-cli")
    (library,) = environment.folder.glob("lib/*/site-packages/trainboost_moe/cuda_kernels.so")
    listing = run(triton.knobs.nvidia.cuobjdump.path, "--list-elf", library)
    assert set(re.findall(r"sm_(\d+)", listing)) == {each.split("-")[0] for each in VARIANTS[variant]["architectures"]}
    assert re.search(r"experts: .* \(native\)", environment.train(family="mixtral"))


def test_a_cuda_variant_needs_nvcc():
    assert "nvcc was not found" in tool("building", "--variant", "cu130", fails=True, PATH="")


def test_a_release_adds_to_the_index_and_replaces_nothing(tmp_path):
    def release(name, content, fails=False):
        (folder := tmp_path / f"{name} {content}").mkdir()
        (folder / name).write_text(content)
        return tool("indexing", folder, tmp_path / "site", fails=fails)

    first, second = "trainboost_moe-0.1.0-py3-none-any.whl", "trainboost_moe-0.2.0+cu128-py3-none-any.whl"
    release(first, "a")
    release(second, "b")
    assert "published already" in release(first, "c", fails=True)
    pages = {each: (tmp_path / f"site/{each}/trainboost-moe/index.html").read_text() for each in ("cpu", *VARIANTS)}
    assert all(f"{first}#sha256={hashlib.sha256(b'a').hexdigest()}" in page for page in pages.values())
    assert [each for each, page in pages.items() if second in page] == ["cu128"]


def test_a_tag_builds_its_own_package_at_its_own_version():
    version = PROJECTS[ROOT / "plugins/moe-megablocks"]["version"]
    builds = json.loads(tool("matrix", "wheels", f"trainboost-moe-v{version}"))
    assert sorted(each["variant"] for each in builds) == sorted(2 * ["cpu", *VARIANTS])
    assert "names no package at its version" in tool("matrix", "wheels", "trainboost-moe-v99.0.0", fails=True)


def test_a_change_selects_the_packages_that_it_may_break(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    affected = runpy.run_path(str(ROOT / "wheels/matrix.py"))["affected"]
    assert affected(["cli/src/a.py", "docs/commands.md", "plugins/distributed/README.md"]) == ["cli"]
    everything = json.loads(tool("matrix", "tests", "0" * 40))
    assert everything == [folder.relative_to(ROOT).as_posix() for folder in (*FOLDERS, ROOT / "devtools")]
    assert affected(["requirements.txt"]) == affected(["devtools/src/a.py"]) == everything


def test_devtools_is_never_released_and_no_release_needs_it():
    assert "names no package" in tool("matrix", "wheels", "trainboost-devtools-v0.1.0", fails=True)
    assert {each["package"] for each in json.loads(tool("matrix", "wheels"))} == set(NAMES)
    assert "devtools" not in json.dumps([*PROJECTS.values()])


def test_cibuildwheel_takes_its_settings():
    flags = ["--config-file", "wheels/cibuildwheel.toml", "--platform", "linux", "--archs", "x86_64,aarch64"]
    out = run(sys.executable, "-m", "cibuildwheel", "--print-build-identifiers", *flags, "plugins/moe-megablocks")
    assert out.split() == ["cp311-manylinux_x86_64", "cp311-manylinux_aarch64"]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflows_pass_actionlint():
    assert run("actionlint") == ""


@pytest.mark.slow
def test_a_new_plugin_installs_and_passes_its_tests_and_checks(dist, tmp_path):
    script = sys.executable, ROOT / "scripts/new-plugin"
    assert "is taken" in run(*script, "moe", "--into", tmp_path, fails=True)
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    run(*script, "fast-act", "--into", tmp_path / "plugins")
    assert (tmp_path / "pyproject.toml").read_text().count("trainboost_fast_act") == 3  # in each list of packages
    for name in ("framework", "kit"):
        (tmp_path / name).symlink_to(ROOT / name)
    environment = Environment(tmp_path / "env", "trainboost-cli", "hatchling", "pytest-timeout", "triton")
    environment.pip(
        "install", "--no-index", "--no-build-isolation", "--find-links", dist, tmp_path / "plugins/fast-act"
    )
    environment.pip("install", "--no-index", "--no-build-isolation", "--no-deps", ROOT / "devtools")  # for the tests
    assert " passed" in run(environment.python, "-m", "pytest", "plugins/fast-act", cwd=tmp_path)
    for check in (["check"], ["format", "--check"]):
        run(sys.executable, "-m", "ruff", *check, "plugins", cwd=tmp_path)
    run(sys.executable, "-m", "mypy", "--cache-dir", tmp_path / "cache", tmp_path / "plugins/fast-act/src")
