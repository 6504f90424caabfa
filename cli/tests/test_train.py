import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from trainboost_cli.job import arguments as jobs
from trainboost_kit.host.buffers import has_pool
from trainboost_kit.testing.parity import assert_parity

SGD = ["--max_steps", 2, "--optim", "sgd", "--learning_rate", 0.5]


def test_help_imports_nothing_heavy():
    program = (
        "import sys\nfrom trainboost_cli.main import main\n"
        "for argv in ([], ['train'], ['verify'], ['bench'], ['generate'], ['plugins'], ['plan']):\n"
        "    try: main([*argv, '--help'])\n"
        "    except SystemExit as stop: assert stop.code == 0\n"
        "assert not {'torch', 'transformers', 'datasets'} & set(sys.modules)"
    )
    assert (
        "verify" in subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    )


def test_train_then_generate(cli, job, data):
    extras = ["--eval_data", data, "--sample_prompt", "2 + 2?"]
    status, out, _ = cli("train", *job, *SGD, "--use_peft", "--output", "run", *extras)
    assert status == 0
    saved = {path.name for path in Path("run").iterdir()}
    assert {"adapter_model.safetensors", "tokenizer.json", "chat_template.jinja", "trainer_state.json"} <= saved
    assert ".saving" not in saved
    assert json.loads(Path("run/trainer_state.json").read_text())["global_step"] == 2
    for text in ("in float32", "lora: 4 modules, ran", "held-out loss", "After training", "tokens/s", "Peak memory"):
        assert text in out
    answer = out.rpartition("answer: ")[2].splitlines()[0]
    status, out, _ = cli("generate", "--model", "run", "--prompt", "2 + 2?", "--max_new_tokens", 60)
    assert (status, " ".join(out.split())) == (0, answer)


@pytest.mark.parametrize("adapter", [[], ["--use_peft", "--lora_r", 2, "--lora_dropout", 0]], ids=["full", "lora"])
def test_the_flags_mean_what_they_mean_to_trl(cli, job, model, data, adapter):
    from trl.scripts import sft

    flags = [str(flag) for flag in (*SGD, *adapter, "--gradient_accumulation_steps", 2, "--seed", 7)]
    theirs = ["--model_name_or_path", str(model), "--dataset_name", str(data.parent), "--output_dir", "trl"]
    theirs += ["--per_device_train_batch_size", "3", "--bf16", "false", "--use_cpu", *flags]
    sft.main(*sft.make_parser().parse_args_and_config(theirs))
    assert "a stock run" in cli("train", *job, *flags, "--output", "stock", "--accel", "none")[1]
    assert "FusedOpsPlugin" in cli("train", *job, *flags, "--output", "ours")[1]

    def updates(folder):
        if adapter:
            return {n: t for n, t in load_file(f"{folder}/adapter_model.safetensors").items() if "lora_B" in n}
        start = load_file(model / "model.safetensors")
        return {name: tensor - start[name] for name, tensor in load_file(f"{folder}/model.safetensors").items()}

    assert_parity(updates("stock"), updates("trl"))
    assert_parity(updates("ours"), updates("trl"))


@pytest.mark.parametrize("flag", ["--accel", "--acceleration_framework_config_file"])
def test_a_config_file_and_an_accel_file(cli, model, data, flag, monkeypatch):
    monkeypatch.setenv("FROM_CONFIG", "")
    Path("job.yaml").write_text(
        f"model_name_or_path: {model}\ndata: {data}\noutput_dir: run\nmax_steps: 5\nlearning_rate: 2e-4\n"
        "logging_steps: 1\nenv: {FROM_CONFIG: 1}\n"
    )
    Path("accel.yaml").write_text("plugins: {training: {fused_ops_and_kernels: {fast_mlp: false}}}")
    status, out, _ = cli("train", "--config", "job.yaml", "--max_steps", 1, flag, "accel.yaml")
    state = json.loads(Path("run/trainer_state.json").read_text())
    assert (status, state["global_step"], state["log_history"][0]["learning_rate"]) == (0, 1, 2e-4)
    assert "rms_norm" in out
    assert "gated_mlp" not in out
    assert os.environ["FROM_CONFIG"] == "1"


def test_a_failed_save_keeps_the_earlier_model(cli, job, monkeypatch):
    flags = [*job, *SGD, "--output", "run", "--save_strategy", "no"]
    cli("train", *flags)
    before = Path("run/model.safetensors").read_bytes()

    def full_disk(self, folder, **kwargs):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "model.safetensors").write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("trl.SFTTrainer.save_model", full_disk)
    status, _, error = cli("train", *flags, "--seed", 1, "--overwrite")
    assert (status, Path("run/model.safetensors").read_bytes()) == (2, before)
    assert "No space left" in error


