import json
import shutil

import pytest
import torch
from peft import IA3Config, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainboost import AccelerationFramework, TrainboostError
from trainboost_kit.models.saved import SavedModel
from trainboost_kit.testing.models import lora_config
from trainboost_peft.commands import merge


@pytest.fixture
def adapter(tmp_path):
    """Saves an adapter whose every trainable tensor has moved, and gives the adapted model."""

    def save(folder, config=None, peft_config=None, size=1.0):
        peft_config = peft_config or lora_config()
        if config:
            framework = AccelerationFramework(config)
            model = framework.augmentation(framework.model_loader(folder, dtype="float32"), None, (peft_config,))[0]
        else:
            model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), peft_config)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = size * (weight + 0.05 * torch.randn_like(weight))
        model.save_pretrained(tmp_path / "adapter")
        return model

    return save


@pytest.fixture
def merged(tmp_path):
    def run(*flags):
        shutil.rmtree(tmp_path / "merged", ignore_errors=True)
        assert merge.run([*map(str, ("--model", tmp_path / "adapter", "--output", tmp_path / "merged", *flags))]) == 0
        assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template
        assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
        model, info = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
        assert not any(info.values())
        return model

    return run


@pytest.mark.parametrize("lora", [{}, {"use_dora": True}, {"target_modules": ["v_proj"], "bias": "all"}], ids=str)
def test_a_small_update_survives_the_merge(quantized, adapter, merged, logits, lora):
    """Rounding back to 4 bits would erase it."""
    model = adapter(*quantized, lora_config(**lora), size=1 if lora else 0.1)
    expected = logits(model)
    torch.testing.assert_close(logits(merged()), expected, rtol=1e-4, atol=1e-4)
    if not lora:
        with model.disable_adapter():
            assert (logits(model) - expected).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("gpt2", {}),
        ("gpt2", {"use_dora": True}),
        ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("mixtral", {}),
        ("qwen2", {"modules_to_save": ["lm_head"]}),
        ("qwen2", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("qwen2", {"trainable_token_indices": [5, 9]}),
    ],
    ids=str,
)
@pytest.mark.parametrize("four_bits", [False, True])
def test_transposed_tied_and_expert_weights(saved, section, adapter, merged, logits, family, lora, four_bits):
    model = adapter(saved(family), section("bitsandbytes") if four_bits else None, lora_config(**lora))
    torch.testing.assert_close(logits(merged()), logits(model), rtol=1e-4, atol=1e-4)


def test_an_adapter_that_is_not_lora(saved, section, adapter, merged, logits):
    model = adapter(saved(), section("bitsandbytes"), IA3Config(task_type="CAUSAL_LM"))
    torch.testing.assert_close(logits(merged()), logits(model), rtol=1e-4, atol=1e-4)


def test_the_base_rounds_as_in_training_whatever_dtype_runs_it(saved, section, adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(saved().parent)
    trained = adapter("dense", section("bitsandbytes"))
    monkeypatch.chdir("adapter")
    model = SavedModel(str(tmp_path / "adapter")).load(dtype="bfloat16")[0]
    assert (model.dtype, model.model.model.rotary_emb.inv_freq.dtype) == (torch.bfloat16, torch.float32)
    packed = [[p for name, p in each.named_parameters() if name.endswith("qweight")] for each in (model, trained)]
    torch.testing.assert_close(*packed, rtol=0, atol=0)


def test_a_processor_comes_along(saved, adapter, merged, tmp_path):
    adapter(saved())
    (tmp_path / "dense/preprocessor_config.json").write_text('{"size": 7}')
    merged()
    assert (tmp_path / "merged/preprocessor_config.json").read_text() == '{"size": 7}'


def test_a_base_that_was_rounded_as_it_loaded(saved, section, adapter, merged, logits):
    with pytest.warns(match="Rounding"):
        model = adapter(saved(), section("auto_gptq", from_quantized=False, bits=3))
    with pytest.warns(match="to 3 bits"):
        torch.testing.assert_close(logits(merged()), logits(model), rtol=1e-4, atol=1e-4)


def test_the_bases_dtype_is_kept_unless_it_loses_the_update(saved, adapter, merged):
    folder = saved(dtype=torch.bfloat16)
    adapter(folder)
    assert merged().dtype == torch.bfloat16
    adapter(folder, size=0.03)
    assert merged().dtype == torch.float32
    with pytest.raises(TrainboostError, match="--dtype float32"):
        merged("--dtype", "bfloat16")


def test_a_merge_that_is_2_percent_off_is_not_saved(saved, adapter, merged, monkeypatch, tmp_path):
    from peft.tuners.lora import Linear

    adapter(saved())
    delta = Linear.get_delta_weight
    monkeypatch.setattr(Linear, "get_delta_weight", lambda *args: 1.02 * delta(*args))
    with pytest.raises(TrainboostError, match="nothing was saved"):
        merged()
    assert {path.name for path in tmp_path.iterdir()} == {"adapter", "dense"}


def test_a_moved_base_is_taken_and_another_one_is_not(saved, section, adapter, merged, logits, tmp_path):
    model = adapter(saved(), section("bitsandbytes"))
    moved, other = (tmp_path / "dense").rename(tmp_path / "moved"), saved(name="other", seed=1)
    with pytest.raises(TrainboostError, match="--base"):
        merged()
    torch.testing.assert_close(logits(merged("--base", moved)), logits(model), rtol=1e-4, atol=1e-4)
    with pytest.raises(TrainboostError, match="not those that the adapter was trained on"):
        merged("--base", other)
    assert not torch.allclose(logits(merged("--base", moved, "--as_is")), logits(model), atol=1e-2)


def test_what_cannot_be_merged(saved, section, adapter, merged, tmp_path):
    with pytest.raises(TrainboostError, match="holds no adapter"):
        merged("--model", saved())
    adapter(saved(), peft_config=PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(TrainboostError, match="Prompt-learning"):
        merged()
    adapter(saved(), section("bitsandbytes"))
    path = tmp_path / "adapter/trainboost_base.json"
    for content, message in ((json.dumps({"format_version": 2}), "later trainboost"), ("{", "damaged")):
        path.write_text(content)
        with pytest.raises(TrainboostError, match=message):
            merged()
