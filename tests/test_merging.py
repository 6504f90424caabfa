"""A step's microbatches run together, and nothing that the trainer or the user sees differs from stock."""

import copy
import multiprocessing
import pickle
import sys
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path
from random import Random
from unittest import mock
from unittest.mock import ANY

import numpy as np
import psutil
import pytest
import torch
from accelerate.state import AcceleratorState
from peft import AdaLoraConfig, PromptTuningConfig, get_peft_model
from transformers import Trainer, TrainerCallback, TrainingArguments

from trainboost import AccelerationFramework, boost
from trainboost_devtools.methods import METHODS, assert_same_logs, method_trainer, tiny_classifier
from trainboost_devtools.ranks import on_ranks
from trainboost_kit.compat.torch import CALL_OVERRIDE
from trainboost_kit.models.pass_size import PassLimits
from trainboost_kit.testing.models import lora_config, padded_batch, random_examples, tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import assert_parity, train_for_updates, two_steps
from trainboost_padding_free.merging.calls import Interceptor
from trainboost_padding_free.merging.cap import PassCap
from trainboost_padding_free.merging.passes import cut

STACK = Path(__file__).parents[1] / "configs/default.yaml"
ALONE = {"plugins": {"training": {"attention": {"padding_free": {}}}}}
UNSKIPPED = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {"skip_zero_advantage": False}}}
ONE_CALL_A_PASS = {"plugins": {"training": UNSKIPPED}}
SMALL = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "per_device_eval_batch_size": 1}
OUT_OF_MEMORY = "a merged pass ran out of memory, so its step ran again in smaller ones"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []

    def note(self, name, args, state, control, **kwargs):
        self.seen.append((name, state.global_step, state.epoch, state.num_input_tokens_seen))

    def on_substep_end(self, *args, **kwargs):
        self.note("substep", *args)

    def on_step_end(self, *args, **kwargs):
        self.note("step", *args)

    def on_prediction_step(self, *args, eval_dataloader, **kwargs):
        self.note(type(eval_dataloader), *args)


def plain(folder, model=tiny_model, rows=None, collator=padded_batch, kind=Trainer, parts=None, **arguments):
    rows = rows or random_examples(prefix=9)
    counting = {"include_num_input_tokens_seen": "non_padding", "remove_unused_columns": False}
    args = TrainingArguments(folder, **two_steps(**SMALL | counting | arguments))
    return kind(model(), args, collator, rows, rows[:5], **parts or {})


def sft(folder, model=tiny_model, rows=None, **arguments):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    data, args = (
        Dataset.from_list(rows or random_examples(prefix=9)),
        SFTConfig(folder, **two_steps(**SMALL | arguments)),
    )
    return SFTTrainer(model(), args, None, data, data.take(5), tiny_tokenizer(), peft_config=lora_config())


def classes(rows):
    batch = padded_batch(rows)
    ids = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, tiny_tokenizer().pad_token_id)
    return batch | {"input_ids": ids, "labels": batch["attention_mask"].sum(1) % 3}


def classifier(folder, **arguments):
    model = partial(tiny_classifier, labels=3, pad_token_id=tiny_tokenizer().pad_token_id)
    return plain(folder, model, collator=classes, per_device_train_batch_size=2, **arguments)


def method(name, folder, **arguments):
    sizes = {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 2}
    sizes |= {} if name in ("grpo", "rloo") else {"per_device_eval_batch_size": 2}
    return method_trainer(name, str(folder), **sizes | arguments)


@pytest.fixture
def race(tmp_path):
    """Trains and evaluates stock and ours, asserts that they agree, and gives our records."""

    def run(make, config=STACK, change=lambda trainer: None, evaluates=False):
        found = []
        for each in (None, config):
            torch.manual_seed(0)
            trainer, events = make(tmp_path), Events()
            framework = each and boost(trainer, each)
            trainer.add_callback(events)
            change(trainer)
            updates = train_for_updates(trainer)
            if evaluates:
                trainer.evaluate()
            found.append((updates, trainer.state.log_history, events.seen, trainer.state.total_flos))
        stock, ours = found
        assert any(each.any() for each in stock[0].values())
        assert_parity(ours[0], stock[0])
        assert_same_logs(ours[1], stock[1])
        assert ours[2:] == stock[2:]
        return {name: record for plugin in framework.report().values() for name, record in plugin.patches.items()}

    return run


@pytest.fixture
def cap(monkeypatch):
    return lambda tokens: monkeypatch.setattr(PassLimits, "largest", lambda self: tokens)


