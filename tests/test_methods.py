"""TRL's other trainers, on the default plugins."""

import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from accelerate.state import AcceleratorState
from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

from trainboost import AccelerationFramework, ConfigurationError, boost
from trainboost_devtools.methods import (
    METHODS,
    assert_method_parity,
    assert_same_logs,
    method_trainer,
    tiny_classifier,
    uneven_reward,
)
from trainboost_devtools.ranks import on_ranks
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.testing.models import (
    FAMILIES,
    lora_config,
    padded_batch,
    random_examples,
    tiny_model,
    tiny_tokenizer,
)
from trainboost_kit.testing.parity import assert_parity, dense_twin, load_with
from trainboost_padding_free.patches.patcher import backbone_patch

STACK = Path(__file__).parents[1] / "configs/default.yaml"
DPO_LOSSES = "sigmoid_norm hinge ipo exo_pair nca_pair robust bco_pair aot aot_unpaired apo_zero apo_down"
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
def test_the_reference_back_end(method):
    with use_backend("reference"):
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
            ("dpo", {"loss_type": ["sppo_hard"], "learning_rate": 1e-3}),  # its loss is a square in the hundreds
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
    "arguments", [{"loss_type": "bnpo"}, *slow([{"top_entropy_quantile": 0.3}], [{"entropy_coef": 0.1}])], ids=str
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


class PretendServer:
    """Stands in for TRL's link to vLLM. It samples each token among three, and says which those were."""

    def __init__(self, model, **options):
        self.model, self.return_sampling_mask, self.syncs = model, True, 0

    def sync_weights(self):
        self.syncs += 1

    def generate(self, prompts, **options):
        tokens = [[2 + (7 * row + step) % 90 for step in range(2 + row % 4)] for row in range(len(prompts))]
        log_probs = [[[-1.1] for _ in row] for row in tokens]
        return prompts, tokens, log_probs, None, [[[each, each + 9, each + 17] for each in row] for row in tokens]


def test_completions_from_vllm_are_scored_on_their_support(monkeypatch):
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", PretendServer)
    options = {"use_vllm": True, "vllm_mode": "colocate", "top_k": 3, "vllm_importance_sampling_mode": "token_truncate"}
    run = assert_method_parity("grpo", STACK, beta=0.0, **options)
    calls, reasons = counts(run)
    assert calls["lm_head"]
    assert reasons == {"the batch has sampling_mask"}
    assert [name for name, record in records(run.report).items() if record.fallbacks] == ["merging"]
    assert run.trainer.vllm_generation.syncs == 3


@pytest.mark.one_each("section")
@pytest.mark.parametrize("section", ["ddp", "fsdp"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow_where(section="ddp")
def test_two_ranks_equal_stock_on_two_ranks(method, section):
    def run(config):
        with tempfile.TemporaryDirectory() as folder:
            framework = config and AccelerationFramework(config)
            trainer = method_trainer(method, folder, framework=framework)
            start = whole_tensors(trainer.model)
            trainer.train()
        assert not framework or records(framework.report())["merging"].calls >= 2
        return {
            name: each - start[name] for name, each in whole_tensors(trainer.model).items()
        }, trainer.state.log_history

    config = yaml.safe_load(STACK.read_text())
    config["plugins"]["training"]["distributed"] = {section: {}}
    AcceleratorState._reset_state(reset_partial_state=True)
    (stock, stock_logs), (ours, logs) = (on_ranks(2, partial(run, each))[0] for each in (None, config))
    assert any(update.any() for update in stock.values())
    assert_parity(ours, stock)
    assert_same_logs(logs, stock_logs)


def whole_tensors(model):
    trained = {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}
    return {name: getattr(each, "full_tensor", each.clone)() for name, each in trained.items()}


@pytest.mark.parametrize("do_sample", [True, False])
def test_rollouts_on_four_bit_weights(tmp_path, do_sample):
    tiny_model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    config, batch = STACK.with_name("nf4.yaml"), padded_batch(2 * random_examples(2, prefix=6), "left")
    framework, tokens = AccelerationFramework(config), []
    ours, (adapter,) = framework.augmentation(load_with(tmp_path, framework), None, (lora_config(),))
    stock = get_peft_model(dense_twin(tmp_path, config), lora_config())
    ours = get_peft_model(ours, adapter) if adapter else ours
    set_peft_model_state_dict(ours, get_peft_model_state_dict(stock))
    framework.augmentation(ours)
    for model in (ours, stock):
        torch.manual_seed(0)
        options = {"attention_mask": batch["attention_mask"], "max_new_tokens": 8, "do_sample": do_sample}
        tokens.append(model.eval().generate(batch["input_ids"], **options))
    assert torch.equal(*tokens)
    assert records(framework.report())["rollouts"].calls
