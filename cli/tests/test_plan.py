import json
import random
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import pytest
import yaml
from transformers import LlamaConfig

from trainboost import AccelerationFramework
from trainboost_cli.job.arguments import LEAVE_NO_TRACE, make_job, read_values
from trainboost_cli.memory import fitting
from trainboost_cli.memory.ways import Way
from trainboost_cli.run.building import build_trainer
from trainboost_devtools.tensor_memory import training_peak
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer

LORA = "--use_peft --lora_target_modules all-linear"
EXPERTS = "--use_peft --lora_target_modules q_proj --lora_target_parameters gate_up_proj down_proj --lora_dropout 0"
WIDE = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}


def table(out):
    return {name.strip(): float(peak) for name, peak in re.findall(r"^[> ] (\S.{29}) *(\S+) GB", out, re.MULTILINE)}


@pytest.fixture
def peaks(monkeypatch):
    """The first way's figure without checkpointing, and the first with it, before the table rounds them."""
    found, stock = {}, Way.merged

    def merged(self, memory):
        way = stock(self, memory)
        found.setdefault(way.step.checkpointing, way.peak(memory))
        return way

    monkeypatch.setattr(Way, "merged", merged)
    return found


@pytest.mark.parametrize(
    ("family", "flags", "checkpointing"),
    [
        ("llama", LORA, False),
        ("llama", f"{LORA} --gradient_accumulation_steps 2", False),
        pytest.param("llama", f"{LORA} --gradient_accumulation_steps 7", False, marks=pytest.mark.slow),
        pytest.param("llama", f"{LORA} --gradient_accumulation_steps 7", True, marks=pytest.mark.slow),
        pytest.param("llama", "--gradient_accumulation_steps 7", True, marks=pytest.mark.slow),
        pytest.param("llama", "--gradient_accumulation_steps 8", True, marks=pytest.mark.slow),
        pytest.param("llama", "--gradient_accumulation_steps 8", False, marks=pytest.mark.slow),
        pytest.param("llama", "--optim adagrad", False, marks=pytest.mark.slow),
        pytest.param("llama", "--optim adafactor", False, marks=pytest.mark.slow),
        pytest.param("llama", f"{LORA} --load_in_4bit", True, marks=pytest.mark.slow),
        pytest.param("llama", LORA, True, marks=pytest.mark.slow),
        pytest.param("llama", "", False, marks=pytest.mark.slow),
        pytest.param("qwen3", f"{LORA} --lora_dropout 0", False, marks=pytest.mark.slow),
        pytest.param("granitemoe", EXPERTS, False, marks=pytest.mark.slow),
    ],
)
def test_the_computed_peak_is_near_the_measured(cli, peaks, family, flags, checkpointing):
    assert_near_measured(cli, peaks, family, flags, checkpointing)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["untied", "tied"])
def test_it_is_near_when_the_embeddings_gradients_decide_the_peak(cli, peaks, family, steps):
    flags = f"--optim sgd --gradient_accumulation_steps {steps}"
    assert_near_measured(cli, peaks, family, flags, checkpointing=False, vocabulary=20_000, length=16)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--optim sgd --dtype bfloat16", f"{LORA} --dtype bfloat16 --bf16 true"])
@pytest.mark.parametrize("bfloat16_method", ["int16", "float32"], indirect=True)
def test_it_counts_float32_copies_only_where_a_cpu_makes_them(cli, peaks, flags, bfloat16_method):
    assert_near_measured(cli, peaks, "qwen2", flags, checkpointing=False, vocabulary=20_000, length=32)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--bf16", f"{LORA} --dtype bfloat16 --bf16", f"{LORA} --dtype float32 --bf16"])
@pytest.mark.parametrize("bfloat16_method", ["int16"], indirect=True)
def test_it_is_near_under_int16(cli, peaks, flags, bfloat16_method):
    assert_near_measured(cli, peaks, "llama", flags, checkpointing=False)


