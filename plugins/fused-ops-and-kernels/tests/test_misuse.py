"""What the ops and the head can't do is an error that says so, or stock's result."""

import copy

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from trl import SFTConfig, SFTTrainer

from trainboost import AccelerationFramework, TrainboostError
from trainboost_fused_ops import cross_entropy, linear_log_probs, lora_linear, rms_norm
from trainboost_kit.testing.models import lora_config, padded_batch, random_examples, tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import assert_parity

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


def test_a_trace_is_refused_and_never_misses_a_kernel():
    with pytest.raises(NotImplementedError, match="can't record rms_norm"):
        torch.jit.trace(rms_norm, (torch.randn(2, 8), torch.ones(8)))


def test_vmap_over_a_model_equals_stock():
    stock, ours = (get_peft_model(tiny_model(num_hidden_layers=1), lora_config()) for _ in range(2))
    (framework := fused()).augmentation(ours)
    ids, found = torch.arange(2, 12).view(2, 1, 5), []
    for model in (ours, stock):
        torch.vmap(lambda each, model=model: model(each, use_cache=False).logits)(ids).square().mean().backward()
        found.append({name: each.grad for name, each in model.named_parameters() if each.requires_grad})
    assert_parity(*found)
    patches = framework.report()["FusedOpsPlugin"].patches
    assert all(patches[name].calls for name in ("rms_norm", "rope", "gated_mlp"))
    assert patches["lora"].fallbacks == {"a torch.func transform is running": 7}


def test_vmap_gives_batched_weights_their_gradients():
    leaves = [torch.randn(2, *shape, requires_grad=True) for shape in ((3, 4), (4, 4), (2, 4), (4, 2), (5, 4))]

    def loss(x, weight, lora_a, lora_b, head):
        return linear_log_probs(lora_linear(x, weight, None, lora_a, lora_b), head, torch.arange(3)).log_probs.sum()

    expected = torch.autograd.grad(sum(map(loss, *leaves)), leaves)
    torch.testing.assert_close(torch.autograd.grad(torch.vmap(loss)(*leaves).sum(), leaves), expected)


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
