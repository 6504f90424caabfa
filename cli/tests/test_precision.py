"""bfloat16 on the CPUs that are faster in it."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from trainboost_cli.job import arguments as jobs
from trainboost_cli.job import precision
from trainboost_cli.job.flags import job_parser, read_flags
from trainboost_cli.job.loading import gather_inputs
from trainboost_cli.run.building import build_trainer
from trainboost_kit.kernels import cpu, int16
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer
from trainboost_kit.testing.products import emulated_products

FLOAT32, BFLOAT16, MIXED = ("float32", False), ("bfloat16", True), ("float32", True)
RESUME = "--resume_from_checkpoint", "first/checkpoint-2"


@pytest.fixture
def cpu_has_bfloat16(monkeypatch):
    monkeypatch.delenv("TRAINBOOST_CPU_DTYPE")
    return lambda answer: monkeypatch.setattr("trainboost_kit.kernels.cpu.has_bfloat16", lambda: answer)


@pytest.fixture
def fastest(monkeypatch, cpu_has_bfloat16):
    """Sets what this CPU's measurement finds, at first int16. The tiny model counts as wide."""
    if not int16.is_available():
        pytest.skip("needs the int16 kernel")
    monkeypatch.delenv(cpu.METHOD_VARIABLE)
    monkeypatch.setattr(precision, "_LEAST_WIDTH", 8)

    def set_method(method):
        cpu_has_bfloat16(method == "native")
        monkeypatch.setattr(cpu, "_fastest_method", lambda: method)

    set_method("int16")
    return set_method


@pytest.fixture
def make(model, data, tmp_path):
    def make_job(flags, **settings):
        own, trl_flags = read_flags(job_parser("train", ""), f"--model {model} --data {data} {flags}".split())
        return jobs.make_job(jobs.read_values(own | settings, trl_flags), output_dir=str(tmp_path / "run"))

    return make_job


def settled(job):
    gather_inputs(job)
    assert (job.args.mixed_precision == "bf16") == job.args.bf16
    return job.model.dtype, job.args.bf16


def adapter_of(run):
    return load_file(f"{run}/adapter_model.safetensors")


@pytest.fixture
def train(cli, job):
    def run(output, *flags):
        status, printed, errors = cli("train", *job, "--use_peft", "--max_steps", 4, "--output", output, *flags)
        assert status == 0, errors
        return printed

    return run


@pytest.mark.parametrize(
    ("has_it", "flags", "expected"),
    [
        (False, "--use_peft", ("float32", False, False)),
        (True, "", ("float32", True, False)),
        (True, "--use_peft", ("bfloat16", True, False)),
        (True, "--use_peft --dtype float32", ("float32", False, False)),
        (True, "--use_peft --dtype float32 --bf16", ("float32", True, False)),
        (True, "--use_peft --bf16 false", ("float32", False, False)),
        (True, "--use_peft --dtype float16", ("float16", False, False)),
        (True, "--use_peft --fp16", ("float32", False, True)),
    ],
)
def test_the_default_follows_the_cpu(cpu_has_bfloat16, has_it, flags, expected):
    cpu_has_bfloat16(has_it)
    chosen = jobs._device_settings(jobs.read_values({}, flags.split()))
    assert (chosen["dtype"], chosen["bf16"], chosen["fp16"]) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--use_peft", BFLOAT16),
        ("--use_peft --bf16", BFLOAT16),
        ("--use_peft --load_in_4bit", BFLOAT16),
        ("--use_peft --memory_budget 2GiB", BFLOAT16),
        ("", MIXED),
        ("--use_peft --lora_modules_to_save lm_head", MIXED),
        ("--use_peft --lora_target_modules embed_tokens", MIXED),
        ("--use_peft --lora_modules_to_save lm_head --dtype bfloat16", BFLOAT16),
        ("--use_peft --dtype float32", FLOAT32),
        ("--use_peft --bf16 false", FLOAT32),
        ('--use_peft --model_init_kwargs {"dtype":"float32"}', FLOAT32),
        ("--use_peft --accel none", FLOAT32),
        ("--use_peft --torch_compile", FLOAT32),
        ("--use_peft --load_in_8bit", FLOAT32),
    ],
)
def test_with_int16_the_default_follows_the_job(fastest, make, flags, expected):
    assert settled(make(flags)) == expected


@pytest.mark.parametrize(
    "reason", ["no gain", "no fused ops", "no kernels", "a narrow model", "the variable", "a rank"]
)
def test_float32_stays_where_bfloat16_would_be_no_faster(fastest, make, monkeypatch, reason):
    accel = {"plugins": {"training": {"attention": {"padding_free": {}}}}} if reason == "no fused ops" else None
    job = make("--use_peft", accel=accel)
    if reason == "no gain":
        fastest("float32")
    elif reason == "no kernels":
        monkeypatch.setenv("TRAINBOOST_BACKEND", "reference")
    elif reason == "a narrow model":
        monkeypatch.setattr(precision, "_LEAST_WIDTH", 64)
    elif reason == "the variable":
        monkeypatch.setenv("TRAINBOOST_CPU_DTYPE", "float32")
    elif reason == "a rank":
        monkeypatch.setattr(type(job.args), "world_size", 2)
        monkeypatch.setattr(precision, "gather_object", lambda own: [*own, precision.precision_of(job)])
    assert settled(job) == FLOAT32


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float16, "float32"), (torch.bfloat16, "bfloat16")], ids=str)
def test_new_tokens_leave_the_old_rows_unrounded(fastest, cli, data, dtype, expected):
    base = tiny_model().to(dtype)
    for part in (base, tiny_tokenizer()):
        part.save_pretrained("base")
    flags = f"train --model base --data {data} --use_peft --add_tokens <a> --max_steps 1 --output run"
    assert f"in {expected} under bf16 autocast" in cli(*flags.split())[1]
    saved = next(each for name, each in adapter_of("run").items() if "embed_tokens" in name and "base_layer" in name)
    assert torch.equal(saved[:-1].float(), base.get_input_embeddings().weight.float())


