"""Rows whose advantage is zero get no backward, and every gradient and logged metric is still stock's."""

import csv
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import trl
import yaml
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from transformers import TrainerCallback

from trainboost import AccelerationFramework, TrainboostError
from trainboost_devtools.methods import assert_same_logs, method_trainer
from trainboost_devtools.ranks import on_ranks
from trainboost_kit.models.pass_size import PassLimits
from trainboost_kit.testing.models import lora_config, tiny_model
from trainboost_kit.testing.parity import assert_parity, relative_errors

# The rewards of a group of four, by the letter that stands for it.
GROUPS = {
    "u": [0.0, 0.25, 0.5, 2.0],  # unequal
    "e": [1.0] * 4,  # equal
    "m": [0.0, 1.0, 1.0, 2.0],  # two are at the mean
    "n": [None] * 4,
    "s": [0.0, None, 1.0, 3.0],  # one has no score
}
FILLER = 1  # the token that runs when no row has anything to teach
SLOW = pytest.mark.slow


def slow(*values):
    return pytest.param(*values, marks=SLOW)


def stack(fused=True, more=(), **options):
    training = {
        "attention": {"padding_free": options},
        **({"fused_ops_and_kernels": {}} if fused else {}),
        **dict(more),
    }
    return {"plugins": {"training": training}}


class Run(NamedTuple):
    grads: list
    """Those that aren't None, by name, for each step."""
    logs: list
    tracked: list
    """For each step, the tokens that ran with a graph. The first step's include the plugins' own checks."""
    record: object


def train(config, groups, name="grpo", change=lambda trainer: None, resume=None, folder=None, **arguments):
    """`groups` has a word for each generation, and in that a letter of `GROUPS` for each prompt."""
    grads, tracked, embed, words = [], [0], torch.nn.functional.embedding, groups.split()

    def reward(trainer_state, **columns):
        return [each for letter in words.pop(0) for each in GROUPS[letter]]

    def counting(ids, *args, **kwargs):
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            tracked[-1] += ids.numel()
        return embed(ids, *args, **kwargs)

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            found = {key: each.grad for key, each in model.named_parameters() if each.grad is not None}
            whole = {key: each.full_tensor() if hasattr(each, "full_tensor") else each for key, each in found.items()}
            grads.append({key: each.clone() for key, each in whole.items()})
            tracked.append(0)

    with tempfile.TemporaryDirectory() as scratch:
        more, framework = arguments.pop("parts", dict), config and AccelerationFramework(config)
        arguments = {"beta": 0.0, "parts": lambda: {"reward_funcs": reward, **more()}} | arguments
        trainer = method_trainer(name, str(folder or scratch), framework=framework, **arguments)
        trainer.add_callback(Watch())
        change(trainer)
        with mock.patch("torch.nn.functional.embedding", counting):
            trainer.train(resume)
    record = framework and framework.report()["PaddingFreePlugin"].patches.get("skipped_backward")
    return Run(grads, trainer.state.log_history, tracked[:-1], record)


def assert_same(ours, stock):
    for found, expected in zip(ours.grads, stock.grads, strict=True):
        assert found.keys() == expected.keys()
        if any(each.any() for each in expected.values()):
            assert_parity(found, expected)
        else:
            assert not any(each.any() for each in found.values())
    assert_same_logs(ours.logs, stock.logs)
    assert [each.keys() for each in ours.logs] == [each.keys() for each in stock.logs]


def race(groups, config=None, **job):
    ours = train(config or stack(), groups, **job)
    assert_same(ours, train(None, groups, **job))
    return ours


