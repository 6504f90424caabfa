"""`mlp_impl: sparse`, with stk's kernels under the interpreter."""

import pytest
import torch
from op_cases.moe import CASES

from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.testing.cases import DTYPES, Maker, check_case
from trainboost_kit.testing.models import lora_config, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, train_two_steps
from trainboost_moe.operands import Epilogue, Groups
from trainboost_moe.ops import products, routing

pytest.importorskip("stk")
from trainboost_kit.testing.interpreter import interpreted
from trainboost_moe.kernels import sparse

SPARSE = {"plugins": {"training": {"moe": {"megablocks": {"mlp_impl": "sparse"}}}}}


@pytest.fixture
def launches():
    with interpreted() as counts, use_backend("triton"):
        yield counts


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.one_each
def test_every_result_is_as_near_float64_as_stocks(launches, dtype):
    check_case(CASES[-1], (150, 3, 2, 130, 37), dtype)
    assert {"stk.backend.triton_kernels._sdd_kernel", "stk.backend.triton_kernels._dsd_kernel"} <= launches.keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There is no GPU")
@pytest.mark.usefixtures("launches")
@pytest.mark.parametrize("lora", [False, True])
def test_updates_equal_stocks(lora):
    def run(config):
        peft_config = lora_config(target_modules=[], target_parameters=["gate_up_proj", "down_proj"]) if lora else None
        model = tiny_model("gpt_oss", num_hidden_layers=1, layer_types=["full_attention"])
        return train_two_steps(model, random_examples(), config, peft_config, gradient_accumulation_steps=1)

    ours = run(SPARSE)
    assert_parity(ours.updates, run(None).updates)
    assert "stk" in ours.report["MoePlugin"].backend


def agree(rows, experts, top_k):
    x, weight = Maker(torch.float32)(rows, 5, grad=False), torch.randn(experts, 7, 5)
    common = x, Groups(*routing.route(torch.rand(rows, experts).topk(top_k).indices, experts), top_k, "gather")
    out = products.PRODUCT.reference(*common, weight, Epilogue())
    torch.testing.assert_close(sparse.product(*common, weight, Epilogue()), out)
    return common, weight, out


@pytest.mark.slow
def test_rows_past_32768_are_split_off(launches):
    agree(16500, 3, 2)
    assert launches["stk.backend.triton_kernels._sdd_kernel"] == 2


def test_columns_past_32768(launches):
    x, weight = torch.randn(2, 5), torch.randn(260, 7, 5)
    common = x, Groups(*routing.route(torch.tensor([[0], [259]]), 260), 1, "gather"), weight, Epilogue()
    torch.testing.assert_close(sparse.product(*common), products.PRODUCT.reference(*common))


@pytest.mark.parametrize(("limit", "value"), [("MOST_ROWS", 128), ("MOST_ELEMENTS", 2 * 128 * 128)])
def test_an_expert_may_span_several_pieces(launches, monkeypatch, limit, value):
    monkeypatch.setattr(sparse, limit, value)
    common, weight, out = agree(200, 3, 2)
    assert launches.total() >= 3
    ours, expected = (
        each(*common, torch.empty_like(weight), out) for each in (sparse.weight_grad, products.WEIGHT_GRAD.reference)
    )
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-3)


def test_without_a_gpu_the_cpu_path_runs_and_says_so():
    with pytest.warns(match="no GPU"):
        ours = train_two_steps(tiny_model("mixtral"), random_examples(), SPARSE)
    assert ours.report["MoePlugin"].backend == "native"
