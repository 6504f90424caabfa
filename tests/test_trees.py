"""Deep chains of nested prefixes, as the branches of a conversation make, on the default plugins."""

import random
from contextlib import nullcontext
from itertools import accumulate

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from trl import SFTConfig, SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trainboost import AccelerationFramework
from trainboost_devtools.tensor_memory import MemoryTracker, activation_peak
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.testing.interpreter import interpreted
from trainboost_kit.testing.models import HYBRIDS, VOCAB, lora_config, tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import assert_parity, load_with, train_for_updates, two_steps
from trainboost_padding_free.layout import arrange, share_prefixes
from trainboost_padding_free.ops.attention import attend
from trainboost_padding_free.ops.reference import per_document
from trainboost_padding_free.settings import Settings
from trainboost_streaming.ops.tensor import StreamedTensor
from trainboost_streaming.patches.budget import Budget

KERNELS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}, "moe": {"megablocks": {}}}
OTHERS = [family for family in HYBRIDS if family != "qwen3_5_text"]


def slow(*values):
    return [pytest.param(each, marks=pytest.mark.slow) for each in values]


def conversation(turns, seed=0):
    """A row for each turn. Later rows have a shorter form of its answer."""
    draw, context, branches = random.Random(seed), [], []
    for _ in range(turns):
        question, reasoning, answer = (draw.choices(range(4, VOCAB), k=draw.randint(5, 9)) for _ in range(3))
        context, served = context + question, [2, *reasoning, *answer]
        branches.append({"input_ids": context + served, "labels": [-100] * len(context) + served})
        context += [3, *answer]
    return branches


def distinct(branches):
    return len({each for row in branches for each in accumulate(row["input_ids"], lambda path, id_: hash((path, id_)))})


def make_trainer(model, conversations, plugins=None, adapter=None, packed=False, **arguments):
    framework = plugins and AccelerationFramework({"plugins": {"training": plugins}})
    model = model if isinstance(model, torch.nn.Module) else load_with(model, framework)
    args = SFTConfig("unused", **two_steps(per_device_train_batch_size=1, max_length=None, **arguments))
    torch.manual_seed(0)
    if framework:
        model, (adapter,) = framework.augmentation(model, args, modifiable_args=(adapter,))
    collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=packed)
    trainer = SFTTrainer(
        model,
        args,
        data_collator=lambda rows: collate([each for row in rows for each in conversations[row["input_ids"][0]]]),
        train_dataset=Dataset.from_dict({"input_ids": [[at, at] for at in range(len(conversations))]}),
        processing_class=tiny_tokenizer(),
        peft_config=adapter,
    )
    if framework:
        framework.prepare(trainer)
        trainer.records = lambda: {name: each for p in framework.report().values() for name, each in p.patches.items()}
    return trainer


def step_of(trainer):
    batch = trainer.data_collator([{"input_ids": [0]}])
    trainer.current_gradient_accumulation_steps = 1
    return lambda: trainer.training_step(trainer.model, dict(batch))


def adapter_for(family, **options):
    targets = r".*\.(q_proj|o_proj|in_proj.*)" if family != "llama" else "all-linear"
    return lora_config(target_modules=targets, **options)


@pytest.mark.slow_where(packed=True)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text", *slow("llama", "gemma3_text", "qwen3_moe", *OTHERS)])
def test_updates_equal_stocks_on_the_expanded_rows(family, packed):
    data = [conversation(turns, turns) for turns in (7, 2, 1, 4)]
    stock = make_trainer(tiny_model(family), data)
    ours = make_trainer(tiny_model(family), data, KERNELS, packed=packed)
    assert_parity(train_for_updates(ours), train_for_updates(stock))
    for own, expected in zip(ours.state.log_history[:2], stock.state.log_history, strict=False):
        for name in {"loss", "aux_loss", "entropy", "mean_token_accuracy"} & expected.keys():
            assert own[name] == pytest.approx(expected[name], rel=1e-4)
    assert ours.records()["shared_prefixes"].calls >= 2


class Rows(MemoryTracker):
    """The most rows that any tensor of activations has had. Indices and scores are narrower."""

    most = 0

    def _run(self, func, args, kwargs):
        result = super()._run(func, args, kwargs)
        if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] in self.widths:
            self.most = max(self.most, result.shape[:-1].numel())
        return result


@pytest.mark.parametrize("family", ["gpt_oss", *slow("llama", "qwen3_5_text", "lfm2")])
def test_under_dropout_no_activation_has_more_rows_than_distinct_tokens(family):
    branches, model = conversation(16), tiny_model(family)
    step = step_of(make_trainer(model, [branches], KERNELS, adapter_for(family, lora_dropout=0.05)))
    step()
    with Rows() as rows:
        rows.widths = model.config.hidden_size, VOCAB
        step()
    copies = getattr(model.config, "num_experts_per_tok", 1)
    assert distinct(branches) - len(branches) <= rows.most <= copies * distinct(branches)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_memory_is_linear_in_distinct_tokens(backend, monkeypatch):
    monkeypatch.setattr("trainboost_padding_free.ops.blockwise.SCORE_BYTES", 1 << 16)
    monkeypatch.setattr("trainboost_padding_free.spans.most_copied_keys", lambda tokens: 4 * tokens)

    def bytes_per_token(turns):
        model = tiny_model(hidden_size=192, max_position_embeddings=4096)
        trainer = make_trainer(model, [conversation(turns)], KERNELS, lora_config())
        return activation_peak(model, step_of(trainer)) / distinct(conversation(turns))

    with use_backend(backend):
        assert bytes_per_token(60) < 1.1 * bytes_per_token(15)


