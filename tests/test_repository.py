"""What spans packages: the sample files, the scripts and the builds."""

import ast
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainboost import AccelerationFramework, read_yaml
from trainboost_devtools.jobs import TinyJob, assert_like_one_process
from trainboost_kit.testing.models import lora_config, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, dense_twin, train_two_steps

ROOT = Path(__file__).parent.parent

PROJECTS = sorted([*ROOT.glob("*/pyproject.toml"), *ROOT.glob("plugins/*/pyproject.toml")])
CONFIGS = sorted(ROOT.glob("configs/*.yaml"))
FOR_RANKS = [path for path in CONFIGS if "--nproc" in path.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize("path", FOR_RANKS, ids=lambda path: path.name)
def test_every_sample_config_for_several_ranks_trains_like_one_process(path, tmp_path):
    tiny_model("mixtral" if "expert" in path.name else "llama").save_pretrained(tmp_path / "model")
    job = TinyJob(tmp_path / "model", tmp_path / "ours", read_yaml(path)["plugins"], lora_config)
    assert_like_one_process(job.but(gradient_accumulation_steps=12), 2)  # a whole epoch in each step


@pytest.mark.parametrize("path", [path for path in CONFIGS if path not in FOR_RANKS], ids=lambda path: path.name)
@pytest.mark.slow
def test_every_sample_config_trains_like_stock(path, tmp_path):
    if "auto_gptq" in path.read_text():
        rounding = {"plugins": {"peft": {"quantization": {"auto_gptq": {"from_quantized": False}}}}}
        tiny_model().save_pretrained(tmp_path / "dense")
        with pytest.warns(match="Rounding"):
            AccelerationFramework(rounding).model_loader(tmp_path / "dense").save_pretrained(tmp_path)
    else:
        tiny_model("mixtral" if "moe" in path.name else "llama", router_aux_loss_coef=0.0).save_pretrained(tmp_path)
    # Each step takes a whole epoch, so that multipack's other batches add up to the same.
    stock, ours = (
        train_two_steps(model, random_examples(prefix=6), each, lora_config(), gradient_accumulation_steps=9)
        for model, each in ((dense_twin(tmp_path, path), None), (tmp_path, path))
    )
    assert_parity(ours.updates, stock.updates)
    assert list(ours.report) == list(AccelerationFramework(path).active_plugins)
    assert all(any(record.active for record in plugin.patches.values()) for plugin in ours.report.values())


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [True, False])
@pytest.mark.parametrize(
    "plugin", [ROOT / "kit/csrc", *sorted(ROOT.glob("plugins/*/csrc"))], ids=lambda path: path.parent.name
)
def test_the_wheel_builds_with_or_without_a_compiler(tmp_path, plugin, compiler):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment |= {} if compiler else {"CXX": str(tmp_path / "absent")}
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=plugin.parent, env=environment, check=True)
    (wheel,) = tmp_path.glob("*-py3-none-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    package = wheel.name.split("-")[0]
    assert f"{package}/py.typed" in names
    assert (f"{package}/cpu_kernels.so" in names) == compiler


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_demo_learns_and_verifies_on_the_real_model(tmp_path):
    def run(*command):
        return subprocess.run([sys.executable, *command], cwd=ROOT, check=True, capture_output=True, text=True).stdout

    out = run("scripts/demo", "--output", tmp_path, "--num_train_epochs", "1")
    before, after = map(float, re.findall(r"held-out loss: (\S+)", out)[-2:])
    assert after < before / 2
    assert "never ran" not in out
    assert "OK:" in run("-m", "trainboost_cli", "verify", "--config", "examples/commits/job.yaml")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_readmes_commands_teach_the_real_model(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = re.findall(r"```sh\n(job=.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    out = subprocess.check_output(["bash", "-ec", commands], cwd=tmp_path, env=environment, text=True)
    before, after = map(float, re.findall(r"held-out loss: (\S+)", out))
    assert after < before / 2
    assert re.search(r"^\w+\([\w -]+\): ", out.partition("Try it:")[2], re.MULTILINE), "no commit subject"
    assert (tmp_path / "outputs/first.gguf").exists()


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path, exportable):
    """On a tiny model. Its first `train` is interrupted, as the page says."""
    exportable("granite").rename(tmp_path / "model")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    page = (ROOT / "docs/tutorial.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model")
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("\\\n", "").splitlines()
    commands = [each for each in commands if each.startswith("trainboost ")]
    names = " ".join(each.split()[1] for each in commands)
    assert names == "plan verify train train generate evaluate sweep export merge"
    for number, command in enumerate(commands):
        argv = [sys.executable, "-m", "trainboost_cli", *shlex.split(command)[1:]]
        with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            out = b""
            while number == 2 and not re.search(rb" [1-9]\d*/45", out) and (more := process.stdout.read1()):
                out += more
            if number == 2:
                process.send_signal(signal.SIGINT)
            out += process.stdout.read()
        assert process.returncode == (130 if number == 2 else 0), out.decode()
    stock = "import sys\nsys.modules.update(trainboost=None)\n" + re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    subprocess.run([sys.executable, "-c", stock], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_the_agents_tutorial_runs(tmp_path, exportable):
    """On a tiny model, and with fewer rows and steps. Its rewards are all zero, so the length is rewarded too."""
    exportable("granite", max_position_embeddings=2048).rename(tmp_path / "model")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "varied.py").write_text("def reward(completion_ids, **_): return [sum(x) % 7 for x in completion_ids]")
    page = (ROOT / "docs/tutorial-agents.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model")
    page = page.replace("--max_steps 40", "--max_steps 2").replace("--num_train_epochs 1", "--max_steps 2")
    page = page.replace("rewards.py:correct", "rewards.py:correct varied.py:reward").replace(" 100 ", " 8 ")
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True, timeout=600)
    assert len((tmp_path / "outputs/agent-scores/answers.jsonl").read_text().splitlines()) == 2 * 200


def test_the_core_stays_thin():
    assert sum(path.read_text().count("\n") for path in ROOT.glob("framework/src/**/*.py")) <= 1100


@pytest.mark.parametrize("path", PROJECTS, ids=lambda path: path.parent.name)
def test_a_package_declares_a_range_for_what_it_imports_on_loading(path):
    project = tomllib.loads(path.read_text())["project"]
    extras = [each for group in project.get("optional-dependencies", {}).values() for each in group]
    requirements = map(Requirement, (*project["dependencies"], *extras))
    declared = {canonicalize_name(each.name) for each in requirements if each.specifier} | {project["name"]}
    statements = (node for file in path.parent.glob("src/**/*.py") for node in ast.parse(file.read_text()).body)
    imported = {
        (node.module if isinstance(node, ast.ImportFrom) else node.names[0].name).split(".")[0]
        for node in statements
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    own = {folder.name for folder in path.parent.glob("src/*")}
    needed = {
        canonicalize_name({"yaml": "PyYAML", "stk": "stanford-stk"}.get(name, name))
        for name in imported - own - sys.stdlib_module_names
    }
    assert not needed - declared - {"triton", "pytest"}  # torch pins its own Triton