def most_tokens(rows):
    """In so many rows of one group, which share their prompt."""
    return 16 + 6 * rows


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, (4, 2)),
        ({}, (8, 1)),
        slow({"merge_microbatches": False}, (4, 2)),
        slow({"merge_microbatches": False}, (2, 4)),
        slow({"fused": False}, (4, 2)),
        slow({}, (1, 8)),
    ],
)
def test_a_group_with_equal_rewards_gets_no_backward(options, sizes):
    job = {"per_device_train_batch_size": sizes[0], "gradient_accumulation_steps": sizes[1]}
    ours = race("ue eu", stack(**options), **job)
    assert (ours.record.calls, ours.record.rows, ours.record.fallbacks) == (8, 16, {})
    assert str(ours.record) == "skipped_backward: 8 of 16 rows (50%)"
    assert ours.tracked[1] <= most_tokens(4) + (16 + FILLER) * (sizes == (2, 4))


@SLOW
def test_the_option_turns_it_off():
    on, off = (train(stack(skip_zero_advantage=each), "ue eu") for each in (True, False))
    assert off.record is None
    assert off.tracked[1] > most_tokens(4) >= on.tracked[1]


@SLOW
@pytest.mark.parametrize(
    "job",
    [
        *({"loss_type": each} for each in ["grpo", "bnpo", "dr_grpo", "cispo", "sapo", "vespo", "luspo"]),
        {"name": "rloo"},
        {"name": "rloo", "beta": 0.0, "has_lora": False},
        {"top_entropy_quantile": 0.5},
        {"importance_sampling_level": "sequence", "loss_type": "grpo"},
        {"activation_checkpointing": True},
        {"has_lora": False},
        {"scale_rewards": "batch", "off_policy_mask_threshold": 0.1},
        {"make": partial(tiny_model, "qwen3_moe"), "router_aux_loss_coef": 0.0},
        {"make": partial(tiny_model, "gemma3_text")},
        {"make": partial(tiny_model, "qwen3_5_text"), "has_lora": False},
    ],
)
def test_every_loss(job):
    ours = race("ue eu", **job)
    assert (ours.record.calls, ours.record.fallbacks) == (8, {})
    assert ours.tracked[1] <= most_tokens(4)


@SLOW
@pytest.mark.parametrize("options", [{}, {"merge_microbatches": False}])
def test_completions_that_are_used_again(options):
    job = {"num_iterations": 2, "max_steps": 4, "epsilon": 0.01}
    ours = race("ue eu", stack(**options), **job)
    assert ours.record.calls == 16
    assert ours.logs[1]["clip_ratio/region_mean"] > 0


@SLOW
def test_a_step_that_generates_twice():
    assert race("e u u e", steps_per_generation=1).record.calls == 8


@SLOW
def test_a_step_of_several_passes(monkeypatch):
    monkeypatch.setattr(PassLimits, "largest", lambda self: 96)
    ours = race("ueeu eeeu", per_device_train_batch_size=2, gradient_accumulation_steps=8)
    assert ours.record.calls == 20
    assert ours.tracked[1] <= most_tokens(4) + 16 + FILLER


@SLOW
def test_a_compiled_model():
    assert race("ue ee", torch_compile=True, torch_compile_backend="aot_eager").record.calls == 12


@SLOW
def test_under_an_activation_budget():
    config = stack(more={"long_context": {"activation_budget": "1MiB"}})
    assert race("ue eu", config).record.calls == 8


@pytest.mark.parametrize(
    "job", [{}, slow({"has_lora": False}), slow({"config": stack(False, merge_microbatches=False)})]
)
def test_a_step_with_nothing_to_learn_still_moves_adam(job):
    weights = []

    def keep(trainer):
        weights.append(dict(trainer.model.named_parameters()))

    adam = {"optim": "adamw_torch", "adam_epsilon": 1e-2, "weight_decay": 0.1, "max_grad_norm": 1.0}
    ours = race("uu ee", change=keep, learning_rate=0.01, lr_scheduler_type="linear", **adam | job)
    assert (ours.record.calls, ours.tracked[1], ours.logs[1]["grad_norm"]) == (8, FILLER, 0)
    assert_parity(*({key: each.detach() for key, each in run.items()} for run in weights))


@SLOW
@pytest.mark.parametrize(("groups", "skipped"), [("un nu", 8), ("us su", 2), ("um mu", 4), ("uu uu", 0)])
def test_rows_without_a_score_or_at_their_groups_mean(groups, skipped, monkeypatch):
    monkeypatch.setattr("trainboost_padding_free.merging.skipping._BACKWARD_COST", 100)
    assert race(groups).record.calls == skipped