def between_microbatches(action):
    """A change for `race`: a callback that runs `action(model)`."""

    class Acts(TrainerCallback):
        def on_substep_end(self, args, state, control, model, **kwargs):
            action(model)

    return lambda trainer: trainer.add_callback(Acts())


@pytest.fixture
def merged_lengths(monkeypatch):
    stock, lengths = Interceptor.run, []

    def run(self, row, kwargs):
        lengths.append(row.inputs["input_ids"].shape[1])
        return stock(self, row, kwargs)

    monkeypatch.setattr(Interceptor, "run", run)
    return lengths


def assert_merged(records, calls, others=0):
    """`others` are the calls of the backbone that were not merged ones."""
    assert not records["merging"].fallbacks
    assert (records["merging"].calls, records["unpadding"].calls) == (calls, calls + others)


def assert_alone(records, reason):
    assert not records["merging"].calls
    assert [each for each in records["merging"].fallbacks if reason in each]


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (sft, {}),
        (sft, {"padding_free": True, "max_length": None, "per_device_train_batch_size": 2, "max_steps": -1}),
        (sft, {"model": partial(tiny_model, "mixtral"), "per_device_train_batch_size": 2, "max_steps": -1}),
        (plain, {"collator": partial(padded_batch, side="left"), "per_device_train_batch_size": 2, "max_steps": -1}),
        (classifier, {}),
        slow(plain, {}),
        slow(plain, {"model": partial(tiny_model, "mixtral", output_router_logits=True)}),
        slow(plain, {"label_smoothing_factor": 0.1}),
        slow(plain, {"model": partial(tiny_model, "gpt2")}),
        slow(sft, {"model": partial(tiny_model, "gemma2")}),
        slow(sft, {"loss_type": "dft"}),
        slow(sft, {"activation_checkpointing": True}),
        slow(sft, {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}),
    ],
)
def test_a_step_and_an_evaluation_are_one_call_each(race, make, arguments):
    """With 2 rows in a microbatch, the epoch's second step is a short one."""
    assert_merged(race(partial(make, num_train_epochs=1, **arguments), evaluates=True), 3)


@pytest.mark.slow
@pytest.mark.parametrize("make", [plain, sft, classifier])
def test_without_other_plugins(race, make):
    assert_merged(race(make, ALONE, evaluates=True), 3)


@pytest.mark.slow
def test_packed_rows(race):
    make = partial(sft, rows=random_examples(30, prefix=9), packing=True, eval_packing=False, max_length=64)
    assert_merged(race(make), 2)


@pytest.mark.slow
def test_label_smoothing_merges_both_calls_of_sft(race):
    assert_merged(race(partial(sft, label_smoothing_factor=0.1)), 4)


@pytest.mark.parametrize("has_lora", [True, slow(False)])
@pytest.mark.parametrize("name", [each if each in ("dpo", "grpo") else slow(each) for each in METHODS])
def test_every_method_merges_each_of_its_calls(race, name, has_lora):
    records = race(partial(method, name, has_lora=has_lora, max_steps=1), ONE_CALL_A_PASS)
    assert_merged(records, {"dpo": 2, "kto": 4, "reward": 1, "grpo": 2, "rloo": 3, "distillation": 2}[name])


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [{"steps_per_generation": 2}, {"steps_per_generation": 2, "num_iterations": 2}])
def test_a_pass_ends_where_the_trainer_generates_again(race, arguments):
    records = race(partial(method, "grpo", beta=0.0, max_steps=1, **arguments))
    assert records["merging"].calls == 2 // arguments.get("num_iterations", 1)
    assert not records["merging"].fallbacks


@pytest.mark.parametrize(("name", "calls"), [("grpo", 1), slow("rloo", 1), slow("distillation", 2)])
def test_an_evaluation_generates_ahead_to_merge(race, name, calls):
    make = partial(method, name, max_steps=1, gradient_accumulation_steps=1, per_device_train_batch_size=4)
    record = race(make, evaluates=True)["merging"]
    assert (record.calls, record.fallbacks) == (calls, {})


@pytest.mark.slow
@pytest.mark.parametrize("is_hooked", [False, True])
def test_ranks_generate_ahead_together_or_not_at_all(tmp_path, is_hooked):
    def evaluate(config):
        trainer = method("grpo", tmp_path)
        framework = config and boost(trainer, config)
        if is_hooked and trainer.args.process_index == 1:
            trainer.model.register_forward_hook(lambda *args: None)
        logs = [trainer.evaluate(trainer.train_dataset)]
        return logs, framework and framework.report()["PaddingFreePlugin"].patches["merging"].calls

    AcceleratorState._reset_state(reset_partial_state=True)
    (stock, _), (ours, calls) = (on_ranks(2, partial(evaluate, each))[0] for each in (None, STACK))
    assert_same_logs(ours, stock)
    assert calls == (0 if is_hooked else 1)


