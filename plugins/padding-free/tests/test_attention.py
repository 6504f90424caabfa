"""The op, on the back ends that need no GPU."""

from dataclasses import replace

import pytest
import torch
from op_cases.padding_free import CASES, ENCODER_CASES, attend_by_token, dense_attention
from torch.utils.flop_counter import FlopCounterMode

from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.kernels.devices import Hardware
from trainboost_kit.testing.cases import DTYPES, Maker, check_case, run_both_ways
from trainboost_kit.testing.ops import check_op
from trainboost_padding_free.ops import attention
from trainboost_padding_free.ops.attention import backends_that_ran
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

NAMED = {case.name: case for case in CASES}
each_case = pytest.mark.parametrize(
    "case", [case for case in CASES if "_by_" not in case.name or "triton" in case.name], ids=lambda case: case.name
)


@pytest.fixture
def launches():
    pytest.importorskip("triton")
    from trainboost_kit.testing.interpreter import interpreted

    with use_backend("triton"), interpreted() as counts:
        yield counts


@each_case
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_against_float64(case, dtype, backend):
    for shape in case.awkward_shapes if dtype == torch.float32 else case.awkward_shapes[:2]:
        check_case(case, shape, dtype)
    query, key, value, spans, settings = case.inputs(Maker(dtype), *case.awkward_shapes[0])[:5]
    attend_by_token(query, key, value, spans, settings)
    assert backends_that_ran(spans) == {"reference" if dtype == torch.float16 else backend}


@pytest.mark.parametrize("case", ENCODER_CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_encoders_settings_against_float64(case, dtype, backend):
    for shape in case.awkward_shapes[:2]:
        check_case(case, shape, dtype)
    inputs = case.inputs(Maker(dtype), *case.awkward_shapes[0])
    case.op(*inputs)
    assert backends_that_ran(inputs[3]) == {backend}


@pytest.mark.parametrize("case", ENCODER_CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("most_keys", [0, 1024], ids=["blockwise", "per_document"])
def test_both_references_on_several_blocks_of_queries(case, most_keys, monkeypatch):
    monkeypatch.setattr(attention, "MAX_MASKED_KEYS", most_keys)
    monkeypatch.setattr("trainboost_padding_free.ops.blockwise._QUERIES", 7)
    monkeypatch.setattr("trainboost_padding_free.ops.reference._MASKED_QUERIES", 7)
    with use_backend("reference"):
        check_case(case, (41, 4, 2, 8), torch.float32)


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("case", [NAMED["attention_with_sinks"], *ENCODER_CASES[1:]], ids=lambda case: case.name)
def test_tasks_that_share_a_key_head(case, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    with use_backend("native"):
        check_case(case, (131, 10, 2, 24, 7), torch.float32)


def test_a_large_bias_in_the_keys_costs_no_precision():
    """As in Qwen2, whose scores are much larger than their differences."""
    query, key, value, spans, settings = NAMED["attention"].inputs(Maker(torch.bfloat16), 300, 4, 2, 64)
    inputs = query, key.index_fill(2, torch.tensor(3), 3000), value
    with use_backend("native"):
        found = attend_by_token(*inputs, spans, settings)
    expected = dense_attention(*(each.double() for each in inputs), spans, settings)
    assert (found - expected).norm() < 1.1 * (expected.bfloat16() - expected).norm()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("index", range(3))
def test_a_value_that_is_not_finite_reaches_its_document_only(index, poison):
    inputs = [torch.rand(9, 1, 8, dtype=torch.bfloat16) for _ in range(3)]
    inputs[index][4, 0, 2] = poison
    out = attend_by_token(*inputs, Spans([5, 4], [5, 4]), Settings(1.0))
    assert not out[4].isfinite().all()
    assert out[5:].isfinite().all()


@pytest.mark.parametrize("is_causal", [True, False])
def test_native_dropout_is_fair_and_reaches_the_gradient(is_causal):
    spans, settings = Spans([100, 30], [100, 30]), Settings(0.3, dropout=0.25, is_causal=is_causal)
    query, key = (torch.randn(130, heads, 8, requires_grad=True) for heads in (2, 1))
    value = torch.eye(130)[:, None].requires_grad_()  # so the output is the weights
    out = attend_by_token(query, key, value, spans, settings)
    assert backends_that_ran(spans) == {"native"}
    weights = dense_attention(query, key, value.detach(), spans, settings)
    keep = (out != 0).detach()
    for pairs in (keep[:, 0] & keep[:, 1], keep[:-1, 0] & keep[1:, 0], keep[:, 0, :-1] & keep[:, 0, 1:]):
        assert pairs[50:99, :50].float().mean() == pytest.approx(0.75**2, abs=0.06)
    assert keep[weights > 0].float().mean() == pytest.approx(0.75, abs=0.02)
    expected, grad = (weights * keep / 0.75) @ value[:, 0], torch.randn_like(out)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, (query, key, value), grad) for each in (out, expected)))
    assert not torch.equal(out, attend_by_token(query, key, value, spans, settings))


