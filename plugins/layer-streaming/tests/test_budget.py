"""The budget: what is refused, what stays resident, and whether the estimate covers what is allocated."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, Llama4TextConfig

from trainboost import AccelerationFramework, ConfigurationError
from trainboost_devtools.tensor_memory import MemoryTracker
from trainboost_kit.host.memory import MIB, parse_size
from trainboost_kit.testing.models import lora_config, random_examples, tiny_model
from trainboost_kit.testing.parity import train_two_steps
from trainboost_streaming.ops.tensor import StreamedTensor
from trainboost_streaming.patches import budget
from trainboost_streaming.patches.stream import stream_of

TOKENS = torch.arange(2, 42).view(2, 20)


@pytest.fixture
def held(monkeypatch):
    """What the process is taken to hold, in place of the test process's own size."""
    held = {"bytes": 0}
    monkeypatch.setattr(budget.MemoryMeter, "used", lambda meter: held["bytes"])
    return held


@pytest.fixture
def planned(monkeypatch):
    sizes = []
    monkeypatch.setattr(budget.Budget, "plan", lambda self, size, *others: sizes.append(size))
    return sizes


def least_in(error):
    return re.search(r"least that would do is (\w+)", str(error))[1]


@pytest.mark.parametrize(("text", "size"), [("600MiB", 600 * MIB), ("4GB", 4 * 10**9), (" 1.5 gib", 1536 * MIB)])
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "section",
    [*({"memory_budget": each} for each in (600, "4G", "0MiB", "-1GB", "", None)), {"resident_layers": -1}],
    ids=str,
)
def test_bad_options_are_refused(section):
    with pytest.raises(ConfigurationError, match=next(iter(section))):
        AccelerationFramework({"plugins": {"training": {"layer_streaming": section}}})


def test_too_small_a_budget_is_refused_before_any_read_with_one_that_works(checkpoint, streamed, held):
    model, records = streamed(checkpoint(), memory_budget="1MiB")
    with pytest.raises(ConfigurationError, match="2 x 400,020 tokens") as longer:
        model.generate(TOKENS, max_new_tokens=400_000)
    with pytest.raises(ConfigurationError, match="2 x 23 tokens") as error:
        model.generate(TOKENS, max_new_tokens=3)
    assert not records()["streamed_weights"].active
    cache_bytes = 2 * 400_000 * 2 * (2 * 20) * 4
    assert parse_size(least_in(longer.value)) - parse_size(least_in(error.value)) > cache_bytes
    model, _ = streamed(checkpoint(), memory_budget=least_in(error.value))
    for held["bytes"] in (0, budget.FIRST_CALL_BYTES):  # what a first call leaves behind doesn't count twice
        assert model.generate(TOKENS, max_new_tokens=3, min_new_tokens=3).shape == (2, 23)


def test_scoring_is_held_to_the_budget_where_the_model_skips_its_base_model(checkpoint, streamed, held):
    model, _ = streamed(checkpoint("opt", ffn_dim=52, word_embed_proj_dim=40), memory_budget="1MiB")
    with pytest.raises(ConfigurationError, match="2 x 20 tokens"):
        model(TOKENS)


def test_training_is_refused_at_once_for_its_longest_row(checkpoint, held):
    examples = [*random_examples(), {"input_ids": [5] * 500, "labels": [5] * 500}]
    config = {"plugins": {"training": {"layer_streaming": {"memory_budget": "80MiB"}}}}
    with pytest.raises(ConfigurationError, match="training on 3 x 500 tokens"):
        train_two_steps(checkpoint(), examples, config, lora_config(), train_sampling_strategy="sequential")


def test_resident_layers_are_the_first_ones_and_stay_in_their_stored_dtype(checkpoint, streamed):
    expected = streamed(checkpoint())[0](TOKENS).logits
    model, records = streamed(checkpoint(), resident_layers=1)
    assert torch.equal(model(TOKENS).logits, expected)
    assert {name.split(".")[2] for name in records()["resident_weights"].patched} == {"0"}
    assert records()["resident_weights"].calls == 7
    weight = model.model.layers[0].mlp.up_proj.weight
    assert len(weight.disk_view.stored.resident) == 2 * weight.numel()
    with pytest.raises(ConfigurationError, match="the model has 2"):
        streamed(checkpoint(), resident_layers=3)


def test_spare_budget_keeps_weights_resident_until_it_is_needed(checkpoint, streamed, held):
    model, records = streamed(checkpoint(), memory_budget="100MiB", resident_layers="auto")
    expected = model(TOKENS).logits
    assert records()["streamed_weights"].patched == ["model.embed_tokens.weight"]
    held["bytes"] = 100 * MIB - 1000  # something else in the process took the room
    with pytest.raises(ConfigurationError, match="over its memory_budget"):
        model(TOKENS)
    assert not records()["resident_weights"].patched
    held["bytes"] = 0
    assert torch.equal(model(TOKENS).logits, expected)