@pytest.mark.parametrize("make", [plain, sft])
def test_the_head_is_merged_too(race, make):
    assert race(partial(make, max_steps=1), evaluates=True)["lm_head"].calls == 2


@pytest.mark.slow
def test_completions_of_one_row_share_their_prompt_in_every_pass(race, cap, merged_lengths):
    cap(96)
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "beta": 0.0, "max_steps": 1}
    records = race(partial(method, "grpo", **sizes), ONE_CALL_A_PASS)
    assert records["grouping"].calls == 1
    assert records["shared_prefixes"].calls == len(merged_lengths) == 2


@pytest.mark.slow
@pytest.mark.parametrize("make", [sft, plain, classifier])
def test_a_compiled_model(race, make):
    torch.compiler.reset()
    records = race(partial(make, torch_compile=True, torch_compile_backend="eager"))
    if make is classifier:
        assert_alone(records, "compiled as a whole")
    else:
        assert_merged(records, 2)


@pytest.mark.slow
def test_microbatches_share_a_prefix_under_dropout(tmp_path):
    trainer = plain(tmp_path, partial(tiny_model, attention_dropout=0.1), max_steps=1)
    framework = boost(trainer, STACK)
    trainer.train()
    assert framework.report()["PaddingFreePlugin"].patches["shared_prefixes"].calls == 1


def test_the_trainer_walks_the_modules_once_a_pass(tmp_path):
    trainer = plain(tmp_path, max_steps=1)
    boost(trainer, STACK)
    kind, calls = type(trainer.model), []
    with (
        mock.patch.object(kind, "train", autospec=True, side_effect=kind.train) as train,
        mock.patch.object(kind, "num_parameters", autospec=True, side_effect=kind.num_parameters) as count,
    ):
        trainer.callback_handler.on_step_begin = lambda *args: calls.append(train.call_count) or args[-1]
        trainer.train()
    assert (train.call_count - calls[0], count.call_args_list.count(mock.call(ANY, exclude_embeddings=True))) == (1, 1)


def test_a_step_over_the_cap_takes_several_passes(race, cap, merged_lengths):
    rows = [{"input_ids": list(range(5, 5 + n)), "labels": list(range(5, 5 + n))} for n in (30, 31, 70, 20, 21, 22)]
    cap(64)
    arguments = {"gradient_accumulation_steps": 6, "train_sampling_strategy": "sequential", "max_steps": 1}
    assert not race(partial(plain, rows=rows, **arguments))["merging"].fallbacks
    assert merged_lengths == [61, 63]


def test_the_cut_has_the_fewest_and_most_even_passes():
    random = Random(0)
    for _ in range(200):
        sizes, limit = [random.randint(1, 12) for _ in range(random.randint(1, 7))], 12
        starts = (c for count in range(len(sizes)) for c in combinations(range(1, len(sizes)), count))
        totals = [[sum(sizes[a:b]) for a, b in pairwise((0, *each, len(sizes)))] for each in starts]
        found = cut(sizes, limit)
        assert [at for each in found for at in each] == list(range(len(sizes)))
        best = min((len(each), max(each)) for each in totals if max(each) <= limit)
        assert (len(found), max(sum(sizes[at] for at in each) for each in found)) == best
    assert cut([1, 1, 99, 1], 12) == [range(2), range(2, 3), range(3, 4)]


@pytest.mark.parametrize("make", [sft, slow(plain)])
def test_microbatches_without_labels(race, make):
    rows = random_examples(8, prefix=9)
    for row in rows[0], rows[3], rows[6]:
        row["labels"] = [-100] * len(row["input_ids"])
    arguments = {"dataset_kwargs": {"skip_prepare_dataset": True}} if make is sft else {}
    assert_merged(race(partial(make, rows=rows, train_sampling_strategy="sequential", **arguments)), 2)


def test_a_callback_that_reads_gradients_sees_stocks(race):
    norms = []

    def read(model):
        norms.append(model.model.layers[0].mlp.up_proj.weight.grad.norm().item())

    records = race(plain, change=between_microbatches(read))
    assert norms[6:] == pytest.approx(norms[:6], rel=1e-4)
    assert list(records["merging"].fallbacks) == [
        "a callback of yours uses the model or its gradients between microbatches"
    ]