def assert_near_measured(cli, peaks, family, flags, checkpointing, vocabulary=1000, length=128):
    sizes = {"hidden_size": 128, "intermediate_size": 128 if "moe" in family else 384, "head_dim": 32}
    for part in (tiny_model(family, num_hidden_layers=6, vocab_size=vocabulary, **sizes), tiny_tokenizer()):
        part.save_pretrained("model")
    rows = [{"input_ids": random.Random(seed).choices(range(2, 1000), k=length)} for seed in range(48)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = [*flags.split(), "--per_device_train_batch_size", "3"]
    assert cli("plan", "--model", "model", "--data", "rows.jsonl", *flags)[0] == 0
    computed = peaks[checkpointing]
    values = read_values({"model_name_or_path": "model", "dataset_name": "rows.jsonl"}, flags)
    job = make_job(values, **LEAVE_NO_TRACE, max_steps=2, activation_checkpointing=checkpointing)
    assert computed == pytest.approx(training_peak(build_trainer(job)[0]), rel=0.05)


def test_a_plan_counts_the_optimizer_that_is_asked_for(cli):
    LlamaConfig(num_hidden_layers=2).save_pretrained("model")
    job = ["plan", "--model", "model", "--device", "gpu", "--memory", "80GB", "--max_length", 16]
    sgd, adagrad, adamw = (table(cli(*job, "--optim", each)[1])["dense"] for each in ("sgd", "adagrad", "adamw_torch"))
    assert sgd + 1 < adagrad  # torch's Adagrad has one moment and two temporaries, and its AdamW the reverse
    assert adagrad == pytest.approx(adamw, abs=0.011)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_for_a_gpu_it_agrees_with_a_dry_run_of_the_triton_path(cli, checkpointing):
    from trainboost_devtools.full_size import llama_3_8b_step

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    (config := LlamaConfig(vocab_size=128256, num_hidden_layers=6, **sizes)).save_pretrained("model")
    flags = f"{LORA} --lora_dropout 0 --optim sgd --per_device_train_batch_size 1 --max_length 4096 --memory 80GB"
    computed = table(cli("plan", "--model", "model", "--device", "gpu", *flags.split())[1])
    run = llama_3_8b_step(
        AccelerationFramework.from_defaults(config).augmentation, checkpointing=checkpointing, layers=6
    )
    assert computed["dense" + ", checkpointed" * checkpointing] == pytest.approx(run.peak_bytes / 1e9, rel=0.05)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--memory 80GB", {"activation_checkpointing": False}),
        ("--memory 20GB", {"activation_budget": ANY}),
        ("--memory 20GB --activation_checkpointing", {"activation_checkpointing": True}),
        ("--memory 18GB --allow_4bit", {"activation_checkpointing": False, "load_in_4bit": True}),
        ("--memory 80GB --devices 4", {"activation_checkpointing": False, "nproc": 4}),
        ("--memory 18GB --devices 8", {"activation_checkpointing": False, "nproc": 8, "accel": ["fsdp"]}),
        ("--memory 8GiB", {"activation_checkpointing": True, "memory_budget": "7168MiB"}),
        ("--memory 80GB --activation_checkpointing", {"activation_checkpointing": True}),
        ("--memory 24GB", {"activation_checkpointing": False}),
        (
            "--memory 24GB --label_smoothing_factor 0.1",
            {"activation_budget": ANY, "label_smoothing_factor": 0.1},
        ),
        ("--memory 1GiB", None),
        ("--memory 18GB --use_peft false", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_fastest_way_that_fits_is_written_from_a_config_alone(cli, flags, expected):
    if "--devices" in flags:
        pytest.importorskip("trainboost_distributed")  # it needs a newer torch than the command does
    LlamaConfig(num_hidden_layers=7, **WIDE).save_pretrained("model")
    job = f"--model model --device gpu {LORA} --per_device_train_batch_size 4 --lora_dropout 0 {flags}"
    status, out, _ = cli("plan", *job.split())
    assert {"dense", "dense, checkpointed", "4-bit", "dense, sharded", "streamed"} <= table(out).keys()
    assert (status, Path("plan.yaml").exists()) == ((0, True) if expected else (1, False)), out
    if expected:
        written = yaml.safe_load(Path("plan.yaml").read_text())
        if "accel" in written:
            assert "FusedOpsPlugin" in AccelerationFramework(written["accel"]).active_plugins
            written["accel"] = list(written["accel"]["plugins"]["training"]["distributed"])
        given = {"model", "use_peft", "lora_target_modules", "per_device_train_batch_size", "lora_dropout"}
        assert {name: written[name] for name in written.keys() - given} == expected, out


def test_merged_passes_and_graphs_are_counted_but_never_decide_what_fits(cli):
    LlamaConfig(num_hidden_layers=7).save_pretrained("model")
    job = f"plan --model model --device gpu {LORA} --per_device_train_batch_size 1 --gradient_accumulation_steps 8"

    def plan(memory, merges=True, **sections):
        training = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {"merge_microbatches": merges}}}
        Path("accel.yaml").write_text(yaml.safe_dump({"plugins": {"training": training | sections}}))
        out = cli(*job.split(), "--memory", memory, "--accel", "accel.yaml")[1]
        assert "Chose dense." in out
        return out

    alone, merged, graphed = plan("80GB", merges=False), plan("80GB"), plan("80GB", cuda_graphs={})
    assert table(alone)["dense"] + 1 < table(merged)["dense"] < table(graphed)["dense"] - 1
    assert "are merged" not in alone
    assert "passes of up to 8,192 tokens" in merged
    assert yaml.safe_load(Path("plan.yaml").read_text())["accel"] == "accel.yaml"
    least = float(re.search(r"the job fits in (\S+) GB", graphed)[1]) + 0.01
    assert table(plan(f"{least}GB", cuda_graphs={}))["dense"] == pytest.approx(table(alone)["dense"], abs=0.02)
    assert (
        "Use --per_device_train_batch_size 1 --gradient_accumulation_steps 24,"
        in (cli(*job.split(), "--memory", "1GB", "--per_device_train_batch_size", 3)[1])
    )


