"""The simulated GPU must capture and replay by CUDA's rules."""

import copy
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from trainboost_devtools.pretend_gpu import counting, host_time, kernel_time

MIB = 2**20


@contextmanager
def capturing(pool=None, stream=None, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.default_stream()), torch.cuda.graph(graph, pool, stream, **options):
        yield graph


def in_thread(function):
    errors = []

    def run():
        try:
            function()
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join(60)
    return errors


@pytest.mark.pretend_gpu
def test_a_capture_computes_nothing_and_freezes_addresses_and_scalars():
    import triton
    import triton.language as tl

    @triton.jit
    def add(pointer, amount):
        place = pointer + tl.program_id(0)
        tl.store(place, tl.load(place) + amount)

    x, steps = torch.ones(3, device="cuda"), torch.zeros((), device="cuda")
    scale, pinned, grid = torch.tensor(2.0), torch.zeros(3).pin_memory(), [2]
    assert not torch.cuda.is_current_stream_capturing()
    with capturing() as graph:
        assert torch.cuda.is_current_stream_capturing()
        steps += 1
        y = x * scale + pinned.to("cuda", non_blocking=True)
        add[lambda meta: grid](y, 10.0)
        sums = torch.cumsum(y, 0, out=y.new_empty(0)).softmax(0)
    assert steps == 0
    assert y.isnan().all()
    x.copy_(torch.arange(3))
    scale += 5
    pinned += 100
    grid[0] = 3
    with counting() as counts:
        graph.replay()
    assert (counts.launches, counts.replays, counts.waits) == (1, 1, [])
    assert (steps, y.tolist()) == (1, [110, 112, 104])
    assert torch.equal(sums, y.cumsum(0).softmax(0))
    x.data = x.clone()
    with pytest.raises(RuntimeError, match="aten::mul uses memory that was freed"):
        graph.replay()


@pytest.mark.pretend_gpu
def test_what_cuda_refuses_invalidates_the_capture():
    x, earlier = torch.arange(4, device="cuda"), torch.cuda.current_stream().record_event()
    refused = {
        "item": lambda: x[0].item(),
        "nonzero": x.nonzero,
        "synchronize": torch.cuda.synchronize,
        "an event's state": earlier.query,
        "an event from outside": earlier.wait,
        "a pageable upload": lambda: torch.ones(2).to("cuda", non_blocking=True),
        "a pageable download": lambda: torch.empty(4).copy_(x, non_blocking=True),
        "a number under an index": lambda: x.__setitem__(x, 1),
        "the random state": torch.cuda.get_rng_state,
        "the default stream": lambda: torch.cuda.default_stream().wait_stream(torch.cuda.current_stream()),
    }

    def fail(call):
        with pytest.raises(RuntimeError, match="CUDA error"):
            call()
        with pytest.raises(RuntimeError, match="previous error during capture"):
            x + 1

    for call in refused.values():
        with pytest.raises(RuntimeError, match="previous error during capture"), capturing() as graph:
            fail(call)
        with pytest.raises(RuntimeError, match="without a preceding successful capture"):
            graph.replay()
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()
    with capturing(capture_error_mode="thread_local"):
        assert not in_thread(x.tolist)
    with pytest.raises(RuntimeError, match="previous error"), capturing():
        assert in_thread(x.tolist)
    assert x.tolist() == [0, 1, 2, 3]
    torch.cuda.set_sync_debug_mode("error")
    with capturing(), pytest.raises(RuntimeError, match="synchronizing"):  # torch stops it before CUDA sees it
        x.tolist()


@pytest.mark.pretend_gpu
def test_a_stream_is_captured_once_it_waits_for_the_capture_and_must_join_again():
    x, side = torch.zeros(2, device="cuda"), torch.cuda.Stream()

    def fork(joins):
        with capturing() as graph:
            with side:
                x[0] += 1
            side.wait_stream(torch.cuda.current_stream())
            with side:
                x[1] += 1
            if joins:
                torch.cuda.current_stream().wait_stream(side)
        return graph

    graph = fork(joins=True)
    assert x.tolist() == [1, 0]
    graph.replay()
    assert x.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="unjoined"):
        fork(joins=False)


