"""A run replaces no input, user's file or live run, and finds early what it couldn't save."""

import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import GenerationConfig

from trainboost_cli.run.ownership import claim


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_no_flag_lets_a_run_replace_what_it_reads(train, model, data):
    shutil.copytree(model, "base")
    train("run", "--max_steps", 1)
    shutil.copy(data, "run/checkpoint-1/rows.jsonl")
    before = contents(".")
    for output, *flags in (
        ("base", "--model", "base", "--use_peft", "false"),
        ("run", "--model", "run"),
        ("run", "--model", "run/checkpoint-1"),
        ("run", "--data", "run/checkpoint-1/rows.jsonl"),
        ("run", "--chat_template_path", "run/chat_template.jinja"),
    ):
        assert f"which {flags[0]} names" in train(output, *flags, "--overwrite")[2]
    assert contents(".") == before


@pytest.mark.parametrize("name", ["steps.csv", "report.html", "tokenizer.json"])
def test_a_users_file_is_never_replaced(train, name):
    Path("run").mkdir()
    Path("run", name).write_text("mine")
    assert f"would replace: {name}" in train("run", "--overwrite")[2]
    assert contents("run") == {Path("run", name): b"mine"}


def test_other_files_and_the_model_card_survive_but_an_earlier_runs_leftovers_go(train):
    Path("run").mkdir()
    for name in ("README.md", "notes.txt"):
        Path("run", name).write_text("mine")
    assert train("run", "--max_steps", 1)[0] == 0
    Path("run/trainboost_base.json").write_text("{}")
    assert train("run", "--max_steps", 1, "--overwrite")[0] == 0
    assert Path("run/README.md").read_text() == Path("run/notes.txt").read_text() == "mine"
    assert not [*Path("run").glob(".*"), *Path("run").glob("trainboost_base.json")]


def test_a_second_run_on_a_live_folder_is_refused(train, during_step):
    def claim_again(trainer):
        with claim(Path("run")):
            pass

    during_step(1, claim_again)
    assert "Another command is writing to" in train("run", "--max_steps", 1)[2]
    assert train("run", "--max_steps", 1)[0] == 0


def test_a_generation_config_that_transformers_refuses_costs_no_run(cli, job, model):
    shutil.copytree(model, "base")
    Path("base/generation_config.json").write_text(json.dumps({"temperature": 0.7, "repetition_penalty": 1.1}))
    for output, flags in (("whole", []), ("adapter", ["--use_peft"])):
        status, out, _ = cli("train", *job, "--model", "base", "--max_steps", 1, "--output", output, *flags)
        assert (status, "without temperature 0.7" in out) == (0, True)
        assert GenerationConfig.from_pretrained(output).repetition_penalty == 1.1


def test_a_disk_that_is_too_small_stops_the_run_before_step_1(train, monkeypatch, during_step):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    during_step(1, pytest.fail)
    assert "The result and a checkpoint will take" in train("run")[2]
    assert not Path("run").exists()


def test_a_damaged_or_incomplete_base_is_named_by_every_command(cli, job, train, model):
    from safetensors.torch import load_file, save_file

    shutil.copytree(model, "base")
    train("run", "--model", "base", "--max_steps", 1)
    commands = [["train", *job, "--model", "base"], ["generate", "--model", "run", "--prompt", "a"]]
    commands += [["merge", "--model", "run", "--output", "merged"]]
    tensors, path = load_file(model / "model.safetensors"), Path("base/model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, path)
    assert all("lacks 1 weights, such as model.norm.weight" in cli(*each)[2] for each in commands)
    path.write_bytes(path.read_bytes()[:-100])
    assert all(f"{path} is truncated" in cli(*each)[2] for each in commands)


def test_a_merge_that_is_stopped_or_killed_leaves_no_hidden_copy(cli, train, monkeypatch):
    train("run", "--max_steps", 1)
    merge = ["merge", "--model", "run", "--output", "merged"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda file: signal.raise_signal(signal.SIGTERM))
        assert (cli(*merge)[0], list(Path().iterdir())) == (143, [Path("run")])
    Path(".merged.a1b2c3d4.partial/merged").mkdir(parents=True)  # as a kill leaves it
    assert cli(*merge)[0] == 0
    assert not list(Path().glob(".*"))


def test_a_folder_that_only_has_a_checkpoints_name_is_not_removed(train):
    Path("run/checkpoint-1").mkdir(parents=True)
    Path("run/checkpoint-1/notes.txt").write_text("mine")
    assert "is no checkpoint" in train("run", "--overwrite")[2]
