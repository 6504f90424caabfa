"""No lost work."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pandas
import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from trainboost_cli.main import main
from trainboost_devtools.ranks import RankFailure, on_ranks


def assert_same_adapter(*folders):
    torch.testing.assert_close(*(load_file(f"{each}/adapter_model.safetensors") for each in folders), rtol=0, atol=0)


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.is_dir())


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 2), (signal.SIGTERM, 4), (signal.SIGHUP, 3)])
@pytest.mark.one_each
def test_a_signal_saves_and_the_resume_ends_as_an_unbroken_run(train, trained, during_step, number, step):
    trained("unbroken")
    handler = signal.getsignal(number)
    during_step(step, lambda trainer: signal.raise_signal(number))
    status, _, error = train("run", "--save_strategy", "no")
    assert (status, names("run"), signal.getsignal(number)) == (128 + number, [f"checkpoint-{step}"], handler)
    assert f"checkpoint-{step} is whole" in error
    assert "Not finished" in Path("run/report.html").read_text()
    assert "Add --resume_from_checkpoint" in train("run")[2]
    assert train("run", "--resume_from_checkpoint")[0] == 0
    assert_same_adapter("run", "unbroken")
    ours, theirs = (pandas.read_csv(f"{each}/steps.csv") for each in ("run", "unbroken"))
    assert list(ours.step) == list(range(1, 8))
    assert list(ours.loss) == pytest.approx(list(theirs.loss), rel=1e-4)


def test_a_second_ctrl_c_stops_at_once(train, during_step):
    during_step(2, lambda trainer: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    status, _, error = train("run")
    assert (status, names("run")) == (130, [])
    assert "No checkpoint is saved" in error


def test_a_signal_to_one_rank_stops_them_all(train, during_step, monkeypatch):
    during_step(2, lambda trainer: trainer.args.process_index and signal.raise_signal(signal.SIGTERM))
    assert on_ranks(2, lambda: main(["train", *train.flags, "run"])) == [143, 143]
    assert names("run") == ["checkpoint-2"]


@pytest.mark.parametrize("fault", ["full disk", "kill"])
def test_a_failed_save_leaves_the_last_checkpoint_whole(train, trained, monkeypatch, fault):
    trained("unbroken")
    stock, flags = Trainer._save_rng_state, ["--save_steps", "2", "--save_total_limit", "1"]

    def save(trainer, folder):
        if trainer.state.global_step == 4:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("[enforce fail at inline_container.cc:672] . unexpected pos 64 vs 0")
        stock(trainer, folder)

    def alone():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
        torch.distributed.destroy_process_group()
        main(["train", *train.flags, "run", *flags])

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_save_rng_state", save)
        if fault == "kill":
            with pytest.raises(RankFailure, match=r"\[-9\]"):
                on_ranks(1, alone)
        else:
            error = train("run", *flags)[2]
            assert "Can't write checkpoint-4" in error
            assert "checkpoint-2 is whole" in error
    assert names("run") == [".checkpoint-in-progress"] * (fault == "kill") + ["checkpoint-2"]
    Path("run/checkpoint-6").mkdir()  # as a stock trainer leaves it
    assert train("run", *flags, "--resume_from_checkpoint")[0] == 0
    assert_same_adapter("run", "unbroken")


def test_a_resume_takes_no_other_jobs_checkpoint_unasked(train, model, tmp_path):
    train("run", "--max_steps", 3, "--save_steps", 1)
    other = shutil.copytree(model, tmp_path / "other")
    assert f"and now it is {other}" in train("run", "--resume_from_checkpoint", "--model", other)[2]
    assert "the data was 12 rows" in train("run", "--resume_from_checkpoint", "--eval_fraction", 0.5)[2]
    rewind = ["run", "--resume_from_checkpoint", "run/checkpoint-1", "--max_steps", 2]
    assert "has later checkpoints" in train(*rewind)[2]
    assert (train(*rewind, "--overwrite")[0], names("run")) == (0, ["checkpoint-1", "checkpoint-2"])


def test_a_pipe_that_the_signal_has_closed_spoils_no_save(train, during_step):
    def lose_the_reader(trainer):
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 2)
        sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
        signal.raise_signal(signal.SIGINT)

    during_step(2, lose_the_reader)
    assert on_ranks(1, lambda: main(["train", *train.flags, "run", "--use_peft", "false"])) == [130]
    assert names("run") == ["checkpoint-2"]


def test_a_finished_run_is_replaced_only_when_asked(train, trained):
    assert "no whole checkpoint" in train("run", "--resume_from_checkpoint")[2]
    trained("run")
    before = Path("run/adapter_model.safetensors").read_bytes()
    status, _, error = train("run", "--seed", 1)
    assert status == 2
    assert "holds a finished run" in error
    assert train("run", "--resume_from_checkpoint")[0] == 0  # with no step left to take
    assert Path("run/adapter_model.safetensors").read_bytes() == before
    assert train("run", "--max_steps", 1, "--overwrite")[0] == 0
    assert (names("run"), json.loads(Path("run/trainer_state.json").read_text())["global_step"]) == (
        ["checkpoint-1"],
        1,
    )


@pytest.mark.parametrize(
    ("spoiled", "message"), [("loss", "The loss is nan"), ("gradient", "A gradient is not finite")]
)
def test_a_non_finite_step_is_named_and_never_saved(train, during_step, spoiled, message):
    def spoil(trainer):
        weight = next(each for each in trainer.model.parameters() if each.requires_grad)
        weight.data.fill_(torch.nan) if spoiled == "loss" else weight.register_hook(lambda grad: grad * torch.inf)

    during_step(3, spoil)
    status, _, error = train("run", "--save_steps", 1)
    assert (status, names("run")) == (2, ["checkpoint-1", "checkpoint-2"])
    assert f"{message} at step 3" in error
    assert not Path("run/adapter_model.safetensors").exists()


def test_running_out_of_memory_says_what_to_change(train, during_step):
    during_step(2, lambda trainer: torch.empty(1 << 60, dtype=torch.uint8))
    status, _, error = train("run", "--save_steps", 1)
    assert status == 2
    for advice in ("--activation_checkpointing true", "--load_in_4bit", "trainboost plan", "run/checkpoint-1"):
        assert advice in error
    assert "--use_peft" not in error
