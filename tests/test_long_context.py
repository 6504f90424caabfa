"""An activation budget beside the other plugins, under every method, and in the commands."""

import re
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from types import SimpleNamespace

import pytest
import torch
import transformers
from peft import get_peft_model

from trainboost import AccelerationFramework
from trainboost_devtools.budgets import LEVELS, budget_for, estimate_for
from trainboost_devtools.jobs import TinyJob, assert_like_one_process
from trainboost_devtools.methods import METHODS, assert_method_parity
from trainboost_devtools.tensor_memory import activation_peak
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.models.activations import Estimate
from trainboost_kit.testing.models import ADAPTATIONS, FAMILIES, HYBRIDS, MIXTURES, lora_config, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients
from trainboost_long_context.patches.checkpoint_stack import CheckpointStack

KERNELS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}, "moe": {"megablocks": {}}}
TARGETS = r".*\.([qkvo]_proj|qkv_proj|q_b_proj|mlp.(gate|up|down)_proj|in_proj.*|input_linear|w1)"


def make(family, lora=True):
    settings = (FAMILIES | MIXTURES | HYBRIDS)[family]
    sizes = {"intermediate_size": 448, "max_position_embeddings": 8192}
    sizes |= {key: settings[key] * 2 for key in ("layer_types", "layers_block_type") if key in settings}
    sizes |= {key: 160 for key in ("moe_intermediate_size", "shared_intermediate_size") if key in settings}
    model = tiny_model(family, num_hidden_layers=2 * settings.get("num_hidden_layers", 2), **sizes)
    targets = r".*\.[qo]_proj" if family in MIXTURES else TARGETS
    return get_peft_model(model, lora_config(target_modules=targets)) if lora else model


def held_to(model, level, length):
    budget = budget_for(level, estimate_for(model, 1, length, KERNELS))
    framework = AccelerationFramework(
        {"plugins": {"training": KERNELS | {"long_context": {"activation_budget": f"{budget}B"}}}}
    )
    ids = torch.randint(2, 131, (1, length), generator=torch.Generator().manual_seed(0))
    return framework.augmentation(model)[0], {"input_ids": ids, "labels": ids, "use_cache": False}, budget, framework


@pytest.mark.one_each("level")
@pytest.mark.parametrize("length", [300, 1100])
@pytest.mark.parametrize(
    "family", ["qwen3_5_text", "qwen3_moe", *{**FAMILIES, "mixtral": 0, "gpt_oss": 0, "granitemoehybrid": 0, "lfm2": 0}]
)
@pytest.mark.parametrize("level", LEVELS)
def test_the_peak_is_within_the_budget_and_the_gradients_are_stocks(level, family, length):
    has_lora = length > 300
    model, batch, budget, framework = held_to(make(family, has_lora), level, length)
    assert activation_peak(model, lambda: model(**batch).loss.backward()) <= budget
    assert_parity(gradients(model, batch), gradients(make(family, has_lora), batch))
    calls = framework.report()["LongContextPlugin"].patches
    assert LEVELS[level] <= calls.keys() if level != "all" else calls.keys() == {"activation_budget"}


@pytest.mark.slow
def test_attention_is_linear_in_length_on_the_reference(monkeypatch):
    monkeypatch.setattr("trainboost_padding_free.ops.blockwise.SCORE_BYTES", 1 << 18)

    def peak(length):
        model, batch, budget, _ = held_to(make("gemma2"), "least", length)
        found = activation_peak(model, lambda: model(**batch).loss.backward())
        assert found <= budget
        return found

    with use_backend("reference"):
        assert peak(1600) < 2 * peak(800)


@pytest.fixture
def saving_all(monkeypatch):
    """Whatever the budget, every layer is recomputed in tiles, and its input offloaded."""
    monkeypatch.setattr("trainboost_long_context.patches.recompute_planner._AMPLE", 1e12)
    monkeypatch.setattr(Estimate, "needs", lambda self, budget: self.tiled._replace(tile=7))
    monkeypatch.setattr(Estimate, "offloaded", lambda self, budget: 1)
    trim = CheckpointStack.trim
    monkeypatch.setattr(CheckpointStack, "trim", lambda self, device, _, attention: trim(self, device, 0, attention))
    monkeypatch.setattr("trainboost_streaming.patches.budget.return_freed_memory", lambda size: None)


