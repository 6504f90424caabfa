import pytest
import torch

from trainboost import ConfigurationError, TrainboostError
from trainboost_kit.kernels.backends import CUBLAS, Backend, Kernel, Native, Triton, use_backend
from trainboost_kit.kernels.devices import Hardware
from trainboost_kit.kernels.native import NativeLibrary

ABSENT = NativeLibrary("trainboost", "absent")


def double(x):
    return x * 2


def cpu_as_gpu(*hardware):
    pytest.importorskip("triton")
    from trainboost_kit.testing.cpu_as_gpu import cpu_as_gpu

    return cpu_as_gpu(None, *hardware)


@pytest.fixture
def kernel_with():
    """A kernel whose "Triton" launcher is the given function, with the CPU registered as a GPU."""
    with cpu_as_gpu():
        yield lambda launcher: Kernel(double, Triton(launcher), rows={0: 0})


def fails_to_compile(x):
    raise RuntimeError("ptxas failed")


def test_a_sound_kernel_is_checked_once_on_a_small_input(kernel_with):
    seen = []
    kernel = kernel_with(lambda x: seen.append(len(x)) or x + x)
    state = torch.get_rng_state()
    kernel(torch.ones(500, 4))
    kernel(torch.ones(600, 4))
    assert seen == [37, 500, 600]
    assert kernel.last_backend == "triton"
    assert torch.equal(state, torch.get_rng_state())
    kernel(torch.ones(500, 8))
    assert seen[3:] == [37, 500], "another width is other compiled code"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("launcher", [lambda x: x * 2.04, lambda x: x * torch.nan, fails_to_compile])
def test_a_faulty_kernel_warns_and_falls_back_even_on_zeros(kernel_with, launcher, dtype):
    kernel = kernel_with(launcher)
    with pytest.warns(UserWarning, match="failed its first-use check"):
        kernel(torch.zeros(50, 16, dtype=dtype))
    assert kernel(torch.ones(5, 16, dtype=dtype)).eq(2).all()
    assert kernel.last_backend == "reference"


def test_a_forced_kernel_fails_instead_of_falling_back(kernel_with):
    with use_backend("triton"), pytest.raises(TrainboostError, match="ptxas failed"):
        kernel_with(fails_to_compile)(torch.ones(2, 2))


@pytest.mark.parametrize(
    ("name", "message"), [("triton", "needs Triton and tensors on a GPU"), ("native", "not built"), ("cuda", "one of")]
)
def test_an_impossible_back_end_is_refused(name, message):
    kernel = Kernel(double, Native(ABSENT, fails_to_compile), rows={})
    with use_backend(name), pytest.raises(ConfigurationError, match=message):
        kernel(torch.ones(2))


def test_without_its_library_the_reference_runs_with_a_notice():
    kernel = Kernel(double, Native(ABSENT, fails_to_compile), rows={})
    with pytest.warns(UserWarning, match="install a C\\+\\+ compiler"):
        assert kernel(torch.ones(1)).item() == 2


def test_a_registered_back_end_serves_what_it_supports_once_it_passes_its_check():
    kernel = Kernel(double, rows={0: 0})
    kernel(torch.ones(2, 2))
    kernel.register(Backend("adder", lambda device, dtypes: dtypes == {torch.float32}, lambda x: x + x))
    for dtype, name in ((torch.float32, "adder"), (torch.float64, "reference")):
        assert kernel(torch.ones(2, 2, dtype=dtype)).eq(2).all()
        assert kernel.last_backend == name
    with use_backend("reference"):
        kernel(torch.ones(2, 2))
    assert kernel.last_backend == "reference"
    kernel.register(Backend("squarer", lambda device, dtypes: True, lambda x: x * x))
    with pytest.warns(UserWarning, match="'squarer'.* failed its first-use check"):
        kernel(torch.ones(2, 2))
    assert kernel.last_backend == "adder"


def test_the_choice_follows_the_hardware():
    kernel = Kernel(double, CUBLAS, Triton(double), rows={0: 0})
    for architecture, name in (("sm75", "cublas"), ("sm100", "triton"), ("gfx942", "triton")):
        with cpu_as_gpu(Hardware(architecture, 64 << 10)):
            kernel(torch.ones(2, 2))
        assert kernel.last_backend == name
    kernel(torch.ones(2, 2))
    assert kernel.last_backend == "reference"
