import ctypes
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from op_cases.moe import CASES

from trainboost_kit.kernels import int16
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.testing.cases import DTYPES, Maker, check_case, run_both_ways
from trainboost_moe import native
from trainboost_moe.operands import Epilogue, Groups
from trainboost_moe.ops import gate, products, routing
from trainboost_moe.ops.experts import run_experts
from trainboost_moe.ops.passes import ExpertProjection

MAKE = Maker(torch.float32)
GROUPED = [case for case in CASES if "sparse" not in case.name]
FULL, LORA = GROUPED[:2]


def assert_like_eager(case, inputs):
    for ours, eager in zip(run_both_ways(case.op, inputs), run_both_ways(case.eager, inputs), strict=True):
        assert (ours - eager).norm() <= 2e-5 * eager.norm()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", GROUPED, ids=lambda case: case.name)
@pytest.mark.one_each("case", backend="triton")
def test_every_result_is_as_near_float64_as_stocks(case, dtype, backend):
    # A handful of numbers would measure luck, not rounding.
    for shape in case.awkward_shapes[: 2 + (dtype == torch.float32)]:
        check_case(case, shape, dtype)
    expected = "reference" if backend == "native" and dtype == torch.float16 else backend
    assert {kernel.last_backend for kernel in (products.PRODUCT, products.WEIGHT_GRAD, gate.BACKWARD)} == {expected}


def test_values_beyond_the_clamp(backend):
    """The gradient jumps at the limit, so in 16 bits the error would only show which way a few values round."""
    x, *others = GROUPED[3].inputs(MAKE, 19, 3, 2, 20, 11)
    assert_like_eager(GROUPED[3], [(6 * x).detach().requires_grad_(), *others])


@pytest.mark.slow_where(backend="triton")
def test_random_shapes(backend):
    draw = random.Random(0)
    for seed in range(3 if backend == "triton" else 60):
        torch.manual_seed(seed)
        case, experts = draw.choice(GROUPED), draw.randint(1, 9)
        shape = draw.randint(1, 60), experts, draw.randint(1, experts), draw.randint(2, 90), draw.randint(2, 90)
        assert_like_eager(case, case.inputs(MAKE, *shape))


@pytest.mark.parametrize("case", [FULL, LORA], ids=lambda case: case.name)
@pytest.mark.parametrize("chosen", [[0, 0], [3, 3], [1, 2]], ids=str)
@pytest.mark.slow_where(backend="triton")
def test_unused_experts_and_every_token_on_one(backend, case, chosen):
    inputs = case.inputs(MAKE, 21, 4, 2, 12, 10)
    inputs[1][:] = torch.tensor(chosen)
    assert_like_eager(case, inputs)


@pytest.mark.parametrize("shape", [(1, 12, 4, 9, 1), (3, 2, 1, 8, 1100), (2, 40, 2, 1, 3)], ids=str)
@pytest.mark.slow_where(backend="triton")
def test_one_token_and_narrow_wide_or_many_experts(backend, shape):
    assert_like_eager(FULL, FULL.inputs(MAKE, *shape))


@pytest.mark.slow_where(backend="triton")
def test_more_than_32768_routed_rows(backend):
    x, indices, _, up, *_ = inputs = FULL.inputs(MAKE, 8300, 5, 4, 6, 4)
    if backend != "triton":
        return assert_like_eager(FULL, inputs)
    arguments = x.detach(), Groups(*routing.route(indices, 5), 4, "gather"), up.detach(), Epilogue()
    return torch.testing.assert_close(products.PRODUCT(*arguments), products.PRODUCT.reference(*arguments))


def test_no_tokens(backend):
    out, *gradients = run_both_ways(LORA.op, LORA.inputs(MAKE, 0, 3, 2, 8, 4))
    assert out.shape == (0, 8)
    assert not any(gradient.any() for gradient in gradients)


def test_strided_inputs_and_a_zero_stride_gradient(backend):
    x, *others = FULL.inputs(MAKE, 9, 3, 2, 12, 10)
    x = x.detach().t().contiguous().t().requires_grad_()
    ours, eager = (torch.autograd.grad(run(x, *others).sum(), x)[0] for run in (FULL.op, FULL.eager))
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize(
    ("tokens", "expected"), [(60, {"grouped_product"}), (500, {"add_rows"})], ids=["few rows", "many rows"]
)
def test_experts_with_few_rows_go_round_blas(monkeypatch, tokens, expected):
    called, call = set(), native.LIBRARY.call
    monkeypatch.setattr(native.LIBRARY, "call", lambda name, *args: called.add(name) or call(name, *args))
    for case in GROUPED:
        assert_like_eager(case, case.inputs(MAKE, tokens, 3, 2, 280, 72))
    assert called - {"gate_forward", "gate_backward", "grouped_weight_grad"} == expected
    assert "grouped_weight_grad" in called


