"""Once a batch's shape has been seen, the layers run from tapes, and still give stock's gradients."""

import pytest
import torch
from peft import get_peft_model

from trainboost_fused_ops.ops.scores import SCORE, SCORE_GRADIENT
from trainboost_fused_ops.patches import Patcher
from trainboost_kit.kernels.backends import Kernel
from trainboost_kit.testing.models import lora_config, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients


def check_tapes(monkeypatch, device, adapter):
    def build():
        model = tiny_model(num_hidden_layers=2)
        return (get_peft_model(model, adapter) if adapter else model).to(device).train()

    stock, ours = build(), build()
    Patcher().apply(ours)
    called, call = set(), Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda self, *args: called.add(self) or call(self, *args))

    def step(model, seed):
        torch.manual_seed(seed)
        ids = torch.randint(2, 100, (2, 5)).to(device)
        return gradients(model, {"input_ids": ids, "labels": ids, "use_cache": False})

    for seed in range(2):
        step(ours, seed)
    called.clear()
    assert_parity(step(ours, 2), step(stock, 2))
    assert called == {SCORE, SCORE_GRADIENT}, "only the head's Python still calls kernels"


@pytest.mark.parametrize(
    "adapter", [None, lora_config(), lora_config(lora_dropout=0.3)], ids=["full", "LoRA", "dropout"]
)
def test_on_a_cpu(monkeypatch, adapter):
    check_tapes(monkeypatch, "cpu", adapter)


@pytest.mark.slow
@pytest.mark.pretend_gpu
def test_on_the_simulated_gpu(monkeypatch):
    check_tapes(monkeypatch, "cuda", lora_config(lora_dropout=0.3))