@pytest.mark.parametrize(
    ("options", "keys", "message"),
    [
        ({"bias": torch.zeros(1, 3, 2)}, [3, 2], "as large as"),
        ({"is_causal": False, "window": 2}, [3, 2], "no window"),
        ({"is_causal": False}, [5, 0], "needs a key"),
    ],
)
def test_settings_that_do_not_fit_never_reach_a_kernel(options, keys, message):
    x = torch.ones(5, 1, 4)
    with pytest.raises(ValueError, match=message):
        attend_by_token(x, x, x, Spans([3, 2], keys), Settings(1.0, **options))


@each_case
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.one_each("case")
@pytest.mark.slow_where(case=NAMED["attention"])
@pytest.mark.slow_where(case=NAMED["attention_after_prefix"])
@pytest.mark.slow_where(case=NAMED["attention_in_window"])
@pytest.mark.slow_where(case=NAMED["attention_by_triton"])
def test_triton_against_float64(case, dtype, launches):
    tokens, _, _, *widths = case.awkward_shapes[1]
    check_case(case, (tokens, 2, 1, *widths), dtype)
    checks = 2 if case.inputs(Maker(dtype), *case.awkward_shapes[0])[4].window else 1
    assert sum(count for name, count in launches.items() if "forward" in name) == checks + 1


@each_case
@pytest.mark.parametrize("target", ["sm90", "sm86", "sm75", "gfx942"])
@pytest.mark.slow
def test_triton_with_each_gpus_blocks(case, target):
    interpreted = pytest.importorskip("trainboost_kit.testing.interpreter").interpreted
    with use_backend("triton"), interpreted(Hardware(target, 64 << 10)) as launches:
        for shape in case.awkward_shapes:
            check_case(case, shape, torch.float16)
    assert launches


@pytest.mark.parametrize("window", [2, 64, 65, 129, 300])
@pytest.mark.slow
def test_triton_with_windows_at_the_edges_of_blocks(window, launches):
    case = NAMED["attention_by_triton"]

    def inputs(*args):
        *others, settings = case.inputs(*args)
        return *others, settings._replace(window=window)

    check_case(replace(case, inputs=inputs), (1030, 1, 1, 16), torch.float16)


@pytest.mark.parametrize("name", ["native", pytest.param("triton", marks=pytest.mark.slow)])
def test_strided_inputs_and_an_expanded_gradient(name, request):
    if name == "triton":
        request.getfixturevalue("launches")
    spans, settings = Spans([5, 4], [5, 4]), Settings(0.3)
    together, head_major = torch.randn(9, 3, 2, 8, requires_grad=True), torch.randn(2, 9, 16, requires_grad=True)
    inputs = together[:, 0], together[:, 1], head_major.transpose(0, 1)[..., 1::2]
    gradients = []
    for each in (name, "reference"):
        out = attend_by_token(*inputs, spans, settings, each)
        assert backends_that_ran(spans) == {each}
        gradients.append(torch.autograd.grad(out.sum(), [together, head_major]))
    torch.testing.assert_close(*gradients)


