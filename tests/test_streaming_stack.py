"""Layer streaming under the other plugins, and from the command line."""

import json
import re
from types import FunctionType

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from trainboost import AccelerationFramework, TrainboostError
from trainboost_cli.main import main
from trainboost_kit.models.weights_files import read_entries
from trainboost_kit.testing.models import (
    ADAPTATIONS,
    lora_config,
    padded_batch,
    random_examples,
    tiny_model,
    tiny_tokenizer,
)
from trainboost_kit.testing.parity import assert_parity, dense_twin, gradients, train_two_steps
from trainboost_streaming.ops.reader import Buffer
from trainboost_streaming.ops.tensor import StreamedTensor

STREAMING = {"layer_streaming": {"resident_layers": 0}}
KERNELS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
ROUNDING = {
    "gptq": {"auto_gptq": {"from_quantized": False, "group_size": 16}},
    "nf4": {"bitsandbytes": {"double_quant": True}},
}
READING = {"gptq": {"auto_gptq": {}}, "nf4": {"bitsandbytes": {}}}

pytestmark = pytest.mark.filterwarnings("ignore:Rounding")


@pytest.fixture(autouse=True)
def harsh_streaming(monkeypatch):
    monkeypatch.setattr("trainboost_streaming.ops.reader.BLOCK_BYTES", 3000)
    monkeypatch.setattr(Buffer, "release", lambda buffer: buffer.data.fill_(0xFF))
    for name in ("trainboost_streaming.patches.budget", "trainboost_cli.run.building"):
        monkeypatch.setattr(f"{name}.return_freed_memory", lambda *size: None)
    monkeypatch.setattr("trainboost_cli.run.building.keep_freed_memory", lambda: None)


def config(training, quantization=None):
    return {"plugins": {"training": training, **({"peft": {"quantization": quantization}} if quantization else {})}}


def save(folder, family="llama", form="dense"):
    """In files so small that a layer's scales lie apart from its packed weights."""
    model = tiny_model(family)
    if form == "nf4 without experts":  # only its settings matter
        model.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    elif form != "dense":
        model.save_pretrained(folder / "dense")
        model = AccelerationFramework(config({}, ROUNDING[form])).model_loader(folder / "dense")
    model.save_pretrained(folder, max_shard_size="1KB" if family == "llama" else "8KB")
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "form"),
    [("llama", "dense"), ("llama", "gptq"), ("llama", "nf4"), ("mixtral", "dense"), ("mixtral", "gptq")],
)
@pytest.mark.one_each("family")
def test_the_whole_stack_trains_like_stock(family, form, tmp_path, monkeypatch):
    # TRL would round the adapters of a 4-bit model to bfloat16.
    monkeypatch.setattr(PreTrainedModel, "is_loaded_in_4bit", property(lambda _: False, lambda *_: None), raising=False)
    folder, is_mixture = save(tmp_path, family, form), family == "mixtral"
    adapter = ADAPTATIONS["expert LoRA"] if is_mixture else lora_config
    plugins = {**STREAMING, **KERNELS, **({"moe": {"megablocks": {}}} if is_mixture else {})}
    twin, examples = dense_twin(folder, config(KERNELS, READING.get(form))), random_examples(prefix=6)
    stock = train_two_steps(twin, examples, None, adapter())
    ours = train_two_steps(folder, examples, config(plugins, READING.get(form)), adapter())
    assert_parity(ours.updates, stock.updates)
    records = [record for plugin in ours.report.values() for record in plugin.patches.values()]
    ran = {record.name for record in records if record.active}
    assert {"streamed_weights", "lm_head", "lora", "rms_norm", "unpadding"} <= ran
    assert not is_mixture or {"experts", "expert_lora"} <= ran
    assert not ours.report["FusedOpsPlugin"].patches["lm_head"].fallbacks
    frozen = [each for each in ours.trainer.model.parameters() if not each.requires_grad and each.numel() > 500]
    assert frozen
    assert all(isinstance(each, StreamedTensor) for each in frozen)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_unpadding_caps_scores_only_if_the_attention_under_streaming_would(attention, tmp_path, monkeypatch):
    """Older transformers let SDPA ignore Gemma 2's soft-cap."""

    def ignoring_the_cap(*args, softcap=None, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)

    as_transformers_own = FunctionType(ignoring_the_cap.__code__, sdpa_attention_forward.__globals__)
    as_transformers_own.__kwdefaults__ = ignoring_the_cap.__kwdefaults__
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", as_transformers_own)
    folder, batch = save(tmp_path, "gemma2"), padded_batch(random_examples(4))
    framework = AccelerationFramework(config({**STREAMING, "attention": {"padding_free": {}}}))
    results = []
    for load in (AutoModelForCausalLM.from_pretrained, framework.model_loader):
        model = load(folder, attn_implementation="eager")
        name = model.config._attn_implementation
        model.config._attn_implementation_internal = name.replace("eager", attention)  # newer ones refuse it at load
        torch.manual_seed(0)
        model = get_peft_model(model, lora_config()).train()
        results.append(gradients(framework.augmentation(model)[0] if results else model, batch))
    assert_parity(*reversed(results))
    assert framework.report()["PaddingFreePlugin"].patches["unpadding"].active