def test_an_exact_run_measures_nothing(fastest, make, monkeypatch):
    monkeypatch.setattr(cpu, "_fastest_method", pytest.fail)
    assert settled(make("--use_peft --dtype float32")) == settled(make("--accel none")) == FLOAT32


@pytest.mark.parametrize("start", [{"bias": "all"}, {"init_lora_weights": "pissa"}], ids=str)
def test_an_adapter_that_changes_its_base_keeps_float32_weights(fastest, make, model, tmp_path, start):
    base = AutoModelForCausalLM.from_pretrained(model)
    get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **start)).save_pretrained(tmp_path / "adapter")
    assert settled(make("", model_name_or_path=str(tmp_path / "adapter"))) == MIXED


@pytest.mark.parametrize(
    "flags",
    ["--use_peft", "", "--use_peft --load_in_4bit", "--use_peft --lora_modules_to_save norm", "--use_peft --use_dora"],
)
@pytest.mark.slow_where(flags="--use_peft --use_dora")
@pytest.mark.slow_where(flags="--use_peft")
def test_by_default_int16_takes_the_products_and_what_trains_is_float32(fastest, make, monkeypatch, flags):
    trainer, framework = build_trainer(job := make(f"{flags} --max_steps 1 --save_strategy no"))
    calls, stock = [], int16.product
    monkeypatch.setattr(int16, "product", lambda *args: calls.append(1) or stock(*args))
    with emulated_products() as emulated, precision.without_emulation(job, framework):  # as the commands train
        trainer.train()
    assert calls
    assert trainer.accelerator.mixed_precision == "bf16"
    assert not emulated
    assert {each.dtype for each in trainer.model.parameters() if each.requires_grad} == {torch.float32}


def test_verify_stays_in_float32_and_a_plan_says_what_train_will_do(fastest, cli, job):
    status, printed, _ = cli("verify", *job, "--use_peft")
    assert status == 0
    assert "1.0e-04 (in float32)" in printed
    assert "in bfloat16 under bf16 autocast." in cli("plan", *job, "--use_peft")[1]
    assert "in float32." in cli("plan", *job, "--use_peft", "--dtype", "float32")[1]


@pytest.mark.parametrize(("began", "later"), [("int16", "native"), ("int16", "float32"), ("float32", "int16")])
@pytest.mark.slow_where(began="int16", later="float32")
def test_a_resume_keeps_its_arithmetic_where_another_is_faster(fastest, train, began, later):
    fastest(began)
    flags = "--learning_rate", 0.01, *(["--bf16"] if began == "float32" else [])
    said = f"bfloat16 is multiplied {precision.PRODUCTS[began]}."
    assert said in train("first", "--save_steps", 2, *flags)
    fastest(later)
    if began == "float32":  # as the last release wrote it
        record = Path("first/checkpoint-2/trainboost_job.json")
        facts = json.loads(record.read_text())
        del facts["how a CPU multiplies bfloat16"]
        record.write_text(json.dumps(facts))
    assert said in train("second", *RESUME)
    torch.testing.assert_close(adapter_of("first"), adapter_of("second"), rtol=0, atol=0)
    assert f'"{began}"' in Path("second/checkpoint-4/trainboost_job.json").read_text().partition("multiplies")[2]
    assert cpu.bfloat16_method() == later


def test_a_resume_says_when_it_cannot_keep_its_arithmetic(fastest, train):
    fastest("native")
    train("first", "--save_steps", 2)
    fastest("int16")
    printed = " ".join(train("second", *RESUME).split())
    assert "on bfloat16 instructions. This machine can't, so from here on it is multiplied as 16-bit" in printed
    assert not all(map(torch.equal, adapter_of("first").values(), adapter_of("second").values()))


def test_a_float32_run_resumes_in_float32_where_int16_is_now_the_default(fastest, train):
    fastest("float32")
    train("first", "--save_steps", 2)
    fastest("int16")
    assert "in float32 on" in train("second", *RESUME)
    torch.testing.assert_close(adapter_of("first"), adapter_of("second"), rtol=0, atol=0)


def test_a_mistyped_default_is_refused(cli, job, monkeypatch):
    monkeypatch.setenv("TRAINBOOST_CPU_DTYPE", "bf16")
    assert "float32 or bfloat16" in cli("train", *job, "--output", "run")[2]


@pytest.mark.parametrize("has_it", [False, True])
def test_a_resume_on_another_cpu_keeps_its_precision(train, cpu_has_bfloat16, has_it):
    cpu_has_bfloat16(has_it)
    assert ("add --dtype float32" in train("first", "--save_steps", 2)) == has_it
    cpu_has_bfloat16(not has_it)
    printed = train("second", "--resume_from_checkpoint", "first/checkpoint-2")
    assert ("in bfloat16 under bf16 autocast on" if has_it else "in float32 on") in printed
    torch.testing.assert_close(adapter_of("first"), adapter_of("second"), rtol=0, atol=0)


def test_a_checkpoint_without_a_precision_resumes_in_float32_unless_told(train, cpu_has_bfloat16):
    cpu_has_bfloat16(True)
    train("first", "--save_steps", 2, "--dtype", "float32")
    assert "in bfloat16" in train("asked", *RESUME, "--dtype", "bfloat16")
    record = Path("first/checkpoint-2/trainboost_job.json")
    facts = json.loads(record.read_text())
    del facts["the precision on a CPU"]
    record.write_text(json.dumps(facts))
    assert "in float32 on" in train("second", *RESUME)
