import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

from trainboost import AccelerationFramework, TrainboostError
from trainboost_peft.patches.layer import quantized_layers

LAYER = "model.layers.1.mlp.down_proj"


def assert_same_weights(model, expected):
    found = model.dequantize(torch.float32).state_dict()
    torch.testing.assert_close(found, expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("group_size", "desc_act"), [(16, True), (32, False), (-1, False), (7, True)])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_every_layout_gives_the_weights_that_were_packed(checkpoint, load, logits, bits, group_size, desc_act, layout):
    """Zero points include 0 and the largest, and 40 or 52 inputs leave a short last group."""
    made = checkpoint(bits=bits, group_size=group_size, desc_act=desc_act, layout=layout)
    model = load("auto_gptq", made.write())
    assert len(quantized_layers(model)) == 14
    for length in (3, 24):
        torch.testing.assert_close(logits(model, length), logits(made.model, length), rtol=1e-4, atol=1e-4)
    assert_same_weights(model, made.model)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gptqmodels_zero_points_borrow_from_their_neighbours(checkpoint, load, bits):
    made = checkpoint(bits=bits, layout="gptq_v2")
    for key in [key for key in made.tensors if key.endswith("qzeros")]:
        made.tensors[key] -= {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
    made.settings |= {"checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    assert_same_weights(load("auto_gptq", made.write()), made.model)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("stem", ["model", "gptq_model-4bit-16g", "named-in-the-settings", "the-only-one"])
def test_auto_gptqs_file_names_and_shards(checkpoint, load, tmp_path, stem, shards):
    made = checkpoint()
    if stem.startswith("named"):
        made.settings["model_file_base_name"] = stem
    folder = made.write(stem, shards, settings_in="quantize_config.json")
    if stem != "the-only-one":
        for decoy in ("a.safetensors", "a.safetensors.index.json"):
            (folder / decoy).touch()
    assert "GptqPlugin" in AccelerationFramework.from_defaults(AutoConfig.from_pretrained(folder)).active_plugins
    load("auto_gptq", folder).save_pretrained(tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again/model.safetensors"), made.tensors, rtol=0, atol=0)
    assert json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]["quant_method"] == "gptq"
    assert_same_weights(load("auto_gptq", tmp_path / "again"), made.model)


def test_a_hub_name_is_read_from_the_hubs_cache(checkpoint, load, tmp_path):
    made, commit = checkpoint(), "a" * 40
    repository = tmp_path / "hub/models--someone--tiny-gptq"
    shutil.copytree(made.write("gptq_model-4bit-16g", 2, "quantize_config.json"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/4bit").write_text(commit)
    hub = {"cache_dir": tmp_path / "hub", "local_files_only": True, "revision": "4bit"}
    assert_same_weights(load("auto_gptq", "someone/tiny-gptq", hub), made.model)


def test_the_quirks_of_old_checkpoints(checkpoint, load):
    """No g_idx, a zero bias on layers that have none, and some layers left dense."""
    made = checkpoint("mistral", desc_act=False, dense=["o_proj"])
    for key in [key for key in made.tensors if key.endswith("g_idx")]:
        del made.tensors[key]
        made.tensors[key.replace("g_idx", "bias")] = torch.zeros(made.tensors[key.replace("g_idx", "scales")].shape[1])
    model, info = load("auto_gptq", made.write(), {"output_loading_info": True, "use_cache": False})
    assert (len(quantized_layers(model)), list(info["unexpected_keys"]), model.config.use_cache) == (12, [], False)
    assert_same_weights(model, made.model)


def test_bits_that_vary_by_layer_and_a_quantised_head(checkpoint, load):
    made = checkpoint()
    made.quantize(LAYER, 8, 32)
    made.quantize("lm_head", 4, 16)
    made.settings |= {"lm_head": True, "dynamic": {r"+:.*\.1\..*down_proj": {"bits": 8, "group_size": 32}}}
    model = load("auto_gptq", made.write())
    assert type(model.lm_head) is torch.nn.Linear
    assert_same_weights(model, made.model)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen2", "phi3", "gemma2"])
def test_other_families(checkpoint, load, family):
    made = checkpoint(family, dense=["embed_out"])
    assert_same_weights(load("auto_gptq", made.write()), made.model)


def test_no_dense_weight_is_made_while_loading(checkpoint, load, monkeypatch):
    """Apart from three, for a moment, which are sampled for the adapter's record of its base."""
    made, dense = checkpoint(), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if torch.is_tensor(out) and not out.is_meta and out.is_floating_point() and out.numel() == 40 * 52:
                dense.append(func)
            return out

    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
    monkeypatch.setattr("trainboost_kit.models.adapter_base._sample", lambda *args: [])
    folder = made.write()
    with Watch():
        model = load("auto_gptq", folder)
        assert dense == []
        model.dequantize()
    assert dense


def test_it_generates_at_once_what_the_dense_model_does(checkpoint, load):
    made, options = checkpoint(), {"inputs": torch.tensor([[5, 6, 7]]), "max_new_tokens": 8, "min_new_tokens": 8}
    assert torch.equal(load("auto_gptq", made.write()).generate(**options), made.model.eval().generate(**options))


def change(part, function):
    return lambda made: made.tensors.update({f"{LAYER}.{part}": function(made.tensors[f"{LAYER}.{part}"]).contiguous()})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda made: made.settings.update(quant_method="awq"), "awq, not GPTQ"),
        (lambda made: made.settings.update(checkpoint_format="marlin"), "marlin layout"),
        (lambda made: made.settings.update(is_marlin_format=True), "marlin layout"),
        (lambda made: made.settings.update(pack_dtype="int16"), "int16"),
        (lambda made: made.settings.update(bits=5), "'bits': 5"),
        (lambda made: made.settings.update(group_size=0), "'group_size': 0"),
        (lambda made: made.settings.update(bits=8), "qweight is .* Check 'bits'"),
        (lambda made: made.settings.update(group_size=32), "qzeros is .* 'group_size'"),
        (lambda made: made.tensors.update({f"{LAYER}.B": made.tensors.pop(f"{LAYER}.qweight")}), "Marlin"),
        (change("qweight", lambda old: torch.zeros(52, 5, dtype=torch.int32)), "AWQ"),
        (change("qweight", lambda old: old.float()), f"{LAYER} .* qweight is torch.float32"),
        (change("scales", lambda old: old.t()), f"{LAYER} .* scales is"),
        (change("g_idx", lambda old: old + 1), f"{LAYER} .* g_idx names a group outside"),
        (lambda made: made.tensors.pop(f"{LAYER}.g_idx"), f"{LAYER} .* no g_idx"),
        (lambda made: made.tensors.pop(f"{LAYER}.qweight"), f"{LAYER} .* no qweight"),
        (lambda made: made.tensors.pop("model.norm.weight"), "lacks 1 weights, such as model.norm.weight"),
        (lambda made: made.tensors.update({"model.layers.9.up.qweight": torch.zeros(1)}), "no such linear layer"),
        (lambda made: setattr(made, "tensors", made.model.state_dict()), "no GPTQ weights"),
        (lambda made: setattr(made.model.config, "mlp_bias", False), "a bias that the model lacks"),
    ],
)
def test_a_bad_checkpoint_is_named(checkpoint, load, spoil, message):
    spoil(made := checkpoint())
    with pytest.raises(TrainboostError, match=message):
        load("auto_gptq", made.write())


def test_bad_files_are_named(checkpoint, load):
    folder = checkpoint().write(shards=2, settings_in="quantize_config.json")
    shard = folder / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(TrainboostError, match=r"model-1\.safetensors is truncated"):
        load("auto_gptq", folder)
    shard.unlink()
    with pytest.raises(TrainboostError, match=r"model-1\.safetensors is missing"):
        load("auto_gptq", folder)
    for path in folder.glob("model*"):
        path.rename(path.with_suffix(".bin"))
    with pytest.raises(TrainboostError, match="Only safetensors"):
        load("auto_gptq", folder)
    (folder / "quantize_config.json").write_text("{'bits': 4")
    with pytest.raises(TrainboostError, match=r"quantize_config\.json is not a JSON object"):
        load("auto_gptq", folder)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("bits", [3, 8])
def test_a_dense_checkpoint_is_rounded_if_asked(saved, load, tmp_path, family, bits):
    folder = saved(family)
    with pytest.warns(match=f"Rounding .* to {bits} bits"):
        model = load("auto_gptq", folder, from_quantized=False, bits=bits, group_size=16)
    model.save_pretrained(tmp_path / "rounded")
    names, dense = list(quantized_layers(model)), load_file(folder / "model.safetensors")
    assert len(names) == (14 if family == "llama" else 8)
    assert_same_weights(load("auto_gptq", tmp_path / "rounded"), model.dequantize())
    for name in names:
        layer, weight = model.get_submodule(name), dense[f"{name}.weight"]
        assert 0 < (layer.weight - weight).abs().max() <= 0.6 * (weight.max() - weight.min()) / (2**bits - 1)
        assert torch.equal(layer.bias, dense[f"{name}.bias"])


def test_options_that_dont_fit_the_checkpoint(checkpoint, saved, load):
    with pytest.raises(TrainboostError, match=r"not a GPTQ checkpoint.*from_quantized: false"):
        load("auto_gptq", saved())
    folder = checkpoint().write()
    for name, options, arguments, message in (
        ("auto_gptq", {"from_quantized": False}, {}, "quantised already"),
        ("auto_gptq", {"bits": 8}, {}, "'bits' is for"),
        ("auto_gptq", {"use_external_lib": True}, {}, "use_external_lib"),
        ("auto_gptq", {}, {"device_map": {"model": "cpu", "lm_head": "disk"}}, "offloaded"),
        ("bitsandbytes", {}, {}, "'auto_gptq' section"),
    ):
        with pytest.raises(TrainboostError, match=message):
            load(name, folder, arguments, **options)
    with pytest.warns(match="CPU kernels run"):
        load("auto_gptq", folder, kernel="triton_v2", from_quantized=True, use_external_lib=False)
