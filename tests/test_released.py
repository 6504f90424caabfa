"""What a release's manual showed still works, and what it stored still opens.

Each `released/*/stored` was written by that release's commands, on a random one-layer Llama. `@HERE@` stands for the
folder, and `logits.safetensors` has what that release computed from each model.
"""

import argparse
import inspect
import json
import os
import re
import shutil
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import yaml
from safetensors.torch import load_file

from trainboost import installed_plugins
from trainboost_kit.host.commands import Parser
from trainboost_kit.models.saved import SavedModel

RELEASE = Path(__file__).parent / "released" / "0.1"
OFFERED = yaml.safe_load((RELEASE / "offered.yaml").read_text())
JOB = (
    "train --model base --data sums.jsonl --use_peft --lora_r 2 --lora_dropout 0 --dtype float32 --learning_rate 0.02 "
    "--per_device_train_batch_size 2 --max_steps 4 --save_steps 2"
)
SECOND_FLAGS = (
    "--model base --use_peft --lora_r 2 --lora_dropout 0 --dtype float32 --learning_rate 0.02 "
    "--per_device_train_batch_size 2 --max_steps 4 --save_steps 1"
)
SECOND_JOBS = {
    "cut": "train --data long.jsonl",
    "packed": "train --data long.jsonl --packing",
    "dpo": "dpo --data pairs.jsonl --load_in_4bit",
    "classify": "classify --data classes.jsonl",
    "grpo": "grpo --data prompts.jsonl --reward_funcs rewards.py:remainder --num_generations 2 --num_iterations 4 "
    "--max_completion_length 5",
}


def problem_with(line):
    name, _, arguments = line.removesuffix(")").partition("(")
    try:
        found = resolve_name(name)
    except (AttributeError, ImportError):
        return "is gone"
    if not line.endswith(")"):
        return None
    by_place, by_name = ([*filter(None, re.split(r",\s*", part))] for part in arguments.partition("*")[::2])
    signature = inspect.signature(found)
    try:
        bound = signature.bind(*by_place, **{each.rstrip("="): each for each in by_name})
        signature.bind(**{each: each for each in by_place + by_name if not each.endswith("=")})
    except TypeError as error:
        return str(error)
    moved = [old for new, old in bound.arguments.items() if isinstance(old, str) and old.rstrip("=") != new]
    return f"has moved or renamed {moved}" if moved else None


def test_names_and_arguments_remain():
    assert not {line: problem for line in OFFERED["names"] if (problem := problem_with(line))}


@pytest.mark.parametrize("line", ["trainboost:gone", "trainboost:read_yaml(file)", "trainboost:read_yaml(path=)"])
def test_a_break_would_be_seen(line):
    assert problem_with(line)


@pytest.mark.parametrize("name", OFFERED["flags"])
def test_flags_remain(name, monkeypatch):
    def give_flags(parser, *args):
        raise argparse.ArgumentTypeError(parser._option_string_actions)

    monkeypatch.setattr(Parser, "parse_known_args", give_flags)
    others = {entry.name: entry for entry in entry_points(group="trainboost.commands")}
    with pytest.raises(argparse.ArgumentTypeError) as found:
        (others[name].load() if name in others else import_module(f"trainboost_cli.commands.{name}").run)([])
    assert set(OFFERED["flags"][name]) <= set(found.value.args[0])


def test_yaml_keys_remain():
    known = {path: set() for path in OFFERED["keys"]}
    for found in installed_plugins():
        for path in known.keys() & found.configuration_paths:
            known[path] |= set(getattr(found.plugin.options_class, "model_fields", ()))
    assert not {path: lost for path, keys in OFFERED["keys"].items() if (lost := set(keys) - known[path])}


def unpack(release):
    shutil.copytree(RELEASE.with_name(release) / "stored", Path.cwd(), dirs_exist_ok=True)
    for path in Path().rglob("*.json"):
        path.write_text(path.read_text().replace("@HERE@", str(Path.cwd())))


@pytest.fixture
def stored(command):
    unpack("0.1")


@pytest.mark.parametrize("name", [*SECOND_JOBS, "tokens"])
def test_a_model_of_the_second_release_gives_the_logits_that_it_gave(command, name):
    unpack("0.2")
    logits = SavedModel(name).load(dtype="float32")[0](torch.arange(3, 9)[None]).logits
    torch.testing.assert_close(logits, load_file("logits.safetensors")[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SECOND_JOBS)
@pytest.mark.slow_where(name="dpo")
@pytest.mark.slow_where(name="classify")
def test_a_run_of_the_second_release_resumes_with_the_defaults_that_it_began_with(command, name):
    """It cut rows at 1,024 tokens, left blank ones out unasked, and gave rendered text a second start token."""
    unpack("0.2")
    job = f"{SECOND_JOBS[name]} {SECOND_FLAGS} --output resumed --resume_from_checkpoint"
    assert "--seed was 42" in command(f"{job} {name}/checkpoint-2 --seed 1", status=2)  # so its job record is read
    command(f"{job} {name}/checkpoint-2")
    shutil.rmtree("resumed/checkpoint-4")
    command(job)  # from a checkpoint of today's, which must remember them too
    ours, theirs = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("resumed", name))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("name", ["run", "nf4", "ranks", "gptq", "shards"])
def test_a_stored_model_gives_the_logits_that_it_gave(name):
    saved = SavedModel(name)
    logits = saved.load(dtype="float32")[0](torch.arange(3, 9)[None]).logits
    torch.testing.assert_close(logits, load_file("logits.safetensors")[name], rtol=1e-4, atol=1e-4)
    assert (saved.record is not None) == (name == "nf4")


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("run", ""),
        ("run", "--per_device_train_batch_size 1 --gradient_accumulation_steps 2"),
        ("ranks", "--nproc 1 --accel fsdp.yaml --gradient_accumulation_steps 2"),
    ],
    ids=["one process", "unmerged", "two ranks"],
)
def test_a_stored_checkpoint_resumes_to_the_weights_of_its_run(command, name, flags):
    resume = f"{JOB} {flags} --resume_from_checkpoint {name}/checkpoint-2 --output resumed"
    assert "the model" in command(f"{resume} --load_in_4bit", status=2)  # so its job record is read
    printed = command(resume)
    assert ("the run began without merging" in printed) == flags.startswith("--per_device")
    ours, theirs = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("resumed", name))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("stored")
def test_unfinished_layer_shards_are_carried_on(command):
    _, modified = json.loads(Path("shards/trainboost_shards.json").read_text())["source"]["model.safetensors"]
    os.utime("base/model.safetensors", ns=(modified, modified))
    lost = Path("shards/outside_layers.safetensors")
    expected = lost.read_bytes()
    lost.unlink()
    assert "kept 1 from before" in command("shard --model base --output shards")
    assert lost.read_bytes() == expected
