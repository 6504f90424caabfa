"""Against MegaBlocks' own `dMoE`, which `scripts/test --all` installs.

Its router, gather, MLP and scatter run as they are, the Triton ones interpreted. PyTorch stands in for its CUDA code.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from trainboost_kit.testing.parity import assert_parity
from trainboost_moe.ops.experts import run_experts
from trainboost_moe.ops.gate import GEGLU, SWIGLU
from trainboost_moe.ops.passes import ExpertProjection

pytestmark = pytest.mark.slow


def sort(keys, end_bit, ranked, order):
    for out, found in zip((ranked, order), keys.sort(stable=True), strict=True):
        out.copy_(found)


def grouped_product(x, weights, sizes, trans_b=False):
    return torch.cat(
        [rows @ (each.t() if trans_b else each) for rows, each in zip(x.split(sizes.tolist()), weights, strict=True)]
    )


@pytest.fixture
def megablocks(monkeypatch):
    from triton.runtime.autotuner import Autotuner

    from trainboost_kit.testing.interpreter import interpreted

    extension = SimpleNamespace(
        sort=sort,
        histogram=lambda keys, count: keys.bincount(minlength=count).int(),
        inclusive_cumsum=lambda values, dim, out: out.copy_(values.cumsum(dim)),
    )
    monkeypatch.setitem(sys.modules, "megablocks_ops", extension)
    monkeypatch.setitem(
        sys.modules, "grouped_gemm", SimpleNamespace(backend=None, ops=SimpleNamespace(gmm=grouped_product))
    )
    monkeypatch.setattr(Autotuner, "_bench", lambda *args, **kwargs: [1.0])
    monkeypatch.syspath_prepend(Path(sys.prefix, "oracles/megablocks"))
    import megablocks

    with interpreted():
        yield megablocks


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("gate", [SWIGLU, GEGLU], ids=["swiglu", "geglu"])
def test_outputs_and_gradients_agree(megablocks, gate, sparse):
    torch.manual_seed(0)
    options = {"activation_fn": torch.nn.functional.silu} if gate is SWIGLU else {}
    options |= {"bias": False, "return_bias": False, "fp16": False, "device": "cpu", "moe_loss_weight": 0.0}
    # Its kernels sum lanes past the end of a row, which our interpreter poisons, unless the width is a whole block.
    shape = {"hidden_size": 64, "ffn_hidden_size": 128, "moe_num_experts": 6, "moe_top_k": 2}
    theirs = megablocks.dMoE(megablocks.Arguments(**shape, mlp_type="glu", mlp_impl="grouped", **options))
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    x, upstream, mlp = torch.randn(1, 13, 64, requires_grad=True), torch.randn(1, 13, 64), theirs.experts.mlp

    _, weights, indices = theirs.router(x)
    w1, v1, w2 = (each.view(6, 128, 64) for each in (mlp.w1, mlp.v1, mlp.w2))
    ours = run_experts(
        x[0], indices, weights, ExpertProjection(torch.cat([w1, v1], 1)), ExpertProjection(w2.mT), gate, sparse
    )[0]
    leaves = {"x": x, **dict(theirs.named_parameters())}
    results = [
        {"out": out.detach(), **dict(zip(leaves, torch.autograd.grad(out, [*leaves.values()], upstream), strict=True))}
        for out in (ours[None], theirs(x))
    ]
    assert_parity(*results)
