"""AWQ, compressed-tensors, FP8 and MXFP4 checkpoints, against each format's own library."""

import json
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor as Compressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from trainboost import AccelerationFramework, UnsupportedModelError
from trainboost_devtools.jobs import TinyJob, assert_like_one_process
from trainboost_kit.testing.models import ADAPTATIONS, MIXTURES, lora_config, tiny_model, tiny_tokenizer
from trainboost_peft.patches.merged_weights import merged_weights

LOADER = {"peft": {"quantization": {"prequantized": {}}}}
KERNELS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}, "moe": {"megablocks": {}}}


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape).int()


def awq(weight):
    (outputs, inputs), scales = weight.shape, (1 + torch.rand(weight.shape[1] // 32, len(weight))).half() / 100
    parts = {"qweight": words(inputs, outputs // 8), "qzeros": words(inputs // 32, outputs // 8), "scales": scales}
    fields = AutoAWQConverter.reverse_awq_order(*AutoAWQConverter.unpack_awq(parts["qweight"], parts["qzeros"], 4), 4)
    levels, zeros = (each & 15 for each in fields)
    return parts, ((levels - zeros.repeat_interleave(32, 0)) * scales.float().repeat_interleave(32, 0)).t()


def compressed(**grid):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**grid))
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme.weights.model_dump(mode="json")}}

    def pack(weight):
        shape = len(weight), weight.shape[1] // (grid.get("group_size") or weight.shape[1])
        state = {"weight": weight, "weight_scale": (1 + torch.rand(shape)) / 2 ** (grid["num_bits"] + 1)}
        state |= {} if scheme.weights.symmetric else {"weight_zero_point": torch.randint(-8, 8, shape).char()}
        parts = Compressor.compress(state, scheme)
        return parts, Compressor.decompress(parts, scheme)["weight"]

    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}, pack


def fp8(height, width, name="weight_scale_inv"):
    def pack(weight):
        values = (weight * 500).to(torch.float8_e4m3fn)
        scales = (1 + torch.rand(len(weight) // height, weight.shape[1] // (width or weight.shape[1]))) / 700
        return {"weight": values, name: scales}, Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)

    return pack


def mxfp4(weight):
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
    return {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


BY_CHANNEL = {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}
FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, awq),
    "w4a16": compressed(num_bits=4, group_size=32),
    "w4a16-asymmetric": compressed(num_bits=4, group_size=64, symmetric=False),
    "w8a16-by-channel": compressed(num_bits=8, strategy="channel"),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [64, 128]}, fp8(64, 128)),
    "fp8-narrow": ({"quant_method": "fp8", "weight_block_size": [32, 32]}, fp8(32, 32)),
    "fp8-by-channel": (
        {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": BY_CHANNEL},
        fp8(1, None, "weight_scale"),
    ),
    "mxfp4": ({"quant_method": "mxfp4"}, mxfp4),
}
CASES = [(name, "gpt_oss" if name == "mxfp4" else "llama") for name in FORMATS]
CASES += [("awq", "mixtral"), ("w4a16", "qwen3_moe"), ("fp8", "qwen3_moe")]


@pytest.fixture
def published(tmp_path):
    """Writes the checkpoint as `packed`, and the same weights as its library decodes them as `dense`."""

    def write(name, family, spoil=lambda tensors, settings: None):
        (settings, pack), dense, folder = FORMATS[name], tmp_path / "dense", tmp_path / "packed"
        sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "router_aux_loss_coef": 0.0}
        model = tiny_model(family, **sizes | ({"moe_intermediate_size": 128} if family == "qwen3_moe" else {}))
        for each in (dense, folder):
            model.save_pretrained(each)
            tiny_tokenizer().save_pretrained(each)
        values, tensors = load_file(dense / "model.safetensors"), {}
        for key, weight in [*values.items()]:
            is_linear = weight.ndim == 2 and ".layers." in key and not key.endswith("gate.weight")
            if weight.ndim == 3 if name == "mxfp4" else is_linear:
                parts, decoded = pack(weight)
                values[key], stem = decoded.contiguous(), f"{key}_" if name == "mxfp4" else key.removesuffix("weight")
                tensors |= {stem + part: each.contiguous() for part, each in parts.items()}
            else:
                tensors[key] = weight
        spoil(tensors, settings := json.loads(json.dumps(settings)))
        for each, content in ((dense, values), (folder, tensors)):
            save_file({key: tensor.clone() for key, tensor in content.items()}, each / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
        return folder

    return write


def load(folder):
    return AccelerationFramework({"plugins": LOADER}).model_loader(str(folder), dtype=torch.float32)


@pytest.mark.parametrize(("name", "family"), CASES)
def test_weights_stay_packed_and_decode_exactly(published, name, family):
    model = load(folder := published(name, family))
    assert sum(each.nbytes for each in model.parameters()) <= 1.15 * (folder / "model.safetensors").stat().st_size
    wanted = AutoModelForCausalLM.from_pretrained(folder.with_name("dense")).state_dict()
    torch.testing.assert_close(model.dequantize(torch.float32).state_dict(), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "family"), CASES)
