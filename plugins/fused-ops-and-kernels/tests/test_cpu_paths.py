"""What only a CPU runs: dropout masks from torch's generator, and products in oneDNN."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import T5Config, T5ForConditionalGeneration

from trainboost_fused_ops import native
from trainboost_fused_ops.ops import dropout, gated
from trainboost_fused_ops.patches import Patcher
from trainboost_kit.kernels import cpu, few_rows
from trainboost_kit.testing.cases import relative_error
from trainboost_kit.testing.models import VOCAB, lora_config, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients


@pytest.mark.parametrize("skipped", [0, 1, 623, 624])
def test_masks_and_later_random_numbers_are_stocks(skipped):
    def draw(mask):
        torch.manual_seed(skipped)
        torch.rand(skipped)
        sizes = [(1, 1), (1, 311), (2, 312), (3, 1), (2000, 1501)]
        return [mask(torch.ones(size), rate) for size in sizes for rate in (0.05, 0.5)], torch.randn(3)

    ours = draw(lambda x, rate: dropout.draw_mask(x, rate, x.dtype))
    torch.testing.assert_close(ours, draw(lambda x, rate: torch.nn.Dropout(rate)(x) != 0), rtol=0, atol=0)


def test_the_native_generator_decides_on_all_53_bits():
    numbers = torch.rand(700, dtype=torch.float64, generator=torch.Generator().manual_seed(3))
    for probability in (numbers[400].item(), numbers[400].item() + 2**-53):
        keep = native.bernoulli(torch.empty(700, dtype=torch.bool), probability, torch.Generator().manual_seed(3))
        assert torch.equal(keep, numbers < probability)


def test_a_generator_that_draws_otherwise_is_noticed(monkeypatch):
    monkeypatch.setattr(native, "bernoulli", lambda keep, rate, generator: keep.bernoulli_(0.5, generator=generator))
    assert not dropout._draws_as_torch_does.__wrapped__()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("library", cpu.LIBRARIES)
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"])
def test_frozen_layers_follow_the_chosen_library(monkeypatch, library, targets):
    monkeypatch.setenv(cpu.LIBRARY_VARIABLE, library)
    monkeypatch.setattr("trainboost_kit.kernels.tensors._ONEDNN_LEAST_SIDE", 1)
    monkeypatch.setattr("trainboost_kit.kernels.tensors._ONEDNN_LEAST_WORK", 1)
    stock, ours = (get_peft_model(tiny_model(), lora_config(target_modules=targets)) for _ in range(2))
    batch, patcher = {**padded_batch(random_examples(3)), "use_cache": False}, Patcher()
    patcher.apply(ours)
    with torch.profiler.profile() as profile:
        found = gradients(ours, batch)
    assert_parity(found, gradients(stock, batch))
    names = {event.name for event in profile.events()}
    assert ("aten::mm" in names, "mkldnn::_linear_pointwise" in names) == (library == "blas", library == "onednn")
    calls = sum(record.calls for record in patcher.records() if record.name == "frozen_linear")
    assert calls == (5 * ours.config.num_hidden_layers if library == "onednn" and targets != "all-linear" else 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 7, 5), (8, 131, 67), (32, 64, 300), (5, 33, 1)])
def test_few_rows_against_float64(rows, inputs, outputs, dtype):
    torch.manual_seed(0)
    shapes = (rows, inputs), (outputs, inputs), (outputs,), (3, inputs), (outputs, 3)
    x, weight, bias, lora_a, lora_b = tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    wide = [each.double() for each in tensors]
    base = wide[0] @ wide[1].T
    with torch.no_grad():
        assert few_rows.has_few_rows(x)
        found = few_rows.multiply(x, [few_rows.Layer(weight), few_rows.Layer(weight, bias, lora_a, lora_b, 0.5)])
        assert few_rows.multiply(x, [few_rows.Layer(torch.randn(outputs, inputs + 1))]) is None
    for ours, exact in zip(found, (base, base + wide[2] + 0.5 * wide[0] @ wide[3].T @ wide[4].T), strict=True):
        assert relative_error(ours, exact) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_t5_with_dropout_has_stocks_gradients(fuse, lora):
    sizes = {"vocab_size": VOCAB, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    stock = T5ForConditionalGeneration(T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0))
    stock = get_peft_model(stock, LoraConfig(lora_dropout=0.2, init_lora_weights=False)) if lora else stock
    ours, batch = copy.deepcopy(stock), padded_batch(random_examples(3))
    records = fuse(ours)
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    ran = {name for name, record in records().items() if record.active and not record.fallbacks}
    assert ran >= {"rms_norm", "dropout", "gelu", "lora" if lora else "lean_linear"}
    calls = records()["dropout"].calls
    torch.testing.assert_close(ours.eval()(**batch).logits, stock.eval()(**batch).logits, rtol=1e-4, atol=1e-4)
    assert records()["dropout"].calls == calls


@pytest.mark.parametrize("curve", [gated.SILU, gated.GELU, gated.RELU])
def test_the_native_activation_is_exact_over_the_whole_range(curve):
    gate = torch.cat((torch.linspace(-100, 100, 4001), torch.tensor([-1e9, 1e9, torch.nan])))[None]
    ones = torch.ones_like(gate)
    found = native.gated_forward(gate, ones, *curve), *native.gated_backward(ones, gate, ones, *curve)
    gate, ones = gate.double(), ones.double()
    expected = gated.FORWARD.reference(gate, ones, *curve), *gated.BACKWARD.reference(ones, gate, ones, *curve)
    for ours, exact, atol in zip(found, expected, (1e-8, 2e-6, 1e-8), strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=2e-6, atol=atol, equal_nan=True)
        assert not ((ours != 0) & (ours.abs() < torch.finfo().tiny)).any()  # subnormals slow the next product down
