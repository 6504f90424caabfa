"""bfloat16's accuracy on a real model, whose activations have outliers that no random one has."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.parametrize("bfloat16_method", ["int16"], indirect=True)
def test_the_gradient_is_as_near_to_float64_as_stocks(bfloat16_method):
    measure = runpy.run_path(str(ROOT / "benchmarks/precision.py"))["gradient_errors"]
    errors = measure("HuggingFaceTB/SmolLM2-135M-Instruct", " ".join((ROOT / "LICENSE").read_text().split()))
    assert 0 < errors["trainboost"] <= errors["stock"] < 0.1, errors
