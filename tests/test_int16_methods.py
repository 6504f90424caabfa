"""TRL's other trainers in bfloat16, with their frozen models, on a CPU that takes its products on int16."""

from functools import partial
from pathlib import Path

import pytest
import torch

from trainboost import AccelerationFramework
from trainboost_devtools.methods import METHODS, method_trainer, tiny_classifier
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import train_for_updates
from trainboost_kit.testing.products import emulated_products

pytestmark = pytest.mark.parametrize("bfloat16_method", ["int16"], indirect=True)

STACK = Path(__file__).parents[1] / "configs/default.yaml"


@pytest.mark.one_each("has_lora")
@pytest.mark.parametrize("has_lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("method", METHODS)
def test_no_trainer_reaches_an_emulated_product(tmp_path, bfloat16_method, method, has_lora):
    sizes = {"num_hidden_layers": 1, "dtype": torch.bfloat16 if has_lora else torch.float32}
    make = partial(tiny_classifier if method == "reward" else tiny_model, **sizes)
    judge = {"reward_funcs": tiny_classifier(**sizes).bfloat16(), "reward_processing_classes": tiny_tokenizer()}
    parts = judge.copy if method == "grpo" else dict
    framework = AccelerationFramework(STACK)
    trainer = method_trainer(method, str(tmp_path), make, has_lora, parts, framework, bf16=True, max_steps=1)
    with emulated_products() as emulated:
        updates = train_for_updates(trainer)
        trainer.evaluate()
    assert emulated == []
    assert all(each.isfinite().all() for each in updates.values())
    assert any(each.any() for each in updates.values())
    assert not any(each.fallbacks for plugin in framework.report().values() for each in plugin.patches.values())
