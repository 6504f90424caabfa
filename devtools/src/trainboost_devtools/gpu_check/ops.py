"""Each plugin's `cases`: against float64, and timed against their rivals."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from trainboost_devtools.gpu_check.hosting import forget_timings, strictly
from trainboost_devtools.gpu_check.plan import CheckSettings, op_cases
from trainboost_devtools.gpu_check.results import Result, verdict
from trainboost_kit.testing.cases import DTYPES, Case, Maker, check_case, run_both_ways

_HEAD_START_CYCLES = 4_000_000  # about 2 ms


def check_op(settings: CheckSettings, case: tuple[str, str]) -> Result | Callable[[], Result]:
    found, errors = _find(*case), {}
    # Each shape and dtype compiles afresh, so there is time for only a diagonal of the full grid.
    runs = list(zip(found.awkward_shapes[::-1], DTYPES, strict=False))
    with strictly() as problems:
        for shape, dtype in runs[-1:] if settings.small else runs:
            errors[f"in {str(dtype).removeprefix('torch.')}"] = check_case(found, shape, dtype, settings.device)
        with suppress(torch.OutOfMemoryError):  # only to compile
            run_both_ways(found.op, _inputs(found, settings))

    def at_full_size() -> Result:  # in float64 that takes much of the GPU's memory
        with strictly() as more:
            if not settings.small:
                errors["at full size"] = check_case(found, found.model_shape, torch.bfloat16, settings.device)
        return verdict("error " + ", ".join(f"{error:.1e} {where}" for where, error in errors.items()), problems + more)

    return at_full_size


def time_op(settings: CheckSettings, case: tuple[str, str]) -> Callable[[], Result]:
    found = _find(*case)
    compiled = torch.compile(found.eager, dynamic=False, backend="eager" if settings.small else "inductor")
    rivals = {"eager": found.eager, "torch.compile": compiled}
    if found.peer is not None and find_spec("liger_kernel"):
        rivals["Liger"] = found.peer
    with strictly() as problems, suppress(torch.OutOfMemoryError):
        run_both_ways(found.op, _inputs(found, settings))
    for name in rivals.keys() - {"eager"}:
        with suppress(Exception):  # only to compile; its turn reports the failure
            run_both_ways(rivals[name], _inputs(found, settings))
    return partial(_race, found, rivals, settings, problems)


def _race(case: Case, rivals: dict[str, Any], settings: CheckSettings, problems: list[str]) -> Result:
    forget_timings(settings)
    with strictly() as more:
        timings = [f"ours {_measure(case.op, _inputs(case, settings), settings)}"]
    for name, function in rivals.items():
        try:
            timings.append(f"{name} {_measure(function, _inputs(case, settings), settings)}")
        except Exception as error:  # a rival's failure is not ours
            timings.append(f"{name} raised {type(error).__name__}")
    return verdict("; ".join(timings), problems + more)


def _find(package: str, name: str) -> Case:
    return next(case for case in op_cases(package) if case.name == name)


def _shape(case: Case, settings: CheckSettings) -> tuple[int, ...]:
    return case.awkward_shapes[0] if settings.small else case.model_shape


def _inputs(case: Case, settings: CheckSettings) -> Sequence[Any]:
    torch.manual_seed(0)
    return case.inputs(Maker(torch.bfloat16, settings.device), *_shape(case, settings))


def _measure(function: Callable[..., Any], inputs: Sequence[Any], settings: CheckSettings) -> str:
    """The GPU's median time for forward and backward, and their memory above what was held before."""
    leaves = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
    upstream: list[Tensor] = []

    def run() -> None:
        outputs = function(*inputs)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        upstream[:] = upstream or [torch.randn_like(out) for out in outputs]
        torch.autograd.grad(outputs, leaves, upstream)

    originals = [leaf.detach().clone() for leaf in leaves]
    run()
    if settings.small:
        return "ran"
    torch.cuda.reset_peak_memory_stats()
    held, times = torch.cuda.memory_allocated(), []
    for _ in range(7):
        for leaf, original in zip(leaves, originals, strict=True):  # Liger overwrites its inputs and gradients
            leaf.data.copy_(original)
        for each in upstream:
            each.normal_()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)  # so that the host's time is hidden
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return f"{statistics.median(times):.3f} ms, {(torch.cuda.max_memory_allocated() - held) >> 20} MiB"
