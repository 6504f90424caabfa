import copy
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel, get_peft_model

from trainboost import AccelerationFramework, TrainboostError
from trainboost_kit.patching.parity import relative_errors
from trainboost_kit.testing.models import FAMILIES, lora_config, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, dense_twin, gradients, train_two_steps
from trainboost_peft.patches.layer import quantized_layers


def adapted(folder, config, dtype=torch.float32, **lora):
    framework = AccelerationFramework(config)
    model = framework.model_loader(folder, dtype=dtype)
    model, remaining = framework.augmentation(model, SimpleNamespace(seed=0), (lora_config(**lora),))
    assert remaining == (None,)
    return model.train()


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_updates_equal_those_of_dense_lora_on_the_same_weights(checkpoint, section, family):
    made = checkpoint(family)
    ours = train_two_steps(made.write(), random_examples(), section("auto_gptq"), lora_config())
    assert_parity(ours.updates, train_two_steps(made.model, random_examples(), None, lora_config()).updates)
    record = ours.report["GptqPlugin"].patches["quantized_linear"]
    assert (record.calls, record.backend) == (4 * len(record.patched), "native")


@pytest.mark.parametrize(
    ("lora", "arguments"),
    [
        ({"lora_dropout": 0.3}, {"activation_checkpointing": True}),
        ({"use_dora": True}, {}),
        ({"bias": "all", "modules_to_save": ["norm"], "target_modules": ["v_proj"]}, {}),
    ],
    ids=["dropout and checkpointing", "DoRA", "biases and whole modules"],
)
def test_other_ways_to_adapt(quantized, lora, arguments):
    folder, config = quantized
    stock = train_two_steps(dense_twin(folder, config), random_examples(), None, lora_config(**lora), **arguments)
    ours = train_two_steps(folder, random_examples(), config, lora_config(**lora), **arguments)
    assert_parity(ours.updates, stock.updates)


def test_in_bfloat16_nothing_large_is_upcast_and_the_error_is_stocks(quantized):
    ours, batch = adapted(*quantized, torch.bfloat16), padded_batch(random_examples(4))
    frozen = {p.dtype for p in ours.parameters() if p.is_floating_point() and not p.requires_grad}
    assert (frozen, {p.dtype for p in ours.parameters() if p.requires_grad}) == ({torch.bfloat16}, {torch.float32})
    stock, exact = copy.deepcopy(ours), copy.deepcopy(ours).double()
    stock.get_base_model().dequantize(torch.bfloat16)
    exact.get_base_model().dequantize(torch.float64)
    truth = gradients(exact, batch)
    our_error, stock_error = (
        sum(relative_errors(gradients(model, batch, autocast=torch.bfloat16), truth).values())
        for model in (ours, stock)
    )
    assert our_error <= 1.5 * stock_error


