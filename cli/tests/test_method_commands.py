"""The commands for the methods other than supervised tuning."""

import csv
import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from safetensors.torch import load_file

from trainboost_kit.host.commands import split_flags
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer
from trainboost_kit.testing.products import emulated_products

ONLINE = "--max_completion_length 5 --per_device_train_batch_size 4 --per_device_eval_batch_size 4"
GROUPS = f"--data prompts.csv {ONLINE} --num_generations 2 --reward_funcs rewards.py:odd"
FLAGS = {
    "dpo": "--data pairs.csv",
    "kto": "--data verdicts.csv",
    "reward": "--data pairs.csv",
    "grpo": f"{GROUPS} --steps_per_generation 2",
    "rloo": GROUPS,
    "distillation": f"--data prompts.csv {ONLINE} --teacher_model_name_or_path teacher",
    "classify": "--data classes.csv",
}
CURVES = {"dpo": "ranked right", "kto": "KL divergence", "reward": "Mean reward", "classify": "Accuracy"}
REWARDS = """
def odd(completion_ids, answer, **columns):
    return [(sum(ids) + int(each)) % 5 for ids, each in zip(completion_ids, answer)]

def needs(completions, solution, **columns):
    return [0] * len(completions)

def one(completions, **columns):
    return 1.0
"""
each_method = pytest.mark.parametrize("method", FLAGS)


