import json
import os
import shutil
import signal
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from trainboost_devtools.jobs import assert_same_logs
from trainboost_devtools.ranks import RankFailure, on_ranks
from trainboost_kit.testing.models import lora_config
from trainboost_kit.testing.parity import assert_parity

slow = partial(pytest.param, marks=pytest.mark.slow)
# Three steps to an epoch on two ranks. The large epsilon keeps Adam from magnifying rounding.
SAVING = {
    "optim": "adamw_torch",
    "adam_epsilon": 1e-3,
    "learning_rate": 0.01,
    "weight_decay": 0.1,
    "lr_scheduler_type": "linear",
    "max_steps": 5,
    "save_strategy": "steps",
    "save_steps": 2,
}


def elsewhere(job, name):
    return replace(job, output=job.output.with_name(name))


@pytest.mark.parametrize(
    ("layout", "family", "adaptation"),
    [
        ("fsdp", "llama", partial(lora_config, lora_dropout=0.3)),
        ("ddp", "llama", partial(lora_config, lora_dropout=0.3)),
        ("tensor", "llama", partial(lora_config, lora_dropout=0.3)),
        ("pipeline", "llama", partial(lora_config, lora_dropout=0.3)),
        ("experts", "mixtral", "expert LoRA"),
        ("pipeline", "qwen2", "full"),
    ],
)
@pytest.mark.slow
def test_two_resumes_across_an_epoch_equal_an_unbroken_run(job, layout, family, adaptation):
    unbroken = job(layout, family, adaptation, examples=24).but(**SAVING)
    first, second = elsewhere(unbroken, "first"), elsewhere(unbroken, "second")

    def run():
        logs = unbroken.run().logs
        first.run(resume=str(unbroken.output / "checkpoint-2"))
        return logs, second.run(resume=str(first.output / "checkpoint-4")).logs

    assert_same_logs(*on_ranks(2, run)[0])
    torch.testing.assert_close(second.saved(), unbroken.saved(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "adaptation", "saver", "resumers"),
    [
        ("qwen2", "full", ("tensor", 2), [("ddp", 1), ("pipeline", 2)]),
        slow("qwen2", "full", ("tensor+pipeline", 4), [("fsdp", 2)]),
        slow("llama", "lora", ("ddp", 2), [("fsdp+tensor", 4), ("fsdp", 1)]),
        slow("mixtral", "expert LoRA", ("fsdp+experts", 4), [("ddp", 2)]),
        slow("mixtral", "expert LoRA", ("ddp", 1), [("fsdp+experts", 2)]),
    ],
)
def test_a_checkpoint_resumes_on_other_ranks_and_layouts(job, family, adaptation, saver, resumers):
    def make(layout, ranks):
        return job(layout, family, adaptation, examples=24).but(**SAVING, gradient_accumulation_steps=4 // ranks)

    unbroken = make(*saver)
    logs = on_ranks(saver[1], unbroken.run)[0].logs
    start = load_file(unbroken.model / "model.safetensors") if adaptation == "full" else None
    start = start or load_file(unbroken.output / "checkpoint-2/adapter_model.safetensors")
    for layout, ranks in resumers:
        resumed = make(layout, ranks)
        outcome = on_ranks(ranks, partial(resumed.run, resume=str(unbroken.output / "checkpoint-2")))[0]
        assert_same_logs(outcome.logs, logs)
        assert_parity(
            *({name: each - start[name] for name, each in run.saved().items()} for run in (resumed, unbroken))
        )


@pytest.mark.slow
def test_a_rank_killed_during_a_save_leaves_the_last_checkpoint_whole(job):
    unbroken = job("fsdp", examples=24).but(**SAVING, save_total_limit=1)
    broken = elsewhere(unbroken, "broken")

    def die_in_the_second_save():
        trainer, _ = broken.build()
        save = trainer._save_rng_state

        def save_or_die(folder):
            if trainer.state.global_step == 4 and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            save(folder)

        trainer._save_rng_state = save_or_die
        trainer.train()

    with pytest.raises(RankFailure, match="-9"):
        on_ranks(2, die_in_the_second_save)
    assert [path.name for path in broken.output.glob("checkpoint-*")] == ["checkpoint-2"]
    on_ranks(2, lambda: (unbroken.run(), broken.run(resume=True)))
    torch.testing.assert_close(broken.saved(), unbroken.saved(), rtol=0, atol=0)
    assert [path.name for path in broken.output.glob("*checkpoint*")] == ["checkpoint-5"]


def test_the_best_checkpoint_is_kept_and_loaded_at_the_end(job):
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    made = job("tensor", "llama", "lora", examples=24).but(**SAVING, **best, save_total_limit=1)
    on_ranks(2, made.run)
    (kept,) = made.output.glob("checkpoint-*")
    assert kept.name == "checkpoint-2"
    assert json.loads((kept / "trainer_state.json").read_text())["best_model_checkpoint"] == str(kept)
    torch.testing.assert_close(made.saved(), load_file(kept / "adapter_model.safetensors"), rtol=0, atol=0)


def test_checkpoints_that_would_resume_wrongly_are_refused(job, tmp_path):
    made = job("fsdp", "llama", "lora").but(**{**SAVING, "max_steps": 2})
    on_ranks(2, made.run)
    sound = made.output / "checkpoint-2"
    shard = sorted(path.relative_to(sound) for path in sound.glob("shards/*"))[-1]
    manifest = json.loads((sound / "distributed.json").read_text())
    damage = {
        "is missing or truncated": lambda folder: (folder / shard).unlink(),
        "optimizer.pt is missing or truncated": lambda folder: (folder / "optimizer.pt").write_bytes(b"PK"),
        "is damaged": lambda folder: (folder / "distributed.json").write_text("[]"),
        "lacks distributed.json": lambda folder: (folder / "distributed.json").unlink(),
        "format version 2": lambda folder: (folder / "distributed.json").write_text(
            json.dumps({**manifest, "format_version": 2})
        ),
    }
    for number, spoil in enumerate(damage.values()):
        spoil(shutil.copytree(sound, tmp_path / str(number)))

    def resume_each():
        trainer, _ = made.build()
        for number, message in enumerate(damage):
            with pytest.raises(ValueError, match=message):
                trainer.train(str(tmp_path / str(number)))
        with pytest.raises(ValueError, match="took 8 examples a step, and this run takes 4"):
            trainer.train(str(sound))
        with pytest.raises(ValueError, match="trained other parameters"):
            replace(made, adapter=partial(lora_config, r=2)).run(str(sound))

    on_ranks(1, resume_each)
    with pytest.raises(KeyError, match="param_groups"):  # stock would otherwise go on with a fresh optimizer
        made.alone(2).run(str(sound))


def test_ddp_resumes_a_stock_checkpoint(job):
    made = job("ddp", "llama", "lora", examples=24).but(**SAVING)
    stock = made.alone(2)
    logs = stock.run().logs
    assert_same_logs(on_ranks(2, partial(made.run, str(stock.output / "checkpoint-2")))[0].logs, logs)


def test_ranks_that_see_different_folders_are_refused_before_training(job):
    made = job("ddp").but(**SAVING)
    with pytest.raises(RankFailure, match="shared file system"):
        on_ranks(2, lambda: _in_own_folder(made))


def _in_own_folder(made):
    (folder := made.output.with_name(f"machine-{dist.get_rank()}")).mkdir()
    os.chdir(folder)
    made.but(output_dir="run").build()


def test_an_optimizer_of_the_hosts_that_holds_frozen_weights_resumes(job):
    made = job("ddp", adaptation="lora")

    def run(steps, resume):
        trainer, _ = made.but(max_steps=steps, save_strategy="steps", save_steps=1).build()
        trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
        trainer.train(resume_from_checkpoint=resume)
        return {int(state["step"]) for state in trainer.optimizer.state.values()}

    assert on_ranks(1, lambda: [run(1, False), run(2, True)]) == [[{1}, {2}]]