@pytest.mark.parametrize("form", ["dense", "gptq", "nf4"])
@pytest.mark.parametrize("streaming", [STREAMING, {}], ids=["streamed", "resident"])
def test_the_mlp_is_one_block_unless_few_rows_have_a_faster_kernel(form, streaming, tmp_path, monkeypatch):
    monkeypatch.setattr("trainboost_fused_ops.patches.mlp._has_block_kernels", lambda *_: True)
    plugins = config({**streaming, **KERNELS}, READING.get(form))
    model = train_two_steps(save(tmp_path, form=form), random_examples(), plugins, lora_config()).trainer.model
    mlp = model.get_base_model().model.layers[0].mlp
    few, many = (mlp(torch.randn(rows, model.config.hidden_size)).grad_fn.name() for rows in (16, 17))
    assert many == "trainboost_lora_mlp_Backward"
    assert (few == many) == (form == "dense")


@pytest.mark.parametrize(("family", "form"), [("llama", "gptq"), ("llama", "nf4"), ("gpt_oss", "gptq")])
def test_a_quantised_layer_spread_over_several_files_arrives_whole(family, form, tmp_path):
    folder = save(tmp_path, family, form)
    files = {entry.span.file for key, entry in read_entries(str(folder)).items() if "0.mlp." in key and "down" in key}
    assert len(files) > 1
    ours, resident = (
        AccelerationFramework(config(training, READING[form])).model_loader(folder, dtype=torch.float32)
        for training in (STREAMING, {})
    )
    for length in (3, 20):  # few rows take another kernel
        ids = torch.arange(2, 2 + length)[None]
        torch.testing.assert_close(ours(ids).logits, resident(ids).logits)
    assert torch.equal(*(each.generate(ids, max_new_tokens=3) for each in (ours, resident)))


@pytest.mark.parametrize(
    ("family", "form", "quantization", "message"),
    [
        ("llama", "dense", ROUNDING["gptq"], "can't be quantised as they load"),
        ("llama", "dense", ROUNDING["nf4"], "can't be quantised as they load"),
        ("mixtral", "nf4 without experts", READING["nf4"], "holds its experts dense"),
        ("llama", "gptq", None, "peft.quantization.auto_gptq"),
    ],
)
def test_what_cannot_stream_is_refused(family, form, quantization, message, tmp_path):
    with pytest.raises(TrainboostError, match=message):
        AccelerationFramework(config(STREAMING, quantization)).model_loader(save(tmp_path, family, form))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "model")

    def run(*argv):
        capsys.readouterr()
        return main([str(arg) for arg in argv]), *capsys.readouterr()

    return run


def test_train_verify_and_generate_take_a_budget(cli, tmp_path):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": f"{n} + {n}"}) + "\n" for n in range(8)))
    job = ["--model", "model", "--data", "data.jsonl", "--max_steps", 2, "--memory_budget", "1GiB"]
    assert "Add --use_peft" in cli("train", *job, "--output", "out")[2]
    assert "Drop one" in cli("train", *job, "--output", "out", "--accel", "none")[2]
    status, out, err = cli("train", *job, "--output", "out", "--use_peft", "--learning_rate", 0.05)
    assert status == 0, err
    assert "StreamingPlugin" in out
    assert "FusedOpsPlugin" in out
    assert all("lora_" in key for key in load_file("out/adapter_model.safetensors"))
    ask = ["generate", "--prompt", "3 +", "--max_new_tokens", 12, "--model"]
    assert cli(*ask, "out", "--memory_budget", "1GiB")[1] == cli(*ask, "out")[1] != cli(*ask, "model")[1]
    status, _, err = cli(*ask, "out", "--memory_budget", "1MiB")
    assert status == 2
    assert re.search(r"least that would do is \d+MiB", err)
    assert "'lots' is not a size" in cli(*ask, "out", "--memory_budget", "lots")[2]


def test_verifys_stock_twin_is_resident(cli, tmp_path):
    from trainboost_cli.job.arguments import make_job, read_values
    from trainboost_cli.run.building import build_trainer

    (tmp_path / "data.jsonl").write_text('{"text": "1 + 1"}\n')
    settings = {"model_name_or_path": "model", "dataset_name": "data.jsonl", "use_peft": True, "memory_budget": "1GiB"}
    for is_twin in (True, False):
        trainer, _ = build_trainer(make_job(read_values(settings, [])), dense_twin=is_twin)
        assert any(isinstance(each, StreamedTensor) for each in trainer.model.parameters()) != is_twin
