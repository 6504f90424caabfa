"""The commands on simulated GPUs, with the Hub offline."""

import json
from functools import partial
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from PIL import Image

from trainboost_devtools.pretend_gpu import counting
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer
from trainboost_kit.testing.vision import save_with_processor

slow = partial(pytest.param, marks=pytest.mark.slow)
CONFIGS = Path(__file__).parents[1] / "configs"
JOB = "--data sums.jsonl --per_device_train_batch_size 2"
STEP = "--per_device_train_batch_size 2 --max_steps 1 --output run"
TRAIN = f"train --data sums.jsonl {STEP}"
LORA = "--use_peft --lora_target_modules q_proj v_proj"
EXPERT_LORA = f"{LORA} --lora_dropout 0 --lora_target_parameters gate_up_proj down_proj"
GENERATE = "generate --prompt hi --max_new_tokens 2 --model"
QUANTIZE = "quantize --data sums.jsonl --output gptq --max_length 16 --samples 4 --group_size 32 --model"
DENSE = {"rms_norm", "rope", "gated_mlp", "lm_head"}
MIXTURE = {"rms_norm", "lm_head", "experts"}

pytestmark = [pytest.mark.filterwarnings("error:.*first-use check"), pytest.mark.usefixtures("stubs_allowed")]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def assert_ran_on_the_gpu(printed, patches):
    assert {name: printed.backends.get(name) for name in patches} == dict.fromkeys(patches, "triton"), printed
    assert printed.backends["unpadding"] not in ("", "reference", "native")


def case(flags, patches, triton="stub", is_slow=True):
    """Interpreting takes half a minute, so cases that only rearrange the same kernels are stubbed."""
    marks = [pytest.mark.pretend_gpu(triton=triton), *[pytest.mark.slow] * is_slow]
    return pytest.param(flags, patches, marks=marks, id=flags.replace(LORA, "lora").replace(f"{CONFIGS}/", ""))


@pytest.mark.parametrize(
    ("flags", "patches"),
    [
        case(f"llama {LORA} --load_in_4bit", {*DENSE, "lora", "quantized_linear"}, "interpret", is_slow=False),
        case(f"mixtral {LORA}", MIXTURE, is_slow=False),
        case(f"mixtral {EXPERT_LORA}", MIXTURE, "interpret"),
        case(f"llama {LORA} --fp16", {*DENSE, "lora"}, "interpret"),
        case(f"gemma2 {LORA}", DENSE, "interpret"),
        case("llama", DENSE),
        case(f"llama {LORA} --activation_checkpointing true", {*DENSE, "lora"}),
        case(f"llama {LORA} --activation_offloading", DENSE),
        case(f"llama {LORA} --packing --max_length 64", DENSE),
        case(f"llama {LORA} --accel {CONFIGS}/multipack.yaml", DENSE),
        case(f"llama {LORA} --sample_prompt hi --eval_fraction 0.2", DENSE),
        case(f"llama {LORA} --load_in_4bit --fp16", {*DENSE, "quantized_linear"}),
        case(f"qwen2 {LORA} --load_in_4bit --use_bnb_nested_quant", {*DENSE, "quantized_linear"}),
        case(f"llama {LORA} --memory_budget 600MiB", DENSE),
        case(f"llama {LORA} --torch_compile --torch_compile_backend aot_eager", DENSE),
        case(f"gpt_oss {LORA}", MIXTURE),
        case("mixtral", MIXTURE),
        case(f"mixtral {LORA} --load_in_4bit", {*MIXTURE, "quantized_linear"}),
        case(f"mixtral {LORA} --memory_budget 600MiB", {"rms_norm", "lm_head"}),
    ],
)
def test_train_runs_the_gpu_kernels(command, flags, patches):
    assert_ran_on_the_gpu(command(f"{TRAIN} --model {flags}"), patches)


ONLINE = "--data sums.jsonl --max_completion_length 3"
GROUPS = f"{ONLINE} --num_generations 2 --reward_funcs pay.py:pay"
METHODS = {
    "dpo": "--data pairs.csv",
    "kto": "--data pairs.csv",
    "reward": "--data pairs.csv",
    "grpo": GROUPS,
    "rloo": GROUPS,
    "distillation": f"{ONLINE} --teacher_model_name_or_path qwen2",
    "classify": "--data classes.csv",
}


@pytest.mark.slow
@pytest.mark.pretend_gpu
@pytest.mark.parametrize("method", METHODS)
def test_each_method_runs_the_gpu_kernels(command, method):
    Path("pairs.csv").write_text("question,chosen,rejected\n1+1?,2,3\n2+2?,4,5\n")
    Path("classes.csv").write_text("text,label\nice,cold\nsun,warm\n")
    Path("pay.py").write_text("def pay(prompts, **rest):\n    return [*range(len(prompts))]")
    printed = command(f"{method} {STEP} --model llama {LORA} {METHODS[method]}")
    assert_ran_on_the_gpu(printed, {"rms_norm", "rope", "gated_mlp", "lora"})


@pytest.mark.slow
@pytest.mark.pretend_gpu
@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
def test_a_hybrid_verifies_and_answers(command, family):
    for part in (tiny_model(family), tiny_tokenizer()):
        part.save_pretrained("hybrid")
    printed = command(f"verify {JOB} --batches 1 --model hybrid --use_peft --lora_target_modules all-linear")
    assert_ran_on_the_gpu(printed, {"recurrent"})
    command(f"{GENERATE} hybrid")