@pytest.mark.pretend_gpu
def test_graphs_that_share_a_pool_share_its_memory():
    x, pool = torch.ones(256, device="cuda"), torch.cuda.graph_pool_handle()
    reserved, allocated, free = (
        torch.cuda.memory_reserved(),
        torch.cuda.memory_allocated(),
        torch.cuda.mem_get_info()[0],
    )
    with capturing(pool) as first:
        one = (x + 1) * 2
    with capturing(pool) as second:
        two = x + 7  # where the first keeps its sum
    with capturing() as apart:
        three = x + 7
    assert torch.cuda.memory_allocated() - allocated == 3 * x.nbytes
    assert torch.cuda.memory_reserved() - reserved == free - torch.cuda.mem_get_info()[0] == 4 * MIB
    for graph in (second, apart, first):
        graph.replay()
    assert (one[0], two[0], three[0]) == (4, 2, 8)
    del graph, first, second
    with pytest.raises(RuntimeError, match="outlives"), capturing(pool):
        pass
    del apart, one, two, three
    assert torch.cuda.memory_reserved() == reserved


@pytest.mark.pretend_gpu
@pytest.mark.filterwarnings("ignore:The AccumulateGrad")  # torch keeps the nodes of its own warm-up
def test_torchs_graphed_callables_train_as_eager_modules_do():
    def block():
        return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.5), nn.GELU(), nn.Linear(16, 8)).cuda()

    eager = nn.Sequential(block(), block())
    samples = tuple((torch.zeros(5, 8, device="cuda", requires_grad=True),) for _ in eager)
    graphed = nn.Sequential(*torch.cuda.make_graphed_callables(tuple(copy.deepcopy(eager)), samples))
    outputs = {}
    for model in (eager, graphed):
        torch.manual_seed(0)
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(5, 8, device="cuda", requires_grad=True)
        for _ in range(3):
            optimizer.zero_grad()
            x.grad = None
            with counting() as counts:
                model(x).square().mean().backward()
            optimizer.step()
        outputs[model] = [x.grad, *model.parameters(), torch.rand(1, device="cuda")]
    assert counts.replays == 4
    assert "aten::addmm" not in counts.aten
    torch.testing.assert_close(outputs[graphed], outputs[eager], rtol=0, atol=1e-6)


@pytest.mark.pretend_gpu
def test_attention_replays_on_other_documents():
    from torch.nn.attention.varlen import varlen_attn

    starts = torch.tensor([0, 3, 8], dtype=torch.int32, device="cuda")
    inputs = [torch.randn(8, 2, 8, device="cuda").half().requires_grad_() for _ in range(3)]

    def run():
        flash = varlen_attn(*inputs, starts, starts, 8, 8, window_size=(-1, 0))
        rows = [each[None] for each in inputs]
        efficient = torch.ops.aten._efficient_attention_forward(
            *rows, None, starts, starts, 8, 8, 0.0, 2, True, scale=1.0
        )[0]
        plain = nn.functional.scaled_dot_product_attention(*rows, is_causal=True)
        out = flash + efficient[0] + plain[0]
        return out.detach(), *torch.autograd.grad(out.square().sum(), inputs)

    with capturing() as graph:
        replayed = run()
    starts[1] = 6
    graph.replay()
    torch.testing.assert_close(replayed, run(), rtol=0, atol=0)


@pytest.mark.pretend_gpu
def test_events_see_a_slow_device_and_host_time_leaves_replays_out():
    x = torch.ones(256, 256, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with capturing() as graph:
        for _ in range(20):
            x @ x
    with kernel_time(1000):
        start.record()
        x + 1
        graph.replay()
        end.record()
        assert not end.query()
        with pytest.raises(RuntimeError, match="must be completed"):
            start.elapsed_time(end)
        end.synchronize()
        assert end.query()
        assert round(start.elapsed_time(end) / 1e6) == 21
    graph.replay()
    assert torch.cuda.current_stream().record_event().query()
    assert host_time(time.process_time) < time.process_time() - 1e-4
