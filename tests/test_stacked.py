"""Fused ops and padding-free together."""

from pathlib import Path

import pytest
import torch

from trainboost import AccelerationFramework
from trainboost_kit.testing.models import FAMILIES, lora_config, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients, train_two_steps

DEFAULT = Path(__file__).parent.parent / "configs/default.yaml"


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", [*FAMILIES, "mixtral"])
@pytest.mark.one_each("family")
def test_updates_equal_stocks(family, lora, checkpointing):
    examples, options = random_examples(prefix=9), {"activation_checkpointing": checkpointing}
    stock, ours = (
        train_two_steps(tiny_model(family), examples, each, lora_config() if lora else None, **options)
        for each in (None, DEFAULT)
    )
    assert_parity(ours.updates, stock.updates)
    assert ours.report["FusedOpsPlugin"].patches["lm_head"].calls == (4 if family == "mixtral" else 2)
    assert ours.report["PaddingFreePlugin"].patches["shared_prefixes"].calls == 2


def test_the_sample_file_is_the_default():
    defaults = AccelerationFramework.from_defaults(tiny_model().config)
    assert list(defaults.active_plugins) == list(AccelerationFramework(DEFAULT).active_plugins)


@pytest.mark.slow
def test_a_compiled_model_gives_stocks_gradients():
    torch.compiler.reset()
    model, batch = AccelerationFramework(DEFAULT).augmentation(tiny_model())[0], padded_batch(random_examples(3))
    model.compile(backend="aot_eager")
    assert_parity(gradients(model, batch), gradients(tiny_model(), batch))


def test_the_computed_peak_is_no_higher_for_the_stack():
    pytest.importorskip("triton")
    from trainboost_devtools.full_size import llama_3_8b_step

    alone, stacked = (
        llama_3_8b_step(AccelerationFramework(path).augmentation, layers=2).peak_bytes
        for path in (DEFAULT.with_name("fused-ops.yaml"), DEFAULT)
    )
    assert stacked <= 1.001 * alone
