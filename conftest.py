import atexit
import gc
import os
import sys
from collections import Counter, defaultdict
from functools import cache, partial
from pathlib import Path

import jinja2
import pytest
import tqdm

from trainboost_devtools import pretend_gpu
from trainboost_devtools.pretend_gpu.inner_pytest import run_test

sys.path += [str(cases.parent) for cases in sorted(Path(__file__).parent.glob("plugins/*/tests/op_cases"))]

# Before any Hugging Face library is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # scripts/gpu-check is the test for GPUs
# The same paths on every CPU.
os.environ.setdefault("TRAINBOOST_CPU_DTYPE", "float32")
os.environ.setdefault("TRAINBOOST_CPU_LIBRARY", "onednn")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
# Forked ranks would share tqdm's locks, and one that is killed while it holds them would hang every later test.
tqdm.std.TqdmDefaultWriteLock.mp_lock = None
tqdm.std.tqdm.monitor_interval = 0


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports the libraries, whose objects are never garbage."""
    atexit.register(gc.unfreeze)  # or Triton 3.9 reports its frozen objects as leaks
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Every `Trainer.train` calls `gc.collect`. With older objects frozen, it walks only the test's own."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `one_each`, each value of the named parameters keeps one quick case. The other parameters take turns."""
    grids = defaultdict(lambda: defaultdict(list))
    for item in items:
        if any(each.kwargs.items() <= item.callspec.params.items() for each in item.iter_markers("slow_where")):
            item.add_marker(pytest.mark.slow)
            continue
        marker = item.get_closest_marker("one_each")
        if marker and marker.kwargs.items() <= item.callspec.params.items():
            values = tuple(repr(item.callspec.params[name]) for name in marker.args)
            grids[item.function][values].append(item)
    for grid in grids.values():
        used = Counter()
        for cases in grid.values():
            values = {case: [(name, repr(value)) for name, value in case.callspec.params.items()] for case in cases}
            quick = min(cases, key=lambda case: sum(used[each] for each in values[case]))
            used.update(values[quick])
            for case in set(cases) - {quick}:
                case.add_marker(pytest.mark.slow)


def _pretend_machine(item):
    """The machine that a test is to be sent to, unless it is already there."""
    marker = item.get_closest_marker("pretend_gpu")
    return pretend_gpu.Machine(**marker.kwargs) if marker and not pretend_gpu.is_installed() else None


def pytest_itemcollected(item):
    if _pretend_machine(item):
        item.fixturenames = []  # they are set up where the test runs


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    machine = _pretend_machine(pyfuncitem)
    if machine is None:
        return None
    if problem := pretend_gpu.find_problem():
        pytest.skip(problem)
    outcome, text = pretend_gpu.call(partial(run_test, pyfuncitem.config.rootpath, pyfuncitem.nodeid), machine)
    if outcome == "skipped":
        pytest.skip(text)
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    print(text)
    return True


@pytest.fixture(autouse=True, scope="session")
def own_data_cache(tmp_path_factory):
    """The user's would hold rows that an earlier state of the code has read."""
    import datasets

    datasets.config.HF_DATASETS_CACHE = os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(autouse=True, scope="session")
def compiled_templates():
    """Each save compiles the templates of two model cards, which would take a seventh of a short run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jinja2.Environment, "compile", cache(jinja2.Environment.compile))
        yield


@pytest.fixture(autouse=True, scope="session")
def forkable_autograd():
    """The first backward starts a thread for each device, even a fake one, and forked ranks could then run none."""
    import torch

    if not pretend_gpu.is_installed():  # there, a test must fork before its first backward
        torch.ones((), requires_grad=True).backward()


@pytest.fixture(autouse=True, scope="session")
def one_bfloat16_method():
    """The same on every x86 CPU, and never measured. Its check runs now, where no test counts the products."""
    from trainboost_kit.kernels import cpu, int16

    os.environ.setdefault(cpu.METHOD_VARIABLE, "int16" if int16.is_available() else "float32")
    if not pretend_gpu.is_installed():
        cpu.bfloat16_method()


@pytest.fixture(params=["native", "int16", "float32"])
def bfloat16_method(request):
    """Runs a test with each way in which a CPU multiplies bfloat16. torch emulates `native` where it must."""
    from trainboost_kit.kernels import cpu, int16

    if request.param == "int16" and not int16.is_available():
        pytest.skip("this CPU has no int16 kernel")
    with cpu.use_method(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in ("TRAINBOOST_BACKEND", "TRAINBOOST_DEBUG", "ACCELERATION_FRAMEWORK_CONFIG_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def no_earlier_tapes():
    """An earlier test's would skip the Python that this one patches or spies on."""
    from trainboost_kit.kernels.tape import forget_tapes

    forget_tapes()


@pytest.fixture(params=["reference", "native", "triton"])
def backend(request):
    """Runs a test on each back end, with Triton interpreted."""
    from trainboost_kit.kernels.backends import use_backend

    with use_backend(request.param):
        if request.param != "triton":
            yield request.param
            return
        pytest.importorskip("triton")
        from trainboost_kit.testing.interpreter import interpreted

        with interpreted():
            yield request.param
