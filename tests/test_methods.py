"""TRL's other trainers, on the default plugins."""

from functools import partial
from pathlib import Path

import pytest
import torch

from trainboost import ConfigurationError, boost
from trainboost_kit.testing.methods import METHODS, assert_method_parity, method_trainer, tiny_classifier, uneven_reward
from trainboost_kit.testing.models import FAMILIES, tiny_model, tiny_tokenizer
from trainboost_padding_free.patches.patcher import backbone_patch

STACK = Path(__file__).parents[1] / "configs/default.yaml"
DPO_LOSSES = "sigmoid_norm hinge ipo exo_pair nca_pair robust bco_pair sppo_hard aot aot_unpaired apo_zero apo_down"
GRPO_LOSSES = "grpo dr_grpo cispo sapo vespo luspo"


def records(report):
    return {name: record for plugin in report.values() for name, record in plugin.patches.items()}


def counts(run):
    """The calls of each fast path, and the reasons for every other call."""
    found = records(run.report)
    reasons = {reason for record in found.values() for reason in record.fallbacks}
    reasons |= {reason for name in found.keys() & {"lm_head", "grouping"} for reason in found[name].left.values()}
    return {name: record.calls for name, record in found.items()}, reasons


def assert_fast(run, method, allowed=()):
    calls, reasons = counts(run)
    wanted = {"unpadding", "shared_prefixes", "rms_norm"}
    wanted |= {"reward": set(), "distillation": {"divergence", "rollouts"}}.get(method, {"lm_head"})
    wanted |= {"rollouts"} if method in ("grpo", "rloo") else set()
    assert wanted <= {name for name, count in calls.items() if count}
    assert reasons <= set(allowed)


@pytest.mark.one_each("method")
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("has_lora", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_updates_and_logs_equal_stock(method, has_lora, checkpointing):
    run = assert_method_parity(method, STACK, has_lora=has_lora, activation_checkpointing=checkpointing)
    assert_fast(run, method)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_back_end(method, backend):
    assert_fast(assert_method_parity(method, STACK, max_steps=1), method)


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llama", "granite"}))
@pytest.mark.parametrize("method", ["dpo", "reward", "grpo", "distillation"])
def test_every_family(method, family):
    make = partial(tiny_classifier if method == "reward" else tiny_model, family)
    assert_fast(assert_method_parity(method, STACK, make=make), method)


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("dpo", {"use_weighting": True, "loss_type": ["sigmoid", "sft", "discopop"], "ld_alpha": 0.5}),
        ("grpo", {"num_iterations": 2, "cast_lm_head_to_fp32": True, "max_steps": 3}),
        *slow(
            *(("dpo", {"loss_type": [each], "label_smoothing": 0.1}) for each in DPO_LOSSES.split()),
            ("dpo", {"loss_type": ["udpo"]}),
            ("dpo", {"precompute_ref_log_probs": True}),
            ("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 1, "has_lora": False}),
            ("dpo", {"max_length": 14}),
            ("dpo", {"f_divergence_type": "js_divergence"}),
            ("kto", {"loss_type": "apo_zero_unpaired"}),
            ("reward", {"center_rewards_coefficient": 0.1}),
            *(("grpo", {"loss_type": each}) for each in GRPO_LOSSES.split()),
            ("grpo", {"importance_sampling_level": "sequence", "loss_type": "grpo", "steps_per_generation": 4}),
            ("grpo", {"steps_per_generation": 1, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}),
            ("rloo", {"num_iterations": 2, "normalize_advantages": True}),
            *(("distillation", {"beta": each}) for each in (0.0, 0.3, 1.0)),
        ),
    ],
    ids=str,
)
def test_every_loss(method, arguments):
    assert_fast(assert_method_parity(method, STACK, **arguments), method)


@pytest.mark.parametrize(
    "arguments", [{"loss_type": "bnpo"}, *slow([{"top_entropy_quantile": 0.5}], [{"entropy_coef": 0.1}])], ids=str
)
def test_a_loss_that_depends_on_its_microbatch_keeps_the_trainers_order(arguments):
    run = assert_method_parity("grpo", STACK, **arguments)
    assert_fast(run, "grpo", ["the loss depends on which rows share a microbatch"])
    assert not counts(run)[0]["grouping"]


def test_a_group_stays_in_one_microbatch(tmp_path):
    trainer, prompts = method_trainer("grpo", tmp_path, max_steps=1), []
    stock = trainer.compute_loss
    boost(trainer, STACK)
    trainer.compute_loss = lambda model, inputs, **more: prompts.append(inputs["prompt_ids"]) or stock(model, inputs)
    trainer.train()
    assert [len(each.unique(dim=0)) for each in prompts] == [1, 1]


def test_a_reward_model_is_unpadded():
    def parts():
        tokenizers = [tiny_tokenizer(), None]
        return {"reward_funcs": [tiny_classifier(seed=2), uneven_reward], "reward_processing_classes": tokenizers}

    run = assert_method_parity("grpo", STACK, parts=parts, max_steps=1)
    assert backbone_patch(run.trainer.reward_funcs[0]).record.calls == 1 + 4  # a step, and four held-out groups


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_a_mixture_of_experts(method):
    stack = STACK.with_name("moe.yaml")
    run = assert_method_parity(method, stack, make=partial(tiny_model, "mixtral"), has_lora=False)
    assert counts(run)[0]["experts"]


def test_boost_takes_the_default_plugins_once(tmp_path):
    trainer = method_trainer("dpo", tmp_path, max_steps=1)
    framework = boost(trainer)
    assert boost(trainer) is framework
    trainer.train()
    assert {"lm_head", "lora", "unpadding"} <= {
        name for name, each in records(framework.report()).items() if each.calls
    }
    with pytest.raises(ConfigurationError, match="boosted already"):
        boost(trainer, STACK.with_name("fused-ops.yaml"))


def test_boost_refuses_what_it_cannot_serve(tmp_path):
    with pytest.raises(ConfigurationError, match="takes a trainer, not a Linear"):
        boost(torch.nn.Linear(1, 1))
    with pytest.raises(ConfigurationError, match="must take part in loading"):
        boost(method_trainer("dpo", tmp_path), STACK.with_name("nf4.yaml"))
