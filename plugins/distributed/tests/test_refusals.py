"""The model folders here hold no weights, so each refusal comes before any could load."""

import pytest
from transformers import AutoConfig, TrainingArguments
from trl import SFTConfig

from trainboost import AccelerationFramework, ConfigurationError, TrainboostError
from trainboost_devtools.ranks import RankFailure, on_ranks
from trainboost_kit.testing.models import lora_config, padded_batch, random_examples, tiny_model


def load(job):
    (job.model / "model.safetensors").unlink()
    AccelerationFramework({"plugins": job.plugins}).model_loader(str(job.model))


@pytest.mark.parametrize(
    ("layout", "family", "changes", "ranks", "message"),
    [
        ("tensor", "llama", {}, 1, "multiple of 2, but there is 1. Launch with --nproc 2"),
        ("tensor+pipeline", "llama", {}, 6, "multiple of 4, but there are 6"),
        ("tensor", "llama", {"sections": {"tensor_parallel": {"degree": 4}}}, 4, r"2 heads \(num_key_value_heads\)"),
        ("tensor", "phi3", {}, 2, "more than one all-reduce"),
        ("tensor", "gpt2", {}, 2, "no plan"),
        ("pipeline", "gpt2", {}, 2, "no plan"),
        ("pipeline", "llama", {"sections": {"pipeline_parallel": {"stages": 3}}}, 3, "2 layers among 3 stages"),
        ("experts", "granitemoe", {}, 2, "doesn't divide the model's 5 experts"),
        ("experts", "llama", {}, 2, "no experts"),
        ("ddp+fsdp", "llama", {}, 2, "'ddp' and 'fsdp' don't work together"),
        ("fsdp+pipeline", "llama", {}, 2, "'fsdp' and 'pipeline_parallel' don't"),
        ("tensor+experts", "mixtral", {}, 4, "'tensor_parallel' and 'ep_degree' don't"),
        ("pipeline+experts", "mixtral", {}, 4, "'pipeline_parallel' and 'ep_degree' don't"),
        ("pipeline", "llama", {"sections": {"pipeline_parallel": {"microbatches": 1}}}, 2, "Raise 'microbatches'"),
        ("fsdp", "llama", {"sections": {"fsdp": {"reduce_dtype": "int8"}}}, 2, "floating-point dtype"),
        ("fsdp", "llama", {"sections": {"fsdp": {"full_precision_modules": ["nrom"]}}}, 2, "Did you mean 'norm'"),
        ("fsdp", "llama", {"sections": {"fsdp": {"full_precision_modules": ["lm_head"]}}}, 2, "without calling"),
    ],
)
def test_layouts_that_dont_fit(job, monkeypatch, layout, family, changes, ranks, message):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    with pytest.raises(TrainboostError, match=message):
        load(job(layout, family, **changes))


def test_arguments_that_dont_fit(job):
    cases = [
        (job("fsdp"), {"optim": "adafactor"}, None, "optim=adafactor"),
        (job("fsdp"), {}, lora_config(use_dora=True), "use_dora"),
        (job("tensor"), {}, lora_config(init_lora_weights="pissa"), "init_lora_weights=pissa"),
        (job("tensor"), {"torch_compile": True}, None, "torch_compile"),
        (job("pipeline"), {"loss_type": "dft"}, None, "loss_type=dft"),
        (job("pipeline", "mixtral"), {}, None, "balancing loss"),
        (job("ddp"), {"save_on_each_node": True}, None, "save_on_each_node"),
    ]

    def check_each():
        for made, arguments, adapter, message in cases:
            args = SFTConfig(str(made.output), use_cpu=True, bf16=False, **arguments)
            with pytest.raises(ConfigurationError, match=message):
                AccelerationFramework({"plugins": made.plugins}).check_job(
                    AutoConfig.from_pretrained(made.model), args, adapter
                )

    on_ranks(2, check_each)


def test_ranks_that_the_trainer_doesnt_see(job, monkeypatch):
    made, args = job("ddp"), TrainingArguments()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigurationError, match="use_cpu=True"):
        AccelerationFramework({"plugins": made.plugins}).augmentation(tiny_model(), args)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_dtype_that_the_back_end_cant_reduce(job, layout):
    with pytest.raises(RankFailure, match="gloo back end can't average gradients in float8_e4m3fn"):
        on_ranks(2, job(layout, sections={layout: {"reduce_dtype": "float8_e4m3fn"}}).build)


def test_training_without_prepare_raises(job):
    model, _ = AccelerationFramework({"plugins": job("fsdp").plugins}).augmentation(tiny_model())
    with pytest.raises(ConfigurationError, match=r"framework\.prepare"):
        model(**padded_batch(random_examples(2)))


def test_a_pipeline_refuses_what_it_would_get_wrong(job):
    made, batch = job("pipeline"), padded_batch(random_examples(2))

    def run():
        model = made.build()[0].model.train()
        with pytest.raises(ConfigurationError, match="gives no logits"):
            model.generate(batch["input_ids"], max_new_tokens=1)
        scores = model(**batch, fused_lm_head=True)
        with pytest.raises(ConfigurationError, match="weighs all tokens alike"):
            scores.log_probs.square().sum().backward()

    on_ranks(2, run)


def test_one_degree_of_experts_needs_no_distributed_plugin():
    assert list(
        AccelerationFramework({"plugins": {"training": {"moe": {"megablocks": {"ep_degree": 1}}}}}).active_plugins
    ) == ["MoePlugin"]