@pytest.mark.parametrize(
    ("best", "flags", "expected"),
    [
        ("float32", [], ("float32", False, False)),
        ("float32", ["--bf16"], ("float32", True, False)),
        ("bfloat16", [], ("float32", True, False)),
        ("bfloat16", ["--use_peft"], ("bfloat16", True, False)),
        ("bfloat16", ["--use_peft", "--dtype", "float32"], ("float32", True, False)),
        ("bfloat16", ["--use_peft", "--bf16", "false"], ("float32", False, False)),
        ("bfloat16", ["--use_peft", "--fp16"], ("float16", False, True)),
        ("float16", ["--use_peft"], ("float16", False, True)),
        ("float16", [], ("float32", False, True)),
        ("float16", ["--dtype", "auto"], ("auto", False, False)),
    ],
)
def test_precision_suits_the_device_unless_the_user_chose(monkeypatch, best, flags, expected):
    monkeypatch.setattr(jobs, "pick_device", lambda: "cuda")
    monkeypatch.setattr(jobs, "default_dtype", lambda device: best)
    chosen = jobs._device_settings(jobs.read_values({}, flags))
    assert (chosen["dtype"], chosen["bf16"], chosen["fp16"]) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora_rank", 4], "Use --lora_r."),
        (["--max_steps", "many"], "invalid int value"),
        (["--data", "gone.jsonl"], "gone.jsonl doesn't exist"),
        (["--model", "./gone"], "./gone doesn't exist"),
        (["--model", "."], "config.json"),
        (["--accel", "gone.yaml"], "Can't read gone.yaml"),
        (["--accel", "typo.yaml"], "Did you mean 'fast_mlp'"),
        (["--config", "keys.yaml"], "Did you mean learning_rate"),
        (["--output", "keys.yaml/run"], "Can't write to"),
        (["--eval_strategy", "epoch"], "Add --eval_data"),
        (["--max_length", 2], "Raise it"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_bad_input_gets_a_cause_and_no_traceback(cli, job, flags, message):
    Path("typo.yaml").write_text("plugins: {training: {fused_ops_and_kernels: {fast_mpl: true}}}")
    Path("keys.yaml").write_text("learning_rat: 1")
    status, _, error = cli("train", *(job[:2] if "--data" in flags else job), *flags)
    assert status == 2
    assert message in error
    assert "Traceback" not in error


@pytest.mark.parametrize(
    ("argv", "message"), [(["train"], "--model"), (["train", "--model", "m"], "--data"), (["trian"], "train")]
)
def test_what_is_missing_is_named(cli, argv, message):
    status, _, error = cli(*argv)
    assert status == 2
    assert message in error


@pytest.mark.parametrize(("first", "second"), [(["--use_peft"], []), ([], ["--use_peft"])])
def test_an_adapter_and_a_whole_model_never_share_a_folder(cli, job, first, second):
    assert cli("train", *job, *SGD, "--output", "run", *first)[0] == 0
    status, _, error = cli("train", *job, *SGD, "--output", "run", *second)
    assert status == 2
    assert "from another run" in error


def test_an_adapter_finds_its_base_from_any_folder(cli, job, model, monkeypatch):
    cli("train", *job, *SGD, "--model", os.path.relpath(model), "--use_peft", "--output", "run")
    monkeypatch.chdir("run")
    assert cli("generate", "--model", ".", "--prompt", "hi", "--max_new_tokens", 2)[0] == 0


@pytest.mark.parametrize(
    ("flags", "calls"),
    [
        ([], ["keep"]),
        (["--accel", "none"], []),
        (["--allocator", "system"], []),
        (["--accel", "none", "--allocator", "keep"], ["keep"]),
        (["--use_peft", "--load_in_4bit", "--activation_checkpointing"], ["return"]),
        (["--use_peft", "--load_in_4bit", "--activation_checkpointing", "false"], ["keep"]),
    ],
)
def test_with_no_pool_the_allocator_is_tuned_unless_the_run_is_stock(
    cli, job, allocator_calls, monkeypatch, flags, calls
):
    monkeypatch.setenv("TRAINBOOST_BUFFER_POOL", "0")
    cli("train", *job, "--max_steps", 1, *flags)
    assert allocator_calls == calls


def test_with_the_pool_the_allocator_is_left_alone(cli, job, allocator_calls):
    cli("train", *job, "--max_steps", 1)
    assert allocator_calls == ([] if has_pool() else ["keep"])
