"""A static op's Python runs twice for each kind of call. After that a tape does the same work."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainboost_kit.kernels.backends import Backend, Kernel, Native, Triton, use_backend
from trainboost_kit.kernels.op import StaticOp
from trainboost_kit.kernels.tape import run_taped

RUNS = []


class Saved(NamedTuple):
    product: Tensor
    scale: float


@StaticOp
def _taped_example(x, weights, scale):
    RUNS.append("forward")
    product = x.contiguous().mm(weights[0].t())
    return product.new_empty(product.shape).copy_(product).add_(weights[1]).mul_(scale), Saved(product, scale)


@_taped_example.register_fake
def _(x, weights, scale):
    return x.new_empty(len(x), len(weights[0])), Saved(x.new_empty(len(x), len(weights[0])), scale)


@_taped_example.register_backward
def _(grad, x, weights, saved, needs_x):
    RUNS.append("backward")
    grad = grad * saved.scale
    return {"x": grad.mm(weights[0]) if needs_x else None, "weights": (grad.t().mm(x), grad.sum(0))}


def python_runs(rows=3, scale=0.5, dtype=torch.float32, is_transposed=False, needs_x=True):
    """Which of the op's functions ran for new values, whose results must be right."""
    x = torch.randn(4, rows, dtype=dtype).t() if is_transposed else torch.randn(rows, 4, dtype=dtype)
    weights = torch.randn(5, 4, dtype=dtype).requires_grad_(), torch.randn(5, dtype=dtype).requires_grad_()
    leaves, grad = (x.requires_grad_(), *weights) if needs_x else weights, torch.randn(rows, 5, dtype=dtype)
    RUNS.clear()
    ours = _taped_example(x, weights, scale)
    with torch.autocast("cpu", enabled=False):
        theirs = (x @ weights[0].t() + weights[1]) * scale
        expected = torch.autograd.grad(theirs, leaves, grad)
    torch.testing.assert_close((ours, torch.autograd.grad(ours, leaves, grad)), (theirs, expected))
    return RUNS.copy()


BOTH = ["forward", "backward"]


def test_the_third_call_replays_both_directions():
    assert [python_runs() for _ in range(4)] == [BOTH, BOTH, [], []]
    with torch.autocast("cpu"):
        assert python_runs() == []


@pytest.mark.parametrize("change", [{"rows": 7}, {"scale": 3.0}, {"dtype": torch.float64}, {"is_transposed": True}])
def test_other_layouts_and_constants_get_their_own_tapes(change):
    for _ in range(2):
        python_runs()
    assert [python_runs(**change) for _ in range(3)] == [BOTH, BOTH, []]
    assert python_runs() == []


def test_backward_follows_which_gradients_are_needed():
    for _ in range(3):
        python_runs(needs_x=False)
    assert python_runs() == ["backward"]


def test_without_gradients_forward_replays_too():
    x, weights = torch.randn(3, 4), (torch.randn(5, 4), torch.randn(5))
    RUNS.clear()
    with torch.inference_mode():
        outs = [_taped_example(x * factor, weights, 1.0) for factor in range(4)]
    assert RUNS == ["forward"] * 2
    torch.testing.assert_close(outs[3], 3 * x @ weights[0].t() + weights[1])


def test_a_node_that_orders_its_inputs_otherwise_has_its_own_tape():
    op = StaticOp(lambda first, second: first - second, "taped_difference")
    op.register_composite_backward(lambda grad, second: {"first": grad, "second": -grad})
    for is_tracked in (True, True, False, False, True, False):
        with torch.set_grad_enabled(is_tracked):
            assert op(torch.ones(1), torch.zeros(1)).item() == 1


def test_a_dispatch_mode_still_sees_the_library_ops():
    names = set()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.add(func.name())
            return func(*args, **kwargs or {})

    for _ in range(2):
        python_runs()
    with Watcher():
        assert python_runs() == BOTH
    assert {"trainboost::taped_example", "trainboost::taped_example_backward"} <= names


def test_a_recording_ignores_other_threads():
    def body(x):
        (thread := threading.Thread(target=lambda: RUNS.append(torch.ones(1).item()))).start()
        thread.join()
        return x + 1

    RUNS.clear()
    assert [run_taped("cpu", body, (x,), [x], None).item() for x in torch.arange(4.0)[:, None]] == [1, 2, 3, 4]
    assert len(RUNS) == 2
    with ThreadPoolExecutor(4) as pool:
        outs = pool.map(lambda x: run_taped("cpu", body, (x,), [x], None).item(), torch.arange(50.0)[:, None])
    assert list(outs) == list(range(1, 51))


