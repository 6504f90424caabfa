"""`trainboost sweep`, through the command."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from trl import SFTTrainer

from trainboost_cli.job import loading
from trainboost_cli.sweep import sharing

RATES = "learning_rate=1e-5,1e-4,1e-3,1e-2"
LORA = "--use_peft", "--lora_dropout", 0.2


@pytest.fixture
def sweep(cli, job):
    """Nine steps over three epochs, so one pause is at an epoch's end. Returns sweep.json, or else the error."""

    def run(*flags, status=0, base=job):
        found, run.printed, error = cli("sweep", *base, "--eval_fraction", 0.25, "--output", "out", *flags)
        assert found == status, error
        return error if status else json.loads(Path("out/sweep.json").read_text())

    return run


@pytest.fixture
def steps(monkeypatch):
    """The learning rate of each step's trial."""
    stock, seen = SFTTrainer.training_step, []

    def training_step(trainer, *args, **kwargs):
        seen.append(trainer.args.learning_rate)
        return stock(trainer, *args, **kwargs)

    monkeypatch.setattr(SFTTrainer, "training_step", training_step)
    return seen


@pytest.fixture
def pairs(model, data, tmp_path):
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    rejected = [{"role": "assistant", "content": "no"}]
    rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": rejected} for row in rows]
    (path := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["--model", model, "--data", path, "--per_device_train_batch_size", 3]


def weights(folder):
    (path,) = Path(folder).glob("*model.safetensors")
    return load_file(path)


def assert_equals_the_job_alone(cli, folder, trial, command="train"):
    status, _, error = cli(command, "--config", f"{folder}/config.yaml", "--output", alone := f"alone{trial['number']}")
    assert status == 0, error
    torch.testing.assert_close(weights(folder), weights(alone), rtol=0, atol=0)
    if "loss" in trial["scores"]:
        logs = json.loads(Path(alone, "trainer_state.json").read_text())["log_history"]
        assert trial["scores"]["loss"] == logs[-1]["eval_loss"]


def best_of(record):
    return record["trials"][record["best_trial"] - 1]


def test_losers_stop_and_the_paused_winner_equals_the_job_alone(sweep, cli, steps, monkeypatch):
    calls = []
    for name in ("open_model", "read_data", "summarize"):
        stock = getattr(sharing, name)
        monkeypatch.setattr(sharing, name, lambda *args, name=name, stock=stock: calls.append(name) or stock(*args))
    record = sweep(*LORA, "--vary", RATES, "--max_steps", 12)
    assert record["best"] == {"learning_rate": 0.01}
    assert [steps.count(rate) for rate in (1e-5, 1e-4, 1e-2)] == [3, 4, 12]
    assert sorted(calls) == ["open_model", "read_data", "summarize"]
    assert not [*Path("out").rglob("checkpoint-*")]
    assert "stopped at 25%" in sweep.printed
    assert "<svg" in (page := Path("out/sweep.html").read_text())
    assert "<script" not in page
    assert_equals_the_job_alone(cli, "out/best", best_of(record))

    steps.clear()
    assert sweep(*LORA, "--vary", RATES, "--max_steps", 12) == record
    assert not steps
    assert "max_steps was 12, and now it is 5" in sweep(*LORA, "--vary", RATES, "--max_steps", 5, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("sft", ()),
        ("sft", (*LORA, "--load_in_4bit")),
        ("sft", (*LORA, "--dtype", "bfloat16", "--add_tokens", "<new>")),
        ("sft", (*LORA, "--accel", "none", "--gradient_accumulation_steps", 2, "--num_train_epochs", 7)),
        ("sft", (*LORA, "--early_stopping_patience", 2)),
        ("sft", (*LORA, "--memory_budget", "4GiB")),
        ("sft", (*LORA, "--accel", "gptq.yaml")),
        ("dpo", ()),
        ("dpo", LORA),
        ("kto", LORA),
        ("reward", LORA),
    ],
)
def test_a_later_trial_equals_the_job_alone(sweep, cli, job, pairs, method, flags):
    base = job if method == "sft" else pairs
    Path("gptq.yaml").write_text(
        "plugins: {peft: {quantization: {auto_gptq: {from_quantized: false, group_size: -1}}}}"
    )
    record = sweep("--method", method, *flags, "--vary", "learning_rate=1e-5,3e-5,1e-3", base=base)
    assert [each["error"] for each in record["trials"]] == [None] * 3
    assert record["best_trial"] > 1
    assert best_of(record)["looks"]
    assert_equals_the_job_alone(cli, "out/best", best_of(record), method)
    assert flags or len([*Path("out").rglob("*.safetensors")]) == 1


