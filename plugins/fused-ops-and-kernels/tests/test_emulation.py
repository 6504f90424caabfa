"""On a CPU without bfloat16 instructions, no model, adapter or method reaches a product that torch emulates."""

import copy
import pickle
from unittest.mock import Mock

import pytest
import torch
import transformers as tf
from peft import IA3Config, LoHaConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from trainboost import boost
from trainboost_fused_ops.ops.divergence import linear_divergence
from trainboost_fused_ops.ops.sweep import Head
from trainboost_kit.kernels import cpu, int16
from trainboost_kit.patching import emulation
from trainboost_kit.patching.parity import STOCK_ERROR_FACTOR
from trainboost_kit.testing.cases import relative_error
from trainboost_kit.testing.models import (
    VOCAB,
    enable_checkpointing,
    lora_config,
    padded_batch,
    random_examples,
    tiny_config,
    tiny_model,
)
from trainboost_kit.testing.parity import gradients, train_two_steps
from trainboost_kit.testing.products import emulated_products

# No mask: in float64, eager attention gives NaN on a fully masked row.
TEXT = {**padded_batch(random_examples(8)), "attention_mask": None}
CLASSES = {"input_ids": TEXT["input_ids"], "labels": torch.arange(8) % 2}
SOUND = {"input_features": torch.linspace(-1, 1, 8 * 8 * 32).view(8, 8, 32).bfloat16(), "labels": TEXT["labels"]}


@pytest.fixture(autouse=True)
def without_bfloat16():
    with cpu.use_method("int16" if int16.is_available() else "float32"):
        yield


def bert():
    config = tiny_config("bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return tf.BertForSequenceClassification(config)


def t5():
    sizes = {"vocab_size": VOCAB, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    return tf.T5ForConditionalGeneration(tf.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0))


def whisper():
    sizes = {f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    sizes |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "num_mel_bins": 8, "max_source_positions": 16}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    return tf.WhisperForConditionalGeneration(tf.WhisperConfig(vocab_size=VOCAB, d_model=16, **sizes, **tokens))


def adapted(config):
    return lambda: get_peft_model(tiny_model(), config)


def hooked():
    model = get_peft_model(tiny_model(), lora_config())
    for module in model.modules():
        module.register_forward_hook(lambda *args: None)
    return model


def checkpointed(is_reentrant):
    model = tiny_model("gpt2")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": is_reentrant})
    return model


CASES = {
    "lora": (adapted(lora_config()), TEXT),
    "dora": (adapted(lora_config(use_dora=True)), TEXT),
    "loha": (adapted(LoHaConfig(r=2, target_modules=["q_proj", "up_proj"], init_weights=False)), TEXT),
    "ia3": (adapted(IA3Config(init_ia3_weights=False)), TEXT),
    "hooked": (hooked, TEXT),
    "full": (tiny_model, TEXT),
    "eager": (lambda: tiny_model(attn_implementation="eager"), TEXT),
    "conv1d": (lambda: checkpointed(False), TEXT),
    "reentrant": (lambda: checkpointed(True), TEXT),
    "experts": (lambda: tiny_model("gpt_oss", experts_implementation="eager"), TEXT),
    "recurrent": (lambda: tiny_model("lfm2"), TEXT),
    "bert": (bert, CLASSES),
    "t5": (t5, TEXT),
    "whisper": (whisper, SOUND),
}


@pytest.mark.filterwarnings("ignore:trainboost skips less work")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=["bf16 weights", "autocast"])
@pytest.mark.slow_where(case="whisper", weights=torch.float32)
@pytest.mark.one_each("case")
def test_a_step_emulates_nothing_and_is_as_near_float64_as_stock(fuse, monkeypatch, case, weights):
    make, batch = CASES[case]
    torch.manual_seed(0)
    start, launches = make().bfloat16(), []

    def run(model, dtype):
        inputs = {name: each.to(dtype) if name == "input_features" else each for name, each in batch.items()}
        found = gradients(model, inputs, autocast=torch.bfloat16 if dtype == torch.float32 else None)
        return torch.cat([each.double().flatten() for each in found.values()])

    exact, stock, ours = (copy.deepcopy(start).to(dtype) for dtype in (torch.float64, weights, weights))
    monkeypatch.setattr(int16, "product", lambda *args, run=int16.product: launches.append(1) or run(*args))
    with monkeypatch.context() as trainer:  # a trainer's accelerator says that autocast will be on
        trainer.setattr("trainboost_fused_ops.plugin.is_initialized", lambda: weights == torch.float32)
        trainer.setattr("trainboost_fused_ops.plugin.AcceleratorState", type("State", (), {"mixed_precision": "bf16"}))
        records = fuse(ours)
    with emulated_products() as emulated:
        found = run(ours, weights)
    assert emulated == []
    assert records()["cpu_products"].active
    assert bool(launches) == int16.is_available()
    exact = run(exact, torch.float64)
    assert 1e-4 < relative_error(found, exact) <= STOCK_ERROR_FACTOR * relative_error(run(stock, weights), exact) < 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_second_model_stays_stock(fuse, dtype):
    ours, other = (tiny_model("gpt2", dtype=dtype) for _ in range(2))
    before = gradients(other, TEXT)
    fuse(ours)
    other.zero_grad()
    our_loss = ours(**TEXT).loss
    with emulated_products() as stocks:
        other(**TEXT).loss.backward()
    with emulated_products() as emulated:
        our_loss.backward()
    assert stocks
    assert emulated == []
    torch.testing.assert_close({name: each.grad for name, each in other.named_parameters()}, before, rtol=0, atol=0)