@pytest.fixture
def run(cli, model):
    tables = {
        "pairs": [("Question", "Chosen", "Rejected"), *((f"{n}+{n}?", 2 * n, f"no{n}") for n in range(12))],
        "verdicts": [("question", "answer", "label"), *((f"{n}?", n, ("bad", "good")[n % 2]) for n in range(12))],
        "prompts": [("question", "answer"), *((f"{n}+{n}?", 2 * n) for n in range(12))],
        "classes": [("text", "label"), *(("ab"[n % 2] * (n + 1), ("cold", "warm")[n % 2]) for n in range(12))],
    }
    for name, rows in tables.items():
        with Path(f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    Path("rewards.py").write_text(REWARDS)
    for part in (tiny_model(num_hidden_layers=1), tiny_tokenizer()):  # one that agrees would teach nothing
        part.save_pretrained("teacher")

    def run(command, method, more="", status=0):
        start = [command] if command == method else [command, "--method", method]
        flags = f"--model MODEL --use_peft --per_device_train_batch_size 3 --learning_rate 0.01 {FLAGS[method]} {more}"
        last = {words[0]: words for words in split_flags(flags.replace("MODEL", str(model)).split())}
        found, out, error = cli(*start, *(word for words in last.values() for word in words))
        assert found == status, error
        return out + error

    return run


def adapter(folder):
    return load_file(Path(folder, "adapter_model.safetensors"))


@each_method
def test_a_resumed_run_equals_an_unbroken_one(run, method):
    job = "--max_steps 3 --save_steps 1 --save_total_limit 9 --eval_fraction 0.34 --output"
    printed = run(method, method, f"{job} whole")
    assert "held-out" in printed
    assert "unpadding: " in printed
    assert CURVES.get(method, "Completion length") in Path("whole/report.html").read_text()
    assert all(each.any() for each in adapter("whole").values())
    run(method, method, f"{job} resumed --resume_from_checkpoint whole/checkpoint-1")
    torch.testing.assert_close(adapter("resumed"), adapter("whole"))


@pytest.mark.one_each("command")
@pytest.mark.parametrize(("command", "expected"), [("plan", "GB"), ("verify", "OK: ")])
@each_method
def test_plan_and_verify_take_a_method(run, method, command, expected):
    assert expected in run(command, method)


@pytest.mark.parametrize(
    "method", [pytest.param(each, marks=[pytest.mark.slow] * (each != "classify")) for each in FLAGS]
)
def test_four_bit_weights(run, method):
    assert "ran" in run(method, method, "--max_steps 2 --load_in_4bit --output run")
    assert json.loads(Path("run/trainboost_base.json").read_text())
    assert any(".score." in name for name in adapter("run")) == (method in ("reward", "classify"))
    assert all(each.any() for each in adapter("run").values())


@pytest.mark.slow
@pytest.mark.parametrize("section", ["ddp", "fsdp"])
@pytest.mark.parametrize("method", ["dpo", "grpo", "reward", "classify"])
def test_two_ranks(run, method, section):
    Path("accel.yaml").write_text(f"plugins: {{training: {{fused_ops_and_kernels: , distributed: {{{section}: }}}}}}")
    run(method, method, "--max_steps 2 --nproc 2 --accel accel.yaml --output run")
    assert all(each.any() for each in adapter("run").values())


@pytest.mark.slow
def test_bench_gives_every_contender_the_same_work(run):
    race = "--steps 1 --rounds 1 --only stock-no-checkpointing trainboost-no-checkpointing"
    assert "Every completion has 5 tokens" in run("bench", "rloo", race)


@pytest.mark.parametrize("typed", ["Cold", "cold.", "\uff43old"])
def test_two_spellings_of_a_label_are_refused(run, typed):
    with Path("classes.csv").open("a", encoding="utf-8") as file:
        file.write(f"aaa,{typed}\n")
    assert "look like one class" in run("classify", "classify", status=2)


def test_a_classifier_learns_and_opens_in_stock_peft(run):
    run("classify", "classify", "--max_steps 15 --output run")
    model = AutoPeftModelForSequenceClassification.from_pretrained("run")
    assert [model(**tiny_tokenizer()(text, return_tensors="pt")).logits.argmax() for text in ("aaa", "bbbb")] == [0, 1]


def test_one_adapter_goes_from_method_to_method_under_a_reward_model(run):
    run("reward", "reward", "--max_steps 1 --output judge")
    run("dpo", "dpo", "--max_steps 1 --output first")
    run("grpo", "grpo", "--max_steps 2 --model first --reward_model_name_or_path judge --beta 0.1 --output second")
    first, second = adapter("first"), adapter("second")
    assert first.keys() == second.keys()
    assert all(0 < (second[name] - first[name]).abs().max() < 0.03 for name in first)
    assert "rewards/judge/mean" in Path("second/steps.csv").read_text()


@pytest.mark.parametrize(
    ("method", "flags", "message"),
    [
        ("dpo", "--data classes.csv", "`trainboost classify` trains on them"),
        ("dpo", "--loss_type sigmod", "sigmoid"),
        ("dpo", "--accel split.yaml", "can't serve this dpo job"),
        ("kto", "--per_device_train_batch_size 1", "at least 2"),
        ("grpo", "--reward_funcs rewards.py:od", "has no function 'od'"),
        ("grpo", "--reward_funcs rewards.py:needs", "Add that column"),
        ("grpo", "--reward_funcs rewards.py:one", "must return a list"),
        ("grpo", "--reward_model_name_or_path MODEL", "is no reward model"),
        ("classify", "--label_column absent", "absent"),
    ],
)
def test_mistakes_are_named_before_weights_load(run, monkeypatch, method, flags, message):
    if "split.yaml" in flags:
        pytest.importorskip("trainboost_distributed")  # it needs a newer torch than the command does
    Path("split.yaml").write_text("plugins: {training: {distributed: {pipeline_parallel: }}}")
    monkeypatch.delattr("trainboost_cli.run.building.open_model")
    assert message in run(method, method, f"--output run {flags}", status=2)


@pytest.fixture
def wide(monkeypatch, bfloat16_method):
    """A model for which a CPU without bfloat16 instructions defaults to int16."""
    monkeypatch.delenv("TRAINBOOST_CPU_DTYPE")
    monkeypatch.setattr("trainboost_kit.kernels.cpu.has_bfloat16", lambda: False)
    for part in (tiny_model(hidden_size=256, num_hidden_layers=1), tiny_tokenizer()):
        part.save_pretrained("wide")
    return "--model wide"


@pytest.mark.slow
@pytest.mark.parametrize("bfloat16_method", ["int16"], indirect=True)
@pytest.mark.parametrize("flags", ["", "--use_peft false --learning_rate 1e-4"], ids=["lora", "full"])
@each_method
def test_under_int16_nothing_is_emulated_and_float32_is_saved_and_resumed(run, wide, method, flags):
    job = f"{wide} {flags} --max_steps 2 --save_steps 1 --eval_fraction 0.34 --output"
    with emulated_products() as emulated:
        assert "multiplied as 16-bit integers" in run(method, method, f"{job} whole")
    assert not emulated
    run(method, method, f"{job} resumed --resume_from_checkpoint whole/checkpoint-1")
    whole, resumed = (load_file(next(Path(each).glob("*.safetensors"))) for each in ("whole", "resumed"))
    assert {each.dtype for each in whole.values()} == {torch.float32}
    torch.testing.assert_close(resumed, whole)


@pytest.mark.slow
@pytest.mark.parametrize("bfloat16_method", ["int16"], indirect=True)
@pytest.mark.parametrize(
    "flags",
    ["", "--load_in_4bit", "--memory_budget 3GiB", "--add_tokens <a>", "--nproc 2", "--nproc 2 --accel fsdp.yaml"],
)
def test_what_int16_trained_can_answer_merge_and_train_further(cli, wide, data, flags):
    Path("fsdp.yaml").write_text("plugins: {training: {fused_ops_and_kernels: , distributed: {fsdp: }}}")
    job = f"train --data {data} --max_steps 2 --learning_rate 0.01 --sample_prompt 1+1"
    commands = (
        f"{job} {wide} --use_peft {flags} --output first",
        f"{job} --model first --output second",
        "generate --model second --prompt 2+2",
        "merge --model second --output merged",
    )
    for command in commands:
        status, _, error = cli(*command.split())
        assert status == 0, error
    for folder in ("first", "second"):
        assert '"int16"' in Path(folder, "checkpoint-2/trainboost_job.json").read_text()
        trained = [each for name, each in adapter(folder).items() if "lora_" in name or "trainable_tokens" in name]
        assert {each.dtype for each in trained} == {torch.float32}
