"""What the ops and the head can't do is an error that says so, or stock's result."""

import copy

import pytest
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from trainboost import AccelerationFramework, TrainboostError
from trainboost_fused_ops import cross_entropy, rms_norm
from trainboost_kit.testing.models import padded_batch, random_examples, tiny_model, tiny_tokenizer

ONE_STEP = {"max_steps": 1, "use_cpu": True, "bf16": False, "save_strategy": "no"}


def fused(**options):
    return AccelerationFramework({"plugins": {"training": {"fused_ops_and_kernels": options}}})


def test_narrow_labels_equal_stock_and_float_ones_are_refused():
    logits, labels = torch.randn(2, 200), torch.tensor([156, 3], dtype=torch.uint8)  # 156 is -100 in a byte
    torch.testing.assert_close(cross_entropy(logits, labels), torch.nn.functional.cross_entropy(logits, labels.long()))
    with pytest.raises(ValueError, match="token numbers"):
        cross_entropy(logits, labels.float())


def test_forward_mode_is_refused_and_never_gives_zeros():
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: rms_norm(x, torch.ones(8)), (torch.randn(2, 8),), (torch.randn(2, 8),))


def test_fms_accelerations_misspelt_key_is_read():
    framework = fused(fast_rsm_layernorm=False)
    framework.augmentation(tiny_model())
    assert "rms_norm" not in framework.report()["FusedOpsPlugin"].patches


def test_every_unknown_key_is_named_at_once():
    sections = {"fused_ops_and_kernels": {"fast_mpl": True, "fast_los": True}, "atention": {}}
    with pytest.raises(TrainboostError, match=r"(?s)'extra'.*'training\.atention'.*'fast_mpl'.*'fast_los'"):
        AccelerationFramework({"plugins": {"training": sections}, "extra": 1})


def test_a_deep_copy_of_a_trainers_model_gives_its_loss(tmp_path):
    framework, args = fused(), SFTConfig(tmp_path, **ONE_STEP)
    model = framework.augmentation(tiny_model(), args)[0]
    data = Dataset.from_list(random_examples())
    framework.prepare(trainer := SFTTrainer(model, args, train_dataset=data, processing_class=tiny_tokenizer()))
    twin, batch = copy.deepcopy(trainer.model), padded_batch(random_examples(3))
    expected = tiny_model()(**batch).loss
    torch.testing.assert_close([twin(**batch).loss, twin(**batch, fused_lm_head=True).loss], [expected] * 2)
