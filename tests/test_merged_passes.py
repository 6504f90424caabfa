"""Merged microbatches under ranks, budgets and resumes: the cap holds, and the weights are fetched once a pass."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import trainboost_distributed.plugin  # noqa: F401  (once, and not in every forked rank)
from trainboost_cli.run.meter import Meter
from trainboost_devtools.jobs import TinyJob, assert_like_one_process
from trainboost_devtools.ranks import on_ranks
from trainboost_devtools.tensor_memory import MemoryTracker
from trainboost_kit.host.memory import MIB
from trainboost_kit.models.pass_size import PassLimits
from trainboost_kit.testing.models import lora_config, tiny_model
from trainboost_padding_free.merging import cap
from trainboost_padding_free.merging.calls import Interceptor
from trainboost_streaming.patches.budget import Budget

LAYOUTS = {
    "ddp": {"distributed": {"ddp": {}}},
    "fsdp": {"distributed": {"fsdp": {}}},
    "tensor": {"distributed": {"tensor_parallel": {"degree": 2}}},
    "pipeline": {"distributed": {"pipeline_parallel": {"stages": 2}}},
    "experts": {"moe": {"megablocks": {"ep_degree": 2}}},
}
STEPS, MICROBATCHES = 2, 4


@pytest.fixture
def job(tmp_path):
    def make(sections=None, family="llama", merges=True, config=None, **fields):
        tiny_model(family, **config or {}).save_pretrained(tmp_path / family)
        kernels = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {"merge_microbatches": merges}}}
        made = TinyJob(tmp_path / family, tmp_path / "run", {"training": kernels | (sections or {})}, **fields)
        return made.but(gradient_accumulation_steps=MICROBATCHES)

    return make


@pytest.fixture
def fitting(monkeypatch):
    """Sets the most tokens that fit."""
    return lambda most: monkeypatch.setattr(PassLimits, "fits", lambda self, tokens, margin=1: tokens <= most())


def merging(outcome):
    return outcome.report["PaddingFreePlugin"].patches["merging"]


def recorded(checkpoint):
    return json.loads(Path(checkpoint, "trainer_state.json").read_text())["stateful_callbacks"]["MergedPasses"]


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "experts"])
@pytest.mark.parametrize("plain_trainer", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow_where(layout="experts")
@pytest.mark.slow_where(layout="ddp")
def test_ranks_merge_and_learn_what_one_stock_process_learns(job, layout, plain_trainer):
    made = job(LAYOUTS[layout], "mixtral" if layout == "experts" else "llama", plain_trainer=plain_trainer)
    for outcome in assert_like_one_process(made, 2):
        assert (merging(outcome).calls, dict(merging(outcome).fallbacks)) == (STEPS, {})


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor", "pipeline"])
def test_ranks_that_run_each_others_batches_say_why_they_dont_merge(job, layout):
    for outcome in assert_like_one_process(job(LAYOUTS[layout]), 2):
        assert not merging(outcome).calls
        assert "each other's batches" in str(merging(outcome))


class Gathers(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_gather = op.namespace == "c10d" and "allgather_base" in op.__name__
        self.count += is_gather and args[0].numel() > 100  # not the ranks' figures
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("plain_trainer", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fsdp_gathers_once_for_each_pass(job, plain_trainer):
    def count(made):
        trainer, _ = made.build()
        with Gathers() as gathers:
            trainer.train()
        return gathers.count

    merged = job(LAYOUTS["fsdp"], plain_trainer=plain_trainer)
    one_batch = merged.but(gradient_accumulation_steps=1, per_device_train_batch_size=2 * MICROBATCHES)
    ours, least = on_ranks(2, lambda: (count(merged), count(one_batch)))[0]
    # A plain trainer's head runs for each microbatch, and has the embeddings and itself gathered.
    assert 0 < least <= ours <= least + plain_trainer * STEPS * MICROBATCHES


@pytest.mark.parametrize("trouble", ["less memory", "no estimate", "a hook"])
@pytest.mark.slow_where(trouble="no estimate")
@pytest.mark.slow_where(trouble="less memory")
def test_ranks_follow_the_one_that_can_merge_least(job, fitting, monkeypatch, trouble):
    build = TinyJob.build

    def with_trouble(self):
        trainer, framework = build(self)
        if dist.is_initialized() and dist.get_rank() == 1:
            if trouble == "less memory":
                fitting(lambda: 96)
            elif trouble == "no estimate":
                monkeypatch.setattr(cap, "measure_optimizer", None)
            else:
                trainer.model.model.layers[0].register_forward_hook(lambda *args: None)
        return trainer, framework

    monkeypatch.setattr(TinyJob, "build", with_trouble)
    first, second = map(merging, assert_like_one_process(job(LAYOUTS["fsdp"]), 2))
    assert first.calls == second.calls == (2 * STEPS if trouble == "less memory" else 0)
    assert {"no estimate": "can't be estimated", "a hook": "hook"}.get(trouble, "") in str(second)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "trouble"), [("fsdp", None), ("fsdp", "a hook"), ("fsdp", "a stream"), ("ddp", "less memory")]
)
def test_ranks_evaluate_together_and_as_without_merging(job, fitting, layout, trouble):
    def evaluate(merges):
        trainer, framework = jobs[merges].build()
        if trouble == "a stream":  # one rank reads it for all, and so needs rows of one length
            long_rows(trainer)
        rows = trainer.train_dataset.select(range(23))  # so the last batch is filled up
        if dist.get_rank() == 1 and trouble == "less memory":
            fitting(lambda: 96)
        if dist.get_rank() == 1 and trouble == "a hook":
            trainer.model.model.layers[0].register_forward_hook(lambda *args: None)
        loss = trainer.evaluate(rows.to_iterable_dataset() if trouble == "a stream" else rows)["eval_loss"]
        return loss, merges and framework.report()["PaddingFreePlugin"].patches["merging"].calls

    jobs = {merges: job(LAYOUTS[layout], merges=merges) for merges in (False, True)}
    first, second = on_ranks(2, lambda: (*evaluate(True), evaluate(False)[0]))
    assert first == second
    assert first[0] == pytest.approx(first[2], rel=1e-5)
    assert bool(first[1]) == (trouble != "a hook")


@pytest.fixture
def resumable(job):
    made = job(adapter=partial(lora_config, lora_dropout=0.3))
    return made.but(max_steps=3, save_strategy="steps", save_steps=1, restore_callback_states_from_checkpoint=True)


def resumed(job, step=1):
    again = replace(job, output=job.output.with_name("resumed"))
    return again, again.run(resume=str(job.output / f"checkpoint-{step}"))


def test_a_resume_keeps_its_cap_on_a_larger_machine_and_lowers_it_on_a_smaller(resumable, fitting):
    fitting(lambda: 100)
    assert merging(resumable.run()).calls == 6
    fitting(lambda: 1 << 20)
    again, outcome = resumed(resumable)
    assert merging(outcome).calls == 4
    torch.testing.assert_close(again.saved(), resumable.saved(), rtol=0, atol=0)
    fitting(lambda: 70)
    with pytest.warns(UserWarning, match="up to 96 tokens, and now only 64 fit"):
        again, _ = resumed(resumable)
    assert recorded(again.output / "checkpoint-3")["training"] == 64


@pytest.mark.slow
def test_a_cap_that_a_failed_allocation_lowered_is_recorded(resumable, monkeypatch):
    run = Interceptor.run

    def fail_if_large(self, row, kwargs):
        if row.inputs["input_ids"].numel() > 100:
            raise torch.OutOfMemoryError("out of memory")
        return run(self, row, kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Interceptor, "run", fail_if_large)
        resumable.run()
    assert recorded(resumable.output / "checkpoint-1")["training"] == 64
    torch.testing.assert_close(resumed(resumable)[0].saved(), resumable.saved(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_that_began_unmerged_resumes_unmerged(resumable):
    unmerged = json.loads(json.dumps(resumable.plugins).replace("true", "false"))
    replace(resumable, plugins=unmerged).run()
    again, outcome = resumed(resumable)
    assert not merging(outcome).calls
    assert "began without merging" in str(merging(outcome))
    assert recorded(again.output / "checkpoint-3")["training"] == 0
    torch.testing.assert_close(again.saved(), resumable.saved(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_record_of_a_later_version_is_replaced_with_a_warning(resumable):
    resumable.run()
    state = resumable.output / "checkpoint-1" / "trainer_state.json"
    state.write_text(state.read_text().replace('"version": 1', '"version": 2'))
    with pytest.warns(UserWarning, match="later trainboost"):
        again, outcome = resumed(resumable)
    assert merging(outcome).calls == 2
    assert recorded(again.output / "checkpoint-3") == {"version": 1, "training": 2048}


@pytest.mark.slow
def test_a_stock_trainer_resumes_a_checkpoint_with_a_cap(job):
    ours = job(adapter=lora_config).but(save_strategy="steps", save_steps=1)
    assert merging(ours.run()).calls == STEPS
    again, _ = resumed(replace(ours, plugins=None).but(restore_callback_states_from_checkpoint=True))
    torch.testing.assert_close(again.saved(), ours.saved())


def long_rows(trainer, length=60):
    rows = torch.randint(2, 131, (len(trainer.train_dataset), length), generator=torch.Generator().manual_seed(0))
    trainer.train_dataset = trainer.train_dataset.from_dict({"input_ids": rows.tolist(), "labels": rows.tolist()})


@pytest.mark.parametrize("head", ["fused", pytest.param("logits", marks=pytest.mark.slow)])
def test_a_pass_takes_at_most_half_of_what_is_free(job, monkeypatch, head):
    spare = (40 if head == "fused" else 150) * MIB
    monkeypatch.setattr(cap, "usable_memory", lambda device: 256 * MIB + spare)
    made = job(config={"vocab_size": 4000, "num_hidden_layers": 6}, plain_trainer=head == "logits")
    made.plugins["training"]["fused_ops_and_kernels"]["fast_loss"] = head == "fused"
    trainer, framework = made.but(gradient_accumulation_steps=16, max_steps=1).build()
    long_rows(trainer)
    with MemoryTracker() as tracker:
        trainer.train()
    assert framework.report()["PaddingFreePlugin"].patches["merging"].calls > 1
    assert tracker.peak_bytes <= spare / 2


def test_layers_that_checkpointing_skips_count_against_the_cap(job, monkeypatch):
    monkeypatch.setattr(cap, "usable_memory", lambda device: (256 + 24) * MIB)
    made = job(config={"num_hidden_layers": 12}, adapter=lora_config)
    some = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"every_n_layers": 6}}
    trainer, framework = made.but(gradient_accumulation_steps=16, max_steps=1, **some).build()
    long_rows(trainer)
    with MemoryTracker() as tracker:
        trainer.train()
    assert framework.report()["PaddingFreePlugin"].patches["merging"].calls
    assert tracker.peak_bytes <= 12 * MIB


@pytest.mark.parametrize("plain_trainer", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_merging_makes_an_activation_budget_recompute_nothing(job, plain_trainer):
    sections = {"long_context": {"activation_budget": "6MiB"}}
    made = job(sections, config={"num_hidden_layers": 6}, adapter=lora_config, plain_trainer=plain_trainer)
    trainer, framework = made.but(gradient_accumulation_steps=16, max_steps=1).build()
    long_rows(trainer)
    with MemoryTracker() as tracker:
        trainer.train()
    assert framework.report()["PaddingFreePlugin"].patches["merging"].calls > 1
    assert "recomputation" not in framework.report()["LongContextPlugin"].patches
    assert tracker.peak_bytes <= 6 * MIB


@pytest.fixture
def streamed(job, monkeypatch):
    monkeypatch.setattr("trainboost_streaming.patches.budget.return_freed_memory", lambda size: None)
    monkeypatch.setattr("trainboost_streaming.patches.budget.MemoryMeter.used", lambda meter: 0)

    def make(budget="auto", **fields):
        return job({"layer_streaming": {"resident_layers": 0, "memory_budget": budget}}, adapter=lora_config, **fields)

    return make


def test_a_streamed_model_reads_its_weights_once_for_each_pass(streamed):
    merged = streamed()
    one_batch = merged.but(gradient_accumulation_steps=1, per_device_train_batch_size=2 * MICROBATCHES)
    (outcome,) = assert_like_one_process(merged, 1)
    assert merging(outcome).calls == STEPS
    assert outcome.calls()["streamed_weights"] == one_batch.run().calls()["streamed_weights"]


@pytest.mark.parametrize("plain_trainer", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_streamed_model_merges_as_far_as_its_budget_allows(streamed, plain_trainer):
    made = streamed("100MiB", plain_trainer=plain_trainer)
    trainer, framework = made.but(gradient_accumulation_steps=16, max_steps=1).build()
    long_rows(trainer)
    trainer.train()
    record = framework.report()["PaddingFreePlugin"].patches["merging"]
    assert record.calls > 1
    assert not record.fallbacks  # so the budget refused none


@pytest.mark.parametrize("case", ["no fused head", "label smoothing", "a padded evaluation"])
@pytest.mark.slow_where(case="label smoothing")
@pytest.mark.slow_where(case="no fused head")
def test_a_memory_budget_keeps_room_for_the_logits_that_follow_a_merged_pass(streamed, monkeypatch, case):
    """Resident weights take whatever isn't planned for."""
    sizes, plan = [], Budget.plan
    monkeypatch.setattr(Budget, "plan", lambda self, size, text: sizes.append(size) or plan(self, size, text))
    made = streamed(plain_trainer=True, config={"vocab_size": 20_000})
    made.plugins["training"]["fused_ops_and_kernels"]["fast_loss"] = case == "label smoothing"
    smoothing = 0.1 * (case == "label smoothing")
    trainer, framework = made.but(max_steps=1, label_smoothing_factor=smoothing, per_device_eval_batch_size=8).build()
    long_rows(trainer)
    rows = [{"input_ids": ids, "labels": ids} for at in range(16) for ids in [[5] * (3 if at % 8 else 60)]]
    with MemoryTracker() as tracker:
        trainer.evaluate(rows) if "evaluation" in case else trainer.train()
    assert framework.report()["PaddingFreePlugin"].patches["merging"].calls == 1
    assert tracker.peak_bytes <= max(sizes)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_real_process_that_merges_stays_within_its_memory_budget(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": 4}
    tiny_model(dtype=torch.bfloat16, vocab_size=4000, **sizes).save_pretrained(tmp_path)
    program = """
import re, sys, pathlib, trl.trainer.sft_trainer
import trainboost_fused_ops.plugin, trainboost_padding_free.plugin, trainboost_streaming.plugin
from trainboost_kit.testing.models import lora_config
from trainboost_kit.testing.parity import train_two_steps
status = lambda name: int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
rows = [{"input_ids": [*range(n, n + 128)], "labels": [*range(n, n + 128)]} for n in range(2, 34)]
sections = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
config, idle = {"plugins": {"training": sections | {"layer_streaming": {"memory_budget": "400MiB"}}}}, status("VmRSS")
steps = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16, "optim": "adamw_torch"}
run = train_two_steps(pathlib.Path(sys.argv[1]), rows, config, lora_config(), **steps)
record = run.report["PaddingFreePlugin"].patches["merging"]
print(status("VmHWM") - idle, record.calls, len(record.fallbacks))
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True, timeout=600)
    peak, passes, fallbacks = map(int, printed.splitlines()[-1].split())
    assert peak <= 400 * MIB
    assert 2 < passes <= 8
    assert not fallbacks


JOB = "--model llama --data sums.jsonl --use_peft --dtype float32 --learning_rate 0.02 --per_device_train_batch_size 1"


def test_the_command_merges_and_shows_what_it_would_without(command, monkeypatch):
    totals, total = [], Meter.total
    monkeypatch.setattr(Meter, "total", lambda *args: totals.append(total(*args)) or totals[-1])
    job = f"train {JOB} --gradient_accumulation_steps 4 --max_steps 2 --eval_data sums.jsonl --lora_dropout 0"
    job += " --per_device_eval_batch_size 5"
    ours, stock = command(f"{job} --output ours"), command(f"{job} --output stock --accel none")
    assert re.search(r"merging: .* ran 3 times", ours)  # an evaluation and two steps
    assert "Not accelerated" not in ours
    assert re.findall("held-out.*", ours) == re.findall("held-out.*", stock)
    assert totals[0][:2] == totals[1][:2]
    assert recorded("ours/checkpoint-2")["training"] == 2048


@pytest.mark.slow
def test_verify_compares_a_merged_step(command):
    assert re.search(r"merging: .* ran 1 time\b.*OK:", command(f"verify {JOB}"), re.DOTALL)
