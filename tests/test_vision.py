"""Batches with pictures, on the default plugins."""

from pathlib import Path

import pytest
import torch
from peft import get_peft_model

from trainboost import AccelerationFramework
from trainboost_devtools.hooks import unnoticed
from trainboost_kit.outputs.readers import Readers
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


def frozen_tower(family):
    """A model that trains only its text layers, and the number of pictures in each run of its tower."""
    model, runs = tiny_vision_model(family), []
    for name, each in model.named_parameters():
        each.requires_grad_("language_model" in name or "text_model" in name)
    tower = next(each for name, each in model.model.named_children() if name.startswith("vis"))
    tower.register_forward_hook(unnoticed(lambda *args: runs.append(1)))
    return model, tower, runs


def under_a_trainers_loss(model, batch, **options):
    with Readers.of(model).trusting(batch):
        return gradients(model, batch, **options)


@pytest.mark.one_each("family")
@pytest.mark.parametrize("family", VISION)
def test_a_frozen_tower_sees_a_picture_once_in_a_whole_run(family):
    (ours, _, runs), stock = frozen_tower(family), frozen_tower(family)[0]
    accelerate(ours)
    for pictures in ([0, 1, 0], [1, 2], [2, 0, 1]):
        batch, _ = picture_batch(family, pictures), runs.clear()
        assert_parity(under_a_trainers_loss(ours, batch), gradients(stock, batch))
    assert len(runs) == (family == "qwen3_vl")  # its backbone reads more than the features


def test_kept_features_serve_only_the_same_weights_and_precision_and_no_caller_who_could_tell():
    (ours, tower, runs), (stock, stock_tower, _) = frozen_tower("idefics3"), frozen_tower("idefics3")
    accelerate(ours)
    batch = picture_batch("idefics3", [0])
    under_a_trainers_loss(ours, batch, autocast=torch.bfloat16)
    under_a_trainers_loss(ours, batch)
    for each in (tower, stock_tower):
        each.embeddings.patch_embedding.weight.data[3, 1, 2, 2] += 1
    assert_parity(under_a_trainers_loss(ours, batch), gradients(stock, batch))
    assert len(runs) == 3
    padded = batch | {"pixel_values": torch.cat([batch["pixel_values"], 0 * batch["pixel_values"]], 1)}
    assert_parity(under_a_trainers_loss(ours, padded), gradients(stock, padded))
    assert len(runs) == 3
    ours(**batch)
    tower.requires_grad_(True)
    assert "model.vision_model.post_layernorm.weight" in under_a_trainers_loss(ours, batch)
    assert len(runs) == 5


def test_kept_features_stay_within_their_room(monkeypatch):
    monkeypatch.setattr("trainboost_padding_free.patches.feature_cache.MOST_BYTES", 2 * 4 * 40 * 4)
    model, _, runs = frozen_tower("idefics3")
    accelerate(model)
    for _ in range(2):
        under_a_trainers_loss(model, picture_batch("idefics3", [0, 1, 2]))
    assert len(runs) == 4


def assert_like_stock_after(change, family="idefics3", **options):
    """Both models see a batch, are changed, and see it again."""
    (ours, our_tower, _), (stock, stock_tower, _) = frozen_tower(family), frozen_tower(family)
    AccelerationFramework({"plugins": {"training": {"attention": {"padding_free": options}}}}).augmentation(ours)
    batch = picture_batch(family, [0])
    under_a_trainers_loss(ours, batch)
    change(ours, our_tower), change(stock, stock_tower)
    for _ in range(2):
        assert_parity(under_a_trainers_loss(ours, batch), gradients(stock, batch))


def test_kept_features_are_dropped_if_a_weight_is_only_reordered():
    def swap_colours(model, tower):
        weight = tower.embeddings.patch_embedding.weight
        weight.data.copy_(weight.flip(1))

    assert_like_stock_after(swap_colours)


def test_kept_features_are_dropped_if_the_config_changes(monkeypatch):
    monkeypatch.setitem(VISION["llava"][2], "num_hidden_layers", 2)
    assert_like_stock_after(lambda model, _: setattr(model.config, "vision_feature_layer", -2), "llava")


def test_a_hook_on_the_tower_runs_even_with_always_unpad():
    def add_hook(model, tower):
        tower.post_layernorm.register_forward_hook(lambda module, args, output: output.flip(1))

    assert_like_stock_after(add_hook, always_unpad=True)


def test_a_tower_that_draws_random_numbers_runs_every_time():
    """Not all towers call it dropout: some drop paths, or jitter positions."""
    (ours, our_tower, runs), (stock, stock_tower, _) = frozen_tower("idefics3"), frozen_tower("idefics3")
    add_noise = unnoticed(lambda module, args, output: output + torch.randn_like(output) if module.training else None)
    for tower in (our_tower, stock_tower):
        tower.post_layernorm.register_forward_hook(add_noise)
    accelerate(ours)
    batch = picture_batch("idefics3", [0, 1])
    under_a_trainers_loss(ours.eval(), batch)
    for _ in range(2):
        runs.clear()
        assert_parity(under_a_trainers_loss(ours.train(), batch), gradients(stock.train(), batch))
        assert runs


def test_a_row_without_a_picture_trains_beside_one_that_has_one():
    ours, stock, batch = frozen_tower("idefics3")[0], frozen_tower("idefics3")[0], picture_batch("idefics3", [0, 1])
    batch["pixel_values"][1] = 0
    batch["input_ids"][1, 5:9] = 30
    accelerate(ours)
    assert_parity(under_a_trainers_loss(ours, batch), gradients(stock, batch))


def test_the_trainers_count_of_labels_is_no_part_of_a_picture():
    model, _, runs = frozen_tower("llava")
    accelerate(model)
    for count in (5, 6):
        under_a_trainers_loss(model, picture_batch("llava", [0]) | {"num_items_in_batch": torch.tensor(count)})
    assert len(runs) == 1


@pytest.mark.parametrize(
    "section",
    [
        {"long_context": {"activation_budget": "1GB"}},
        pytest.param({"layer_streaming": {"memory_budget": "4GB"}}, marks=pytest.mark.slow),
    ],
)
def test_no_features_are_kept_under_a_budget(section, tmp_path, monkeypatch):
    monkeypatch.setattr("trainboost_streaming.patches.budget.return_freed_memory", lambda size: None)
    framework = AccelerationFramework({"plugins": {"training": {"attention": {"padding_free": {}}} | section}})
    model, runs = tiny_vision_model("idefics3"), []
    if framework.requires_custom_loading:
        model.save_pretrained(tmp_path)
        model = framework.model_loader(str(tmp_path), dtype=torch.float32)
    model.model.vision_model.register_forward_hook(unnoticed(lambda *args: runs.append(1)))
    adapted = get_peft_model(model, lora_config(target_modules=r".*text_model.*down_proj"))
    framework.augmentation(adapted)
    for _ in range(2):
        runs.clear()
        under_a_trainers_loss(model, picture_batch("idefics3", [0]))
    assert runs
