"""Models on simulated GPUs: with the Hub's kernels in them, and split over two."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from trainboost import AccelerationFramework
from trainboost_kit.testing.models import FAMILIES, MIXTURES, lora_config, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, train_two_steps

KERNELS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
NF4 = {"peft": {"quantization": {"bitsandbytes": {}}}}
SPLIT = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
SPLIT |= {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}


def plugins(family, more=None):
    experts = {"moe": {"megablocks": {}}} if family in MIXTURES else {}
    return {"plugins": {"training": KERNELS | experts, **(more or {})}}


def load(folder, config=None, **options):
    framework = config and AccelerationFramework(config)
    is_ours = framework and framework.requires_custom_loading
    return (framework.model_loader if is_ours else AutoModelForCausalLM.from_pretrained)(folder, **options)


def has_hub_kernels(model):
    functions = [each for module in model.modules() for each in vars(module).get("_kernel_funcs", {}).values()]
    return any("_kernel_repo" in vars(each) for each in (*model.modules(), *functions))


@pytest.mark.pretend_gpu(triton="off")
@pytest.mark.parametrize(
    ("families", "more"),
    [
        (["llama", "mixtral"], None),
        (["mixtral"], NF4),
        pytest.param([*FAMILIES, *MIXTURES], None, marks=pytest.mark.slow),
        pytest.param(["llama", *MIXTURES], NF4, marks=pytest.mark.slow),
    ],
)
@pytest.mark.one_each
def test_hub_kernels_change_nothing_about_what_is_patched(tmp_path, families, more):
    """They run on a GPU alone, and probes run on the CPU."""
    pytest.importorskip("kernels")
    for family in families:
        tiny_model(family).save_pretrained(tmp_path / family)
        config, runs = plugins(family, more), []
        for use_kernels in (False, True):
            model = load(tmp_path / family, config, device_map="cuda", use_kernels=use_kernels)
            assert has_hub_kernels(model) == use_kernels
            adapter = lora_config(target_modules=["o_proj"])
            runs.append(train_two_steps(model, random_examples(), config, adapter, use_cpu=False, max_steps=1))
        assert str(runs[1].report) == str(runs[0].report)
        assert family not in MIXTURES or runs[1].report["MoePlugin"].patches["experts"].active
        assert_parity(runs[1].updates, runs[0].updates)


@pytest.mark.pretend_gpu(triton="off")
def test_the_frameworks_loads_fetch_hub_kernels_only_when_asked(tmp_path):
    pytest.importorskip("kernels")
    tiny_model().save_pretrained(tmp_path)
    gptq = {"peft": {"quantization": {"auto_gptq": {"from_quantized": False, "group_size": 16}}}}
    for sections in (NF4, gptq, {"training": {"layer_streaming": {}}}):
        assert not has_hub_kernels(load(tmp_path, {"plugins": sections}, device_map="cuda"))
        assert has_hub_kernels(load(tmp_path, {"plugins": sections}, device_map="cuda", use_kernels=True))


@pytest.mark.parametrize(
    ("family", "adapter"),
    [
        pytest.param("llama", lora_config, marks=pytest.mark.pretend_gpu(gpus=2, triton="off")),
        *(
            pytest.param(family, adapter, marks=[pytest.mark.pretend_gpu(gpus=2), pytest.mark.slow])
            for family, adapter in [("llama", lora_config), ("llama", lambda: None), ("mixtral", lambda: None)]
        ),
    ],
)
def test_a_split_model_learns_what_stock_learns_on_one_gpu(tmp_path, family, adapter):
    tiny_model(family).save_pretrained(tmp_path)
    runs = []
    for config, places in ((None, "cuda"), (plugins(family), SPLIT)):
        model = load(tmp_path, device_map=places, use_kernels=False)
        with pytest.MonkeyPatch.context() as patch:
            if config is None:  # or the trainer would take nn.DataParallel
                patch.setattr(torch.cuda, "device_count", lambda: 1)
            runs.append(
                train_two_steps(model, random_examples(prefix=3), config, adapter(), use_cpu=False, max_steps=1)
            )
    stock, ours = runs
    assert {each.device.index for each in ours.updates.values()} == {0, 1}
    assert_parity({name: each.to(0) for name, each in ours.updates.items()}, stock.updates)
    records = {name: record for plugin in ours.report.values() for name, record in plugin.patches.items()}
    assert all(records[name].active and not records[name].fallbacks for name in ("rms_norm", "lm_head", "unpadding"))