@pytest.mark.one_each("family")
def test_vllm_is_sent_the_merged_dense_weights(published, name, family):
    folder, adapter = published(name, family), ADAPTATIONS["expert LoRA"] if family in MIXTURES else lora_config
    ours = get_peft_model(load(folder), adapter())
    stock = get_peft_model(AutoModelForCausalLM.from_pretrained(folder.with_name("dense")), adapter())
    set_peft_model_state_dict(stock, get_peft_model_state_dict(ours))
    torch.testing.assert_close(dict(merged_weights(ours)), dict(stock.merge_and_unload().named_parameters()))


@pytest.mark.slow_where(ranks=2)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("name", "family"), [CASES[0], CASES[7], *CASES[-2:]])
@pytest.mark.one_each
def test_updates_equal_dense_lora(published, tmp_path, name, family, ranks):
    plugins = {**LOADER, "training": KERNELS | ({"distributed": {"fsdp": {}}} if ranks > 1 else {})}
    adapter = ADAPTATIONS["expert LoRA"] if family in MIXTURES else lora_config
    job = TinyJob(published(name, family), tmp_path / "ours", plugins, adapter)
    calls = assert_like_one_process(job, ranks)[0].calls()
    assert calls["quantized_experts" if family in MIXTURES else "quantized_linear"]


@pytest.mark.parametrize(("name", "family"), [CASES[0], CASES[7]])
@pytest.mark.slow
def test_the_commands_take_one(command, published, name, family):
    published(name, family)
    job = "--model packed --data sums.jsonl --use_peft --lora_target_modules q_proj o_proj"
    assert "> quantised" in command(f"plan {job}")
    command(f"verify {job}")
    command(f"train {job} --max_steps 2 --learning_rate 0.01 --output run")
    command("merge --model run --output merged")
    assert "quantization_config" not in Path("merged/config.json").read_text()
    ask = "--prompt 3+3? --max_new_tokens 6"
    assert (
        command(f"generate --model run {ask}").splitlines()[0]
        == command(f"generate --model merged {ask}").splitlines()[0]
    )
    assert "can't stream" in command(f"generate --model packed {ask} --memory_budget 2GiB", status=2)


KEY = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("awq", lambda tensors, settings: settings.update(version="gemv"), "gemv layout"),
        ("awq", lambda tensors, settings: settings.update(group_size=64), "its qzeros is"),
        ("awq", lambda tensors, settings: tensors.pop(f"{KEY}.scales"), "up_proj from .* has no scales"),
        ("awq", lambda tensors, settings: tensors.pop(f"{KEY}.qweight"), "lacks 1 weights"),
        (
            "awq",
            lambda tensors, settings: tensors.update({"model.layers.0.mlp.act_fn.scales": torch.ones(128)}),
            "scales the",
        ),
        ("w4a16", lambda tensors, settings: settings.update(transform_config={"a": 1}), "transforms"),
        ("w4a16-asymmetric", lambda tensors, settings: tensors.pop(f"{KEY}.weight_zero_point"), "no weight_zero_point"),
        ("fp8", lambda tensors, settings: tensors.pop(f"{KEY}.weight_scale_inv"), "no weight_scale"),
    ],
)
def test_a_faulty_checkpoint_is_refused(published, name, spoil, message):
    with pytest.raises(UnsupportedModelError, match=message):
        load(published(name, "llama", spoil))
