"""ggml's blocks against the gguf package's own decoding, and FP8 against PyTorch's."""

import gguf
import pytest
import torch
from op_cases.peft import random_blocks, random_fp8, stack_of

from trainboost_kit.testing.cases import Maker
from trainboost_peft.ops.blocks import BLOCK_TYPES
from trainboost_peft.ops.linear import packed_embedding, packed_linear
from trainboost_peft.patches.blocks import BlockLinear

MAKE = Maker(torch.float32)
FP8_TILES = {"FP8": (16, 128), "FP8_BY_ROW": (1, 1024), "FP8_NARROW": (32, 32)}


def random_weight(width, depth, kind, is_reordered=False):
    if kind in FP8_TILES:
        return random_fp8(MAKE, width, depth, FP8_TILES[kind])
    return random_blocks(MAKE, width, depth, kind, is_reordered)


def truth(weight, kind):
    if kind in FP8_TILES:
        scales = torch.kron(weight.scales, torch.ones(FP8_TILES[kind]))[: weight.out_features, : weight.in_features]
        return scales * weight.qweight.view(torch.float8_e4m3fn).float()
    dense = torch.tensor(gguf.dequantize(weight.qweight.numpy(), gguf.GGMLQuantizationType[kind]))
    return dense if weight.runs is None else dense.unflatten(1, (-1, 32))[:, weight.runs].flatten(1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [*BLOCK_TYPES, *FP8_TILES])
def test_any_bytes_decode_exactly(backend, kind):
    """With subnormal, infinite and NaN scales."""
    torch.manual_seed(0)
    weight = random_weight(37, 768, kind)
    weight.dequantize(torch.float32)  # the first use is checked, which takes finite values
    for tensor in weight.tensors:
        tensor.view(torch.uint8).random_(256)
    wanted, found = truth(weight, kind), weight.dequantize(torch.float32)
    torch.testing.assert_close(found[wanted.isfinite()], wanted[wanted.isfinite()], rtol=0, atol=0)
    assert torch.equal(found.isfinite(), wanted.isfinite())


@pytest.mark.one_each("kind")
@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("kind", [*BLOCK_TYPES, *FP8_TILES])
def test_products_with_reordered_runs(backend, kind, rows):
    weight, x = random_weight(67, 512, kind, is_reordered=True), MAKE(rows, 512)
    dense = truth(weight, kind)
    (out := packed_linear(x, weight)).sum().backward()
    torch.testing.assert_close(out, x @ dense.t(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(x.grad[0], dense.sum(0), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_a_stack_and_a_lookup(backend, is_interleaved):
    gates, ups = ([random_blocks(MAKE, 5, 96, "MXFP4") for _ in range(3)] for _ in range(2))
    found = stack_of(gates, ups, is_interleaved=is_interleaved).dequantize(
        torch.float32, slice(None), torch.arange(4).int()
    )
    for expert, pair in enumerate(zip(gates, ups, strict=True)):
        wanted = torch.stack([truth(each, "MXFP4") for each in pair], int(is_interleaved))
        assert torch.equal(found[expert], wanted.flatten(0, 1))
    indices = torch.tensor([[4, 0], [4, 2]])
    rows = packed_embedding(indices, gates[0], torch.float32)
    assert torch.equal(rows, truth(gates[0], "MXFP4")[indices])


def test_a_tensor_of_another_size_never_reaches_a_kernel():
    with pytest.raises(ValueError, match="not a 4 x 64 weight in Q8_0"):
        BlockLinear(torch.nn.Linear(64, 4), torch.float32, "Q8_0", torch.zeros(4, 34, dtype=torch.uint8))