@pytest.mark.slow
def test_an_online_method_ranks_by_a_reward(sweep, cli, model, data):
    Path("rewards.py").write_text(
        "def odd(completion_ids, **rest):\n    return [sum(each) % 7 / 7 for each in completion_ids]\n"
    )
    base = ["--method", "grpo", "--model", model, "--data", data, *LORA, "--reward_funcs", "rewards.py:odd"]
    base += ["--num_generations", 2, "--per_device_train_batch_size", 4, "--max_completion_length", 4, "--max_steps", 6]
    assert "own completions" in sweep("--vary", "learning_rate=1e-3,1e-2", base=base, status=2)
    record = sweep("--vary", "learning_rate=1e-3,1e-2", "temperature=0.7,1", "--metric", "rewards.py:odd", base=base)
    scores = [each["scores"]["rewards.py:odd"] for each in record["trials"] if each["scores"]]
    assert best_of(record)["scores"] == {"rewards.py:odd": max(scores)}
    assert_equals_the_job_alone(cli, "out/best", best_of(record), "grpo")


@pytest.mark.slow
def test_seeds_lists_and_booleans_from_a_config_file(sweep, cli):
    vary = ["seed=1,2", "lora_target_modules=[q_proj,v_proj],all-linear", "use_rslora=true,false"]
    Path("job.yaml").write_text(yaml.safe_dump({"use_peft": True, "max_steps": 2, "vary": vary, "push_to_hub": True}))
    record = sweep("--config", "job.yaml", "--no-prune", "--seed", 5)
    assert len({each["scores"]["loss"] for each in record["trials"]}) == 8
    assert record["trials"][0]["settings"] == {
        "seed": 1,
        "lora_target_modules": ["q_proj", "v_proj"],
        "use_rslora": True,
    }
    configs = [yaml.safe_load(path.read_text()) for path in Path("out").rglob("config.yaml")]
    assert len({each["split_seed"] for each in configs}) == 1
    assert not any(each.get("push_to_hub") for each in configs)
    last = next(each for each in reversed(record["trials"]) if each is not best_of(record))
    assert_equals_the_job_alone(cli, f"out/trials/{last['number']}", last)


@pytest.mark.slow
def test_a_mixture_is_looked_at_on_some_rows(sweep, cli, model):
    for name in "ab":
        rows = [{"prompt": f"{name} {n}?", "completion": f" {n % 3}"} for n in range(100)]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    base = ["--model", model, "--data", "a.jsonl", "b.jsonl", *LORA, "--max_steps", 12]
    record = sweep("--vary", "learning_rate=1e-4,1e-2", "--metric", "loss", "exact", base=base)
    assert best_of(record)["last_look"]["loss"] != best_of(record)["scores"]["loss"]
    assert_equals_the_job_alone(cli, "out/best", best_of(record))


@pytest.mark.slow
def test_ranges_and_limits(sweep):
    flags = "--use_peft", "--max_steps", 4, "--vary", "learning_rate=1e-4..1e-2:log", "lora_r=2..6"
    first = sweep(*flags, "--time_limit", "0s")
    assert [each["state"] for each in first["trials"]].count("finished") == 1
    assert "time was up" in sweep.printed
    assert len(first["trials"]) == 8  # a round of samples, and not only the ranges' ends
    trials = sweep(*flags, "--trials", 10)["trials"]
    assert len({str(each["settings"]) for each in trials}) == len(trials) == 10
    assert "waiting" not in {each["state"] for each in trials}
    assert all(1e-4 <= each["settings"]["learning_rate"] <= 1e-2 for each in trials)
    assert {each["settings"]["lora_r"] for each in trials} <= {2, 3, 4, 5, 6}
    assert [each.name for each in Path("out/trials").iterdir()].count(
        str(sweep(*flags, "--trials", 10)["best_trial"])
    ) == 0