def infer(model):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        model(**padded_batch(random_examples(2)))


def strengthen_adapters(model):
    for each in model.modules():
        if hasattr(each, "scale_layer"):
            each.scale_layer(1.5)


@pytest.mark.parametrize("action", [infer, strengthen_adapters])
def test_a_callback_that_runs_or_changes_the_model_ends_the_pass(race, action):
    records = race(partial(sft, max_steps=1), change=between_microbatches(action))
    assert records["unpadding"].calls >= 4


def test_a_callback_in_eval_mode_leaves_checkpoints_their_dropout(tmp_path):
    def train(action):
        torch.manual_seed(0)
        model = partial(tiny_model, attention_dropout=0.3)
        trainer = plain(tmp_path, model, max_steps=1, activation_checkpointing=True)
        boost(trainer, STACK)
        between_microbatches(action)(trainer)
        return train_for_updates(trainer)

    assert_parity(train(lambda model: model.eval().device), train(lambda model: model.device))


def test_a_step_that_loses_a_microbatch_keeps_the_others_gradients(race):
    def change(trainer):
        stock = trainer.get_batch_samples
        trainer.get_batch_samples = lambda *args: (stock(*args)[0][:-1], None)

    assert_merged(race(plain, change=change), 2)


def test_an_epoch_that_stops_between_microbatches_keeps_their_gradients(race):
    class Stops(TrainerCallback):
        calls = 0

        def on_substep_end(self, args, state, control, **kwargs):
            self.calls += 1
            control.should_epoch_stop = self.calls == 2

    make = partial(plain, max_steps=-1, num_train_epochs=2, rows=random_examples(4))
    assert_merged(race(make, change=lambda trainer: trainer.add_callback(Stops())), 2)


@pytest.mark.parametrize("at", [slow(0), 2, slow(3)])
def test_a_call_that_was_not_expected_runs_alone(race, at):
    def change(trainer):
        stock = trainer.get_batch_samples

        def get_batch_samples(*args):
            batches, count = stock(*args)
            return [
                *batches[:at],
                batches[at] | {"input_ids": batches[at]["input_ids"] // 2},
                *batches[at + 1 :],
            ], count

        trainer.get_batch_samples = get_batch_samples

    assert race(plain, change=change)["merging"].fallbacks == {
        "the trainer made a call that wasn't expected": 8 - 2 * at
    }


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).logits.square().mean()


class OwnStep(Trainer):
    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        model.model.norm.weight.grad.mul_(0.5)
        return loss


def clamp_gradient(trainer):
    trainer.model.model.norm.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))


def scale_by_length(trainer):
    trainer.model.model.norm.register_forward_hook(lambda module, args, output: output / output.shape[1])


def prompt_tuned():
    return get_peft_model(tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def replace_loss(trainer):
    trainer.compute_loss = partial(OwnLoss.compute_loss, trainer)


def with_names(rows):
    return padded_batch(rows) | {"names": np.array([str(each) for each in rows] * 2)}


def with_batch_norm():
    model, nn = tiny_model(), torch.nn
    width = model.config.hidden_size
    norm = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(width), nn.Unflatten(0, (1, -1)))
    model.model.layers[0].post_attention_layernorm = norm
    return model


def long_rope():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    return tiny_model(max_position_embeddings=10, rope_parameters=rope)


@pytest.mark.filterwarnings("ignore:trainboost skips less work")
@pytest.mark.parametrize(
    ("reason", "arguments", "change"),
    [
        ("training_step of your own", {"kind": OwnStep}, None),
        ("a parameter has a hook", {}, clamp_gradient),
        ("model.norm has a hook", {}, scale_by_length),
        ("compute_loss of your own", {"kind": OwnLoss}, None),
        ("compute_loss of your own", {}, replace_loss),
        ("the batch has names", {"collator": with_names}, None),
        ("statistics over its batch", {"model": with_batch_norm}, None),
        ("NEFTune", {"neftune_noise_alpha": 5.0}, None),
        ("a prompt before each row", {"model": prompt_tuned}, None),
        ("rotary frequencies", {"model": long_rope}, None),
    ],
)
def test_what_merging_would_change_runs_alone(race, reason, arguments, change):
    assert_alone(race(partial(plain, max_steps=1, **arguments), change=change or (lambda trainer: None)), reason)