STACKS = {
    "experts": ("qwen3_moe", {}, ADAPTATIONS["expert LoRA"]),
    "NF4 experts": ("mixtral", {}, ADAPTATIONS["expert LoRA"]),
    "NF4": ("llama", {}, lora_config),
    "hybrid": ("qwen3_5_text", {}, lambda: None),
    "streaming": ("llama", {"layer_streaming": {"resident_layers": 0}}, lora_config),
    "DDP": ("llama", {"distributed": {"ddp": {}}}, lambda: None),
    "FSDP": ("llama", {"distributed": {"fsdp": {}}}, lambda: None),
    "FSDP NF4": ("llama", {"distributed": {"fsdp": {}}}, lora_config),
}


@pytest.mark.usefixtures("saving_all")
@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=[pytest.mark.slow] * (each not in ("experts", "NF4", "streaming"))) for each in STACKS],
)
def test_a_stack_equals_stock(tmp_path, name):
    family, sections, adapter = STACKS[name]
    tiny_model(family).save_pretrained(tmp_path / "model")
    plugins = {"training": KERNELS | sections | {"long_context": {"activation_budget": "1GB"}}}
    plugins |= {"peft": {"quantization": {"bitsandbytes": {}}}} if "NF4" in name else {}
    job = TinyJob(tmp_path / "model", tmp_path / "ours", plugins, adapter)
    calls = assert_like_one_process(job, 1 + ("distributed" in sections))[0].calls()
    assert all(calls[each] for each in (*LEVELS["least"], "unpadding"))


@pytest.mark.one_each
@pytest.mark.usefixtures("saving_all")
@pytest.mark.parametrize("has_lora", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_a_method_equals_stock(method, has_lora):
    # With the policy's own weights, rounding would decide DPO's first ties.
    parts = (lambda: {"ref_model": tiny_model(seed=1)}) if (method, has_lora) == ("dpo", False) else dict
    config = {"plugins": {"training": KERNELS | {"long_context": {}}}}
    run = assert_method_parity(method, config, has_lora=has_lora, parts=parts)
    assert all(run.report["LongContextPlugin"].patches[each].calls for each in LEVELS["least"])


@pytest.mark.parametrize(("memory", "tokens"), [("24GB", 131_072), ("80GB", 500_000)])
@pytest.mark.one_each
def test_the_plan_for_llama_8b(command, memory, tokens):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, max_position_embeddings=131072).save_pretrained("8b")
    job = "--model 8b --use_peft --load_in_4bit --lora_r 32 --lora_target_modules all-linear --device gpu"
    printed = command(f"plan {job} --memory {memory} --per_device_train_batch_size 1 --max_length {tokens}")
    assert int(re.search(r"longest context that fits is ([\d,]+)", printed)[1].replace(",", "")) >= tokens
    assert re.search("Chose quantised, budgeted, with .* GB of host memory", printed)
    assert "activation_budget" in Path("plan.yaml").read_text()


def test_train_keeps_to_a_budget_or_takes_one_by_itself(command, monkeypatch):
    Path("long.txt").write_text("".join(f"{n} and so on " * 40 + "\n" for n in range(8)))
    train = partial(str.format, "train --model llama --data long.txt --max_steps 2 --overwrite --output run {}")
    least = re.search(r"least that works is (\S+):", command(train("--activation_budget 1MB"), status=2))[1]
    assert {"recomputation"} <= command(train(f"--activation_budget {least}")).backends.keys()
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
        assert "Set TMPDIR" in command(train(f"--activation_budget {least}"), status=2)
    for clash in ("--activation_checkpointing false", "--activation_offloading", "--accel none"):
        assert "Drop one" in command(train(f"--activation_budget 1GB {clash}"), status=2)
    needed = float(re.search(r"dense .*? GB +([\d.]+) GB", command("plan --model llama --data long.txt"))[1])
    monkeypatch.setattr("trainboost_cli.memory.fitting.free_memory", lambda device: int(needed * 1e9) - 5_100_000)
    assert "replaced by an activation budget" in command(train(""))


@pytest.mark.usefixtures("saving_all")
@pytest.mark.slow
def test_a_full_scratch_disk_loses_no_checkpoint(command, monkeypatch):
    def open_file(dir):
        return Path("/dev/full").open("r+b") if Path("run/checkpoint-1").exists() else TemporaryFile()

    job = "train --model llama --data sums.jsonl --max_steps 2 --save_steps 1 --output run --activation_budget 1GB"
    with monkeypatch.context() as patch:
        patch.setattr(
            "trainboost_long_context.ops.offload.tempfile",
            SimpleNamespace(TemporaryFile=open_file, gettempdir=lambda: "."),
        )
        assert "No space left on device" in command(job, status=2)
    command(f"{job} --resume_from_checkpoint")