def test_copies_generation_merged_adapters_and_lazy_logits(fuse):
    model = get_peft_model(tiny_model("gpt2", dtype=torch.bfloat16), lora_config(fan_in_fan_out=True))
    fuse(model)
    merged = pickle.loads(pickle.dumps(copy.deepcopy(model).merge_and_unload()))
    with emulated_products() as emulated:
        model(**TEXT).logits.sum().backward()
        merged.eval().generate(TEXT["input_ids"][:1, :4], max_new_tokens=2)
        merged.transformer(TEXT["input_ids"])
    assert emulated == []


@pytest.mark.parametrize("options", [{}, {"fast_loss": False, "fused_lora": False}], ids=["all on", "TRL's head"])
@pytest.mark.slow_where(options={})
def test_a_trainers_steps_and_evaluation(options):
    config = {"plugins": {"training": {"fused_ops_and_kernels": options}}}
    settings = {"bf16": True, "activation_checkpointing": True, "eval_strategy": "steps", "max_steps": 1}
    model = tiny_model(num_hidden_layers=1)
    with emulated_products() as emulated:
        train_two_steps(model, random_examples(3), config, lora_config(), **settings)
    assert emulated == []


@pytest.mark.slow
def test_a_trainer_that_compiles(config):
    settings = {"bf16": True, "torch_compile": True, "torch_compile_backend": "aot_eager", "max_steps": 1}
    torch.compiler.reset()
    trainer = train_two_steps(tiny_model(num_hidden_layers=1), random_examples(3), config, **settings).trainer
    with emulated_products() as emulated:  # it would list the compiler's products of fake tensors too
        trainer.train()
    assert emulated == []
    trainer.evaluate()
    with emulated_products() as emulated:
        trainer.evaluate()
    assert emulated == []


def test_a_bare_backbone_under_a_trainers_autocast(config, monkeypatch, tmp_path):
    """It has no inner model, whose hook would see that autocast is on."""
    monkeypatch.setattr(emulation, "_register_gates", register := Mock())
    args = tf.TrainingArguments(str(tmp_path), use_cpu=True, bf16=True, report_to="none")
    boost(tf.Trainer(bert().bert, args), config)
    assert register.called


@pytest.mark.skipif(not int16.is_available(), reason="needs the kit's kernels")
def test_float16_generation_widens_no_weight(fuse, monkeypatch):
    model = tiny_model(dtype=torch.float16)
    fuse(model)
    monkeypatch.delattr("trainboost_kit.kernels.tensors._cpu_product")
    with emulated_products() as emulated, torch.no_grad():
        model(TEXT["input_ids"][:1, :1])
    assert emulated == []


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_autocast_makes_no_copy_of_a_weight(fuse, lora):
    model = get_peft_model(tiny_model(), lora_config(target_modules=["q_proj"])) if lora else tiny_model()
    enable_checkpointing(model)
    fuse(model)
    weights = {
        each.untyped_storage().data_ptr() for each in model.parameters() if each.ndim == 2 and min(each.shape) > 4
    }
    copied = []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default and args[0].untyped_storage().data_ptr() in weights:
                copied.append(args[0].shape)
            return func(*args, **kwargs or {})

    with Casts():
        gradients(model, TEXT, autocast=torch.bfloat16)
    assert copied == []


def test_the_divergence_is_not_rounded_to_16_bits():
    torch.manual_seed(0)
    hidden, weight = torch.randn(40, 64).bfloat16(), torch.randn(300, 64).bfloat16()
    near = (hidden + 0.02 * torch.randn(40, 64)).bfloat16()

    def run(dtype):
        head = Head(weight.to(dtype))
        return linear_divergence(hidden.to(dtype), head, near.to(dtype), head, 0.5)[0]

    with emulated_products() as emulated:
        found = run(torch.bfloat16)
    assert emulated == []
    assert relative_error(found, run(torch.float64)) < 0.02


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:trainboost")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", [t5, lambda: tiny_model("gpt2")], ids=["t5", "gpt2"])
def test_a_trace_holds_stocks_code(fuse, make, dtype):
    stock = make().to(dtype).eval().requires_grad_(False)
    fuse(ours := copy.deepcopy(stock))
    ours, stock = (getattr(each, "encoder", each.base_model) for each in (ours, stock))
    first, second = TEXT["input_ids"].chunk(2)
    with torch.no_grad():
        traced = torch.jit.trace(lambda ids: ours(ids).last_hidden_state, first, check_trace=False)
    assert relative_error(traced(second), stock(second).last_hidden_state) < 4 * torch.finfo(dtype).eps


@pytest.mark.slow
def test_a_backbone_with_a_patched_gelu_exports(fuse):
    stock = tiny_model("gpt2", num_hidden_layers=1).eval()
    fuse(ours := copy.deepcopy(stock))
    inputs, options = (TEXT["input_ids"],), {"use_cache": False, "return_dict": False}
    exported = torch.export.export(ours.transformer, inputs, options, strict=True).module()
    torch.testing.assert_close(exported(*inputs, **options), stock.transformer(*inputs, **options))
