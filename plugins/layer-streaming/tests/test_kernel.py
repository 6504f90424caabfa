"""Products on a CPU, by tiles in the dtype that they are stored in."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from safetensors.torch import save_file

from trainboost_kit.kernels import few_rows, int16
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.kernels.tensors import matmul
from trainboost_kit.testing.cases import DTYPES, relative_error
from trainboost_kit.testing.products import emulated_products
from trainboost_streaming.patches.weights import open_weights

DTYPES_16 = [torch.bfloat16, torch.float16]


@pytest.fixture
def on_disk(tmp_path):
    def save(weight):
        save_file({"weight": weight}, tmp_path / "model.safetensors")
        return open_weights(str(tmp_path), {}, None)["weight"]

    return save


@pytest.mark.parametrize("dtype", DTYPES_16)
def test_every_16_bit_value_widens_exactly(dtype, on_disk):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    found = matmul(torch.ones(1, 1), on_disk(weight).t())
    torch.testing.assert_close(found, weight.float().t(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES_16)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 4, 8), (3, 7, 5), (6, 13, 43), (16, 130, 515)])
def test_few_rows_equal_float64s(dtype, rows, outputs, inputs, on_disk):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inputs + 3)[:, 3:], torch.randn(outputs, inputs).to(dtype)
    expected = (x.double() @ weight.double().t()).float()
    torch.testing.assert_close(matmul(x, on_disk(weight).t()), expected, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("stored", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES_16, ids=str)
def test_16_bit_products_round_once_in_both_directions(dtype, stored, on_disk, bfloat16_method):
    torch.manual_seed(0)
    weight = torch.randn(70, 50).to(stored)
    streamed, weight = on_disk(weight).to(dtype), weight.to(dtype).double()
    is_native = (dtype, bfloat16_method) == (torch.bfloat16, "native")  # torch then rounds each tile's term too
    for rows in (3, 40):
        x, bias, grad = (torch.randn(shape).to(dtype) for shape in ((rows, 50), 70, (rows, 70)))
        total = torch.ones(rows, 50)
        with emulated_products() as emulated:
            found = matmul(x, streamed.t(), bias), matmul(grad, streamed), matmul(grad, streamed, total, total)
        backward = grad.double() @ weight
        for actual, exact in zip(found, (x.double() @ weight.t() + bias, backward, backward + 1), strict=True):
            assert relative_error(actual, exact) <= (1.6 if is_native else 1.1) * relative_error(exact.to(dtype), exact)
        assert is_native or not emulated
    assert not streamed.disk_view.reader.streamed.fallbacks


@pytest.mark.parametrize("bfloat16_method", ["int16"], indirect=True)
def test_int16_reads_tiles_where_they_arrive(on_disk, bfloat16_method, monkeypatch):
    weight, product, addresses = on_disk(torch.randn(70, 50).bfloat16()), int16.product, []
    monkeypatch.setattr(
        int16, "product", lambda x, tile, *rest: addresses.append(tile.data_ptr()) or product(x, tile, *rest)
    )
    matmul(matmul(torch.randn(40, 50).bfloat16(), weight.t()), weight)
    assert len(addresses) == 6
    assert {*addresses} <= {each.data.data_ptr() for each in weight.disk_view.reader._buffers}


def test_a_model_gives_the_same_with_and_without_the_kernel(checkpoint, streamed):
    (model, records), ids = streamed(checkpoint()), torch.tensor([[5, 6, 7]])
    with use_backend("reference"):
        expected = model(ids).logits
    assert not records()["streamed_weights"].backend
    torch.testing.assert_close(model(ids).logits, expected)
    assert records()["streamed_weights"].backend == "native"


def test_generating_leaves_the_reader_a_core_while_weights_stream(checkpoint, streamed, monkeypatch):
    (model, _), threads, multiply, seen = (
        streamed(checkpoint(), resident_layers=1),
        torch.get_num_threads(),
        few_rows.multiply,
        [],
    )

    def spy(x, layers, spare_threads):
        seen.append((torch.get_num_threads(), spare_threads))
        return multiply(x, layers, spare_threads)

    monkeypatch.setattr(few_rows, "multiply", spy)
    torch.set_num_threads(3)
    try:
        model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2, min_new_tokens=2)
        model(torch.tensor([[5]]))
    finally:
        torch.set_num_threads(threads)
    changes = [now for before, now in pairwise([None, *seen]) if now != before]
    assert changes[-6:] == [(3, 0), (2, 0), (3, 0), (2, 0), (3, 0), (3, 1)]


def test_generating_changes_no_other_threads_count_and_restores_its_own_after_an_error(checkpoint, streamed):
    (model, _), threads, seen = streamed(checkpoint(), resident_layers=0), torch.get_num_threads(), []

    def fail(input_ids, scores):
        with ThreadPoolExecutor(1) as pool:
            seen.extend([torch.get_num_threads(), pool.submit(torch.get_num_threads).result()])
        raise KeyboardInterrupt

    torch.set_num_threads(3)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2, logits_processor=[fail])
        assert [*seen, torch.get_num_threads()] == [2, 3, 3]
    finally:
        torch.set_num_threads(threads)