def test_an_adapter_that_adds_to_the_loss_runs_alone(race, monkeypatch):
    monkeypatch.setattr(PassCap, "_choose", lambda *args, **kwargs: (1024, ""))
    config = partial(AdaLoraConfig, task_type="CAUSAL_LM", total_step=9, target_modules=["q_proj"])
    make = partial(plain, model=lambda: get_peft_model(tiny_model(), config()), max_steps=1)
    assert_alone(race(make), "may add to the loss")


def test_an_evaluation_loop_of_the_users_is_reported(race):
    class OwnLoop(Trainer):
        def evaluation_loop(self, dataloader, *args, **kwargs):
            assert isinstance(dataloader, torch.utils.data.DataLoader)
            return super().evaluation_loop(dataloader, *args, **kwargs)

    make = partial(plain, kind=OwnLoop, max_steps=1, gradient_accumulation_steps=1)
    assert_alone(race(make, evaluates=True), "evaluation_loop of your own")


@pytest.mark.slow
def test_a_model_that_fails_its_first_check_runs_as_stock(race, monkeypatch):
    from trainboost_kit.patching.patches import LeaveStock
    from trainboost_padding_free.patches import checks

    def differs(*args):
        raise LeaveStock("it differs")

    monkeypatch.setattr(checks, "compare_with_stock", differs)
    assert_alone(race(plain), "it differs")


def test_a_model_that_mixes_packed_documents_still_trains_on_padded_ones(race):
    def mixing():
        model = tiny_model()
        mlp = model.model.layers[0].mlp
        mlp.act_fn = torch.nn.Softmax(dim=1)  # over the positions
        mlp.down_proj.weight.data *= 100
        return model

    assert_alone(race(partial(plain, model=mixing, max_steps=1), ALONE), "a flat batch changes its outputs")


def fail_merged(monkeypatch, phase, error, after=0):
    """Merged calls fail, but for the first few, in their forward or in the middle of their backward."""
    stock, calls = Interceptor.run, []

    def fail(*unused):
        raise error

    def after_layer(layer, args, output):
        if torch.is_grad_enabled():
            fail() if phase == "forward" else output.register_hook(fail)

    def run(self, row, kwargs):
        calls.append(row)
        if len(calls) <= after:
            return stock(self, row, kwargs)
        first = self.patch.module.layers[0]
        with first.register_forward_hook(after_layer), monkeypatch.context() as local:
            local.setattr(self.patch, "always_unpad", True)
            return stock(self, row, kwargs)

    monkeypatch.setattr(Interceptor, "run", run)


NO_MEMORY = RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1099511627776 bytes.")


@pytest.mark.parametrize(
    ("make", "phase"),
    [
        (sft, "backward"),
        (partial(method, "grpo", beta=0.0), "backward"),
        slow(sft, "forward"),
        slow(plain, "backward"),
        slow(partial(method, "dpo", max_steps=1), "backward"),
        slow(partial(method, "grpo", beta=0.0), "forward"),
        slow(partial(method, "distillation"), "backward"),
    ],
)
def test_a_step_that_runs_out_of_memory_runs_again(race, monkeypatch, make, phase):
    fail_merged(monkeypatch, phase, NO_MEMORY)
    assert race(make)["merging"].fallbacks[OUT_OF_MEMORY]


def test_an_evaluation_that_runs_out_of_memory_goes_on_unmerged(race, monkeypatch):
    def fail(*args):
        raise NO_MEMORY

    monkeypatch.setattr(Interceptor, "run", fail)
    records = race(partial(sft, max_steps=1, gradient_accumulation_steps=1), evaluates=True)
    assert_alone(records, "ran out of memory")


@pytest.mark.slow
def test_a_later_pass_that_fails_counts_nothing_twice(race, monkeypatch, cap):
    cap(96)
    fail_merged(monkeypatch, "backward", NO_MEMORY, after=1)
    assert race(partial(sft, gradient_accumulation_steps=8, max_steps=1))["merging"].fallbacks[OUT_OF_MEMORY]


@pytest.mark.slow
def test_a_second_try_across_two_generations_leaves_the_next_its_own_random_numbers(race, monkeypatch):
    fail_merged(monkeypatch, "backward", NO_MEMORY, after=1)
    assert race(partial(method, "grpo", beta=0.0, steps_per_generation=2))["merging"].fallbacks[OUT_OF_MEMORY]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems don't enforce the limit")
