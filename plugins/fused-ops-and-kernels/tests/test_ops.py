import pytest
import torch
from op_cases.fused_ops import CASES
from op_cases.recurrent import scan_case

import trainboost_fused_ops as fused
from trainboost_fused_ops.ops import convolution, gated, gated_norm, lora_mlp, lora_products, rms_norm, scan, scores
from trainboost_fused_ops.ops.divergence import DIVERGENCE
from trainboost_fused_ops.ops.rope import ROTATE, rope_pair
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.testing.cases import DTYPES, Maker, check_case, run_both_ways
from trainboost_kit.testing.ops import check_op

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
LIBRARY_OPS = [case for case in CASES if not any(word in case.name for word in ("divergence", "recurrent"))]
each_library_op = pytest.mark.parametrize("case", LIBRARY_OPS, ids=lambda case: case.name)
NATIVE_KERNELS = [
    rms_norm.FORWARD,
    rms_norm.BACKWARD,
    ROTATE,
    gated.FORWARD,
    gated.BACKWARD,
    scores.SCORE,
    lora_products.LORA_A_FORWARD,
    lora_products.LORA_B_FORWARD,
    lora_products.LORA_INPUT_GRAD,
    lora_products.LORA_WEIGHT_GRAD,
    lora_mlp.FORWARD,
    lora_mlp.BACKWARD,
    scores.SCORE_GRADIENT,
    DIVERGENCE,
    *(kernel for op in (scan, convolution, gated_norm) for kernel in (op.FORWARD, op.BACKWARD)),
]


def sample(case):
    torch.manual_seed(0)
    return case.inputs(Maker(torch.float32), *case.awkward_shapes[1])


@each_case
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.one_each("case", backend="triton")
def test_against_float64(case, dtype, backend):
    for shape in case.awkward_shapes:
        check_case(case, shape, dtype)


@pytest.mark.slow_where(backend="triton")
def test_the_chosen_back_end_is_the_one_that_runs(backend):
    for case in CASES:
        run_both_ways(case.op, sample(case))
    assert {kernel.last_backend for kernel in NATIVE_KERNELS} == {backend}


@each_case
def test_native_results_do_not_depend_on_the_thread_count(case):
    shape = (300, *case.awkward_shapes[1][1:])
    inputs, threads, results = case.inputs(Maker(torch.float32), *shape), torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(run_both_ways(case.op, inputs))
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@each_library_op
def test_opcheck(case):
    assert len(check_op(case.op, *sample(case))) >= 2


@each_library_op
def test_compiles_with_no_graph_break(case):
    torch.compiler.reset()
    compiled = torch.compile(case.op, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run_both_ways(compiled, sample(case)), run_both_ways(case.op, sample(case)))


@each_case
@pytest.mark.one_each(backend="triton")
def test_backward_overwrites_nothing(case, backend):
    """Something else may still need an input or the upstream gradient."""
    inputs = sample(case)
    outputs = case.op(*inputs)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    upstream = [torch.randn_like(out) for out in outputs]
    watched = [*inputs, *outputs, *upstream]
    before = [tensor.detach().clone() for tensor in watched]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    first = [grad.clone() for grad in torch.autograd.grad(outputs, leaves, upstream, retain_graph=True)]
    assert all(map(torch.equal, first, torch.autograd.grad(outputs, leaves, upstream)))
    assert all(map(torch.equal, watched, before))


@each_case
@pytest.mark.slow_where(backend="triton")
def test_saved_tensors_may_come_back_contiguous(case, backend):
    """As they do from `save_on_cpu`. The inputs' columns come first, so that their strides change."""
    inputs = [x.detach().mT.contiguous().mT.requires_grad_(x.requires_grad) if x.ndim > 1 else x for x in sample(case)]
    expected = run_both_ways(case.op, inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        torch.testing.assert_close(run_both_ways(case.op, inputs), expected, rtol=1e-4, atol=1e-4)


@each_case
@pytest.mark.parametrize("layout", ["every other column", "padded rows", "columns first"])
@pytest.mark.slow_where(backend="triton")
def test_strided_inputs_and_zero_stride_gradients(case, layout, backend):

    def restride(tensor):
        doubled = {
            "every other column": lambda: tensor.repeat_interleave(2, -1)[..., ::2],
            "padded rows": lambda: torch.cat((tensor, tensor), -1)[..., tensor.shape[-1] :],
            "columns first": lambda: tensor.transpose(0, -1).contiguous().transpose(0, -1),
        }
        return doubled[layout]().detach().requires_grad_(tensor.requires_grad)

    def sum_gradients(function, inputs):
        torch.manual_seed(1)
        outputs = function(*inputs)
        total = outputs.sum() if torch.is_tensor(outputs) else sum(out.sum() for out in outputs)
        return torch.autograd.grad(total, [tensor for tensor in inputs if tensor.requires_grad])

    inputs = [restride(tensor) for tensor in sample(case)]
    torch.testing.assert_close(sum_gradients(case.op, inputs), sum_gradients(case.eager, inputs), rtol=1e-4, atol=1e-4)


@each_case
def test_empty_inputs(case, backend):
    if case.name.startswith("recurrent") and "norm" not in case.name:
        pytest.skip("a batch with no token has no documents to describe")
    inputs = case.inputs(Maker(torch.float32), 0, *case.awkward_shapes[1][1:])
    torch.testing.assert_close(run_both_ways(case.op, inputs), run_both_ways(case.eager, inputs))


@each_case
def test_results_may_be_changed_in_place(case):
    outputs = case.op(*sample(case))
    out = outputs if torch.is_tensor(outputs) else outputs[0]
    out *= 2
    assert out.requires_grad


@pytest.mark.slow_where(backend="triton")
def test_a_norm_weights_gradient_is_summed_in_float32(backend):
    """A bfloat16 sum of ones stalls at 256. So many rows also make each Triton program loop."""
    rows = 1024 + 512
    weight = torch.ones(1024, dtype=torch.bfloat16, requires_grad=True)
    fused.rms_norm(torch.ones(rows, 1024, dtype=torch.bfloat16), weight).backward(torch.ones(rows, 1024).bfloat16())
    assert weight.grad.eq(rows).all()


@pytest.mark.parametrize("name", ["rms_norm_trainable", "rope", "swiglu", "cross_entropy", "add_lora"])
def test_offsets_past_two_to_the_31_do_not_wrap(name, backend):
    """The rows lie 2^30 elements apart in memory that is otherwise never touched."""
    case = next(case for case in CASES if case.name == name)
    dtype = torch.float32 if backend == "native" else torch.float16
    inputs = list(case.inputs(Maker(dtype), 3, *case.awkward_shapes[1][1:]))
    if name == "cross_entropy":
        inputs[1] = inputs[1].abs()
    expected, first = run_both_ways(case.op, inputs), inputs[0].detach()
    spread = torch.empty(2**31 + first.numel(), dtype=dtype).as_strided(first.shape, (2**30, *first.stride()[1:]))
    inputs[0] = spread.copy_(first).requires_grad_()
    torch.testing.assert_close(run_both_ways(case.op, inputs), expected)


def test_an_integer_is_not_misread_as_a_float(backend):
    x, weight = torch.randn(3, 8), torch.randn(8)
    expected = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 2) * (3 + weight)
    torch.testing.assert_close(fused.rms_norm(x, weight, 2, offset=3), expected)
    torch.testing.assert_close(rms_norm.FORWARD(x, weight, 2, 3, torch.float32), expected)
    assert rms_norm.FORWARD.last_backend == backend


