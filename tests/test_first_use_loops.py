"""A fault in a compiled loop's pipeline shows only once the loop wraps, and no interpreter can show it.

So in a first-use check, each loop must run more often than its pipeline has stages, if a long call would. That must
hold even if the call that is checked is short, because later ones use the same binary.
"""

import builtins
import inspect
import pkgutil
import re
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import torch

from trainboost_devtools.gpu_check.plan import cases_of
from trainboost_kit.kernels import first_use
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.testing.cases import Maker, run_both_ways

pytest.importorskip("triton")
from trainboost_kit.testing.cpu_as_gpu import cpu_as_gpu
from trainboost_kit.testing.interpreter import corrected_interpreter

DEFAULT_STAGES = 3


@cache
def unrolled_names(module):
    return sorted(set(re.findall(r"for (\w+) in tl\.static_range", inspect.getsource(sys.modules[module]))))


@contextmanager
def counting_trips(package):
    """Yields each loop's most trips in the checks, and the most in the calls that a check must match."""
    checked, needed, launch = Counter(), Counter(), {}

    def counted_range(*bounds):
        trips, frame = builtins.range(*bounds), sys._getframe(1)
        if launch:  # each unrolled copy of a loop, and each call of a helper, is compiled apart
            copy = [frame.f_locals.get(name) for name in unrolled_names(frame.f_globals["__name__"])]
            loop = f"{launch['name']}, line {frame.f_lineno} from {frame.f_back.f_lineno} {copy}"
            counts = needed if first_use.STATE.unchecked is None else checked
            counts[loop] = max(counts[loop], min(len(trips), launch["stages"] + 1))
        return trips

    def run(kernel, *args, **options):
        with mock.patch.dict(launch, name=kernel.fn.__name__, stages=options.get("num_stages", DEFAULT_STAGES)):
            interpret(kernel, *args, **options)

    with ExitStack() as stack:
        for module in pkgutil.iter_modules(import_module(f"{package}.kernels").__path__):
            if module.name != "sparse":  # stk's kernels
                stack.enter_context(
                    mock.patch(f"{package}.kernels.{module.name}.range", counted_range, create=True),
                )
        interpret = stack.enter_context(corrected_interpreter())
        stack.enter_context(cpu_as_gpu(run))
        stack.enter_context(use_backend("triton"))
        yield checked, needed


def assert_loops_wrap(package, short_call, long_call):
    with counting_trips(package) as (checked, needed):
        short_call()
        at_first = checked.copy()
        long_call()
    assert max(needed.values()) > 1
    assert {loop: (at_first[loop], trips) for loop, trips in needed.items() if at_first[loop] < trips} == {}


def run_case(package, name, dtype, shape, **settings):
    case = next(each for each in cases_of(package).CASES if each.name == name)
    inputs = list(case.inputs(Maker(dtype), *shape))
    if settings:
        inputs[4] = inputs[4]._replace(**settings)
    run_both_ways(case.op, inputs)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32)], ids=str)
@pytest.mark.parametrize(
    ("package", "name", "tokens", "sizes"),
    [
        ("trainboost_fused_ops", "lora_linear", 400, (16, 16, 4)),
        slow("trainboost_fused_ops", "mlp_block_dropout", 400, (16, 16, 4)),
        slow("trainboost_fused_ops", "recurrent_delta_rule", 200, (1, 1, 16, 16)),
        slow("trainboost_fused_ops", "recurrent_mamba_scan", 200, (1, 1, 16, 16)),
        slow("trainboost_fused_ops", "recurrent_convolution", 200, (16, 4)),
        slow("trainboost_moe", "experts", 900, (2, 1, 80, 72)),
        slow("trainboost_moe", "expert_lora", 900, (2, 1, 16, 16)),
        ("trainboost_peft", "gptq4_few_rows", 16, (640, 16)),
        slow("trainboost_peft", "nf4_few_rows", 16, (640, 16)),
    ],
)
def test_ops(package, name, tokens, sizes, dtype):
    assert_loops_wrap(package, *(partial(run_case, package, name, dtype, (each, *sizes)) for each in (9, tokens)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32)], ids=str)
@pytest.mark.parametrize("width", [16, slow(128), slow(256)])
@pytest.mark.parametrize("window", [slow(None), 500])
def test_attention(window, width, dtype):
    package, tokens = "trainboost_padding_free", 1300 if dtype.itemsize == 2 else 640
    window = window and window * tokens // 1300
    run = partial(run_case, package, "attention_by_triton", dtype, window=window)
    with mock.patch(
        f"{package}.ops.own.SUM_COPIES", import_module(f"{package}.ops.blockwise").sum_copies
    ):  # a program a row
        assert_loops_wrap(package, partial(run, (9, 1, 1, width)), partial(run, (tokens, 1, 1, width)))


@pytest.mark.slow
def test_sorting_by_expert():
    from trainboost_moe.ops.routing import SORT

    def run(tokens):
        SORT(torch.rand(tokens, 2), torch.randint(2, (tokens, 2)), 2)

    assert_loops_wrap("trainboost_moe", partial(run, 9), partial(run, 10_000))


@pytest.mark.slow
def test_decoding():
    from trainboost_padding_free.ops.decoding import ATTEND_NEW_TOKENS
    from trainboost_padding_free.settings import Settings

    def run(keys):
        prompt, own = (tuple(torch.randn(2, *shape, 16)) for shape in ((keys,), (1, keys)))
        slots, runs = torch.zeros(1, dtype=torch.int32), torch.from_numpy(np.int32([[[0, keys]]]))
        ATTEND_NEW_TOKENS(torch.randn(1, 1, 16), prompt, own, slots, runs, torch.tensor([keys]), Settings(0.3, 4000))

    assert_loops_wrap("trainboost_padding_free", partial(run, 4), partial(run, 2000))
