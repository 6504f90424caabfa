"""Batches with pictures, on the default plugins."""

from pathlib import Path

import pytest
import torch
from peft import get_peft_model

from trainboost import AccelerationFramework
from trainboost_devtools.hooks import unnoticed
from trainboost_kit.testing.models import enable_checkpointing, lora_config
from trainboost_kit.testing.parity import assert_parity, gradients
from trainboost_kit.testing.vision import VISION, picture_batch, tiny_vision_model

STACK = Path(__file__).parents[1] / "configs/default.yaml"
TEXT_LAYERS = r".*(language|text)_model.*(q_proj|down_proj)"


def accelerate(model):
    framework = AccelerationFramework(STACK)
    framework.augmentation(model)
    return lambda: framework.report()["PaddingFreePlugin"].patches


@pytest.mark.one_each("family")
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("family", VISION)
def test_every_gradient_equals_stock(family, has_lora, side):
    ours, stock = models = [tiny_vision_model(family) for _ in range(2)]
    if has_lora:
        ours, stock = (get_peft_model(each, lora_config(target_modules=TEXT_LAYERS)) for each in models)
        ours.load_state_dict(stock.state_dict())
        enable_checkpointing(ours)
    records, batch = accelerate(ours), picture_batch(family, [0, 1, 0], side)
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert (records()["unpadding"].calls, records()["distinct_pictures"].calls) == (1, 1), records()
    assert records()["shared_prefixes"].calls == (side == "right")


@pytest.mark.parametrize(("pictures", "distinct"), [([0, 0, 0], 1), ([0, 1, 0], 2), ([0, 1, 2], 3)])
def test_a_picture_and_what_follows_it_are_shared_only_if_it_is_the_same(pictures, distinct):
    model, seen = tiny_vision_model("idefics3"), {}
    model.model.connector.modality_projection.proj.weight.data.zero_()  # so that equal features prove nothing
    accelerate(model)
    tower, layer = model.model.vision_model, model.model.text_model.layers[0]
    tower.register_forward_hook(unnoticed(lambda module, args, output: seen.update(pictures=len(output[0]))))
    layer.register_forward_pre_hook(unnoticed(lambda module, args: seen.update(tokens=args[0].shape[1])))
    model(**picture_batch("idefics3", pictures))
    assert seen == {"pictures": distinct, "tokens": 5 + 6 * distinct + 2 + 5 + 8}


def test_a_frozen_tower_keeps_nothing_for_backward():
    model, outputs = tiny_vision_model("idefics3"), []
    model.model.vision_model.requires_grad_(False)
    model.enable_input_require_grads()
    model.model.vision_model.register_forward_hook(unnoticed(lambda module, args, output: outputs.append(output[0])))
    for _ in range(2):
        found = gradients(model, picture_batch("idefics3", [0, 1]))
        accelerate(model)
    assert [each.requires_grad for each in outputs] == [True, False]
    assert found["model.connector.modality_projection.proj.weight"].any()


def test_generating_from_pictures_gives_stock_tokens():
    ours, stock, batch = (
        *(tiny_vision_model("qwen3_vl").eval() for _ in range(2)),
        picture_batch("qwen3_vl", [0, 0], "left"),
    )
    accelerate(ours)
    del batch["labels"]
    assert torch.equal(*(model.generate(**batch, max_new_tokens=4) for model in (ours, stock)))
