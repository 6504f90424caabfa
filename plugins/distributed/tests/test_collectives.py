"""What really travels between ranks, seen at the dispatcher, and what each rank holds."""

import json
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from trainboost import AccelerationFramework
from trainboost_devtools.jobs import assert_like_one_process
from trainboost_devtools.ranks import on_ranks
from trainboost_distributed import whole_parameters
from trainboost_distributed.shard_specs import local
from trainboost_kit.testing.models import VOCAB, padded_batch, random_examples

WIDTH, LAYERS = 40, 2


class Collective(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if op.namespace == "c10d" and tensors and tensors[0].is_floating_point():
            name = op.__name__.split(".")[0].strip("_").removesuffix("_base")
            self.seen.append(Collective(name, tensors[0].dtype, tuple(tensors[0].shape)))
        return op(*args, **kwargs or {})


@contextmanager
def watching():
    with Watch() as watch:
        yield watch.seen


def one_step(job):
    """The collectives of forward, and those of backward."""
    trainer, _ = job.build()
    batch = padded_batch(random_examples(2, seed=dist.get_rank()))
    with watching() as forward:
        loss = trainer.model_wrapped.train()(**batch, fused_lm_head=True).loss
    with watching() as backward:
        loss.backward()
    return forward, backward


@pytest.mark.parametrize("adaptation", ["full", "lora"])
def test_one_all_reduce_for_each_block_in_each_direction_and_no_logits(job, adaptation):
    made = job("tensor", "qwen3", adaptation)
    forward, backward = on_ranks(2, lambda: one_step(made))[0]
    hidden = [[each.name for each in seen if each.shape[-1] == WIDTH] for seen in (forward, backward)]
    blocks, batches = 2 * LAYERS, 2
    # Forward has one more for the embeddings, and backward for the head. Frozen embeddings need no gradient.
    assert hidden[0] == ["allreduce"] * (blocks + 1) * batches
    assert hidden[1] == ["allreduce"] * (blocks + (adaptation == "full")) * batches
    assert not any(VOCAB in each.shape for each in forward + backward)


def test_experts_exchange_rows_there_and_back(job):
    made = job("experts", "mixtral")
    for seen in on_ranks(2, lambda: one_step(made))[0]:
        assert [each.shape[1] for each in seen if each.name == "alltoall"] == [WIDTH] * 2 * LAYERS


@pytest.mark.parametrize(
    ("param", "reduce"), [("bfloat16", None), (None, "bfloat16"), ("bfloat16", "float16")], ids=str
)
def test_fsdp_dtypes_are_independent(job, param, reduce):
    made = job("fsdp", sections={"fsdp": {"param_dtype": param, "reduce_dtype": reduce}})
    forward, backward = on_ranks(2, lambda: one_step(made))[0]
    assert {(each.name, each.dtype) for each in forward + backward} == {
        ("allgather", getattr(torch, param or "float32")),
        ("reduce_scatter", getattr(torch, reduce or "float32")),
    }


@pytest.mark.parametrize("reshards", [True, False])
def test_fsdp_gathers_again_only_if_it_resharded(job, reshards):
    made = job("fsdp", sections={"fsdp": {"reshard_after_forward": reshards}})
    _, backward = on_ranks(2, lambda: one_step(made))[0]
    assert sum(each.name == "allgather" for each in backward) == LAYERS * reshards


def test_ddp_starts_from_rank_0_and_reduces_narrow_buckets_while_backward_runs(job):
    made = job("ddp", sections={"ddp": {"bucket_cap_mb": 0.01, "reduce_dtype": "bfloat16"}})

    def step():
        stock_init = torch.nn.parallel.DistributedDataParallel.__init__

        def spoil_first(self, module, **kwargs):
            module.model.norm.weight.data.fill_(1 + dist.get_rank())
            stock_init(self, module, **kwargs)

        torch.nn.parallel.DistributedDataParallel.__init__ = spoil_first  # this rank's process only
        trainer, _ = made.build()
        batch = padded_batch(random_examples(2, seed=dist.get_rank()))
        trainer.model_wrapped(**batch).loss.backward()  # torch forms the buckets from this first pass's order
        trainer.model.zero_grad()
        loss = trainer.model_wrapped(**batch).loss
        last = trainer.model.get_input_embeddings().weight
        with watching() as seen:
            last.register_hook(lambda grad: seen.append("the last gradient"))
            loss.backward()
        return seen, trainer.model.model.norm.weight.detach(), last.grad

    (seen, *first), (_, *second) = on_ranks(2, step)
    early = seen[: seen.index("the last gradient")]
    assert len(early) > 2
    assert {(each.name, each.dtype) for each in early} == {("allreduce", torch.bfloat16)}
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert (first[0] == 1).all()
    assert first[1].dtype == torch.float32


def test_each_rank_reads_only_its_own_seeded_share_of_the_rows(job):
    made = job("ddp")

    def read_twice():
        epochs = []
        for trainer, _ in (made.build(), made.build()):
            loader = trainer.get_train_dataloader()
            epochs.append([index for batch in loader.batch_sampler for index in batch])
        return epochs

    first, second = on_ranks(2, read_twice)
    assert first[0] == first[1]
    assert sorted(first[0] + second[0]) == list(range(made.examples))


@pytest.mark.parametrize(
    ("layout", "family"), [("fsdp", "llama"), ("tensor", "llama"), ("pipeline", "llama"), ("experts", "mixtral")]
)
@pytest.mark.one_each("family")
def test_no_rank_holds_the_whole_model_yet_it_generates_at_once_and_can_be_inspected(job, layout, family):
    made, prompt = job(layout, family).but(optim="adamw_torch", max_steps=1), torch.tensor([[5, 6, 7]])
    stock = AutoModelForCausalLM.from_pretrained(made.model)
    answer = stock.generate(prompt, max_new_tokens=4, do_sample=False)

    def held(tensors):
        return sum(local(each).untyped_storage().nbytes() for each in tensors)

    def run():
        model = AccelerationFramework({"plugins": made.plugins}).model_loader(str(made.model))
        sharded, whole = (sum(local(p).nbytes for p in each.model.layers.parameters()) for each in (model, stock))
        assert sharded < 0.55 * whole
        assert torch.equal(model.generate(prompt, max_new_tokens=4, do_sample=False), answer)
        trainer, _ = made.build()
        if layout != "pipeline":
            assert torch.equal(trainer.model.generate(prompt, max_new_tokens=4, do_sample=False), answer)
        with whole_parameters(trainer.model):
            torch.testing.assert_close(trainer.model.state_dict(), stock.state_dict(), rtol=0, atol=0)
        trainer.train()
        moments = [each for state in trainer.optimizer.state.values() for each in state.values() if each.ndim]
        return held(trainer.model.parameters()), held(moments)

    whole = held(stock.parameters())
    for weights, moments in on_ranks(2, run):
        assert moments == pytest.approx(2 * weights, rel=0.02)
        assert weights < (0.65 if layout == "experts" else 0.55) * whole


def test_a_rank_whose_experts_get_no_token_stays_in_step(job):
    made = job("experts", "gpt_oss")
    model = AutoModelForCausalLM.from_pretrained(made.model)
    for layer in model.model.layers:
        layer.mlp.router.bias.data[2:] = -100
    model.save_pretrained(made.model)
    assert_like_one_process(made, 2)
    for counts in json.loads((made.output / "expert_load.jsonl").read_text().splitlines()[0])["tokens"].values():
        assert counts[0] == counts[1] > 100
        assert counts[2:] == [2, 0]  # a filler row in each microbatch


@pytest.mark.slow
def test_ranks_that_divide_no_width_still_share_the_load(job):
    made = job("fsdp")
    whole = sum(each.nbytes for each in AutoModelForCausalLM.from_pretrained(made.model).model.layers.parameters())

    def load():
        model = AccelerationFramework({"plugins": made.plugins}).model_loader(str(made.model))
        return sum(local(each).nbytes for each in model.model.layers.parameters())

    assert max(on_ranks(3, load)) < 0.4 * whole
    assert_like_one_process(replace(made, examples=36), 3)