def test_positions_may_differ_by_row_and_restart(backend):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    from trainboost_kit.testing.models import tiny_model

    query = torch.randn(2, 4, 6, 10, requires_grad=True)
    for positions in ([[0, 1, 2, 0, 1, 0], [7, 8, 9, 10, 0, 1]], [[3, 4, 0, 1, 2, 3]]):
        angles = tiny_model().model.rotary_emb(query, torch.tensor(positions))
        expected = run_both_ways(lambda x, *angles: apply_rotary_pos_emb(x, x, *angles)[0], [query, *angles])
        torch.testing.assert_close(run_both_ways(fused.rope, [query, *angles]), expected)


@pytest.mark.parametrize("key_shape", [(2, 1, 40, 8), (2, 2, 40, 12)], ids=["one launch", "another width"])
def test_queries_and_keys_rotate_together_as_they_do_apart(backend, key_shape):
    """There are more tokens than the first-use check takes, so that its samples' angles lie apart."""
    query, key, angles = torch.randn(2, 40, 3, 8).transpose(1, 2), torch.randn(key_shape), torch.randn(2, 2, 40, 8)
    inputs = [query.requires_grad_(), key.bfloat16().requires_grad_(), *angles]
    found = run_both_ways(rope_pair, inputs)
    assert ROTATE.last_backend == backend
    with use_backend("reference"):
        apart = run_both_ways(lambda q, k, *angles: (fused.rope(q, *angles), fused.rope(k, *angles)), inputs)
    torch.testing.assert_close(found, apart)


@pytest.mark.parametrize("op", [fused.swiglu, fused.geglu])
def test_extreme_gates_stay_finite_and_nan_gets_through(op, backend):
    gate = torch.tensor([[-1e4, -100, 100, 1e4, torch.nan]], requires_grad=True)
    out, grad, _ = run_both_ways(op, [gate, torch.ones(1, 5, requires_grad=True)])
    torch.testing.assert_close(out, torch.tensor([[0, 0, 100, 1e4, torch.nan]]), equal_nan=True)
    assert grad[0, :4].isfinite().all()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fused.rms_norm(x, torch.ones(3)),
        lambda x: fused.rms_norm(x.byte(), torch.ones(4)),
        lambda x: fused.rope(x[None, None].int(), x[None], x[None]),
        lambda x: fused.swiglu(x, x[:1]),
        lambda x: fused.rope(x[None, None], x[None, :1], x[None, :1]),
        lambda x: fused.cross_entropy(x, torch.zeros(5).long()),
        lambda x: fused.cross_entropy(x, torch.zeros(2).long(), softcap=0),
        lambda x: fused.linear_log_probs(x, x, torch.zeros(5).long()),
        lambda x: fused.lora_linear(x, x, None, torch.ones(1, 3), torch.ones(2, 1)),
        lambda x: fused.add_lora(x, x, torch.ones(1, 4), torch.ones(3, 1)),
        lambda x: fused.add_lora(x, x, torch.ones(1, 4), torch.ones(4, 1), dropout=1),
    ],
)
def test_misfitting_arguments_never_reach_a_kernel(call):
    with pytest.raises(ValueError, match="must"):
        call(torch.ones(2, 4))


@pytest.mark.parametrize("most_decay", [0.01, 300.0])
@pytest.mark.parametrize("is_delta", [False, True])
@pytest.mark.slow_where(backend="triton")
def test_long_rows_and_strong_decay_against_the_plain_recurrence(is_delta, most_decay, backend):
    check_case(
        scan_case("scan", is_delta, (), most_decay), (200 if backend == "triton" else 1500, 2, 1, 16, 8), torch.float32
    )
