"""Arguments are converted by the parameter list that a C function exports."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from trainboost_kit.kernels.native import NativeLibrary

SOURCE = """
#include "matrix.h"

EXPORTED(void, combine, float* out, const Matrix& one, const Matrix* several,
         const float *factors, int64_t count, float eps, int64_t) {
  *out = eps + one.rows;
  for (int64_t i = 0; i < count; ++i) *out += factors[i] * several[i].columns;
}

EXPORTED(void, takes_double, double value, int64_t) {}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler")
    folder, headers = tmp_path_factory.mktemp("native"), Path(__file__).parents[1] / "native"
    (package := folder / "typed_functions").mkdir()
    (package / "__init__.py").touch()
    command = ["c++", "-std=c++17", "-shared", "-fPIC", f"-I{headers}", "-xc++", "-", "-o", package / "kernels.so"]
    subprocess.run(command, input=SOURCE, text=True, check=True, timeout=120)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield NativeLibrary("typed_functions", "kernels")


def arguments(**changes):
    sound = {"out": torch.zeros(1), "one": torch.ones(5, 2), "several": [torch.ones(1, 3), None], "factors": [10, 0.5]}
    return [*(sound | {"count": 2, "eps": 0.25} | changes).values()]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, 35.25), ({"eps": 1}, 36), ({"one": None, "count": True}, 30.25), ({"factors": torch.ones(2)}, 8.25)],
)
def test_each_argument_is_converted(library, changes, expected):
    values = arguments(**changes)
    library.call("combine", *values)
    assert values[0].item() == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"count": 2.0},
        {"eps": None},
        {"out": torch.zeros(1, dtype=torch.bfloat16)},
        {"out": [0.0]},
        {"factors": 7},
        {"one": torch.ones(5)},
        {"several": [1, 2]},
    ],
    ids=str,
)
def test_a_wrong_type_is_refused(library, changes):
    with pytest.raises(ctypes.ArgumentError):
        library.call("combine", *arguments(**changes))


def test_a_wrong_count_or_a_type_that_python_cannot_pass_is_refused(library):
    for values in (arguments()[:-1], arguments(extra=1)):
        with pytest.raises(TypeError, match="takes 6 arguments"):
            library.call("combine", *values)
    with pytest.raises(TypeError, match="'double value'"):
        library.call("takes_double", 1.0)