@pytest.mark.parametrize("settings", [Settings(0.3), Settings(0.3, window=20, sinks=torch.randn(4))])
@pytest.mark.parametrize("name", ["reference", *slow("triton")])
def test_attention_in_groups_of_documents(name, settings, monkeypatch):
    monkeypatch.setattr("trainboost_padding_free.spans.most_copied_keys", lambda tokens: 100)
    rows = [torch.tensor(each["input_ids"]) for each in conversation(6)]
    ids, positions = torch.cat(rows), torch.cat([torch.arange(len(each)) for each in rows])
    documents = [each.numpy() for each in torch.arange(len(ids)).split([*map(len, rows)])]
    shared = share_prefixes(documents, positions.numpy(), ids.numpy())
    spans = arrange(*shared, (1, len(ids)), ids.device, None, {}).spans
    inputs = [torch.randn(spans.queries, heads, 16, requires_grad=True) for heads in (4, 2, 2)]
    expected, grad = per_document(*inputs, spans, settings), torch.randn_like(inputs[0])
    with use_backend(name), interpreted() if name == "triton" else nullcontext():
        ours = attend(*(each.transpose(0, 1)[None] for each in inputs), spans, settings, name)[0]
        torch.testing.assert_close(*((each, *torch.autograd.grad(each, inputs, grad)) for each in (ours, expected)))
    assert len(spans.groups) > 2
    assert [each.name for each in spans.ran.values()] == [name]


class StreamedTracker(MemoryTracker):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return NotImplemented if StreamedTensor in types else super().__torch_dispatch__(func, types, args, kwargs)


@pytest.mark.slow_where(packed=True)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", ["llama", *slow("gpt_oss", "qwen3_5_text")])
def test_a_memory_budget_counts_distinct_tokens_and_holds(family, packed, tmp_path, monkeypatch):
    planned, plan = [], Budget.plan
    monkeypatch.setattr(Budget, "plan", lambda self, size, text: (planned.append(size), plan(self, size, text)))
    monkeypatch.setattr("trainboost_streaming.patches.budget.return_freed_memory", lambda size: None)
    tiny_model(family).save_pretrained(tmp_path)
    data, plugins = [conversation(20)], KERNELS | {"layer_streaming": {}}
    options = {"max_steps": 1, "gradient_accumulation_steps": 1}
    ours = make_trainer(tmp_path, data, plugins, adapter_for(family), packed, **options)
    stock = make_trainer(tmp_path, data, None, adapter_for(family), **options)
    assert_parity(train_for_updates(ours), train_for_updates(stock))
    with StreamedTracker() as tracker:
        step_of(ours)()
    tree, ids = max(planned), torch.randint(2, VOCAB, (1, distinct(data[0])))
    ours.training_step(ours.model, {"input_ids": ids, "labels": ids, "attention_mask": ids > 0})
    assert tracker.peak_bytes <= tree < 2 * planned[-1]  # that of a plain row


@pytest.mark.slow
@pytest.mark.parametrize("share", [2.0, 0.8, 0.5])
def test_an_activation_budget_counts_distinct_tokens_and_holds(share):
    def trainer_for(plugins):
        model = tiny_model(num_hidden_layers=4, intermediate_size=200)
        return make_trainer(get_peft_model(model, lora_config()), [conversation(30)], plugins, max_steps=1)

    free = trainer_for(KERNELS)
    budget = int(share * activation_peak(free.model, step_of(free)))
    held = trainer_for(KERNELS | {"long_context": {"activation_budget": f"{budget}B"}})
    assert activation_peak(held.model, step_of(held)) <= budget
    assert ("recomputation" in held.records()) == (share < 1)
    assert_parity(*({n: p.grad for n, p in each.model.named_parameters() if p.requires_grad} for each in (held, free)))


def test_trees_are_merged_by_their_distinct_tokens(monkeypatch):
    data = [conversation(8, seed) for seed in range(2)]
    cap = sum(map(distinct, data))
    assert cap < sum(len(each["input_ids"]) for each in data[0])
    monkeypatch.setattr("trainboost_kit.models.pass_size.PassLimits.largest", lambda self: cap)
    trainer = make_trainer(tiny_model(), data, KERNELS, lora_config(lora_dropout=0.05), max_steps=1)
    trainer.train()
    assert [trainer.records()[name].calls for name in ("merging", "shared_prefixes")] == [1, 1]
