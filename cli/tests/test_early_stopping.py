"""Early stopping, `--metric`, and where a run's held-out figures go."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
import torch
from safetensors.torch import load_file

from trainboost_kit.testing.models import tiny_model, tiny_tokenizer

slow = pytest.mark.slow
JOB = [
    *("--data", "rows.jsonl", "--eval_data", "held.jsonl", "--per_device_train_batch_size", 2),
    *("--learning_rate", 0.01, "--lr_scheduler_type", "constant"),
]
PATIENT = ["--max_steps", 40, "--early_stopping_patience", 3, "--eval_steps", 1]


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def run(cli, model):
    """The held-out rows begin as the training rows do, and go on otherwise. So their loss falls, and then rises."""
    write("rows.jsonl", [{"text": "abc abc xyz"}] * 8)
    write("held.jsonl", [{"text": "abc abc 123"}, {"text": "abc 45"}])

    def train(output, *flags, model=model, status=0):
        found, out, err = cli("train", "--model", model, *JOB, "--output", output, *flags)
        assert found == status, err
        return out + err

    return train


def state_of(folder):
    return json.loads(Path(folder, "trainer_state.json").read_text())


def weights_of(folder):
    (path,) = Path(folder).glob("*model.safetensors")
    return load_file(path)


def checkpoints_in(folder):
    return sorted(int(each.name.partition("-")[2]) for each in Path(folder).glob("checkpoint-*"))


def best_step(folder):
    """By the losses in steps.csv, which also checks that the run stopped three steps later."""
    table = pandas.read_csv(f"{folder}/steps.csv", index_col="step")
    best = table.eval_loss.idxmin()
    assert 1 < best == table.index[-1] - 3 < 30
    return best


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", ["--use_peft"]),
        pytest.param("llama", [], marks=slow),
        pytest.param("mixtral", [], marks=slow),  # whose checkpoint names its tensors otherwise than the model does
        pytest.param("mixtral", ["--use_peft", "--lora_target_modules", "all-linear"], marks=slow),
        pytest.param("llama", ["--use_peft", "--load_in_4bit"], marks=slow),
        pytest.param("llama", ["--use_peft", "--accel", "none"], marks=slow),
    ],
    ids=str,
)
def test_the_result_is_what_a_run_of_the_best_number_of_steps_gives(run, family, flags):
    for part in (tiny_model(family), tiny_tokenizer()):
        part.save_pretrained("base")
    flags = [*flags, *["--lora_dropout", 0] * bool(flags)]
    printed = run("run", *flags, *PATIENT, model="base")
    best = best_step("run")
    run("short", *flags, "--max_steps", best, model="base")
    torch.testing.assert_close(weights_of("run"), weights_of("short"), rtol=0, atol=0)
    assert checkpoints_in("run") == [best, best + 3]
    assert f"Kept checkpoint-{best}:" in printed
    assert f"Kept checkpoint-{best}:" in Path("run/report.html").read_text()
    ours, plain = ([each for each in state_of(name)["log_history"] if "eval_loss" in each] for name in ("run", "short"))
    assert [each["step"] for each in plain] == [0, best] == [ours[0]["step"], ours[-1]["step"]]
    assert [each["eval_loss"] for each in plain] == pytest.approx([ours[0]["eval_loss"], ours[-1]["eval_loss"]])


@slow
@pytest.mark.parametrize("steps_after_best", [0, 2, 3])
def test_a_resumed_run_keeps_its_count_and_its_best_even_after_a_move(run, during_step, steps_after_best):
    run("unbroken", "--use_peft", *PATIENT)
    best = best_step("unbroken")
    during_step(best + steps_after_best, lambda trainer: signal.raise_signal(signal.SIGINT))
    run("first", "--use_peft", *PATIENT, status=130)
    shutil.move("first", "run")
    for _ in range(2):  # the second time, it has finished
        assert f"Kept checkpoint-{best}:" in run("run", "--use_peft", *PATIENT, "--resume_from_checkpoint")
        assert best_step("run") == best
        torch.testing.assert_close(weights_of("run"), weights_of("unbroken"), rtol=0, atol=0)
        ours, theirs = (pandas.read_csv(f"{each}/steps.csv").eval_loss for each in ("run", "unbroken"))
        assert ours.equals(theirs)


@slow
@pytest.mark.parametrize("reason", ["is gone", "was chosen by another figure"])
def test_a_resume_chooses_anew_if_the_best_is_lost_or_the_figure_changes(run, reason):
    run("run", "--use_peft", *PATIENT)
    best, flags = best_step("run"), [] if reason == "is gone" else ["--metric_for_best_model", "mean_token_accuracy"]
    if not flags:
        shutil.rmtree(f"run/checkpoint-{best}")
    assert reason in run("run", "--use_peft", *PATIENT, *flags, "--resume_from_checkpoint")
    assert state_of("run")["best_global_step"] > best + 3
    torch.testing.assert_close(weights_of("run"), weights_of(state_of("run")["best_model_checkpoint"]), rtol=0, atol=0)


@slow
def test_a_resume_never_compares_with_a_best_from_other_held_out_rows(run):
    run("run", "--use_peft", *PATIENT)
    best, resume = best_step("run"), ["run", "--use_peft", *PATIENT, "--resume_from_checkpoint"]
    write("held.jsonl", [{"text": "98765"}])  # on which no step comes near the earlier best
    assert "held-out rows was" in run(*resume, status=2)
    assert "on other held-out rows" in run(*resume, "--overwrite")
    assert state_of("run")["best_global_step"] > best + 3


@slow
def test_a_finished_run_keeps_its_best_when_no_step_is_left(run):
    flags = ["run", "--use_peft", "--max_steps", 20, "--early_stopping_patience", 20, "--eval_steps", 1]
    run(*flags)
    before = weights_of("run")
    assert state_of("run")["best_global_step"] < 20
    run(*flags, "--metric_for_best_model", "mean_token_accuracy", "--resume_from_checkpoint")
    torch.testing.assert_close(weights_of("run"), before, rtol=0, atol=0)


@slow
def test_a_model_that_is_saved_under_other_names_resumes_with_all_of_its_weights(run):
    for part in (tiny_model("mixtral"), tiny_tokenizer()):
        part.save_pretrained("base")
    run("unbroken", "--max_steps", 3, model="base")
    run("run", "--max_steps", 2, model="base")
    run("run", "--max_steps", 3, "--resume_from_checkpoint", model="base")
    torch.testing.assert_close(weights_of("run"), weights_of("unbroken"), rtol=0, atol=0)


@slow
@pytest.mark.parametrize(
    "flags", [[], ["--save_strategy", "no"], ["--save_steps", 7], ["--load_best_model_at_end"]], ids=str
)
def test_the_best_checkpoint_outlives_the_others(run, monkeypatch, flags):
    monkeypatch.setattr("trainboost_cli.run.checkpoints.Checkpoints.is_rolling_due", lambda self: self._rolls)
    run("run", "--use_peft", *PATIENT, *flags)
    torch.testing.assert_close(weights_of("run"), weights_of(f"run/checkpoint-{best_step('run')}"), rtol=0, atol=0)
    assert ("--save_steps" in flags) == (len(checkpoints_in("run")) > 2)


@slow
@pytest.mark.parametrize(("length", "interval"), [(["--max_steps", 20], 2), (["--num_train_epochs", 100], 4)])
def test_patience_alone_evaluates_ten_times_or_in_each_epoch(run, length, interval):
    run("run", "--use_peft", "--early_stopping_patience", 1, *length)
    steps = pandas.read_csv("run/steps.csv").dropna(subset="eval_loss").step.tolist()
    assert steps == list(range(interval, steps[-1] + 1, interval))
    assert 1 < len(steps) < 20


@slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_ranks_stop_together_and_save_the_best(run, model, layout):
    Path("accel.yaml").write_text(json.dumps({"plugins": {"training": {"distributed": {layout: {}}}}}))
    flags = ["--model", model, *JOB, *PATIENT, "--output", "run", "--nproc", 2, "--accel", "accel.yaml"]
    done = subprocess.run([sys.executable, "-m", "trainboost_cli", "train", *map(str, flags)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    run("short", "--max_steps", best := best_step("run"))
    torch.testing.assert_close(weights_of("run"), weights_of("short"), rtol=0, atol=2e-3)
    assert f"Kept checkpoint-{best}:" in done.stdout.decode()


@slow
def test_an_online_method_keeps_its_highest_reward(cli, model):
    write("prompts.jsonl", [{"prompt": f"{n} + 1"} for n in range(8)])
    Path("rewards.py").write_text("def letters(completions, **_):\n    return [len(set(c)) for c in completions]\n")
    data = ["--data", "prompts.jsonl", "--eval_data", "prompts.jsonl", "--reward_funcs", "rewards.py:letters"]
    flags = ["--max_steps", 6, "--max_completion_length", 6, "--early_stopping_patience", 2, "--learning_rate", 0.01]
    status, _, err = cli("grpo", "--model", model, *data, *flags, "--output", "run")
    assert status == 0, err
    rewards = pandas.read_csv("run/steps.csv", index_col="step").eval_reward
    assert state_of("run")["best_global_step"] == rewards.idxmax() != rewards.idxmin()


@slow
@pytest.mark.parametrize(
    ("command", "flags"),
    [("dpo", []), ("kto", []), ("reward", []), ("classify", []), ("sft", ["--memory_budget", "1GiB"])],
    ids=str,
)
def test_each_method_returns_to_its_best_adapter(cli, model, command, flags):
    """One source of the held-out rows says the opposite of the training rows."""
    for name, (good, bad) in (("rows.jsonl", "ab"), ("held.jsonl", "ba")):
        rows = {
            "classify": [{"text": good, "label": "yes"}, {"text": bad, "label": "no"}],
            "sft": [{"text": f"{good * 3} {bad}"}] * 2,
        }
        write(name, rows.get(command, [{"prompt": "Say ", "chosen": good, "rejected": bad}] * 2) * 2)
    job = [*JOB[:4], "rows.jsonl", *JOB[4:], *PATIENT, "--metric_for_best_model", "held.jsonl_loss", "--use_peft"]
    status, _, err = cli(command, "--model", model, *job, *flags, "--output", "run")
    assert status == 0, err
    state = state_of("run")
    assert state["global_step"] == state["best_global_step"] + 3
    assert state["log_history"][-1]["eval_held.jsonl_loss"] == pytest.approx(state["best_metric"], rel=1e-5)
    torch.testing.assert_close(weights_of("run"), weights_of(state["best_model_checkpoint"]), rtol=0, atol=0)


def test_patience_needs_held_out_rows(train, monkeypatch):
    monkeypatch.setattr("trainboost_cli.run.session.build_trainer", None)
    status, _, err = train("run", "--early_stopping_patience", 2)
    assert status == 2
    assert "Add --eval_fraction" in err


@pytest.mark.parametrize("command", ["sft", pytest.param("dpo", marks=slow)])
def test_each_source_has_the_figures_that_it_has_alone(cli, model, command):
    for name, words in (("a.jsonl", ["one", "two", "three"]), ("b.jsonl", ["1"])):
        answers = ("completion",) if command == "sft" else ("chosen", "rejected")
        write(name, [{"prompt": "Say", **{key: f" {word}{key[0]}" for key in answers}} for word in words])
    write("both.jsonl", [json.loads(line) for name in "ab" for line in Path(f"{name}.jsonl").read_text().splitlines()])
    job = [command, "--model", model, "--data", "a.jsonl", "--max_steps", 1, "--per_device_eval_batch_size", 1]
    tables = []
    for output, names in (("b", ["b.jsonl"]), ("whole", ["both.jsonl"]), ("parts", ["a.jsonl", "b.jsonl"])):
        status, out, err = cli(*job, "--learning_rate", 0.01, "--eval_data", *names, "--output", output)
        assert status == 0, err
        tables.append(pandas.read_csv(f"{output}/steps.csv"))
    alone, whole, parts = tables
    for name in ("loss", "loss_before"):
        assert parts[f"eval_{name}"].item() == pytest.approx(whole[f"eval_{name}"].item(), rel=1e-4)
        assert parts[f"eval_b.jsonl_{name}"].item() == pytest.approx(alone[f"eval_{name}"].item(), rel=1e-4)
    assert f"b.jsonl: loss {state_of('parts')['log_history'][-1]['eval_b.jsonl_loss']:.3f}" in out
    assert "Held-out loss, by source" in Path("parts/report.html").read_text()


@pytest.fixture
def scored(train):
    write("held.jsonl", [{"question": f"{n} + {n}?", "answer": str(2 * n)} for n in range(8)])
    Path("rewards.py").write_text("def letters(completions, **_):\n    return [len(str(c)) for c in completions]\n")

    def run(output, *flags, status=0):
        found, out, err = train(output, "--eval_data", "held.jsonl", *flags)
        assert found == status, err
        return out + err

    return run


def test_a_metric_is_scored_as_evaluate_does_and_changes_nothing_that_is_learned(scored, trained, cli):
    printed = scored("run", "--metric", "loss")
    trained("plain")
    torch.testing.assert_close(weights_of("run"), weights_of("plain"), rtol=0, atol=0)
    command = shlex.split(printed.partition("Did it get better? trainboost")[2].splitlines()[0])
    assert cli(*command)[0] == 0
    scores = json.loads(Path("evaluation/scores.json").read_text())
    (base,), log = scores.keys() - {"run"}, state_of("run")["log_history"]
    assert [log[0]["eval_metric_loss"], log[-1]["eval_metric_loss"]] == pytest.approx(
        [scores[base]["loss"], scores["run"]["loss"]], rel=1e-4
    )
    assert log[-1]["change_in_loss"]["verdict"] in printed
    assert log[-1]["change_in_loss"]["verdict"] in Path("run/report.html").read_text()


@slow
def test_a_resumed_run_compares_with_its_first_scores_only_on_the_same_rows(scored, trained, during_step):
    metrics = ["--metric", "exact", "rewards.py:letters", "loss"]
    scored("unbroken", *metrics)
    trained("plain")
    during_step(3, lambda trainer: signal.raise_signal(signal.SIGINT))
    scored("run", *metrics, status=130)
    scored("run", *metrics, "--resume_from_checkpoint")
    torch.testing.assert_close(weights_of("run"), weights_of("plain"), rtol=0, atol=0)
    ours, theirs = (state_of(each)["log_history"] for each in ("run", "unbroken"))
    assert ours[-1]["change_in_loss"] == theirs[-1]["change_in_loss"]
    assert ours[0]["eval_exact"] == theirs[0]["eval_exact"]
    write("held.jsonl", [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in range(8)])
    assert "no change to show" in scored("run", *metrics, "--resume_from_checkpoint")


@slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_ranks_score_as_one_does(scored, train, layout):
    Path("accel.yaml").write_text(json.dumps({"plugins": {"training": {"distributed": {layout: {}}}}}))
    metrics = ["--metric", "exact", "loss", "--max_steps", 1]
    scored("one", *metrics)
    flags = [*train.flags, "two", "--eval_data", "held.jsonl", *metrics, "--nproc", 2, "--accel", "accel.yaml"]
    done = subprocess.run([sys.executable, "-m", "trainboost_cli", "train", *map(str, flags)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    one, two = (state_of(each)["log_history"][0] for each in ("one", "two"))
    assert two["eval_metric_loss"] == pytest.approx(one["eval_metric_loss"], rel=1e-4)
    assert done.stdout.decode().count("change in loss") == 1


def test_a_metric_is_checked_before_the_weights_load(scored, monkeypatch):
    monkeypatch.setattr("trainboost_cli.run.session.build_trainer", None)
    assert "exact" in scored("run", "--metric", "exakt", status=2)
    assert "only before and after" in scored("run", "--metric", "exact", "--metric_for_best_model", "exact", status=2)