@pytest.mark.parametrize("bfloat16_method", ["int16"], indirect=True)
@pytest.mark.parametrize("case", GROUPED, ids=lambda case: case.name)
def test_int16_serves_experts_of_any_size_as_near_float64_as_stock(bfloat16_method, case, monkeypatch):
    """The experts have 0, 1, 30 and 569 rows. A C callback counts the products on their way to the kit's."""

    def inputs(*args):
        x, indices, *others = case.inputs(*args)
        return [x, torch.tensor([1] + [2] * 30 + [3] * 569).view_as(indices), *others]

    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_float, ctypes.c_int64)
    multiply, calls, threads = signature(int16.address()), [], torch.get_num_threads()
    counting = signature(lambda *args: calls.append(multiply(*args)))
    monkeypatch.setattr(int16, "address", lambda: ctypes.cast(counting, ctypes.c_void_p).value)
    try:
        for count in (3, 1):
            torch.set_num_threads(count)
            calls.clear()
            check_case(replace(case, inputs=inputs), (600, 4, 1, 70, 66), torch.bfloat16)
    finally:
        torch.set_num_threads(threads)
    # Four products, on three pieces of rows; and two gradients of trained weights, for three experts.
    assert len(calls) >= 4 * 3 + (0 if "lora" in case.name else 2 * 3)


