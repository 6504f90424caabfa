"""The few-row kernel, and the weights that stay in 16 bits for it."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F

from trainboost_kit.kernels import few_rows
from trainboost_kit.kernels.few_rows import Layer
from trainboost_kit.kernels.upcast import stored, upcast
from trainboost_kit.testing.cases import relative_error

NARROW = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", [torch.float32, *NARROW], ids=str)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (31, 13), (64, 24), (100, 1001)])
def test_every_number_of_rows_against_float64(inputs, outputs, dtype):
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs)
    lora_a, lora_b = torch.randn(6, inputs), torch.randn(outputs, 6)
    for rows in range(1, few_rows.MOST_ROWS + 1):
        x, mask = torch.randn(rows, inputs), torch.rand(rows, inputs) < 0.7
        found = few_rows.multiply(x, [Layer(weight), Layer(weight, bias, lora_a, lora_b, 0.5, mask)])
        base, update = x.double() @ weight.double().T, (x * mask).double() @ lora_a.double().T @ lora_b.double().T
        torch.testing.assert_close(found, [base.float(), (base + bias + update / 2).float()], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("inputs", "outputs"), [(4, 1), (30, 13), (100, 1001)])
def test_bfloat16_rows_are_summed_in_float32(inputs, outputs):
    weight, bias = torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs)
    lora_a, lora_b = torch.randn(6, inputs), torch.randn(outputs, 6)
    for rows in range(1, few_rows.MOST_ROWS + 1):
        x = torch.randn(rows, inputs).bfloat16()
        found = few_rows.multiply(x, [Layer(weight), Layer(weight, bias, lora_a, lora_b, 0.5), Layer(weight.float())])
        base, update = x.double() @ weight.double().T, x.double() @ lora_a.double().T @ lora_b.double().T
        torch.testing.assert_close(
            [each.double() for each in found], [base, base + bias + update / 2, base], atol=1e-4, rtol=2**-8
        )


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_16_bit_value_is_read_exactly(dtype, rows):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    (found,) = few_rows.multiply(torch.ones(rows, 1), [Layer(weight)])
    torch.testing.assert_close(found, weight.float().T.expand(rows, -1), rtol=0, atol=0, equal_nan=True)


def test_float16_goes_only_with_float16_weights():
    x, weight = torch.randn(2, 8), torch.randn(4, 8)
    for layers in (
        [Layer(weight.half()), Layer(weight.bfloat16())],
        [Layer(weight.bfloat16()), Layer(weight.half())],
        [Layer(weight.half(), weight[:, 0].half())],
    ):
        assert few_rows.multiply(x, layers) is None


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_products_and_lookups_leave_an_upcast_weight_narrow(dtype, context):
    narrow, bias, ids = torch.randn(20, 40).to(dtype), torch.randn(20), torch.tensor([[3, 0, 19]])
    weight = torch.nn.Parameter(upcast(narrow), requires_grad=False)
    with context():
        for shape in ((1, 1, 40), (2, 20, 40), (300, 40)):
            x = torch.randn(shape)
            exact = x.double() @ narrow.double().T
            assert relative_error(F.linear(x, weight), exact) < 1e-6
            assert relative_error(F.linear(x, weight, bias), exact + bias) < 1e-6
        assert torch.equal(F.embedding(ids, weight), narrow[ids].float())
    assert torch.equal(deepcopy(weight), narrow.float())
    assert (weight.dtype, stored(weight).data_ptr()) == (torch.float32, narrow.data_ptr())


def test_a_write_to_an_upcast_weight_is_kept_in_float32():
    narrow = torch.randn(6, 8).bfloat16()
    ours, plain = (torch.nn.Parameter(each, requires_grad=False) for each in (upcast(narrow), narrow.float()))
    for weight in (ours, plain):
        weight.data.div_(3)
        weight[2].zero_()
        weight.t().add_(torch.arange(6))
    assert torch.equal(F.linear(torch.eye(8), ours), plain.T)


def test_an_upcast_weight_can_be_given_other_data():
    layer, values = torch.nn.Linear(8, 6, bias=False), torch.randn(9, 8)
    layer.weight = torch.nn.Parameter(upcast(layer.weight.bfloat16()), requires_grad=False)
    assert stored(layer.to("cpu", torch.float32).weight).dtype == torch.bfloat16
    layer.weight.data = values
    assert layer.weight.shape == values.shape
    assert torch.equal(layer(torch.eye(8)), values.T)