def test_the_plan_runs_and_replaces_no_other_file(cli, job):
    Path("mine.yaml").write_text("a: 1")
    assert "not a plan" in cli("plan", *job, "--save", "mine.yaml")[2]
    assert "Drop accel" in cli("plan", *job, "--accel", "none")[2]
    assert "not a size" in cli("plan", *job, "--memory", "24")[2]
    assert cli("plan", *job, "--use_peft", "--max_steps", 2, "--output", "run", "--optim", "sgd")[0] == 0
    first = Path("plan.yaml").read_text()
    assert cli("plan", "--config", "plan.yaml")[0] == 0
    assert yaml.safe_load(Path("plan.yaml").read_text()) == yaml.safe_load(first)
    assert cli("train", "--config", "plan.yaml")[0] == 0
    assert json.loads(Path("run/trainer_state.json").read_text())["global_step"] == 2


@pytest.mark.parametrize(
    ("free", "flags", "recomputes"),
    [
        (1 << 40, [], False),
        (1 << 20, [], True),
        (1 << 40, ["--activation_checkpointing"], True),
        (1 << 20, ["--gradient_checkpointing", "false"], False),
    ],
)
def test_train_checkpoints_only_when_needed_or_told_and_never_quantises(cli, job, monkeypatch, free, flags, recomputes):
    monkeypatch.setattr(fitting, "free_memory", lambda device: free)
    out = cli("train", *job, "--use_peft", "--max_steps", 1, *flags)[1]
    assert f"rope: 2 modules, ran {8 if recomputes else 6} times" in out  # four are padding-free's checks
    assert ("Checkpointing is" in out) == (not flags)
    assert "BitsAndBytes" not in out


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
@pytest.mark.parametrize("method", ["train", "grpo"])
def test_what_a_plan_needs_covers_a_run_on_large_pictures(cli, method):
    """GRPO holds the decoded pictures of every batch in a step."""
    from PIL import Image

    from trainboost_kit.testing.vision import save_with_processor

    save_with_processor("model")
    Image.new("RGB", (4000, 3000), "red").save("photo.jpg")
    rows = [{"image": "photo.jpg", "question": f"Which {n}?", "answer": "Red"} for n in range(8)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("pay.py").write_text("def varied(completions, **rest):\n    return [n % 2 for n in range(len(completions))]")
    job = "--model model --data rows.jsonl --use_peft --lora_target_modules .*text_model.*_proj --use_cpu --max_steps 1"
    if method == "grpo":
        job += " --reward_funcs pay.py:varied --num_generations 2 --max_completion_length 3"
        job += " --per_device_train_batch_size 2 --gradient_accumulation_steps 3"
        job += ' --generation_kwargs {"suppress_tokens":[133]}'
    out = cli("plan", *job.split(), *(["--method", method] if method == "grpo" else []), "--memory", "16GB")[1]
    needs = float(re.search(r"^>.* ([\d.]+) GB +fits", out, re.MULTILINE)[1]) * 1e9
    pictures = int(re.search(r"(\d+)MiB of decoded pictures", out)[1]) << 20
    program = "import sys, trainboost_cli.main as m; assert not m.main(sys.argv[1:])"
    program += "; print(open('/proc/self/status').read())"
    command = [sys.executable, "-c", program, method, *job.split(), "--output", "run"]
    status = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=600).stdout
    peak = int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10
    assert needs - pictures < peak <= needs
