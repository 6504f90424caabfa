"""The jobs accumulate and clip, their rows have unequal labels, and llama's layers have biases."""

from functools import partial

import pytest

from trainboost_devtools.jobs import assert_like_one_process
from trainboost_kit.testing.models import FAMILIES, MIXTURES, lora_config

slow = partial(pytest.param, marks=pytest.mark.slow)
PROOF = {"ddp": "buckets", "fsdp": "shards", "tensor": "blocks", "pipeline": "1f1b", "experts": "dispatch"}


def check(job, layout, ranks):
    for outcome in assert_like_one_process(job, ranks):
        assert all(outcome.calls()[PROOF[name]] for name in layout.split("+"))


@pytest.mark.parametrize("adaptation", ["full", "lora"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tensor", "pipeline"])
@pytest.mark.one_each("layout")
def test_two_ranks(job, layout, adaptation):
    check(job(layout, "llama", adaptation), layout, 2)


@pytest.mark.parametrize(
    ("layout", "family", "adaptation", "ranks"),
    [
        ("experts", "mixtral", "full", 2),
        ("experts", "qwen3_moe", "expert LoRA", 2),
        ("fsdp+tensor", "qwen2", "full", 4),
        ("fsdp+experts", "mixtral", "expert LoRA", 4),
        ("tensor+pipeline", "qwen2", "full", 4),
        ("pipeline", "qwen2", "full", 4),
        ("fsdp", "llama", "full", 1),
        slow("fsdp", "qwen2", "full", 3),
        slow("fsdp+tensor", "qwen3", "lora", 4),
        slow("fsdp+experts", "gpt_oss", "full", 4),
        slow("fsdp+experts", "mixtral", "full", 2),
        slow("tensor+pipeline", "llama", "lora", 4),
        slow("ddp+pipeline", "llama", "lora", 4),
        slow("ddp+tensor", "qwen3", "lora", 4),
        slow("ddp+experts", "mixtral", "expert LoRA", 4),
    ],
)
@pytest.mark.slow_where(ranks=4)
def test_experts_and_combinations(job, layout, family, adaptation, ranks):
    check(job(layout, family, adaptation, examples=48), layout.replace("ddp+", ""), ranks)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "cohere", "gpt_neox", "olmo2", "mixtral", "deepseek_v3"])
@pytest.mark.parametrize("layout", ["fsdp", "tensor", "pipeline"])
def test_families(job, layout, family):
    if (layout, family) == ("tensor", "phi3"):
        pytest.skip("it is refused; see test_refusals.py")
    made = job(layout, family)
    check(made.but(router_aux_loss_coef=0.0) if layout == "pipeline" else made, layout, 2)


@pytest.mark.slow
@pytest.mark.parametrize("adaptation", ["full", "expert LoRA"])
@pytest.mark.parametrize("family", MIXTURES)
def test_mixtures(job, family, adaptation):
    even = {"num_local_experts": 6} if family == "granitemoe" else {}
    check(job("experts", family, adaptation, config=even), "experts", 2)


@pytest.mark.parametrize("layout", ["tensor", "pipeline", slow("fsdp"), slow("ddp")])
@pytest.mark.slow
def test_plain_trainer(job, layout):
    check(job(layout, "gemma2", plain_trainer=True), layout, 2)


@pytest.mark.parametrize("layout", ["fsdp", "tensor", "pipeline"])
@pytest.mark.slow
def test_checkpointing_evaluation_and_no_clipping(job, layout):
    arguments = {"activation_checkpointing": True, "max_grad_norm": 0.0, "eval_strategy": "steps", "eval_steps": 1}
    check(job(layout, "granite", "lora").but(**arguments, eval_on_start=True), layout, 2)


@pytest.mark.parametrize("layout", [slow("fsdp"), "tensor", "pipeline"])
@pytest.mark.slow
def test_a_trained_copy_of_the_head_and_adapters_on_few_layers(job, layout):
    adapter = partial(lora_config, target_modules=["q_proj"], layers_to_transform=[1], modules_to_save=["lm_head"])
    check(job(layout, "llama", adapter), layout, 2)


@pytest.mark.parametrize("layout", [slow("fsdp"), slow("tensor"), "pipeline"])
def test_packed_rows(job, layout):
    check(job(layout).but(padding_free=True, max_length=None), layout, 2)


@pytest.mark.slow
def test_stages_of_unequal_length_with_one_in_the_middle(job):
    sections = {"pipeline_parallel": {"stages": 3, "microbatches": 3}}
    config = {"num_hidden_layers": 4}
    check(job("pipeline", "qwen2", sections=sections, config=config, examples=48), "pipeline", 3)


@pytest.mark.parametrize("options", [{"reshard_after_forward": False}, {"cpu_offload": True}], ids=str)
def test_fsdp_options(job, options):
    check(job("fsdp", "qwen2", sections={"fsdp": options}), "fsdp", 2)
