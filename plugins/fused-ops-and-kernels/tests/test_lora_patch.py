import pytest
import torch
from peft import get_peft_model

from trainboost_kit.testing.models import lora_config, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients

BATCH = padded_batch(random_examples(3))


def compare(fuse, build, change=lambda model: None):
    """Patches first and changes afterwards, since adapters may be switched at any time."""
    stock, ours = build(), build()
    records = fuse(ours)
    for model in (stock, ours):
        change(model)
    assert_parity(gradients(ours, BATCH), gradients(stock, BATCH))
    return records()["lora"]


def adapted(**options):
    return lambda: get_peft_model(tiny_model(), lora_config(**options))


@pytest.mark.parametrize(
    "options",
    [
        {"lora_dropout": 0.4},
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2, "down_proj": 7}, "alpha_pattern": {"up_proj": 1}},
        {"bias": "all"},
        {"target_modules": ["v_proj", "down_proj"]},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.one_each("options")
@pytest.mark.slow_where(backend="triton")
def test_these_are_fused_and_match_peft(fuse, options, backend):
    record = compare(fuse, adapted(**options))
    assert record.calls == len(record.patched) > 0


@pytest.mark.parametrize(("options", "reason"), [({"use_dora": True}, "DoRA"), ({"lora_bias": True}, "has a bias")])
def test_these_fall_back_to_peft(fuse, options, reason):
    record = compare(fuse, adapted(**options))
    assert not record.active
    assert reason in str(record)


def test_several_adapters_at_once(fuse):

    def add_second(model):
        torch.manual_seed(1)
        model.add_adapter("second", lora_config(r=3, lora_dropout=0.2, target_modules=["q_proj", "up_proj"]))
        model.base_model.set_adapter(["default", "second"])

    assert compare(fuse, adapted(), add_second).calls == 14


def test_disabled_merged_and_mixed_adapters(fuse):

    def logits(model):
        inputs = {"input_ids": BATCH["input_ids"]}
        found = [model.eval()(**inputs, adapter_names=["default", "__base__", "default"]).logits]
        with model.disable_adapter():
            found.append(model(**inputs).logits)
        model.merge_adapter()
        found.append(model(**inputs).logits)
        model.unmerge_adapter()
        return [*found, model(**inputs).logits, model.merge_and_unload()(**inputs).logits]

    ours = adapted(lora_dropout=0.5)()
    fuse(ours)
    torch.testing.assert_close(logits(ours), logits(adapted(lora_dropout=0.5)()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("child", "fused"), [("base_layer", 14), ("lora_A.default", 13), ("lora_B.default", 13)])
def test_hooks_on_a_layers_children_still_run(fuse, child, fused):
    """Sharding gathers weights in such hooks."""

    def hook(model):
        layer = model.get_submodule(f"base_model.model.model.layers.0.mlp.up_proj.{child}")
        layer.register_forward_hook(lambda module, args, output: output * 1.5)

    assert compare(fuse, adapted(), hook).calls == fused


def test_over_a_four_bit_base(fuse, tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    tiny_model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)

    def build():
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantization, device_map="cpu")
        torch.manual_seed(0)
        return get_peft_model(model, lora_config(lora_dropout=0.1)).train()

    assert compare(fuse, build).calls == 14
