import copy

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from trainboost import AccelerationFramework, TrainboostError
from trainboost_kit.testing.models import lora_config, random_examples
from trainboost_kit.testing.parity import assert_parity, train_two_steps
from trainboost_peft.patches.layer import quantized_layers

SIZES = {"hidden_size": 64, "intermediate_size": 288}  # enough blocks for two nested scales


def stock(folder, quant_type="nf4", double_quant=False, **others):
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=quant_type, bnb_4bit_use_double_quant=double_quant, **others
    )
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=settings)


def dequantize_as_one_row(weight):
    """On AVX-512, bitsandbytes 0.50 misreads some weights whose blocks run on from one row into the next."""
    state = copy.copy(weight.quant_state)
    state.shape = torch.Size([1, state.shape.numel()])
    return dequantize_4bit(weight.data, state).view(weight.quant_state.shape)


@pytest.mark.parametrize("double_quant", [False, True])
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
def test_weights_and_state_dict_are_bitsandbytes_own(saved, load, backend, quant_type, double_quant):
    folder = saved(**SIZES)
    ours = load("bitsandbytes", folder, quant_type=quant_type, double_quant=double_quant)
    theirs = stock(folder, quant_type, double_quant)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert len(quantized_layers(ours)) == 14
    for name, layer in quantized_layers(ours).items():
        torch.testing.assert_close(layer.weight.clone(), dequantize_as_one_row(theirs.get_submodule(name).weight))


@pytest.mark.parametrize("storage", ["uint8", "bfloat16"])
@pytest.mark.parametrize("double_quant", [False, True])
def test_checkpoints_go_both_ways(saved, load, tmp_path, double_quant, storage):
    theirs = stock(saved(), "fp4", double_quant, bnb_4bit_quant_storage=storage)
    theirs.save_pretrained(tmp_path / "theirs")
    load("bitsandbytes", tmp_path / "theirs").save_pretrained(tmp_path / "ours")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", dtype=torch.float32)
    first, second = ({k: v.view(torch.uint8) for k, v in each.state_dict().items()} for each in (theirs, again))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


# GPT-2's default of 160 is one of the widths that stock misreads on AVX-512.
@pytest.mark.parametrize(("family", "sizes"), [("llama", {}), ("gpt2", {"n_inner": 192})], ids=["llama", "gpt2"])
def test_updates_equal_stock_qloras(saved, section, family, sizes):
    folder = saved(family, **sizes)
    theirs = train_two_steps(stock(folder, double_quant=True), random_examples(), None, lora_config())
    ours = train_two_steps(folder, random_examples(), section("bitsandbytes", double_quant=True), lora_config())
    assert_parity(ours.updates, theirs.updates)


def test_a_hosts_own_settings_are_kept_unless_they_clash(saved, load):
    given = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["o_proj"])}
    model = load("bitsandbytes", saved(), given, double_quant=True)
    assert {repr(layer).split(", ", 3)[3] for layer in quantized_layers(model).values()} == {
        "quant_type=fp4, double_quant=True)"
    }
    assert (len(quantized_layers(model)), type(model.lm_head)) == (12, torch.nn.Linear)
    with pytest.raises(TrainboostError, match="'quant_type' is nf4"):
        load("bitsandbytes", saved(), given, quant_type="nf4")
    with pytest.raises(TrainboostError, match="4-bit"):
        load("bitsandbytes", saved(), {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)})


def test_scales_of_the_wrong_size_are_refused(saved, load, tmp_path):
    stock(saved()).save_pretrained(tmp_path)
    tensors = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    key = "model.layers.0.mlp.up_proj.weight.absmax"
    save_file({**tensors, key: tensors[key][:-1].clone()}, tmp_path / "model.safetensors")
    with pytest.raises(TrainboostError, match=r"up_proj .* don't fit a weight of 52 x 40"):
        load("bitsandbytes", tmp_path)


def test_a_model_that_stays_dense_is_refused(saved, load):
    with pytest.raises(TrainboostError, match="no linear layer that this loader quantises"):
        load("bitsandbytes", saved("falcon"))


def test_both_sections_at_once_are_refused():
    with pytest.raises(TrainboostError, match="BitsAndBytesPlugin and GptqPlugin"):
        AccelerationFramework({"plugins": {"peft": {"quantization": {"auto_gptq": {}, "bitsandbytes": {}}}}})