def test_weights_that_made_room_for_an_evaluation_come_back(checkpoint, held):
    config = {"plugins": {"training": {"layer_streaming": {"memory_budget": "100MiB"}}}}
    trainer = train_two_steps(checkpoint(), random_examples(), config, lora_config()).trainer
    stream, batch = stream_of(trainer.model), trainer.data_collator(random_examples(2))
    stream._budget.plan(stream._budget.room(), "an evaluation that takes all the room")
    assert not stream.records()[1].patched
    trainer.evaluate(trainer.train_dataset)
    trainer.training_step(trainer.model, batch)
    assert stream.records()[1].patched


def test_a_budget_with_a_little_to_spare_keeps_a_part(checkpoint, streamed, held, monkeypatch):
    monkeypatch.setattr("trainboost_kit.models.call_bound.CallBound.bound", lambda *args: 1000)
    limit = budget.FIRST_CALL_BYTES + 1000 + 20_000
    model, records = streamed(checkpoint(), memory_budget=f"{limit}B", resident_layers="auto")
    model(TOKENS)
    kept = sum(2 * model.get_parameter(name).numel() for name in records()["resident_weights"].patched)
    assert 18_000 < kept <= 20_000


class Tracker(MemoryTracker):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if StreamedTensor not in types:
            return super().__torch_dispatch__(func, types, args, kwargs)
        return NotImplemented  # the tensor's own rule runs, and what it allocates comes back here


@pytest.mark.parametrize("job", ["generate", "score", "train"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_the_estimate_covers_the_tensors_of_a_call(family, job, checkpoint, streamed, planned, monkeypatch):
    for module in ("trainboost_streaming.patches.attention", "trainboost_kit.models.call_bound"):
        monkeypatch.setattr(f"{module}.SCORE_BYTES", 200_000)
    model, ids = streamed(checkpoint(family))[0], torch.randint(2, 131, (3, 100))
    model = get_peft_model(model, lora_config(lora_dropout=0.1)).train() if job == "train" else model
    with Tracker() as tracker:
        if job == "generate":
            model.generate(ids, max_new_tokens=2)
        else:
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward() if job == "train" else None
    assert tracker.peak_bytes <= planned[0] <= 4 * tracker.peak_bytes


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_estimate_covers_trls_own_head(family, checkpoint, held, planned):
    """With a real vocabulary, the temporaries of its backward are the step's peak."""
    rows = [{"input_ids": list(range(2, 66)), "labels": list(range(2, 66))}] * 4
    config = {"plugins": {"training": {"layer_streaming": {}}}}
    trainer = train_two_steps(checkpoint(family, vocab_size=40_000), rows, config, lora_config(), max_steps=1).trainer
    with Tracker() as tracker:
        trainer.training_step(trainer.model, trainer.data_collator(rows[:3]))
    assert tracker.peak_bytes <= planned[-1] <= 1.2 * tracker.peak_bytes


def test_the_first_step_leaves_room_for_the_named_optimizers_state(checkpoint, held, planned):
    config, first = {"plugins": {"training": {"layer_streaming": {}}}}, {}
    for optim in ("sgd", "rmsprop"):  # no state, and one moment
        planned.clear()
        run = train_two_steps(checkpoint(), random_examples(), config, lora_config(), max_steps=1, optim=optim)
        first[optim] = planned[0]
    assert first["rmsprop"] - first["sgd"] == pytest.approx(sum(each.nbytes for each in run.updates.values()), rel=0.05)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("job", ["generate", "train"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_real_process_stays_within_the_least_budget(job, dtype, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_hidden_layers": 16}
    tiny_model(dtype=torch.bfloat16, vocab_size=4000, **sizes).save_pretrained(tmp_path)

    def run(size):
        command = [sys.executable, Path(__file__).with_name("peak_worker.py"), tmp_path, job, dtype, size]
        return subprocess.run(command, capture_output=True, text=True)

    least = parse_size(least_in(run("1MiB").stderr))
    for size in (least, least + 80 * MIB):  # what is spare goes to resident weights
        assert (done := run(f"{size}B")).returncode == 0, done.stderr
        assert json.loads(done.stdout.splitlines()[-1]) <= size < (tmp_path / "model.safetensors").stat().st_size


def test_two_models_share_a_budget_and_so_keep_no_optional_weights(checkpoint, held):
    framework = AccelerationFramework({"plugins": {"training": {"layer_streaming": {"memory_budget": "100MiB"}}}})
    first = framework.model_loader(checkpoint())
    expected = first(TOKENS).logits
    assert framework.report()["StreamingPlugin"].patches["resident_weights"].patched
    second = framework.model_loader(checkpoint())
    assert all(torch.equal(model(TOKENS).logits, expected) for model in (first, second))
    assert not framework.report()["StreamingPlugin"].patches["resident_weights"].patched


def test_the_estimate_covers_experts_that_all_see_every_token(tmp_path, streamed, planned):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "intermediate_size_mlp": 64, "head_dim": 8, "vocab_size": 131}
    config = Llama4TextConfig(num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = streamed(tmp_path)[0]
    with Tracker() as tracker:
        model(torch.randint(2, 131, (16, 20)))
    assert tracker.peak_bytes <= planned[0]