@SLOW
def test_a_long_shared_prompt_is_not_computed_twice_for_little():
    def parts():
        from datasets import Dataset

        return {"train_dataset": Dataset.from_list([{"prompt": "So " * 20 + str(n)} for n in range(4)])}

    assert race("um um", parts=parts).record.calls == 0


@SLOW
def test_equal_rewards_that_round_to_an_advantage_are_learned_from(monkeypatch):
    value = next(each for each in (n / 10 for n in range(1, 10)) if torch.full([6], each).mean() != each)
    monkeypatch.setitem(GROUPS, "r", [value] * 6)
    ours = race("rr", num_generations=6, per_device_train_batch_size=6, per_device_eval_batch_size=6, max_steps=1)
    assert ours.record.calls == 0
    assert ours.logs[0]["grad_norm"] > 0


@SLOW
@pytest.mark.parametrize("options", [{}, {"merge_microbatches": False}])
def test_masked_completions(options):
    def end_some(trainer):
        trainer.eos_token_ids = [*range(0, trainer.model.config.vocab_size, 8)]

    assert 0 < race("uu uu", stack(**options), change=end_some, mask_truncated_completions=True).record.calls < 16
    ours = race("uu uu", stack(**options), mask_truncated_completions=True, generation_kwargs={"min_new_tokens": 6})
    assert ours.record.calls > 12


@SLOW
@pytest.mark.parametrize(
    "job",
    [{"beta": 0.1}, {"entropy_coef": 0.1}, {"make": partial(tiny_model, "qwen3_moe"), "router_aux_loss_coef": 0.1}],
    ids=["KL", "entropy", "router"],
)
def test_another_term_keeps_every_backward(job):
    ours = race("ue ee", **job)
    assert ours.record is None
    assert ours.logs[1]["grad_norm"] > 0


@SLOW
def test_a_hook_of_the_users_sees_every_row():
    ours = race("ue eu", change=lambda trainer: trainer.model.register_forward_hook(lambda *args: None))
    assert (ours.record.calls, *ours.record.fallbacks) == (0, "the model has a hook or forward of yours")


@SLOW
def test_a_subclass_may_keep_its_advantages_elsewhere(monkeypatch):
    class Own(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            batch["returns"] = batch.pop("advantages")
            return batch

        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs | {"advantages": inputs["returns"] + 1})

    monkeypatch.setattr(trl, "GRPOTrainer", Own)
    assert race("ue eu").record is None


@pytest.fixture
def unknown_term(monkeypatch):
    monkeypatch.setattr("trainboost_padding_free.merging.training.has_other_terms", lambda trainer: False)


@pytest.mark.parametrize(
    ("term", "options"),
    [({"entropy_coef": 0.1}, {}), slow({"beta": 0.1}, {}), slow({"beta": 0.1}, {"merge_microbatches": False})],
)
def test_a_term_that_wasnt_foreseen_is_not_lost(unknown_term, term, options):
    ours = race("ue eu", stack(**options), **term)
    assert (ours.record.calls, ours.record.rows) == (0, 16)
    assert [*ours.record.fallbacks] == ["the loss gave a gradient to a row whose advantage is zero"]


@SLOW
@pytest.mark.parametrize("fused", [False, True])
def test_weights_cast_for_skipped_rows_still_get_their_gradient(fused):
    AcceleratorState._reset_state(reset_partial_state=True)
    on, off = (train(stack(fused, skip_zero_advantage=each), "ue", bf16=True, max_steps=1) for each in (True, False))
    AcceleratorState._reset_state(reset_partial_state=True)
    assert on.record.calls == 4
    assert on.grads[0].keys() == off.grads[0].keys()
    assert max(relative_errors(on.grads[0], off.grads[0]).values()) < 0.05