OUTSIDE = {}
SQUARE = Kernel(lambda x: x * x, rows={})


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y: x * float(y.sum()),
        lambda x, y: x if y.tolist()[0] > 2 else -x,
        lambda x, y: x + OUTSIDE["tensor"],
        lambda x, y: torch.cat(x.chunk(2)[::-1]) + y,
        lambda x, y: {"sum": x + y},
        lambda x, y: SQUARE(x),
    ],
    ids=["a value", "a branch", "another tensor", "several results", "a dictionary", "a reference"],
)
def test_what_a_tape_cannot_hold_runs_as_written(body):
    def counted(*args):
        RUNS.append(body)
        return body(*args)

    RUNS.clear()
    for step in range(5):
        x, y, OUTSIDE["tensor"] = torch.randn(4), torch.full((4,), float(step)), torch.randn(4)
        torch.testing.assert_close(run_taped("cpu", counted, (x, y), [x, y], None), body(x, y))
    assert len(RUNS) == 5


def test_a_back_end_that_torch_cannot_see_is_never_skipped():
    """Even if the kernel's next call goes to a back end that can be taped."""

    def unseen(x):
        RUNS.append("unseen")
        return x

    def body(x):
        return kernel(kernel(x).double())

    library = SimpleNamespace(dtypes={torch.float64}, problem=None)
    kernel = Kernel(lambda x: x, Native(library, torch.neg), Backend("other", lambda *_: True, unseen), rows={})
    kernel(x := torch.ones(2))
    RUNS.clear()
    for _ in range(4):
        run_taped("cpu", body, (x,), [x], None)
    assert (len(RUNS), kernel.last_backend) == (4, "native")


def test_an_object_that_may_change_gets_no_tape_and_is_not_kept():
    class Options:
        scale = 0

    op, options = StaticOp(lambda x, options: x * options.scale, "taped_options"), Options()
    for options.scale in range(4):
        assert op(torch.ones(1), options).item() == options.scale
    kept = weakref.ref(options)
    del options
    assert kept() is None


def test_a_move_that_had_nothing_to_do_is_still_replayed():
    def body(x, y):
        return y.to(x.device).neg()

    x = torch.ones(1, device="meta")
    for device in ("meta", "meta", "cpu"):
        y = torch.ones(1, device=device)
        assert run_taped("meta", body, (x, y), [x, y], None).is_meta


def test_a_tensor_that_was_passed_twice_may_be_two_next_time():
    x, y = torch.ones(2), torch.zeros(2)
    for args in ((x, x), (x, x), (x, y)):
        assert run_taped("cpu", torch.sub, args, args, None).equal(args[0] - args[1])


def test_a_tape_frees_what_it_has_finished_with_and_keeps_nothing():
    made, alive = [], []

    class Probe(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is Tensor.neg:
                alive.append(sum(each() is not None for each in made))
                made.append(weakref.ref(result))
            return result

    def body(x):
        return x.neg().neg().neg().neg()

    for _ in range(3):
        with Probe():
            run_taped("cpu", body, (x := torch.ones(2),), [x], None)
    assert alive == [0, 1, 1, 1] * 3
    given = weakref.ref(x)
    del x
    assert given() is None


@pytest.mark.pretend_gpu(gpus=2)
def test_launches_replay_only_on_the_binary_that_they_would_choose():
    import triton.language as tl

    from trainboost_devtools.pretend_gpu import counting
    from trainboost_kit.kernels.launching import jit

    globals()["tl"] = tl  # a kernel finds names among its module's globals

    @jit()
    def double_kernel(out, x, count, BLOCK: tl.constexpr):
        index = tl.arange(0, BLOCK)
        tl.store(out + index, 2 * tl.load(x + index, index < count, other=0), index < count)

    def launcher(x):
        RUNS.append("launcher")
        double_kernel[(1,)](out := torch.empty_like(x), x, x.numel(), BLOCK=64)
        return out

    kernel = Kernel(lambda x: 2 * x, Triton(launcher), rows={0: 0})
    op = StaticOp(lambda x: kernel(x), "taped_double")

    def run(offset=0, device="cuda:0", backend=None):
        """Whether the launcher ran, how many binaries were launched, and the back end that a report would show."""
        x = torch.randn(32, device=device)[offset : offset + 16]
        RUNS.clear()
        with counting() as counts, use_backend(backend) if backend else nullcontext():
            out = op(x)
        assert out.equal(2 * x)
        return bool(RUNS), counts.triton.total(), kernel.last_backend

    assert [run() for _ in range(3)] == [(True, 2, "triton"), (True, 1, "triton"), (False, 1, "triton")]
    assert run(backend="reference") == (False, 0, "reference")
    assert run() == (False, 1, "triton")
    assert run(offset=1) == (True, 2, "triton"), "an odd address is another binary, which is checked first"
    assert [run(device="cuda:1")[0] for _ in range(3)] == [True] * 3, "the launcher must switch devices"
    kernel.register(Backend("adder", lambda device, dtypes: True, lambda x: x + x))
    assert run() == (False, 0, "adder")
