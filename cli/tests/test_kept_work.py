"""An error or a kill loses minutes at most, and a run that learns nothing fails."""

import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from trainboost_cli.main import main
from trainboost_cli.run import checkpoints, learning
from trainboost_devtools.ranks import on_ranks

RESUME = "--resume_from_checkpoint"
VARIED = "[sum(ids) % 7 for ids in completion_ids]"


def assert_same_weights(*folders):
    weights = (load_file(next(Path(each).glob("*model.safetensors"))) for each in folders)
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def saved(folder="run"):
    return sorted(path.name for path in Path(folder).glob("checkpoint-*"))


def evaluations(folder):
    logs = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    return {each["step"]: each["eval_loss"] for each in logs if "eval_loss" in each}


def fail(*unused):
    raise ZeroDivisionError("planted")


@pytest.fixture
def grpo(cli, job):
    """Writes the reward function's body, and gives the command."""

    def write(body, output="run", keyword="def"):
        Path("r.py").write_text(f"import os\n\n{keyword} f(completion_ids, trainer_state, **more):\n    {body}\n")
        flags = "--use_peft --learning_rate 0.01 --max_steps 4 --num_generations 3 --max_completion_length 4"
        return ["grpo", *map(str, job), *flags.split(), "--reward_funcs", "r.py:f", "--output", output]

    return write


@pytest.fixture
def always_due(monkeypatch):
    monkeypatch.setattr(checkpoints, "_ROLLING_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_SECONDS_PER_SAVED_SECOND", 0)


@pytest.mark.parametrize("step", [3, 5], ids=["within an epoch", "at the start of one"])
@pytest.mark.one_each
def test_an_error_saves_the_last_whole_step_with_its_random_state(train, trained, during_step, step):
    flags = ["--eval_fraction", 0.1, "--eval_strategy", "steps", "--eval_steps", 2]
    trained("unbroken", *flags)
    during_step(step, lambda trainer: trainer.model.register_forward_hook(fail))  # after dropout has drawn
    status, _, error = train("run", *flags)
    assert (status, saved(), f"checkpoint-{step - 1} is whole" in error) == (2, [f"checkpoint-{step - 1}"], True)
    assert train("run", *flags, RESUME)[0] == 0
    assert_same_weights("run", "unbroken")


def test_an_error_within_the_update_saves_nothing(train, during_step):
    during_step(3, lambda trainer: trainer.optimizer.optimizer.register_step_post_hook(fail))
    status, _, error = train("run")
    assert (status, saved(), "No checkpoint is saved" in error) == (2, [], True)


@pytest.mark.parametrize("keyword", ["def", "async def"])
@pytest.mark.one_each
def test_a_reward_that_fails_is_named_and_may_then_change(cli, grpo, keyword):
    more = ["--num_iterations", 2, "--max_steps", 5]
    cli(*grpo(f"return {VARIED}", "unbroken"), *more)
    status, _, error = cli(*grpo(f"1 / (2 - trainer_state.global_step); return {VARIED}", keyword=keyword), *more)
    assert (status, saved()) == (2, ["checkpoint-2"])
    assert "In step 3, the reward function f failed: ZeroDivisionError" in error
    assert "r.py, line 4" in error
    assert cli(*grpo(f"return {VARIED}"), *more, RESUME)[0] == 0
    assert_same_weights("run", "unbroken")


@pytest.mark.slow
def test_a_reward_that_fails_on_one_rank_saves_on_all(cli, grpo, monkeypatch):
    monkeypatch.setattr(Trainer, "end", lambda trainer: None)  # the ranks meet once more

    def run(argv):
        return on_ranks(2, lambda: main(argv))

    run(grpo(f"return {VARIED}", "unbroken"))
    assert run(grpo(f"1 / (3 - trainer_state.global_step - int(os.environ['RANK'])); return {VARIED}")) == [2, 2]
    assert saved() == ["checkpoint-2"]
    assert run([*grpo(f"return {VARIED}"), RESUME]) == [0, 0]
    assert_same_weights("run", "unbroken")


def test_a_resume_notices_a_change_in_what_a_reward_imports(cli, grpo):
    argv = grpo(f"import neighbour; return [each * neighbour.SCALE for each in {VARIED}]")
    Path("neighbour.py").write_text("SCALE = 1\n")
    cli(*argv, "--max_steps", 1)
    Path("neighbour.py").write_text("SCALE = -1\n")
    assert "the fingerprint of the rewards' files was" in cli(*argv, RESUME)[2]
    Path("neighbour.py").write_text("SCALE = 1  # as it was\n")
    assert cli(*argv, RESUME, "--max_steps", 2)[0] == 0


def test_a_checkpoint_has_its_records_before_it_has_its_name(cli, grpo, monkeypatch):
    stock, named = os.replace, {}

    def replace(source, target):
        named[Path(target).name] = {each.name for each in Path(source).glob("*")}
        stock(source, target)

    monkeypatch.setattr(os, "replace", replace)
    cli(*grpo(f"return {VARIED}"), "--num_iterations", 2, "--max_steps", 1)
    assert {"trainboost_job.json", "trainboost_trained.json", "rollouts_0_of_1.pt"} <= named["checkpoint-1"]
    assert named["checkpoint-1"] == {each.name for each in Path("run/checkpoint-1").iterdir()}


