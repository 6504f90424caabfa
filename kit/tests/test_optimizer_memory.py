"""What is measured on fake tensors is what the real optimizer holds."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

from trainboost_kit.host.tensor_memory import StorageCounter
from trainboost_kit.models.optimizer_memory import measure_optimizer

SHAPES = [torch.Size(each) for each in [(512, 96), (96, 64), (96, 64), (96, 64), (96,)]]


@pytest.mark.parametrize(
    ("name", "dtype", "foreach"),
    [
        ("adamw_torch_fused", torch.float32, False),
        ("adamw_torch", torch.float32, False),
        ("adamw_torch", torch.bfloat16, True),
        ("adafactor", torch.bfloat16, False),
        ("adagrad", torch.float32, True),
        ("sgd", torch.float32, False),
        ("ademamix", torch.bfloat16, False),
        ("adamw_8bit", torch.bfloat16, False),
    ],
)
def test_it_equals_a_real_step(tmp_path, name, dtype, foreach):
    """`foreach` is how torch's optimizers run on a GPU."""
    if name in ("ademamix", "adamw_8bit"):
        pytest.importorskip("bitsandbytes")
    args = TrainingArguments(tmp_path, optim=name, use_cpu=True)
    kind, options = Trainer.get_optimizer_cls_and_kwargs(args)
    with StorageCounter() as counter:
        weights = [torch.ones(shape, dtype=dtype, requires_grad=True) for shape in SHAPES]
        for each in weights:
            each.grad = torch.ones_like(each)
        before = counter.live_bytes
        (optimizer := kind(weights, **options, **({"foreach": True} if foreach else {}))).step()
    measured = measure_optimizer(args, [(shape, dtype) for shape in SHAPES], is_on_cpu=not foreach)
    assert len(optimizer.state) == len(SHAPES) * (name != "sgd")
    # An 8-bit optimizer's two tables of 256 values are counted for each weight, though they are shared.
    assert measured.state == pytest.approx(counter.live_bytes - before, abs=2048 * (len(SHAPES) - 1) * ("8bit" in name))
    assert measured.scratch == pytest.approx(counter.peak_bytes - counter.live_bytes, rel=0.01, abs=2048)


def test_one_that_cannot_be_measured_counts_as_adamw_and_says_so(tmp_path):
    args = TrainingArguments(tmp_path, optim="galore_adamw", use_cpu=True)
    with pytest.warns(match="counted as AdamW"):
        assert measure_optimizer(args, [(SHAPES[0], torch.float32)] * 3, True) == (3 * 2 * 4 * SHAPES[0].numel(), 0)