def test_packed_tensors_survive_casts(quantized):
    model = AccelerationFramework(quantized[1]).model_loader(quantized[0], dtype=torch.float32)
    layer = model.model.layers[0].mlp.up_proj
    before, weight = copy.deepcopy(layer.state_dict()), layer.weight.clone()
    assert model.to(torch.bfloat16)(torch.tensor([[3, 4]])).logits.dtype == layer.weight.dtype == torch.bfloat16
    assert torch.equal(layer.half().double().float().weight.clone(), weight)
    after = layer.state_dict()
    assert not torch.equal(after.pop("bias"), before.pop("bias"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_state_dict_loads_back(quantized):
    model = AccelerationFramework(quantized[1]).model_loader(quantized[0], dtype=torch.float32)
    first, second = (block.mlp.up_proj for block in model.model.layers)
    assert not torch.equal(first.weight.clone(), second.weight.clone())
    second.load_state_dict(first.state_dict())
    assert torch.equal(first.weight.clone(), second.weight.clone())


@pytest.mark.slow
def test_sharded_in_mixed_precision_over_two_ranks(quantized, tmp_path):
    """Packed bytes, scales and act-order groups survive sharding and its casts."""
    worker = [sys.executable, Path(__file__).with_name("sharded_worker.py"), quantized[0], json.dumps(quantized[1])]
    ranks = [subprocess.Popen([*worker, tmp_path / "store", str(rank)], stderr=subprocess.PIPE) for rank in range(2)]
    try:
        errors = [rank.communicate(timeout=240)[1].decode() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], errors


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_into_packed_weights_is_refused(quantized, safe_merge):
    """Rounding back to 4 bits would erase the update."""
    with pytest.raises(TrainboostError, match="trainboost merge"):
        adapted(*quantized).merge_and_unload(safe_merge=safe_merge)


def test_the_adapter_opens_in_stock_peft_and_records_its_base(quantized, logits, tmp_path):
    (folder, config), output = quantized, tmp_path / "adapter"
    ours = adapted(folder, config)
    ours.save_pretrained(output)
    stock = PeftModel.from_pretrained(dense_twin(folder, config), output)
    torch.testing.assert_close(logits(stock), logits(ours), rtol=1e-4, atol=1e-4)
    record = json.loads((output / "trainboost_base.json").read_text())
    assert (record["format_version"], record["name"], record["dtype"]) == (1, str(folder), "float32")
    assert record["quantization"].get("bits") == 4 or record["sections"]["bitsandbytes"]["double_quant"]


def test_every_adapter_records_its_own_base(saved, section, tmp_path):
    framework, folders = AccelerationFramework(section("bitsandbytes")), (saved(), saved(name="other", seed=1))
    first, second = (framework.model_loader(folder) for folder in folders)
    first = framework.augmentation(first, None, (lora_config(),))[0]
    first.add_adapter("extra", lora_config())
    first.save_pretrained(tmp_path / "a")
    second.add_adapter(lora_config())
    framework.augmentation(second)[0].save_pretrained(tmp_path / "b")
    names = [
        json.loads((tmp_path / each / "trainboost_base.json").read_text())["name"] for each in ("a", "a/extra", "b")
    ]
    assert names == [str(folders[0]), str(folders[0]), str(folders[1])]
    framework.augmentation(second, SimpleNamespace(resume_from_checkpoint=tmp_path / "b"))
    with pytest.raises(TrainboostError, match="other base weights"):
        framework.augmentation(second, SimpleNamespace(resume_from_checkpoint=tmp_path / "a"))


def test_adapters_may_be_left_to_the_trainer(saved, section, tmp_path):
    folder, config = saved(), section("bitsandbytes", no_peft_model=True)
    framework, peft_config = AccelerationFramework(config), lora_config()
    assert framework.augmentation(framework.model_loader(folder), None, (peft_config,))[1] == (peft_config,)
    run = train_two_steps(folder, random_examples(), config, lora_config())
    assert_parity(
        run.updates, train_two_steps(folder, random_examples(), section("bitsandbytes"), lora_config()).updates
    )
    run.trainer.save_model(tmp_path / "adapter")
    assert (tmp_path / "adapter/trainboost_base.json").exists()


def test_what_cannot_train_is_refused_before_the_model_changes(quantized):
    framework, args = AccelerationFramework(quantized[1]), SimpleNamespace(seed=0)
    model = framework.model_loader(quantized[0])
    for each, peft_config, message in (
        (model, None, "only adapters can train"),
        (model, lora_config(init_lora_weights="pissa"), "pissa"),
        (model, lora_config(modules_to_save=["mlp"]), "modules_to_save"),
        (tiny_model(), lora_config(), "model_loader"),
    ):
        with pytest.raises(TrainboostError, match=message):
            framework.augmentation(each, args, (peft_config,))
    assert all(".base_layer" not in name for name in quantized_layers(model))
    framework.augmentation(get_peft_model(model, lora_config()), args)


def test_a_packed_tensor_that_has_shrunk_is_never_read(quantized):
    folder, config = quantized
    layer = AccelerationFramework(config).model_loader(folder, dtype="float32").model.layers[0].mlp.up_proj
    layer.qweight.data = layer.qweight.data[:1].clone()
    with pytest.raises(ValueError, match="qweight has"):
        layer(torch.randn(2, layer.in_features))