def test_a_real_shortage_keeps_the_gradients_that_the_step_began_with(race, cap):
    class Squeezes(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            for each in model.parameters():
                each.grad = torch.full_like(each, 0.01)
            process = psutil.Process()
            process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (300 << 20), psutil.RLIM_INFINITY))

        def on_step_end(self, *args, **kwargs):
            psutil.Process().rlimit(psutil.RLIMIT_AS, (psutil.RLIM_INFINITY,) * 2)

    def in_a_fork():
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(5, 99, (16, 128)).tolist()]
        model = partial(tiny_model, intermediate_size=1 << 14, hidden_size=32)
        make = partial(plain, model=model, rows=rows, gradient_accumulation_steps=16, max_steps=1)
        record = race(make, change=lambda trainer: trainer.add_callback(Squeezes()))["merging"]
        assert record.fallbacks[OUT_OF_MEMORY]

    cap(2048)
    child = multiprocessing.get_context("fork").Process(target=in_a_fork)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.slow
def test_the_second_try_draws_the_dropout_of_a_run_that_never_failed(tmp_path, monkeypatch, cap):
    def train():
        trainer = plain(tmp_path, partial(tiny_model, attention_dropout=0.3))
        boost(trainer, STACK)
        return train_for_updates(trainer)

    fail_merged(monkeypatch, "backward", NO_MEMORY)
    failed = train()
    cap(0)
    assert_parity(failed, train())


@pytest.mark.parametrize("error", [KeyboardInterrupt(), slow(RuntimeError("no shortage"))], ids=type)
def test_an_interrupted_pass_leaves_nothing_behind(race, monkeypatch, error):
    def interrupt(trainer):
        if "training_step" in vars(trainer):
            start = copy.deepcopy(trainer.model.state_dict())
            with monkeypatch.context() as local:
                fail_merged(local, "forward", error)
                with pytest.raises(type(error)):
                    trainer.train()
            assert not [each for each in trainer.model.modules() if CALL_OVERRIDE in vars(each)]
            assert all(map(torch.equal, start.values(), trainer.model.state_dict().values()))

    assert_merged(race(plain, change=interrupt), 2, others=1)


@pytest.mark.parametrize(("make", "size", "calls"), [(classifier, 2, 1), (plain, 1, 1), slow(plain, 2, 0)])
def test_predictions_equal_stocks(tmp_path, make, size, calls):
    """A language model's have every padded position, so they merge only where there is none."""
    found = []
    for config in (None, STACK):
        torch.manual_seed(0)
        trainer = make(tmp_path, per_device_eval_batch_size=size)
        framework = config and boost(trainer, config)
        found.append(trainer.predict(trainer.eval_dataset))
    stock, ours = found
    np.testing.assert_allclose(ours.predictions, stock.predictions, rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(ours.label_ids, stock.label_ids)
    assert ours.metrics["test_loss"] == pytest.approx(stock.metrics["test_loss"], rel=1e-5)
    assert framework.report()["PaddingFreePlugin"].patches["merging"].calls == calls


def test_reading_ahead_does_not_end_the_evaluation_early(tmp_path, cap):
    cap(96)
    ends = []
    parts = {"compute_metrics": lambda found, compute_result: ends.append(compute_result) or {}}
    trainer = plain(tmp_path, parts=parts, batch_eval_metrics=True)
    framework = boost(trainer, STACK)
    trainer.evaluate(trainer.train_dataset)
    assert ends == [False] * 11 + [True]
    assert 1 < framework.report()["PaddingFreePlugin"].patches["merging"].calls < 7


@pytest.mark.slow
def test_a_gradient_scaler(race):
    def scale(trainer):
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        trainer.accelerator.native_amp = False

    assert_merged(race(sft, change=scale), 2)


def test_preparing_twice_and_copying_the_model(tmp_path):
    trainer = plain(tmp_path, max_steps=1)
    boost(trainer, STACK)
    framework = AccelerationFramework(STACK)
    framework.augmentation(trainer.model, trainer.args)
    framework.prepare(trainer)
    trainer.train()
    assert framework.report()["PaddingFreePlugin"].patches["merging"].calls == 1
    batch = padded_batch(random_examples(2))
    for twin in copy.deepcopy(trainer.model), pickle.loads(pickle.dumps(trainer.model)):
        assert twin(**batch).loss == trainer.model(**batch).loss


def test_it_can_be_switched_off(race):
    config = {"plugins": {"training": {"attention": {"padding_free": {"merge_microbatches": False}}}}}
    records = race(partial(plain, per_device_train_batch_size=2, max_steps=1), config)
    assert "merging" not in records
    assert records["unpadding"].calls == 4