@pytest.mark.parametrize("tokens", [90, 260, 400])
def test_runs_repeat_exactly_on_several_threads(tokens):
    inputs, threads = LORA.inputs(MAKE, tokens, 4, 2, 270, 130), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_like_eager(LORA, inputs)
        torch.testing.assert_close(run_both_ways(LORA.op, inputs), run_both_ways(LORA.op, inputs), rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


def test_backward_keeps_nothing_of_the_weights_size_but_the_weights():
    inputs, kept = LORA.inputs(MAKE, 5, 3, 2, 64, 48), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        LORA.op(*inputs)
    given = {each.data_ptr() for each in inputs if each is not None}
    assert sorted(tuple(each.shape) for each in kept if each.data_ptr() not in given) == [
        (4,),  # the routing's offsets, its order, and the router's weights
        (10,),
        (10,),
        (10, 16),
        (10, 16),
        (10, 96),
    ]


@pytest.mark.slow_where(backend="triton")
def test_saved_tensors_may_come_back_with_other_strides(backend):
    """Offloading makes them contiguous. This case has transposed weights, and a rank whose B is laid out anew."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.contiguous(), lambda tensor: tensor):
        assert_like_eager(GROUPED[3], GROUPED[3].inputs(MAKE, 9, 3, 2, 12, 10))


def test_shapes_that_a_kernel_would_misread_are_refused():
    x, indices, *others = FULL.inputs(MAKE, 4, 3, 2, 8, 4)
    for spoiled in ((x[:, :7], indices), (x, indices[:3]), (x, indices[:, :1])):
        with pytest.raises(ValueError, match="don't fit"):
            FULL.op(*spoiled, *others)


def test_routing_is_stable():
    order, offsets = routing.route(torch.tensor([[2, 0], [0, 2], [3, 2]]), 5)
    assert (order.tolist(), offsets.tolist()) == ([1, 2, 0, 3, 5, 4], [0, 2, 2, 5, 6, 6])


@pytest.mark.parametrize("tokens", [1, 1500])
def test_the_sort_kernel_equals_torchs_even_on_choices_that_name_no_expert(tokens):
    interpreter = pytest.importorskip("trainboost_kit.testing.interpreter")
    inputs = torch.randn(tokens, 3).bfloat16(), torch.randint(-1, 6, (tokens, 3)), 5
    with interpreter.interpreted(), use_backend("triton"):
        torch.testing.assert_close(routing.SORT(*inputs), routing.SORT.reference(*inputs), rtol=0, atol=0)


def test_factors_in_pefts_layout_get_their_gradients_in_it(backend):
    def ours(x, indices, weights, up, _, a, b, *down):
        return run_experts(
            x, indices, weights, ExpertProjection(up, None, a, b, 1.5), ExpertProjection(*down), gate.SWIGLU
        )[0]

    inputs = LORA.inputs(MAKE, 9, 3, 2, 12, 10)
    inputs[6] = MAKE(20, 16, 3).permute(2, 0, 1)
    found = run_both_ways(ours, inputs)
    torch.testing.assert_close(
        found,
        run_both_ways(lambda *args: LORA.eager(*args[:5], 1.5 * args[5], *args[6:]), inputs),
        rtol=1e-4,
        atol=1e-4,
    )
    assert found[4].stride() == inputs[6].stride()


def fail(choices, experts):
    raise RuntimeError("CUDA error 209")


def reverse(choices, experts):
    order, offsets = routing._reference(choices, experts)
    return order.flip(0), offsets


@pytest.mark.parametrize(("forced", "is_used"), [("", True), ("reference", False)])
def test_the_cuda_routing_takes_the_choices_on_a_gpu(monkeypatch, forced, is_used):
    monkeypatch.setenv("TRAINBOOST_BACKEND", forced)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(routing, "_has_cub", lambda device, experts: True)
    monkeypatch.setattr(native, "route", lambda choices, experts: "from CUB")
    assert (routing.route(torch.tensor([[1, 0]]), 2) == "from CUB") == is_used


@pytest.mark.parametrize("stand_in", [routing._reference, fail, reverse])
def test_the_cuda_routing_is_used_only_if_it_passes_its_first_check(monkeypatch, recwarn, stand_in):
    monkeypatch.setattr(native, "CUDA_LIBRARY", native.LIBRARY)
    monkeypatch.setattr(native, "route", stand_in)
    is_sound = stand_in is routing._reference
    assert routing._has_cub.__wrapped__(torch.device("cpu"), 7) == is_sound
    assert any("first-use check" in str(warning.message) for warning in recwarn) != is_sound


def test_offsets_past_32_bits_dont_wrap():
    """The weight's memory is never touched, apart from two small experts 2^31 elements apart."""
    pytest.importorskip("triton")
    from trainboost_kit.testing.interpreter import interpreted
    from trainboost_moe.kernels import grouped

    weight = torch.empty((1 << 31) + 64, dtype=torch.float16).as_strided((3, 8, 8), (1 << 30, 8, 1))
    weight.copy_(torch.randn(3, 8, 8))
    groups = Groups(*routing.route(torch.arange(3)[:, None], 3), 1, "gather")
    arguments = torch.randn(3, 8).half(), groups, weight, Epilogue()
    with interpreted():
        torch.testing.assert_close(grouped.product(*arguments), products.PRODUCT.reference(*arguments))


def test_millions_of_rows_fit_cudas_grid():
    """Only a grid's first axis goes beyond 65,535. The launches are recorded, so no memory is touched."""
    pytest.importorskip("triton")
    from trainboost_kit.testing.cpu_as_gpu import cpu_as_gpu

    rows, grids = 65_536 * 128, []
    x, order, scales = torch.empty(rows, 2).half(), torch.empty(rows, dtype=torch.int32), torch.empty(rows)
    groups, weight = Groups(order, order[:4], 1, "sorted"), x.new_empty(3, 2, 2)
    with cpu_as_gpu(lambda kernel, *args, grid, **kwargs: grids.append(grid), checks=False):
        products.PRODUCT(x, groups, weight, Epilogue())
        products.WEIGHT_GRAD(x, groups, weight, x)
        gate.BACKWARD(gate.FORWARD(x, gate.SWIGLU), x, scales, order, gate.SWIGLU, True)
        routing.SORT(scales[:, None], order[:, None], 3)
    assert len(grids) == 5
    assert grids[0][0] > 65_535
    assert all(size <= 65_535 for grid in grids for size in grid[1:])


def test_experts_with_no_gate_compile_with_no_graph_break():
    def ours(x, indices, weights, up, down):
        return run_experts(x, indices, weights, ExpertProjection(up), ExpertProjection(down), None)[0]

    def eager(x, indices, weights, up, down):
        hidden = torch.einsum("tkoi,ti->tko", up[indices], x).relu().square()
        return torch.einsum("tkoi,tki,tk->to", down[indices], hidden, weights)

    inputs = [*FULL.inputs(MAKE, 9, 3, 2, 12, 10)[:3], MAKE(3, 10, 12, scale=0.3), MAKE(3, 12, 10, scale=0.3)]
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run_both_ways(compiled, inputs), run_both_ways(eager, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", GROUPED, ids=lambda case: case.name)
@pytest.mark.parametrize("backend_name", ["native", "reference"])
@pytest.mark.one_each("case")
def test_compiles_with_no_graph_break(case, backend_name, monkeypatch):
    monkeypatch.setenv("TRAINBOOST_BACKEND", backend_name)
    torch.compiler.reset()
    inputs, compiled = (
        case.inputs(MAKE, *case.awkward_shapes[0]),
        torch.compile(case.op, fullgraph=True, backend="aot_eager"),
    )
    torch.testing.assert_close(run_both_ways(compiled, inputs), run_both_ways(case.op, inputs))


def test_experts_that_are_read_one_at_a_time_are_a_graph_break():
    class Experts(torch.nn.Module):
        def dense_weight(self, name, expert, dtype):
            return inputs[name][expert].to(dtype)

        def forward(self, x, indices, weights, *parts):
            up, down = (
                ExpertProjection(
                    products.StreamedStack(partial(self.dense_weight, at + 3), parts[at].shape), *parts[at + 1 : at + 4]
                )
                for at in (0, 4)
            )
            return run_experts(x, indices, weights, up, down, gate.SWIGLU)[0]

    inputs, compiled = LORA.inputs(MAKE, 9, 3, 2, 12, 10), torch.compile(Experts(), backend="aot_eager")
    torch.testing.assert_close(run_both_ways(compiled, inputs), run_both_ways(LORA.op, inputs))
