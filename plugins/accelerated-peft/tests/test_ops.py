import random

import pytest
import torch
from op_cases.peft import CASES, random_codebook, random_fp8, random_gptq, stack_of

from trainboost_devtools.pretend_gpu import counting
from trainboost_kit.contracts.frozen import DenseWeight
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.kernels.first_use import CheckFailed
from trainboost_kit.kernels.tensors import uses_int16
from trainboost_kit.testing.cases import DTYPES, Maker, check_case
from trainboost_kit.testing.ops import check_op
from trainboost_peft.ops import bit_fields
from trainboost_peft.ops.linear import packed_linear
from trainboost_peft.ops.packed import DEQUANTIZE, INT16_PRODUCT, MULTIPLY

MAKE = Maker(torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.one_each("case", backend="triton")
def test_each_product_is_as_near_float64_as_a_dense_layer(case, dtype, backend):
    for shape in case.awkward_shapes:
        check_case(case, shape, dtype)
    is_int16 = backend == "native" and uses_int16(dtype, torch.device("cpu"))
    assert (INT16_PRODUCT if is_int16 else DEQUANTIZE).last_backend == backend
    assert "few_rows" not in case.name or MULTIPLY.last_backend == backend


def random_weight(draw):
    width, depth = draw.randint(1, 140), draw.choice([draw.randint(1, 200), 32 * draw.randint(1, 8)])
    if draw.random() < 0.4:
        return random_codebook(MAKE, width, depth, draw.choice([32, 64, 256, 4096]), draw.choice([0, 32, 256]))
    style = draw.choice(["exact", "less_one", "less_one_with_borrow"])
    grid = draw.choice([2, 3, 4, 8]), draw.choice([5, 16, 32, 128, depth])
    return random_gptq(MAKE, width, depth, *grid, style, act_order=draw.random() < 0.5)


def test_every_back_end_decodes_random_layouts_alike(backend):
    draw = random.Random(0)
    for seed in range(20 if backend == "triton" else 200):
        torch.manual_seed(seed)
        weight = random_weight(draw)
        with use_backend("reference"):
            expected = weight.dequantize(torch.float32)
        torch.testing.assert_close(weight.dequantize(torch.float32), expected, rtol=1e-5, atol=1e-6)
        x = torch.randn(draw.randint(0, 4), 2 * weight.in_features)[:, 1 : weight.in_features + 1]
        torch.testing.assert_close(packed_linear(x, weight), x @ expected.t(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", ["gptq", "codebook"])
def test_threads_share_a_large_layer_out_correctly(layout):
    options = (4, 64, "exact", True) if layout == "gptq" else (64, 256)
    weight = (random_gptq if layout == "gptq" else random_codebook)(MAKE, 2100, 192, *options)
    x, threads = torch.randn(3, 192), torch.get_num_threads()
    with use_backend("reference"):
        expected = weight.dequantize(torch.float32)
    torch.set_num_threads(3)
    try:
        torch.testing.assert_close(weight.dequantize(torch.float32), expected)
        torch.testing.assert_close(packed_linear(x, weight), x @ expected.t())
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("weight", "parts", "is_interleaved"),
    [
        (lambda: random_codebook(MAKE, 7, 45, 32, 0), 1, False),
        (lambda: random_codebook(MAKE, 40, 64, 64, 32), 1, False),
        (lambda: random_gptq(MAKE, 9, 40, 4, 32, "less_one", False), 2, False),
        (lambda: random_gptq(MAKE, 35, 50, 3, 16, "exact", True), 2, True),
        (lambda: random_fp8(MAKE, 40, 96, (16, 64)), 2, True),
    ],
    ids=["nf4", "double_quant", "gptq", "gptq_interleaved", "fp8"],
)
def test_a_group_of_experts_is_decoded_in_a_launch_for_each_layer(weight, parts, is_interleaved):
    interpreter = pytest.importorskip("trainboost_kit.testing.interpreter")
    layers = [[weight() for _ in range(5)] for _ in range(parts)]
    dense = torch.stack([torch.stack([each.dequantize(torch.float32) for each in layer]) for layer in layers])
    expected = dense.movedim(0, 2 if is_interleaved else 1).flatten(1, 2)
    stack, offsets = stack_of(*layers, is_interleaved=is_interleaved), torch.tensor([4, 6, 6, 7], dtype=torch.int32)
    assert stack.shape == expected.shape
    torch.testing.assert_close(stack.dequantize(torch.float32, slice(1, 3)), expected[1:3])
    with interpreter.interpreted() as launches, use_backend("triton"):
        stack.dequantize(torch.float32, slice(2, 9), offsets)  # with its first-use check
        launches.clear()
        torch.testing.assert_close(stack.dequantize(torch.float32, slice(2, 9), offsets)[::2], expected[2::2])
    assert launches.total() == parts


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_fields_survive_packing(bits):
    for count in (1, 11, 32, 43, 97):
        fields = torch.randint(2**bits, (count, 9), dtype=torch.int32)
        assert torch.equal(bit_fields.unpack(bit_fields.pack(fields, bits), bits, count), fields)


@pytest.mark.parametrize("case", CASES[::3], ids=lambda case: case.name)
def test_opcheck_and_compiling(case):
    x, weight, bias = case.inputs(MAKE, *case.awkward_shapes[1])
    check_op(packed_linear, x, weight, bias)
    compiled = torch.compile(packed_linear, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, weight, bias), packed_linear(x, weight, bias))
    torch.compiler.reset()


@pytest.mark.parametrize("case", CASES[::2], ids=lambda case: case.name)
def test_backward_keeps_only_the_packed_tensors(case):
    x, weight, bias = case.inputs(MAKE, *case.awkward_shapes[2])
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        packed_linear(x, weight, bias)
    assert [tensor.data_ptr() for tensor in kept] == [tensor.data_ptr() for tensor in weight.tensors]


@pytest.mark.parametrize("case", CASES[::2], ids=lambda case: case.name)
def test_backward_takes_saved_tensors_with_other_strides(case):
    x, weight, bias = case.inputs(MAKE, *case.awkward_shapes[2])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.stack((t, t), -1), lambda t: t[..., 0]):
        out = packed_linear(x, weight, bias)
    grad = torch.randn(out.shape[::-1]).t()
    torch.testing.assert_close(torch.autograd.grad(out, x, grad)[0], grad @ weight.dequantize(torch.float32))


