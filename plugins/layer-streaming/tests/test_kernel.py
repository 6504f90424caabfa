"""The CPU kernel that multiplies by 16-bit weights as they are."""

import pytest
import torch

from trainboost_kit.kernels.backends import use_backend
from trainboost_streaming.ops.product import UPCAST_PRODUCT

DTYPES = [torch.bfloat16, torch.float16]


def multiply(x, weight):
    out = x.new_empty(len(x), len(weight))
    UPCAST_PRODUCT(out, x, weight.view(torch.int16), weight.dtype == torch.bfloat16, True)
    assert UPCAST_PRODUCT.last_backend == "native"
    return out


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_16_bit_value_widens_exactly(dtype):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    torch.testing.assert_close(multiply(torch.ones(1, 1), weight), weight.float().t(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 4, 8), (3, 7, 5), (6, 13, 43), (16, 130, 515)])
def test_products_equal_float64s(dtype, rows, outputs, inputs):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inputs + 3)[:, 3:], torch.randn(outputs, inputs).to(dtype)
    torch.testing.assert_close(multiply(x, weight), (x.double() @ weight.double().t()).float(), atol=3e-5, rtol=1e-5)


def test_a_model_gives_the_same_with_and_without_it(checkpoint, streamed):
    (model, records), ids = streamed(checkpoint()), torch.tensor([[5, 6, 7]])
    with use_backend("reference"):
        expected = model(ids).logits
    torch.testing.assert_close(model(ids).logits, expected)
    assert records()["streamed_weights"].backend == "native"
