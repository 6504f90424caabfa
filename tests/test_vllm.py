"""vLLM beside quantised bases. TRL's own link runs, with a stand-in for the engine."""

import copy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.generation import vllm_generation

from trainboost import AccelerationFramework, ConfigurationError
from trainboost_devtools.methods import method_trainer
from trainboost_kit.testing.models import ADAPTATIONS, lora_config, tiny_model, tiny_tokenizer
from trainboost_peft.patches.merged_weights import merged_weights

IDS = torch.arange(7, 31)[None]
NF4, GPTQ = {"bitsandbytes": {}}, {"auto_gptq": {"from_quantized": False, "group_size": 16}}
KERNELS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}, "moe": {"megablocks": {}}}

pytestmark = [pytest.mark.usefixtures("engine", "without_llama_cpp"), pytest.mark.filterwarnings("ignore:Rounding")]


class Engine:
    """As vLLM does, it builds its model from a checkpoint, and takes only that model's tensors."""

    def __init__(self, model, **options):
        assert "quantization_config" not in Path(model, "config.json").read_text()
        AutoTokenizer.from_pretrained(model)
        self.dense, self.sent = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), []
        for path in Path(model).glob("buffers.safetensors"):  # vLLM reads every such file
            self.dense.load_state_dict(load_file(path), strict=False)
        runner = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=runner))

    def load_weights(self, weights):
        for name, tensor in weights:
            assert (type(tensor), tensor.shape) == (torch.Tensor, self.dense.get_parameter(name).shape)
            self.dense.get_parameter(name).data.copy_(tensor)
            self.sent.append(name)

    def reset_prefix_cache(self):
        pass


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(vllm_generation, "is_vllm_available", lambda **version: True)
    monkeypatch.setattr(vllm_generation, "LLM", Engine, raising=False)
    monkeypatch.setattr(vllm_generation, "os", SimpleNamespace(environ={}))
    monkeypatch.setattr(vllm_generation, "ensure_master_addr_port", lambda: None)


@pytest.fixture
def base(tmp_path, command, exportable):
    def write(kind, family):
        if kind == "gguf":
            command(f"export --model {exportable(family)} --output base.gguf --quant Q8_0")
            return tmp_path / "base.gguf", {"prequantized": {}}
        for name, each in (model := tiny_model(family)).named_buffers():
            if name.endswith("correction_bias"):  # which is saved, and never sent
                each.normal_()
        for part in (model, tiny_tokenizer()):
            part.save_pretrained(tmp_path / "dense")
        if kind == "gptq checkpoint":
            command("quantize --model dense --data sums.jsonl --output packed --max_length 16 --group_size 16")
            return tmp_path / "packed", {"auto_gptq": {}}
        return tmp_path / "dense", NF4 if kind == "nf4" else GPTQ

    return write


def build(path, section, adapter, method="grpo", **arguments):
    framework = AccelerationFramework({"plugins": {"peft": {"quantization": section}, "training": KERNELS}})
    model = framework.model_loader(str(path), dtype=torch.float32)
    job = {"make": lambda seed: model, "parts": lambda: {"peft_config": adapter}, "framework": framework}
    trainer = method_trainer(method, "run", **job, use_vllm=True, vllm_mode="colocate", **arguments)
    for name, each in trainer.model.named_parameters():
        if each.requires_grad and "lora_A" not in name:
            each.data += 0.05 * torch.randn_like(each)
    return trainer


def dense_lora(path, section, trainer):
    framework = AccelerationFramework({"plugins": {"peft": {"quantization": section}}})
    dense = framework.model_loader(str(path), dtype=torch.float32).dequantize(torch.float32)
    config = copy.deepcopy(trainer.model.peft_config["default"])
    config.fan_in_fan_out = dense.config.model_type == "gpt2"
    set_peft_model_state_dict(model := get_peft_model(dense, config), get_peft_model_state_dict(trainer.model))
    return model.eval()


@pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out", "ignore:Could not find a config", "ignore:Setting `save_embedding_layers`"
)
@pytest.mark.slow_where(is_usual=False)
@pytest.mark.parametrize(
    ("kind", "family", "adapter", "is_usual"),
    [
        ("nf4", "llama", lora_config, True),
        ("gguf", "qwen2", lora_config, True),
        ("gptq", "mixtral", ADAPTATIONS["expert LoRA"], True),
        ("gptq", "llama", lambda: lora_config(use_dora=True, modules_to_save=["norm"]), True),
        ("nf4", "llama", lambda: lora_config(trainable_token_indices=[8, 9]), True),
        ("gguf", "qwen2", lambda: lora_config(trainable_token_indices=[8, 9]), False),
        ("gguf", "qwen3_5_text", lora_config, False),
        ("gguf", "gemma3_text", lora_config, False),
        ("gptq", "llama", lambda: lora_config(target_modules=["embed_tokens", "v_proj"]), False),
        ("nf4", "gpt2", lora_config, False),
        ("nf4", "qwen3_moe", ADAPTATIONS["expert LoRA"], False),
        ("gptq checkpoint", "mixtral", lora_config, False),
        ("nf4", "gpt_oss", ADAPTATIONS["expert LoRA"], False),
        ("gptq checkpoint", "deepseek_v3", ADAPTATIONS["attention LoRA"], False),
    ],
)
def test_the_engine_gets_dense_lora_on_the_dequantised_weights(base, kind, family, adapter, is_usual):
    path, section = base(kind, family)
    trainer = build(path, section, adapter())
    before = {name: each.clone() for name, each in trainer.model.state_dict().items()}
    trainer.vllm_generation.sync_weights()
    engine, wanted = trainer.vllm_generation.llm, dense_lora(path, section, trainer)
    assert sorted(engine.sent) == sorted(name for name, _ in engine.dense.named_parameters())
    torch.testing.assert_close(engine.dense(IDS).logits, wanted(IDS).logits, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)
    assert trainer.model.name_or_path == trainer.model.peft_config["default"].base_model_name_or_path == str(path)
    if not wanted.peft_config["default"].trainable_token_indices:  # which TRL doesn't merge
        stock = copy.copy(trainer.vllm_generation)
        stock.model = wanted
        theirs = dict(vllm_generation.VLLMGeneration._iter_named_params(stock))
        torch.testing.assert_close(dict(trainer.vllm_generation._iter_named_params()), theirs)


def test_a_tensor_is_made_only_when_it_is_asked_for(base):
    trainer = build(*base("nf4", "llama"), lora_config(), "rloo")
    layer, sent = trainer.model.get_decoder().layers[1].mlp.down_proj, merged_weights(trainer.model)
    next(sent)
    layer.lora_B["default"].weight.data.zero_()
    assert torch.equal(dict(sent)["model.layers.1.mlp.down_proj.weight"], layer.base_layer.weight.clone())


@pytest.mark.filterwarnings("ignore:.*tie")
def test_what_the_engine_would_get_wrong_is_refused(base, monkeypatch):
    path, section = base("nf4", "qwen2")
    trainer = build(path, section, lora_config(target_modules=["embed_tokens"]), beta=0.0)
    with pytest.raises(ConfigurationError, match="one tensor in vLLM"):
        trainer.vllm_generation.sync_weights()

    def callbacks_only(framework, trainer):
        for callback in framework.callbacks(trainer.model):
            trainer.add_callback(callback)

    monkeypatch.setattr(AccelerationFramework, "prepare", callbacks_only)
    with pytest.raises(ConfigurationError, match=r"framework\.prepare"):
        build(path, section, lora_config()).train()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--model packed", "--model packed --memory_budget 3GiB", "--model dense --load_in_4bit"]
)
def test_the_command_samples_from_the_adapter_as_it_learns(command, base, monkeypatch, flags):
    base("gptq checkpoint", "llama")
    seen = []

    def generate(link, prompts, **options):
        seen.append(link.llm.dense(IDS).logits)
        torch.testing.assert_close(seen[-1], link.model(input_ids=IDS).logits, rtol=1e-3, atol=1e-3)
        tokens = [[9 + row] * 3 for row in range(len(prompts))]
        return prompts, tokens, [[[-4.0]] * 3] * len(prompts), None, None

    monkeypatch.setattr(vllm_generation.VLLMGeneration, "generate", generate)
    Path("pay.py").write_text("def pay(completion_ids, **rest):\n    return [each[0] for each in completion_ids]")
    job = "--data sums.jsonl --reward_funcs pay.py:pay --num_generations 4 --per_device_train_batch_size 4 --use_vllm"
    more = "--use_peft --lora_dropout 0 --dtype float32 --learning_rate 0.01 --max_steps 2 --output run"
    command(f"grpo {flags} {job} {more} --vllm_importance_sampling_correction false")
    assert not torch.allclose(*seen, atol=1e-2)
    assert not [path for path in Path("run").glob("*.*") if b"trainboost-vllm" in path.read_bytes()]