@pytest.mark.slow
@pytest.mark.pretend_gpu
def test_pictures_reach_the_gpu(command):
    save_with_processor("vision")
    Image.new("RGB", (8, 8), "red").save("red.png")
    Path("rows.csv").write_text("image,question,answer\nred.png,Colour?,red\nred.png,And now?,still red\n")
    assert_ran_on_the_gpu(command(f"train {STEP} --model vision {LORA} --data rows.csv"), {"rms_norm", "lm_head"})
    command(f"{GENERATE} run --image red.png")


@pytest.mark.slow
@pytest.mark.pretend_gpu(capability=75, triton="stub")
def test_a_t4_trains_in_float16_and_multiplies_with_cublas(command):
    printed = command(f"{TRAIN} --model mixtral {LORA}")
    assert "under fp16 autocast" in printed
    assert (printed.backends["rms_norm"], printed.backends["experts"]) == ("triton", "cublas")


@pytest.mark.pretend_gpu
@pytest.mark.parametrize("flags", [f"{LORA} --bf16", LORA, f"{LORA} --load_in_4bit --bf16", "--bf16"])
@pytest.mark.slow
def test_verify_passes(command, flags):
    printed = command(f"verify {JOB} --batches 1 --model llama {flags}")
    assert {printed.backends[name] for name in DENSE} == {"triton"}


@pytest.mark.pretend_gpu(triton="off")
@pytest.mark.slow
def test_no_command_needs_a_hub_kernel(command):
    from trainboost_devtools.pretend_gpu.hub import FETCHED

    command(f"plan {JOB} --model llama {LORA}")
    command(f"{TRAIN} --model llama {LORA} --save_steps 1")
    assert "from run/checkpoint-1" in command(f"{TRAIN} --model llama {LORA} --max_steps 2 --resume_from_checkpoint")
    for line in (f"{GENERATE} run", f"{GENERATE} run --memory_budget 600MiB", "merge --model run --output merged"):
        command(line)
    command("shard --model llama --output sharded")
    command(f"{QUANTIZE} llama")
    command(f"{GENERATE} gptq")
    assert not FETCHED


@pytest.mark.slow
@pytest.mark.pretend_gpu(triton="stub")
@pytest.mark.parametrize(("family", "patches"), [("llama", DENSE), ("gemma2", DENSE), ("mixtral", MIXTURE)])
def test_a_quantised_model_trains_answers_and_merges(command, family, patches):
    command(f"{QUANTIZE} {family}")
    assert_ran_on_the_gpu(command(f"{TRAIN} --model gptq {LORA}"), {*patches, "quantized_linear"})
    command(f"{GENERATE} run")
    # Stubbed kernels compute nothing, so the logits that training recorded are not this model's.
    assert "not those" in command("merge --model run --output merged", status=2)
    Path("run/trainboost_trained.json").unlink()
    command("merge --model run --output merged")
    command(f"{TRAIN} --model gptq {LORA} --memory_budget 600MiB --overwrite")


@pytest.mark.slow
@pytest.mark.pretend_gpu
@pytest.mark.parametrize("flags", ["", "--load_in_4bit", "--memory_budget 4GiB"])
def test_use_cpu_leaves_the_gpu_alone(command, flags):
    with counting() as counts:
        command(f"{TRAIN} --model llama {LORA} --use_cpu {flags}")
    assert not counts.launches


@pytest.mark.pretend_gpu(triton="off")
def test_a_failed_load_names_its_cause(command):
    asked = command(f'{TRAIN} --model llama --model_init_kwargs {{"use_kernels":true}}', status=2)
    assert "Can't get a kernel from the Hub" in asked
    mistyped = command(f"{TRAIN} --model llama --attn_implementation quick", status=2)
    assert "quick" in mistyped
    assert "--model takes" not in asked + mistyped
    Path("llama/model.safetensors").unlink()
    assert "--model takes" in command(f"{TRAIN} --model llama", status=2)


@pytest.mark.slow
@pytest.mark.pretend_gpu(triton="off")
def test_a_stock_run_keeps_the_hub_kernels_that_it_can_fetch(command, monkeypatch):
    from trainboost_devtools.pretend_gpu.hub import FETCHED

    line, notice = f"{TRAIN} --model llama --accel none --overwrite", "goes without them"
    assert notice in command(line)
    FETCHED.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    assert notice not in command(line)
    assert FETCHED


@pytest.mark.pretend_gpu(gpus=2, triton="off")
def test_of_two_gpus_a_job_that_fits_uses_one_with_the_same_batch(command):
    assert "Add --nproc 2" in command(f"{TRAIN} --model llama {LORA} --save_steps 1")
    assert torch.cuda.max_memory_allocated(1) == 0
    assert json.loads(Path("run/checkpoint-1/trainer_state.json").read_text())["train_batch_size"] == 2


@pytest.mark.pretend_gpu(gpus=2, triton="off")
@pytest.mark.parametrize("flags", [LORA, slow(f"{LORA} --load_in_4bit"), slow("--accel none")])
def test_of_two_gpus_a_job_that_does_not_fit_is_split(command, monkeypatch, flags):
    monkeypatch.setattr("trainboost_cli.memory.fitting.free_memory", lambda device: 1 << 20)
    assert "split over 2 GPUs" in command(f"{TRAIN} --model llama {flags}")
    assert torch.cuda.max_memory_allocated(1) > 0


@pytest.mark.slow
@pytest.mark.pretend_gpu(gpus=2, triton="off")
def test_nproc_gives_each_gpu_a_rank(command):
    printed = command(f"{TRAIN} --model llama {LORA} --nproc 2")
    assert "on 2 ranks together" in printed
    assert printed.backends["buckets"] == "nccl"