@SLOW
def test_a_resume_draws_the_same_dropout_masks(tmp_path):
    job = {"parts": lambda: {"peft_config": lora_config(lora_dropout=0.3)}, "folder": tmp_path}
    whole = train(stack(), "ue eu", save_strategy="steps", save_steps=1, **job)
    resumed = train(stack(), "eu", resume=str(tmp_path / "checkpoint-1"), **job)
    assert resumed.record.calls == 4
    assert all(torch.equal(each, whole.grads[1][name]) for name, each in resumed.grads[0].items())


@SLOW
@pytest.mark.parametrize("sizes", [(4, 2), (8, 1)])
def test_a_run_that_began_without_skipping_resumes_without(tmp_path, sizes):
    job = {"per_device_train_batch_size": sizes[0], "gradient_accumulation_steps": sizes[1], "folder": tmp_path}
    job |= {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    train(None, "ue eu ue", **job)
    for step, groups in ((1, "eu ue"), (2, "ue")):  # the second checkpoint is the resumed run's
        record = train(stack(), groups, resume=str(tmp_path / f"checkpoint-{step}"), **job).record
        assert (record.calls, *record.fallbacks) == (0, "the run began without skipping, and a resume keeps to that")


def on_two_ranks(function):
    AcceleratorState._reset_state(reset_partial_state=True)
    return on_ranks(2, function)


@SLOW
@pytest.mark.parametrize("options", [{}, {"merge_microbatches": False}])
@pytest.mark.parametrize("section", [None, "ddp", "fsdp"])
def test_ranks_skip_different_rows(section, options):
    def run(config):
        groups = ["ee uu ue ee", "uu eu ee ee"][torch.distributed.get_rank()]
        return train(config, groups, max_steps=4)

    config = stack(more={"distributed": {section: {}}} if section else {}, **options)
    stock, ours = (on_two_ranks(partial(run, each)) for each in (None, config))
    assert_same(ours[0], stock[0])
    assert [each.record.calls for each in ours] == [20, 20]
    assert ours[1].tracked[2] == ours[1].tracked[3] == FILLER * (2 if options else 1)


@SLOW
def test_ranks_stop_at_a_term_that_wasnt_foreseen(unknown_term):
    def run():
        with pytest.raises(TrainboostError, match="skip_zero_advantage: false"):
            train(stack(), "ue", beta=0.1, max_steps=1)

    on_two_ranks(run)


@pytest.fixture
def grpo(command):
    Path("rewards.py").write_text(
        "def every_other_group(completions, **columns):\n"
        "    return [float(row % 2 and row // 4 % 2) for row in range(len(completions))]\n"
    )
    flags = "--num_generations 4 --per_device_train_batch_size 8 --max_completion_length 16 --max_steps 2"
    flags += " --reward_funcs rewards.py:every_other_group --logging_steps 1 --disable_tqdm true --eval_fraction 0"
    return lambda more="": command(f"grpo --model llama --data sums.jsonl --output run --use_peft {flags} {more}")


@SLOW
def test_the_command_shows_the_share(grpo):
    printed = grpo()
    assert printed.count("skipped 0.500") == 2
    assert "8 of 16 rows (50%)" in printed
    with Path("run/steps.csv").open() as file:
        assert [float(row["skipped_backward"]) for row in csv.DictReader(file)] == [0.5, 0.5]
    assert "needed no backward" in Path("run/report.html").read_text()


@SLOW
def test_a_streamed_model_learns_the_same(grpo):
    more = {"layer_streaming": {"memory_budget": "2GiB", "resident_layers": 0}}

    def run(skips):
        Path("stack.yaml").write_text(yaml.safe_dump(stack(more=more, skip_zero_advantage=skips)))
        flags = "--optim sgd --learning_rate 0.1 --lora_dropout 0 --dtype float32 --bf16 false --allocator system"
        assert ("8 of 16 rows" in grpo(f"--accel stack.yaml --overwrite {flags}")) == skips
        return {name: each.clone() for name, each in load_file("run/adapter_model.safetensors").items() if "_B" in name}

    assert_parity(run(True), run(False))