@pytest.mark.parametrize("schedule", [["steps", "--eval_steps", 2], ["epoch"]], ids=["steps", "epoch"])
@pytest.mark.one_each
def test_a_resume_makes_up_an_evaluation_that_a_signal_cancelled(train, trained, during_step, schedule):
    flags = ["--eval_fraction", 0.1, "--eval_strategy", *schedule]
    trained("unbroken", *flags)
    during_step(4, lambda trainer: signal.raise_signal(signal.SIGTERM))
    assert (train("run", *flags)[0], 4 in evaluations("run/checkpoint-4")) == (143, False)
    train("run", *flags, RESUME)
    assert_same_weights("run", "unbroken")
    assert evaluations("run")[4] == evaluations("unbroken")[4]


def test_a_resume_restores_a_synced_reference(cli, model):
    pairs = [{"prompt": f"{n} + {n} =", "chosen": f" {2 * n}", "rejected": f" {n}"} for n in range(1, 9)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    flags = "--data pairs.jsonl --sync_ref_model true --ref_model_sync_steps 2 --max_steps 4 --save_steps 3"
    argv = ["dpo", "--model", model, *flags.split(), "--learning_rate", 0.01, "--output"]
    cli(*argv, "unbroken")
    shutil.copytree("unbroken/checkpoint-3", "run/checkpoint-3")
    assert cli(*argv, "run", RESUME)[0] == 0
    assert_same_weights("run", "unbroken")
    Path("run/checkpoint-4/reference.safetensors").unlink()
    assert "lacks reference.safetensors" in cli(*argv, "run", RESUME)[2]


@pytest.mark.usefixtures("always_due")
def test_one_rolling_checkpoint_is_kept_unless_saving_flags_are_given(train, during_step):
    seen = []
    during_step(4, lambda trainer: (seen.append(saved()), shutil.copytree("run", "killed")))
    assert (train("run")[0], seen, saved()) == (0, [["checkpoint-3"]], ["checkpoint-7"])
    assert (train("killed", RESUME)[0], saved("killed")) == (0, ["checkpoint-7"])
    assert_same_weights("killed", "run")
    during_step(2, lambda trainer: seen.append(saved("flagged")))
    train("flagged", "--save_steps", 100, "--max_steps", 2)
    assert seen[1] == []


def test_rolling_checkpoints_take_a_small_share_of_the_time(train, during_step, monkeypatch):
    """On a clock by which a step takes 11 minutes and a save one."""
    now, saves, save, step = [0], [], Trainer._save_rng_state, Trainer.training_step
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: sum(now)))
    monkeypatch.setattr(Trainer, "training_step", lambda *args: now.append(660) or step(*args))
    monkeypatch.setattr(
        Trainer, "_save_rng_state", lambda it, to: (now.append(60), saves.append(it.state.global_step), save(it, to))
    )
    train("run")
    assert saves == [1, 4, 7]


@pytest.mark.usefixtures("always_due")
@pytest.mark.parametrize("fault", ["foreseen", "not foreseen"])
def test_no_room_for_a_rolling_checkpoint_stops_no_run(train, during_step, monkeypatch, fault):
    with monkeypatch.context() as full:
        if fault == "foreseen":
            during_step(1, lambda trainer: full.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=9)))
        else:
            full.setattr(Trainer, "_save_rng_state", fail)
        during_step(2, lambda trainer: full.undo())
        status, out, _ = train("run", "--max_steps", 2)
    assert (status, "goes on without a new rolling checkpoint" in out, saved()) == (0, True, ["checkpoint-2"])


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--learning_rate", 0], "no weight could change"),
        (["--max_steps", 0], "leaves no step"),
        (["--max_steps", 1, "--warmup_steps", 5], "Lower --warmup_steps"),
        (["--max_steps", 1, "--learning_rate", 1e-30, "--use_peft", "false"], "round away"),
    ],
)
def test_a_run_that_changes_no_weight_fails(train, flags, reason):
    status, _, error = train("run", *flags)
    assert (status, reason in error, [*Path().glob("run/**/*.safetensors")]) == (2, True, [])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (
            "0.5",
            "nothing in 3 steps, so it isn't saved. A prompt's completions always got the same reward (last: f 0.5)",
        ),
        ("None", "nothing in 2 steps, so it isn't saved. Every reward from f was None or NaN"),
        ("1e999 if trainer_state.global_step else 1", "In step 2, the reward function f returns [inf, inf, inf]"),
    ],
)
@pytest.mark.one_each
def test_rewards_that_teach_nothing_stop_the_run_early(cli, grpo, monkeypatch, reward, message):
    monkeypatch.setattr(learning, "_STEPS_TO_WARN", 2)
    monkeypatch.setattr(learning, "_STEPS_TO_STOP", 3)
    status, _, error = cli(*grpo(f"return [{reward}] * len(completion_ids)"), "--weight_decay", 0.1, "--beta", 0.1)
    assert (status, saved()) == (2, [])
    assert message in error


def test_the_line_for_a_step_has_that_steps_loss(train):
    out = train("run", "--max_steps", 3, "--logging_steps", 1, "--disable_tqdm", "true")[1]
    for each in json.loads(Path("run/trainer_state.json").read_text())["log_history"][:3]:
        assert f"step {each['step']} of 3: loss {each['loss']:.3f}," in out
