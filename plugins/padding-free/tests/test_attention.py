import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from trainboost.testing.cases import DTYPES, Maker, check_case, run_both_ways
from trainboost_padding_free.cases import CASES, dense_attention
from trainboost_padding_free.layout import Spans
from trainboost_padding_free.ops import attention, flash
from trainboost_padding_free.ops.reference import Settings

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@each_case
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_against_float64(case, dtype, backend):
    for shape in case.awkward_shapes if dtype == torch.float32 else case.awkward_shapes[:2]:
        check_case(case, shape, dtype)
    ran = attention.attend(*case.inputs(Maker(dtype), *case.awkward_shapes[0]))[1]
    assert ran == (backend if dtype == torch.float32 else "reference")


def test_opcheck():
    query, key, value, spans, _ = CASES[1].inputs(Maker(torch.float32), 20, 4, 2, 8)
    arguments = query, key, value, spans.starts(query.device, torch.long), 5, 0.3, 2.0
    torch.library.opcheck(torch.ops.trainboost.document_attention.default, arguments)


def test_lengths_that_do_not_add_up_never_reach_a_kernel():
    x = torch.ones(5, 1, 4)
    with pytest.raises(ValueError, match="add up"):
        attention.attend(x, x, x, Spans([3, 3], [3, 3]), Settings(1.0))


def test_ten_times_the_documents_cost_ten_times_as_much(backend):
    pytest.importorskip("triton")
    from trainboost.testing.tensor_memory import MemoryTracker

    def cost(documents):
        inputs = [torch.randn(64 * documents, 2, 8, requires_grad=True) for _ in range(3)]
        spans, settings = Spans([64] * documents, [64] * documents), Settings(1.0, softcap=5.0)
        with FlopCounterMode(display=False) as counter, MemoryTracker() as memory:
            attention.attend(*inputs, spans, settings)[0].sum().backward()
        return memory.peak_bytes, counter.get_total_flops()

    (few_bytes, few_flops), (many_bytes, many_flops) = cost(3), cost(30)
    assert 5 < many_bytes / few_bytes <= 10.5
    assert many_flops == 10 * few_flops
    assert few_flops or backend == "native"


@pytest.fixture
def pretend_flash(monkeypatch):
    """Stand-ins that follow the documented arguments of the two GPU functions. They show only that we call them so."""

    def varlen(query, key, value, query_starts, key_starts, most_queries, most_keys, scale, window_size, softcap=0):
        spans = Spans(query_starts.diff().tolist(), key_starts.diff().tolist())
        assert query_starts.dtype == torch.int32
        assert (most_queries, most_keys) == (max(spans.query_lengths), max(spans.key_lengths))
        settings = Settings(scale, window_size[0] + 1 or None, softcap or None)
        return dense_attention(query.float(), key.float(), value.float(), spans, settings).to(query.dtype)

    def torchs(*args, scale, window_size, enable_gqa):
        assert window_size[1] == 0
        return varlen(*args, scale, window_size)

    def older_torchs(query, key, *args, scale, window_size):
        assert query.shape[1] == key.shape[1]
        return varlen(query, key, *args, scale, window_size)

    def flash_attns(*args, dropout_p, softmax_scale, causal, window_size, softcap):
        assert causal
        return varlen(*args, softmax_scale, window_size, softcap)

    def install(name):
        functions = {"torch": torchs, "older torch": older_torchs, "faulty": lambda query, *args, **kwargs: query * 1}
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", functions.get(name))
        monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash_attns))
        monkeypatch.setattr(flash, "_has_flash_attn", lambda: name == "flash-attn")
        monkeypatch.setattr(attention, "_may_flash", lambda device: True)

    flash._passes_check.cache_clear()
    yield install
    flash._passes_check.cache_clear()


@each_case
@pytest.mark.parametrize("name", ["torch", "older torch", "flash-attn"])
def test_flash_attention_gets_the_right_arguments(pretend_flash, name, case):
    pretend_flash(name)
    check_case(case, case.awkward_shapes[1], torch.bfloat16)
    expected = name if name == "flash-attn" else "reference" if "capped" in case.name else "torch varlen"
    assert attention.attend(*case.inputs(Maker(torch.bfloat16), *case.awkward_shapes[1]))[1] == expected


def test_a_faulty_flash_attention_warns_and_falls_back(pretend_flash):
    pretend_flash("faulty")
    with pytest.warns(UserWarning, match="failed its first-use check"):
        check_case(CASES[0], CASES[0].awkward_shapes[1], torch.bfloat16)


def test_the_first_use_check_may_run_inside_a_checkpoint(pretend_flash):
    pretend_flash("torch")
    inputs = CASES[1].inputs(Maker(torch.bfloat16), *CASES[1].awkward_shapes[1])
    checkpointed = run_both_ways(
        lambda *args: torch.utils.checkpoint.checkpoint(CASES[1].op, *args, use_reentrant=False), inputs
    )
    torch.testing.assert_close(checkpointed, run_both_ways(CASES[1].op, inputs))


@each_case
def test_compiles_with_no_graph_break(case):
    torch.compiler.reset()
    inputs, compiled = (
        case.inputs(Maker(torch.float32), *case.awkward_shapes[0]),
        torch.compile(case.op, fullgraph=True, backend="aot_eager"),
    )
    torch.testing.assert_close(run_both_ways(compiled, inputs), run_both_ways(case.op, inputs))