def test_a_format_multiplies_both_ways_and_knows_its_size(backend):
    weight = random_gptq(MAKE, 24, 64, 4, 32, "exact", False)
    assert weight.nbytes == 24 * 64 // 2 + 2 * 24 // 2 + 2 * 24 * 2
    x, bias, grad, total = torch.randn(20, 64), torch.randn(24), torch.randn(20, 24), torch.randn(20, 64)
    dense = weight.dequantize(torch.float32)
    for each in (weight, DenseWeight(dense)):
        assert each.shape == (24, 64)
        torch.testing.assert_close(each.matmul_t(x, bias), x @ dense.t() + bias)
        added_to = total.clone()
        each.matmul(grad, added_to)
        torch.testing.assert_close(added_to, total + grad @ dense)


def test_a_right_fp8_product_passes_its_first_use_check_in_float16():
    """The check's random scales must not make the sums overflow, which would send every call to the reference."""
    weight = random_fp8(MAKE, 64, 14336, (1, 14336))
    MULTIPLY.check(MULTIPLY.reference, (torch.ones(4, 14336, dtype=torch.float16), weight, None, torch.float16))
    with pytest.raises(CheckFailed, match="off by"):
        MULTIPLY.check(
            lambda *args: MULTIPLY.reference(*args) * 1.01, (torch.ones(4, 14336).half(), weight, None, torch.float16)
        )


def test_the_product_has_a_second_derivative():
    weight, x = random_codebook(MAKE, 5, 32, 32, 0), torch.randn(3, 32, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: packed_linear(x, weight).square(), x, fast_mode=True)


@pytest.mark.pretend_gpu
@pytest.mark.filterwarnings("error:.* failed its first-use check")
def test_each_decoder_gets_a_binary_of_its_own_that_is_checked_once():
    cases = [case for case in CASES if case.name in ("gptq4", "nf4", "q5_0", "fp8")]
    weights = [case.inputs(Maker(torch.float32, "cuda"), 1, 64, 48)[1] for case in cases]
    with counting() as first:
        for weight in weights:
            weight.dequantize(torch.float32)
    with counting() as later:
        found = [weight.dequantize(torch.float32) for weight in weights]
    assert (first.triton.total(), later.triton.total(), later.waits) == (8, 4, [])
    with use_backend("reference"):
        torch.testing.assert_close(found, [weight.dequantize(torch.float32) for weight in weights])


def test_nothing_leaks_from_one_dtype_to_the_next(backend):
    """No scratch buffer carries a dtype from one model to the next."""
    weight, x = random_gptq(MAKE, 9, 40, 4, 16, "exact", False), torch.randn(20, 40)
    first = packed_linear(x, weight)
    assert packed_linear(x.bfloat16(), weight).dtype == torch.bfloat16
    with torch.autocast("cpu", dtype=torch.float16):
        assert packed_linear(x, weight).dtype == torch.float16
    assert torch.equal(packed_linear(x, weight), first)


def test_inputs_that_a_kernel_would_misread_are_refused():
    weight = random_codebook(MAKE, 8, 64, 64, 0)
    for x, message in ((torch.ones(2, 63), "64 features"), (torch.ones(2, 64).long(), "floating")):
        with pytest.raises(ValueError, match=message):
            packed_linear(x, weight)
    with pytest.raises(ValueError, match="meta"):
        packed_linear(torch.ones(2, 64), weight._replace(absmax=weight.absmax.to("meta")))
