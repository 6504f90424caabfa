"""The choice of a product library, and the products that follow it."""

import time
from types import SimpleNamespace

import pytest
import torch

from trainboost import ConfigurationError
from trainboost_kit.kernels import cpu
from trainboost_kit.kernels.tensors import matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """What a new process would choose, if that library were the slow one."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(cpu.LIBRARY_VARIABLE)
    monkeypatch.setattr(cpu, "_SHAPES", [(8, 8, 8)])

    def run(slow):
        for name in cpu.LIBRARIES:
            monkeypatch.setitem(cpu.LIBRARIES, name, lambda *_, name=name: time.sleep(0.02 * (name == slow)))
        cpu._cached_library.cache_clear()
        return cpu.product_library()

    yield run
    cpu._cached_library.cache_clear()


@pytest.mark.parametrize(("first", "second"), [("blas", "onednn"), ("onednn", "blas")])
def test_a_cpu_keeps_its_first_choice_and_another_cpu_makes_its_own(choose, monkeypatch, first, second):
    state = torch.get_rng_state()
    assert choose(slow=second) == choose(slow=first) == first
    assert torch.equal(torch.get_rng_state(), state)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "another"})
    assert choose(slow=first) == second


@pytest.mark.parametrize(("lead", "chosen"), [(1.1, "blas"), (1.3, "onednn")])
def test_onednn_needs_a_clear_lead(monkeypatch, lead, chosen):
    ticks = []
    monkeypatch.setattr(cpu, "_SHAPES", [(8, 8, 8)])
    monkeypatch.setattr(cpu, "time", SimpleNamespace(perf_counter=lambda: sum(ticks)))
    monkeypatch.setitem(cpu.LIBRARIES, "blas", lambda *_: ticks.append(lead))
    monkeypatch.setitem(cpu.LIBRARIES, "onednn", lambda *_: ticks.append(1))
    assert cpu._measured_library() == chosen


def test_a_damaged_choice_is_made_again(choose, tmp_path):
    choose(slow="onednn")
    for path in tmp_path.glob("trainboost/*"):
        path.write_bytes(b"\xff")
    assert choose(slow="blas") == "onednn"


def test_without_a_place_to_keep_the_choice_it_is_torchs(choose, tmp_path):
    (tmp_path / "trainboost").touch()
    assert choose(slow="blas") == "blas"


def test_an_inexact_library_is_never_chosen(choose, monkeypatch):
    monkeypatch.setattr(cpu, "onednn_product", lambda left, right: left.bfloat16().float() @ right)
    assert choose(slow="blas") == "blas"


def test_an_unknown_library_is_refused(monkeypatch):
    monkeypatch.setenv(cpu.LIBRARY_VARIABLE, "mkl")
    with pytest.raises(ConfigurationError, match="blas or onednn"):
        cpu.product_library()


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