def test_it_survives_divergence_a_lack_of_memory_and_an_interrupt(sweep, steps, during_step):
    def out_of_memory(trainer):
        raise MemoryError

    during_step(1, out_of_memory)
    during_step(4, lambda trainer: os.kill(os.getpid(), signal.SIGINT))  # in a trial's last step
    flags = "--max_steps", 4, "--optim", "sgd", "--no-prune", "--vary", "learning_rate=1e-4,1e38,1e-3,1e-2"
    assert "Run the same command" in sweep(*flags, status=130)
    assert 1e-2 not in steps
    steps.clear()
    record = sweep(*flags)
    assert steps == [1e-2] * 4
    assert [each["state"] for each in record["trials"]] == ["failed", "failed", "finished", "finished"]
    assert "memory" in record["trials"][0]["error"]
    assert record["best"] == {"learning_rate": 1e-2}
    assert [*Path("out").rglob("*.safetensors")] == [Path("out/best/model.safetensors")]
    assert yaml.safe_load(Path("out/best/config.yaml").read_text())["learning_rate"] == 1e-2


@pytest.mark.slow
def test_an_interrupted_trial_still_equals_the_job_alone(sweep, cli, steps, during_step):
    during_step(6, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    flags = *LORA, "--vary", "learning_rate=1e-5,1e-2", "--max_steps", 12
    sweep(*flags, status=143)
    record = sweep(*flags)
    assert steps.count(1e-2) == 12
    assert_equals_the_job_alone(cli, "out/best", best_of(record))


@pytest.mark.slow
def test_a_full_disk_fails_no_trial(sweep, steps, during_step, monkeypatch):
    flags = *LORA, "--vary", "learning_rate=1e-2,1e-5", "--max_steps", 6
    full = shutil.disk_usage(".")._replace(free=0)
    with monkeypatch.context() as patch:
        during_step(4, lambda trainer: patch.setattr(shutil, "disk_usage", lambda path: full))
        error = sweep(*flags, status=2)
    assert "Free some" in error
    assert "Run the same command" in error
    record = sweep(*flags)
    assert [each["state"] for each in record["trials"]] == ["finished", "stopped"]
    assert steps.count(1e-2) == 6


@pytest.mark.slow
def test_other_values_may_follow_a_sweep_in_which_all_failed(sweep):
    flags = "--max_steps", 2, "--optim", "sgd", "--vary"
    assert "Every trial failed" in sweep(*flags, "learning_rate=1e37,1e38", status=2)
    assert sweep(*flags, "learning_rate=1e-4,0.0001")["best"] == {"learning_rate": 1e-4}
    assert not [*Path("out/trials").iterdir()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Nothing is varied"),
        ("--vary --learning_rate=1,2", "without its dashes"),
        ("--vary learning_rate=[1e-4,1e-3]", "drop them"),
        pytest.param(f"--vary seed={'x' * 300}", "invalid int", id="too long for a file's name"),
        ("--vary lr=1,2", "Use --learning_rate"),
        ("--vary learning_rate=1e-4,fast", "fast"),
        ("--vary learning_rate=1e-4,0", "With learning_rate=0.0"),
        ("--vary learning_rate=1e-3..1e-4", "lower end first"),
        ("--vary learning_rate=1e-4:1e-3", "LOW..HIGH"),
        ("--vary adam_beta1=0.9,9", "With adam_beta1=9.0"),
        ("--vary optim=sgd,grokadamw", "With optim=grokadamw"),
        ("--vary lora_r=4,8", "without --use_peft"),
        ("--use_peft --vary lora_r=4,0", "With lora_r=0"),
        ("--use_peft --vary lora_target_modules=q_proj,nothing", "nothing"),
        ("--vary seed=1,2 seed=3", "varied twice"),
        ("--vary eval_fraction=0.1,0.2", "the same for every trial"),
        ("--vary max_length=64,128", "max_length may change what that loss measures"),
        ("--vary label_smoothing_factor=0,0.1 --metric loss", "Add --metric"),
        ("--method dpo --vary beta=0.1,0.5", "beta may change"),
        ("--vary seed=1,2 --metric exacct", "exact"),
        ("--vary seed=1,2 --time_limit soon", "90m"),
        ("--vary seed=1,2 --trials 0", "at least 1"),
    ],
)
def test_mistakes_are_named_before_weights_load(sweep, monkeypatch, flags, message):
    monkeypatch.delattr(loading, "create_model_from_path")
    assert message in sweep(*flags.split(), status=2)
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["sweep.json", "best/notes.txt"])
def test_a_users_folder_is_refused(sweep, name):
    (path := Path("out", name)).parent.mkdir(parents=True)
    path.write_text("{}")
    assert "new or empty folder" in sweep("--vary", RATES, "--overwrite", status=2)
    assert [each for each in Path("out").rglob("*") if each.is_file()] == [path]
