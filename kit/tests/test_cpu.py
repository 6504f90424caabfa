"""The choice of a product library and of a way to multiply bfloat16, and the products that follow it."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from trainboost import ConfigurationError
from trainboost_kit.kernels import cpu, int16
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.kernels.chooser import forced_backend
from trainboost_kit.kernels.tensors import matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
needs_int16 = pytest.mark.skipif(not int16.is_available(), reason="needs the int16 kernel")
ANSWERS = cpu.has_bfloat16, cpu._forced_method, cpu._fastest_method, cpu._is_int16_right, cpu._fastest_library
PRODUCTS = {**cpu.LIBRARIES, "int16": int16.native_product}


def forget():
    for answer in ANSWERS:
        answer.cache_clear()


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Starts afresh on a CPU without bfloat16. Each product takes a second, or the time that is given."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in (cpu.LIBRARY_VARIABLE, cpu.METHOD_VARIABLE, *cpu._LIMIT_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cpu, "_SHAPES", [(8, 8, 8)])
    monkeypatch.setattr(cpu, "_BFLOAT16_FEATURES", ("made_up_bf16",))
    ticks = []
    monkeypatch.setattr(cpu, "time", SimpleNamespace(time=time.time, thread_time=lambda: sum(ticks)))

    def start(wrong=None, **seconds):
        def product(name, left, right):
            taken = seconds.get(name, 1)
            ticks.append(taken() if callable(taken) else taken)
            result = PRODUCTS[name](left, right)
            return result if name != wrong else result.bfloat16().float() if name == "onednn" else result * 1.03

        for name in cpu.LIBRARIES:
            monkeypatch.setitem(cpu.LIBRARIES, name, partial(product, name))
        monkeypatch.setattr(int16, "native_product", partial(product, "int16"))
        forget()
        return cpu

    yield start
    monkeypatch.undo()
    forget()
    cpu.bfloat16_method()


def with_features(monkeypatch, **features):
    own = dict(torch.cpu.get_capabilities())
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: own | features)


@pytest.mark.parametrize(("first", "second"), [("blas", "onednn"), ("onednn", "blas")])
def test_a_cpu_keeps_its_first_choice_and_another_cpu_makes_its_own(new_process, monkeypatch, first, second):
    state = torch.get_rng_state()
    assert new_process(**{second: 2}).product_library() == new_process(**{first: 2}).product_library() == first
    assert torch.equal(torch.get_rng_state(), state)
    with_features(monkeypatch, cpu_name="another")
    assert new_process(**{first: 2}).product_library() == second


@pytest.mark.parametrize(("lead", "chosen"), [(1.1, "blas"), (1.3, "onednn")])
def test_onednn_needs_a_clear_lead(new_process, lead, chosen):
    assert new_process(blas=lead).product_library() == chosen


@needs_int16
@pytest.mark.parametrize(("lead", "chosen"), [(1.1, "float32"), (1.3, "int16")])
def test_int16_needs_a_clear_lead_over_the_faster_library(new_process, lead, chosen):
    assert new_process(blas=9, onednn=lead).bfloat16_method() == chosen


@needs_int16
def test_a_few_disturbed_rounds_change_nothing(new_process):
    assert new_process(int16=cycle([0.5, 0.5, 30]).__next__).bfloat16_method() == "int16"


@needs_int16
@pytest.mark.parametrize(
    ("quiet", "noise", "right", "wrong"),
    [({"int16": 0.6}, {"int16": 2}, "int16", "float32"), ({}, {"blas": 2, "onednn": 2}, "float32", "int16")],
)
def test_a_disturbed_race_is_put_right_a_day_later_and_for_good(new_process, tmp_path, quiet, noise, right, wrong):
    assert new_process(**noise).bfloat16_method() == new_process(**quiet).bfloat16_method() == wrong
    for times in (quiet, noise):
        for path in tmp_path.glob("trainboost/*"):
            os.utime(path, (time.time() - 25 * 3600,) * 2)
        assert new_process(**times).bfloat16_method() == right


@needs_int16
@pytest.mark.parametrize("change", ["kernel", "release", "limit"])
def test_the_method_is_measured_again_only_for_other_code(new_process, monkeypatch, change):
    assert new_process(int16=0.5).bfloat16_method() == new_process(int16=2).bfloat16_method() == "int16"
    if change == "kernel":
        monkeypatch.setattr(cpu, "int16", SimpleNamespace(**vars(int16) | {"instruction_set": lambda: "another"}))
    elif change == "release":
        monkeypatch.setattr(cpu, "version", lambda name: "99")
    else:
        monkeypatch.setenv("MKL_ENABLE_INSTRUCTIONS", "AVX2")
    assert new_process(int16=2).bfloat16_method() == "float32"


@needs_int16
def test_the_callers_state_and_the_measurement_leave_each_other_alone(new_process):
    seen, threads = set(), torch.get_num_threads()

    def note():
        with ThreadPoolExecutor(1) as pool:
            in_another_thread = pool.submit(lambda: (torch.get_num_threads(), forced_backend())).result()
        seen.add((torch.get_num_threads(), torch.is_autocast_enabled("cpu"), in_another_thread))
        return 0.5

    torch.set_num_threads(2)
    try:
        with use_backend("reference"), torch.autocast("cpu"), FakeTensorMode(), torch.device("meta"):
            assert new_process(int16=note).bfloat16_method() == "int16"
            assert (torch.get_num_threads(), forced_backend()) == (2, "reference")
    finally:
        torch.set_num_threads(threads)
    assert seen == {(1, False, (2, "reference"))}


def test_a_damaged_choice_is_made_again(new_process, tmp_path):
    new_process(onednn=2).product_library()
    cpu.bfloat16_method()
    for path in tmp_path.glob("trainboost/*"):
        path.write_bytes(b"\xff")
    assert new_process(blas=2, int16=0.5).product_library() == "onednn"
    assert cpu.bfloat16_method() == ("int16" if int16.is_available() else "float32")


def test_without_a_place_to_keep_the_choice_it_is_torchs(new_process, tmp_path):
    (tmp_path / "trainboost").touch()
    assert new_process(blas=2, int16=0.5).product_library() == "blas"
    assert cpu.bfloat16_method() == ("int16" if int16.is_available() else "float32")  # a checkpoint keeps this one


def test_an_inexact_library_is_never_chosen(new_process):
    assert new_process(blas=2, wrong="onednn").product_library() == "blas"


@needs_int16
def test_a_wrong_kernel_is_never_used_even_if_it_was_chosen_or_is_forced(new_process):
    assert new_process(int16=0.5).bfloat16_method() == "int16"
    assert new_process(int16=0.5, wrong="int16").bfloat16_method() == "float32"
    with cpu.use_method("int16"), pytest.raises(ConfigurationError, match="doesn't work here"):
        cpu.bfloat16_method()


@pytest.mark.parametrize(
    ("variable", "value", "has_it"),
    [
        ("ATEN_CPU_CAPABILITY", "avx512", True),
        ("ATEN_CPU_CAPABILITY", "avx2", False),
        ("ATEN_CPU_CAPABILITY", "default", False),
        ("ONEDNN_MAX_CPU_ISA", "AVX2", False),
        ("DNNL_MAX_CPU_ISA", "AVX512_CORE_VNNI", False),
        ("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16", True),
        ("ONEDNN_MAX_CPU_ISA", "DEFAULT", True),
        ("MKL_ENABLE_INSTRUCTIONS", "AVX2", True),
    ],
)
def test_a_newer_cpu_can_be_held_to_older_instructions(new_process, monkeypatch, variable, value, has_it):
    int16.instruction_set()  # which is kept, and must not see the variable
    with_features(monkeypatch, made_up_bf16=True)
    monkeypatch.setenv(variable, value)
    assert new_process().has_bfloat16() == (cpu.bfloat16_method() == "native") == has_it


@pytest.mark.parametrize(
    ("variable", "ask", "cure"),
    [
        (cpu.LIBRARY_VARIABLE, cpu.product_library, "blas or onednn"),
        (cpu.METHOD_VARIABLE, cpu.bfloat16_method, "native, int16 or float32"),
    ],
)
def test_an_unknown_choice_is_refused(monkeypatch, variable, ask, cure):
    monkeypatch.setenv(variable, "mkl")
    with pytest.raises(ConfigurationError, match=cure):
        ask()


@pytest.mark.parametrize("library", cpu.LIBRARIES)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("addend", [None, "row", "matrix", "in place", "broadcast"])
def test_products_are_exact_in_either_library(monkeypatch, library, is_transposed, addend):
    monkeypatch.setenv(cpu.LIBRARY_VARIABLE, library)
    torch.manual_seed(0)
    left, right = torch.randn(201, 300), torch.randn(333, 300).t()
    right = right if is_transposed else right.contiguous()
    bias = addend and torch.randn({"row": (333,), "broadcast": (201, 1)}.get(addend, (201, 333)))
    expected = left.double() @ right.double() + (bias if addend else 0)
    with torch.profiler.profile() as profile:
        found = matmul(left, right, bias, bias if addend == "in place" else None)
    torch.testing.assert_close(found, expected.float(), rtol=0, atol=2e-4)
    assert (found is bias) == (addend == "in place")
    ran_onednn = any(event.name.startswith("mkldnn::") for event in profile.events())
    assert ran_onednn == (library == "onednn" and addend != "broadcast")