def test_saved_tensors_may_come_back_contiguous():
    """As they do from `save_on_cpu(pin_memory=True)`."""
    case = NAMED["attention"]
    inputs = case.inputs(Maker(torch.float32), 20, 4, 2, 8)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        found = run_both_ways(case.op, inputs)
    assert backends_that_ran(inputs[3]) == {"native"}
    torch.testing.assert_close(found, run_both_ways(case.eager, inputs))


def test_opcheck():
    query, key, value, spans, _ = NAMED["attention_by_triton"].inputs(Maker(torch.float32), 20, 4, 2, 8)
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    inputs = query.detach(), key.detach(), value.detach()
    request = attention._Request(spans.host_table, Settings(0.3, 5, 2.0), None, inputs)
    extras = torch.randn(4, requires_grad=True), torch.randn(4, 20, 20, requires_grad=True)
    seen = check_op(attention._document_attention, query, key, value, *extras, request)
    assert len(seen) == 2


def test_spans_come_back_from_a_copy_of_their_table():
    for case in (NAMED["attention_after_prefix"], NAMED["attention_by_triton"]):
        spans = case.inputs(Maker(torch.float32), 300, 1, 1, 8)[3]
        again = Spans.of(spans.host_table.clone())
        assert Spans.of(spans.host_table) is spans is not again
        assert torch.equal(again.host_table, spans.host_table)
        assert (again.key_lengths, again.shares_keys) == (spans.key_lengths, spans.shares_keys)


def test_lengths_that_do_not_add_up_never_reach_a_kernel():
    x = torch.ones(5, 1, 4)
    with pytest.raises(ValueError, match="add up"):
        attend_by_token(x, x, x, Spans([3, 3], [3, 3]), Settings(1.0))


def test_ten_times_the_documents_cost_ten_times_as_much(backend):
    pytest.importorskip("triton")
    from trainboost_devtools.tensor_memory import MemoryTracker

    def cost(documents):
        inputs = [torch.randn(64 * documents, 2, 8, requires_grad=True) for _ in range(3)]
        spans, settings = Spans([64] * documents, [64] * documents), Settings(1.0, softcap=5.0)
        with FlopCounterMode(display=False) as counter, MemoryTracker() as memory:
            attend_by_token(*inputs, spans, settings).sum().backward()
        return memory.peak_bytes, counter.get_total_flops()

    (few_bytes, few_flops), (many_bytes, many_flops) = cost(3), cost(30)
    assert 5 < many_bytes / few_bytes <= 10.5
    assert many_flops == 10 * few_flops
    assert few_flops or backend == "native"


@pytest.mark.parametrize("case", [*each_case.args[1], ENCODER_CASES[1]], ids=lambda case: case.name)
def test_compiles_with_no_graph_break(case):
    torch.compiler.reset()
    inputs = case.inputs(Maker(torch.float32), *case.awkward_shapes[0])
    compiled = torch.compile(case.op, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run_both_ways(compiled, inputs), run_both_ways(case.op, inputs))


def test_compiled_dropout_keeps_its_masks_for_the_gradient():
    spans, settings = Spans([6, 3], [6, 3]), Settings(0.5, dropout=0.4)
    compiled = torch.compile(lambda *x: attend_by_token(*x, spans, settings), fullgraph=True, backend="aot_eager")
    inputs = [torch.randn(9, 1, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert not torch.equal(compiled(*inputs), compiled(*inputs))
    assert torch.autograd.gradcheck(lambda *x: (torch.manual_seed(0), compiled(*x))[1], inputs, fast_mode=True)
