"""Quantised experts, with no other plugin."""

import json
import random

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from trainboost import AccelerationFramework, TrainboostError
from trainboost_kit.contracts.experts import WEIGHTS, find_experts
from trainboost_kit.testing.models import ADAPTATIONS, MIXTURES, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, dense_twin, train_two_steps
from trainboost_peft.commands import quantize
from trainboost_peft.patches.experts import loader as experts_loader

pytestmark = pytest.mark.filterwarnings("ignore:Rounding")

ROUNDING = {"from_quantized": False, "group_size": 16}
SECTIONS = {"bitsandbytes": {"double_quant": True}, "auto_gptq": ROUNDING}


def expert_bytes(model):
    return sum(weight.nbytes for experts in find_experts(model).values() for weight in experts.parameters())


@pytest.mark.parametrize("name", ["bitsandbytes", pytest.param("auto_gptq", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.one_each
def test_updates_equal_those_of_dense_experts_with_the_same_weights(saved, section, family, name):
    folder, config, adapt = saved(family), section(name, **SECTIONS[name]), ADAPTATIONS["expert LoRA"]
    stock = train_two_steps(dense_twin(folder, config), random_examples(), None, adapt())
    ours = train_two_steps(folder, random_examples(), config, adapt())
    assert_parity(ours.updates, stock.updates)
    assert all(record.active and not record.fallbacks for record in next(iter(ours.report.values())).patches.values())


@pytest.mark.parametrize("name", SECTIONS)
def test_the_experts_really_shrink(saved, load, name):
    """By the share of bytes, since a loader can silently leave experts dense."""
    folder = saved("mixtral", hidden_size=256, intermediate_size=256, dtype=torch.bfloat16)
    options = {"from_quantized": False} if name == "auto_gptq" else {}
    ours, dense = load(name, folder, {"dtype": "auto"}, **options), AutoModelForCausalLM.from_pretrained(folder)
    assert 0.25 < expert_bytes(ours) / expert_bytes(dense) < 0.29


@pytest.mark.parametrize("from_memory", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss"])
def test_each_of_twelve_experts_is_bitsandbytes_rounding_of_its_own_weight(
    saved, load, monkeypatch, family, from_memory
):
    read, from_disk = experts_loader._dense_part, set()
    monkeypatch.setattr(experts_loader, "_dense_part", lambda *args: from_disk.add(bool(args[1])) or read(*args))
    if from_memory:
        monkeypatch.setattr(experts_loader.ExpertsLoader, "set_aside", lambda *args: None)
    ours = find_experts(load("bitsandbytes", saved(family, num_local_experts=12)))
    assert from_disk == {not from_memory}
    for name, experts in find_experts(tiny_model(family, num_local_experts=12)).items():
        for key, whole in experts.named_parameters():
            turn = (lambda each: each.t().contiguous()) if experts.is_transposed else torch.clone
            expected = (
                [turn(dequantize_4bit(*quantize_4bit(turn(each), quant_type="nf4"))) for each in whole.data]
                if key in WEIGHTS
                else [*whole.data]
            )
            torch.testing.assert_close(getattr(ours[name], key).clone(), torch.stack(expected))


def test_experts_may_be_kept_dense_and_only_then_saved(saved, load, section, logits, tmp_path):
    folder, framework = saved("mixtral"), AccelerationFramework(section("bitsandbytes"))
    skipping = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["experts", "lm_head"])
    model = framework.model_loader(folder, quantization_config=skipping)
    assert "keep them dense" in str(framework.report())
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(logits(load("bitsandbytes", tmp_path / "saved")), logits(model))
    with pytest.raises(TrainboostError, match="no format"):
        load("bitsandbytes", folder).save_pretrained(tmp_path / "refused")


def test_a_stock_checkpoints_dense_experts_are_quantised(saved, load, logits, tmp_path):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(saved("mixtral"), quantization_config=settings).save_pretrained(
        tmp_path / "nf4"
    )
    torch.testing.assert_close(*(logits(load("bitsandbytes", tmp_path / each)) for each in ("nf4", "dense")))


def per_expert(made, names, block):
    """Rewrites a random checkpoint's experts as the GPTQ tools store them."""
    for name, experts in find_experts(made.model).items():
        for key in WEIGHTS:
            del made.tensors[f"{name}.{key}"]
        for index, (both, down) in enumerate(zip(experts.gate_up_proj.data, experts.down_proj.data, strict=True)):
            for part, weight in zip(names, (*both.chunk(2), down), strict=True):
                made.quantize(f"{name}.{index}.{part}".replace(".mlp.", block), 4, 16, weight.t())
    return made


@pytest.mark.parametrize(
    ("family", "names", "block"),
    [
        ("mixtral", ("w1", "w3", "w2"), ".block_sparse_moe."),
        ("mixtral", ("gate_proj", "up_proj", "down_proj"), ".mlp."),
        ("qwen2_moe", ("gate_proj", "up_proj", "down_proj"), ".mlp."),
    ],
)
def test_per_expert_gptq_checkpoints(checkpoint, load, logits, family, names, block):
    """Act-order and a short last group use the right scales, and expert 10 doesn't sort before expert 2."""
    count = {"num_local_experts" if family == "mixtral" else "num_experts": 12}
    made = per_expert(checkpoint(family, dense=["shared_expert_gate"], **count), names, block)
    ours = load("auto_gptq", made.write(shards=3))
    torch.testing.assert_close(logits(ours), logits(made.model), rtol=1e-4, atol=1e-4)
    assert expert_bytes(ours) < 0.25 * expert_bytes(made.model)


@pytest.mark.parametrize(
    ("suffix", "spoil", "message"),
    [
        ("qweight", None, "up_proj of expert 2, it has no qweight"),
        ("scales", lambda tensor: tensor[:-1].clone(), "expert 2, its scales"),
        ("g_idx", lambda tensor: tensor + 9, "expert 2, its g_idx"),
    ],
)
def test_a_bad_expert_is_named(checkpoint, load, suffix, spoil, message):
    made, key = (
        per_expert(checkpoint("mixtral"), ("w1", "w3", "w2"), ".mlp."),
        f"model.layers.1.mlp.experts.2.w3.{suffix}",
    )
    tensor = made.tensors.pop(key)
    made.tensors |= {key: spoil(tensor)} if spoil else {}
    with pytest.raises(TrainboostError, match=message):
        load("auto_gptq", made.write())


def test_a_missing_dense_expert_is_named(saved, load):
    path = saved("qwen3_moe") / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(path).items() if "1.mlp.experts.3.up" not in key}
    save_file(tensors, path)
    with pytest.raises(TrainboostError, match=r"layers\.1\.mlp\.experts .* expert 3 has no gate_up_proj"):
        load("bitsandbytes", path.parent)


@pytest.mark.parametrize(("family", "key"), [("mixtral", "w1"), ("granitemoe", "up_proj"), ("gpt_oss", "down_proj")])
def test_quantize_calibrates_each_expert_and_the_result_saves_again(saved, load, logits, tmp_path, family, key):
    (tmp_path / "text.txt").write_text("".join(random.Random(0).choices("abcdefgh ", k=3000)))
    folder, flags = saved(family), ["--max_length", "32", "--bits", "8", "--eval_samples", "0"]
    quantize.run(
        ["--model", str(folder), "--data", str(tmp_path / "text.txt"), "--output", str(tmp_path / "a"), *flags]
    )
    model = load("auto_gptq", tmp_path / "a")
    for name, experts in find_experts(tiny_model(family)).items():
        for part, weight in experts.named_parameters():
            assert (getattr(model.get_submodule(name), part) - weight).norm() <= 0.03 * weight.norm()
    model.save_pretrained(tmp_path / "b")
    first, second = (load_file(tmp_path / each / "model.safetensors") for each in "ab")
    assert any(name.endswith(f"experts.3.{key}.qweight") for name in first)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert json.loads((tmp_path / "b/config.json").read_text())["quantization_config"]["quant_method"] == "gptq"


def test_packed_experts_survive_casts(saved, load):
    model = load("bitsandbytes", saved("gpt_oss"), double_quant=True)
    experts = model.model.layers[0].mlp.experts
    before = experts.down_proj.clone()
    assert model.to(torch.bfloat16)(torch.tensor([[3, 4]])).logits.dtype == experts.down_proj.dtype == torch.bfloat16
    assert torch.equal(experts.float().down_proj.clone(), before)
