"""Whatever the user's code reads of a boosted model has stock's shape and values."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_outputs_to_fp32
from peft import get_peft_model
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from transformers import Trainer, TrainerCallback, TrainingArguments

from trainboost import AccelerationFramework, TrainboostError, boost
from trainboost_devtools.jobs import TinyJob, assert_like_one_process
from trainboost_devtools.ranks import on_ranks
from trainboost_kit.compat.torch import tree_leaves, tree_map_only
from trainboost_kit.outputs.lazy import LazyTensor
from trainboost_kit.testing.models import enable_checkpointing, lora_config, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients, train_for_updates, two_steps
from trainboost_kit.testing.vision import picture_batch, tiny_vision_model

pytestmark = pytest.mark.filterwarnings("ignore:trainboost")
EXAMPLES = random_examples(3, prefix=6)
BATCH = padded_batch(EXAMPLES)
assert_close = partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)


def build(family="llama", lora=False, **options):
    model = tiny_vision_model(family[2:]) if family.startswith("v:") else tiny_model(family, **options)
    return (get_peft_model(model, lora_config(**{} if lora is True else lora)) if lora else model).train()


def pair(*args, **kwargs):
    """A stock model, a boosted one, and a function that gives a patch's number of calls."""
    stock, ours = build(*args, **kwargs), build(*args, **kwargs)
    framework = AccelerationFramework.from_defaults(ours.config)
    return stock, framework.augmentation(ours)[0], partial(calls_of, framework)


def calls_of(framework, name):
    return sum(plugin.patches[name].calls for plugin in framework.report().values() if name in plugin.patches)


def batch_for(family, side="right"):
    return picture_batch(family[2:], [0, 1, 0], side) if family.startswith("v:") else padded_batch(EXAMPLES, side)


def without_labels(batch):
    return {name: each for name, each in batch.items() if name != "labels"}


def gradients_of(model, loss):
    model.zero_grad()
    loss(model).backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


class Square(torch.autograd.Function):
    """As a fused loss is written."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 2 * x / x.numel()


def in_place(model, batch):
    output = model(**batch)
    wide = output.logits.clone()
    output.logits.div_(3)
    return output.logits.square().mean() + wide.mean()


def read_without_grad_first(model, batch):
    output = model(**batch)
    with torch.no_grad():
        best = output.logits.argmax(-1)
    return output.logits.gather(-1, best[..., None]).mean()


LOSS_SUMMARIES = {
    "attribute": lambda model, batch: (out := model(**batch)).loss + out.logits.square().mean(),
    "key": lambda model, batch: model(**batch)["logits"].logsumexp(-1).mean(),
    "index": lambda model, batch: model(**batch)[1][:, -1].std(),
    "to_tuple": lambda model, batch: torch.cat([model(**batch).to_tuple()[1]]).square().mean(),
    "return_dict": lambda model, batch: (out := model(**batch, return_dict=False))[0] + out[1].square().mean(),
    "no labels": lambda model, batch: model(**without_labels(batch)).logits.square().mean(),
    "states": lambda model, batch: torch.stack(model(**batch, output_hidden_states=True).hidden_states).square().mean(),
    "backbone": lambda model, batch: model.get_decoder()(**without_labels(batch))[0].exp().mean(),
    "function": lambda model, batch: (out := model(**batch)).loss + Square.apply(out.logits),
    "checkpoint": lambda model, batch: checkpoint(torch.std, model(**batch).logits, use_reentrant=False),
    "in place": in_place,
    "no_grad": read_without_grad_first,
}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", LOSS_SUMMARIES)
@pytest.mark.one_each("name")
def test_a_loss_on_every_position_has_stocks_gradients(name, lora, side):
    """The first call computes what is read late, and the second at once."""
    (stock, ours, _), loss = pair("gemma2", lora), partial(LOSS_SUMMARIES[name], batch=padded_batch(EXAMPLES, side))
    expected = gradients_of(stock, loss)
    for _ in range(2):
        assert_parity(gradients_of(ours, loss), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "granite", "gpt_oss", "qwen3_5_text", "v:gemma3", "v:qwen3_vl"])
@pytest.mark.one_each("checkpointing")
def test_every_field_of_the_output_is_stocks(family, checkpointing):
    stock, ours, calls = pair(family)
    batch = batch_for(family, "left") | ({"output_router_logits": True} if family in ("mixtral", "gpt_oss") else {})
    for model in (stock, ours) if checkpointing else ():
        enable_checkpointing(model)
    found, expected = ours(**batch), stock(**batch)
    assert (calls("unpadding"), calls("lm_head")) == (1, 1)
    assert type(found) is type(expected)
    assert [*found] == [*expected]
    for name in expected.keys() - {"cache"}:
        assert_close(tree_map_only(torch.Tensor, torch.Tensor.contiguous, found[name]), expected[name])
    if "cache" in expected:
        assert_close(pickle.loads(pickle.dumps(found.logits.detach())), expected.logits)
        assert_close(found.cache.layers[-1].keys, expected.cache.layers[-1].keys)
        assert type(found.cache) is type(expected.cache)


@pytest.mark.parametrize("field", ["logits", "hidden_states"])
def test_an_output_has_the_losss_gradient(field):
    found, batch = [], {name: each[:, :9] for name, each in BATCH.items()} | {"use_cache": False}
    batch |= {"labels": batch["input_ids"], "output_hidden_states": field == "hidden_states"}
    for model in pair()[:2]:
        output = model(**batch)
        tensor = output.logits if field == "logits" else output.hidden_states[1]
        (by_function,) = torch.autograd.grad(output.loss, tensor, retain_graph=True)
        tensor.retain_grad()
        output.loss.backward()
        found.append([by_function, tensor.grad, model.model.norm.weight.grad])
    assert_close(*found, atol=1e-6)


def test_logits_are_read_late_under_reentrant_checkpointing():
    stock, ours, _ = pair()
    for model in (stock, ours):
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": True})
    assert_parity(*(gradients_of(model, partial(LOSS_SUMMARIES["attribute"], batch=BATCH)) for model in (ours, stock)))


def test_a_loop_that_reads_only_the_loss_computes_nothing_else():
    _, model, calls = pair(lora=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for options in ({}, {}, {"return_dict": False}):
            output = model(**BATCH, **options)
            output[0].backward()
            optimizer.step()
            assert (output[1].shape, output[1].dtype) == ((*BATCH["labels"].shape, 131), torch.float32)
            assert output[1].computed is None
    assert [calls(name) for name in ("unpadding", "shared_prefixes", "lm_head", "cross_entropy")] == [3, 3, 3, 0]


def test_the_cost_is_said_once_and_a_reader_in_evaluation_leaves_training_fast():
    _, model, calls = pair()
    with pytest.warns(UserWarning, match="reads more than the loss.*speed back") as said, torch.no_grad():
        assert [type(model(**BATCH).logits.cpu()) for _ in range(3)] == [torch.Tensor] * 3
    assert (len(said), calls("unpadding")) == (1, 1)
    model(**BATCH).loss.backward()
    assert (calls("unpadding"), calls("lm_head")) == (2, 1)


def by_optimizer(model):
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def by_hand(model):
    for each in model.parameters():
        each.data.add_(0.1 * each.requires_grad)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("update", [by_optimizer, by_hand])
def test_a_read_after_the_step_gives_the_calls_own_logits(update, lora):
    (stock, ours, _), batch = pair(lora=lora), copy.deepcopy(BATCH)
    output = ours(**batch)
    output.loss.backward()
    update(ours)
    batch["input_ids"].fill_(5)
    after = copy.deepcopy(ours.state_dict())
    assert_close(output.logits.detach(), stock(**BATCH).logits)
    assert_close(ours.state_dict(), after, rtol=0, atol=0)


@pytest.mark.parametrize("update", [by_optimizer, by_hand])
def test_weights_too_large_to_copy_are_never_read_late(monkeypatch, update):
    monkeypatch.setattr("trainboost_kit.outputs.snapshot.MAX_COPIED_BYTES", 0)
    stock, ours, _ = pair()
    first, second = ours(**BATCH), ours(**BATCH)  # the first call's go to the host
    second.loss.backward()
    update(ours)
    with pytest.raises(TrainboostError, match=r"before optimizer\.step"):
        second.logits.sum()
    assert_close(first.logits.detach(), stock(**BATCH).logits)


def test_a_late_read_keeps_the_calls_adapters_and_mode():
    stock, ours, _ = pair(lora={"lora_dropout": 0.5})
    outputs = []
    for model in (ours, stock):
        with torch.no_grad():
            with model.disable_adapter():
                outputs.append(model.eval()(**BATCH))
            outputs.append(model(**BATCH))
        model.train()
    assert_close([each.logits + 0 for each in outputs[:2]], [each.logits for each in outputs[2:]])


def test_under_dropout_the_logits_are_those_of_the_loss_and_a_read_draws_nothing():
    _, model, _ = pair(lora={"lora_dropout": 0.5})
    output, state = model(**BATCH), torch.get_rng_state()
    assert_close(F.cross_entropy(output.logits[:, :-1].mT, BATCH["labels"][:, 1:]), output.loss)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("lora", [False, True])
def test_under_accelerates_autocast_the_logits_stay_lazy_until_read(lora):
    stock, ours, _ = pair(lora=lora)
    exact = stock(**BATCH).logits
    for model in (stock, ours):
        model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    found, expected = ours(**BATCH).logits, stock(**BATCH).logits
    assert (found.computed, found.dtype) == (None, expected.dtype)
    assert 0 < (found - exact).norm() <= 1.5 * (expected - exact).norm()
    assert torch.equal(found, found.bfloat16().float())


def under_ddp(options, name):
    rank, found = torch.distributed.get_rank(), []
    for model in pair(lora=True)[:2]:
        wrapped = DistributedDataParallel(model, **options)
        loss = partial(LOSS_SUMMARIES[name], batch=padded_batch(random_examples(3, seed=rank)))
        found.append([gradients_of(wrapped, loss) for _ in range(2)])
    for ours, stock in zip(*found[::-1], strict=True):
        assert_parity(ours, stock)
    wrapped = DistributedDataParallel(pair()[1], **options)
    return wrapped(**BATCH).logits.computed is None


@pytest.mark.parametrize("name", ["attribute", "key", "function"])
@pytest.mark.parametrize("options", [{"find_unused_parameters": True}, {"static_graph": True}, {}], ids=str)
@pytest.mark.slow
def test_under_ddp(options, name):
    assert all(on_ranks(2, partial(under_ddp, options, name)))


class ReadingJob(TinyJob):
    def build(self):
        trainer, framework = super().build()
        stock = trainer.compute_loss

        def compute_loss(model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, output = stock(model, inputs, True, num_items_in_batch)
            return loss + output.logits.logsumexp(-1).sum() * trainer.args.world_size / num_items_in_batch

        trainer.compute_loss = compute_loss
        return trainer, framework


class WatchedJob(TinyJob):
    def build(self):
        trainer, framework = super().build()
        if trainer.is_world_process_zero():  # as a logger's hooks are
            for module in (trainer.model, trainer.model.get_decoder().layers[0]):
                module.register_forward_hook(lambda *args: None)
        return trainer, framework


@pytest.mark.parametrize(
    ("kind", "layout", "arguments"),
    [
        *((ReadingJob, layout, {}) for layout in ("ddp", "fsdp", "tensor_parallel")),
        *((WatchedJob, layout, {}) for layout in ("fsdp", "tensor_parallel", "pipeline_parallel")),
        (TinyJob, "tensor_parallel", {"label_smoothing_factor": 0.1}),
    ],
)
@pytest.mark.slow
def test_on_several_ranks(tmp_path, kind, layout, arguments):
    tiny_model().save_pretrained(tmp_path / "model")
    sections = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}, "distributed": {layout: {}}}
    job = kind(
        tmp_path / "model", tmp_path / "ours", {"training": sections}, lora_config, arguments, plain_trainer=True
    )
    assert assert_like_one_process(job, 2)[0].calls()["lora"]


def watch(model, seen, names):
    def note(name, module, *tensors):
        seen.append((name, [each for each in tree_leaves(tensors) if isinstance(each, torch.Tensor)]))

    for name, module in model.named_modules():
        if name in names:
            module.register_forward_pre_hook(partial(note, f"before {name}"), with_kwargs=True)
            module.register_forward_hook(partial(note, name))


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", True),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("gemma2", False), ("mixtral", True), ("qwen3_5_text", False), ("v:gemma3", False)]
        ),
    ],
)
def test_a_hook_on_any_one_module_sees_what_it_would_in_stock(family, lora):
    (stock, ours, calls), batch = pair(family, lora), batch_for(family) | {"use_cache": False}
    ours(**batch)
    names = [name for name, _ in stock.named_modules() if ".layers.0" not in name and "_proj." not in name]
    for name in names + [name for name, _ in stock.named_modules() if "layers.1.mlp.up_proj." in name]:
        sides = [], []
        for model, seen in zip((ours, stock), sides, strict=True):
            before = [(table, dict(table)) for each in model.modules() for table in hooks_of(each)]
            watch(model, seen, [name])
            model(**batch)
            for table, hooks in before:
                for key in table.keys() - hooks.keys():
                    del table[key]
        found, expected = ([(label, [each + 0 for each in values]) for label, values in side] for side in sides)
        assert [label for label, _ in found] == [label for label, _ in expected]
        assert_close([values for _, values in found], [values for _, values in expected], msg=f"{name}: {{}}".format)
    assert calls("rms_norm")


def hooks_of(module):
    return module._forward_pre_hooks, module._forward_hooks


class Steered(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) + x.mean(1, keepdim=True)


def by_wrapper(model):
    model.model.layers[1].mlp = Steered(model.model.layers[1].mlp)


def by_forward(model):
    stock = model.model.layers[1].mlp.forward
    model.model.layers[1].mlp.forward = lambda x: stock(x) + x.mean(1, keepdim=True)


def by_hook_in_place(model):
    for module in (model.model.layers[1].mlp, model.model.layers[0].self_attn.o_proj):
        module.register_forward_hook(lambda module, args, out: out.add_(args[0].mean((1, 2), keepdim=True)))


def by_backward_hook(model):
    model.model.layers[1].mlp.register_full_backward_pre_hook(lambda module, grads: (grads[0].flip(0),))


def by_loss_function(model):
    model.loss_function = lambda logits, **kwargs: logits.square().mean()


def by_models_forward(model):
    stock = model.forward

    def forward(**kwargs):
        output = stock(**kwargs)
        output.loss = output.loss + output.logits.square().mean()
        return output

    model.forward = forward


def by_new_labels(model):
    model.register_forward_pre_hook(lambda _, args, kw: (args, kw | {"labels": kw["input_ids"]}), with_kwargs=True)


@pytest.mark.parametrize(
    "change",
    [by_wrapper, by_forward, by_hook_in_place, by_backward_hook, by_loss_function, by_models_forward, by_new_labels],
)
def test_the_users_code_inside_the_model_changes_it_as_it_changes_stock(change):
    stock, ours, _ = pair()
    gradients(ours, BATCH)
    change(stock), change(ours)
    for _ in range(2):
        assert_parity(gradients(ours, BATCH), gradients(stock, BATCH))


def test_a_global_hook_sees_stocks_calls_and_the_speed_returns_without_it():
    (stock, ours, calls), sides = pair(lora=True), ([], [])
    for model, seen in zip((ours, stock), sides, strict=True):
        names = {module: name for name, module in model.named_modules()}

        def note(module, args, out, seen=seen, names=names):
            seen += [(names[module], getattr(out, "shape", None))] if module in names else []

        with torch.nn.modules.module.register_module_forward_hook(note):
            model(**BATCH)
    assert sides[0] == sides[1]
    ours(**BATCH)
    assert (calls("unpadding"), calls("lm_head")) == (1, 1)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.one_each("has_mask")
def test_packed_documents_stay_apart_under_a_hook_that_gets_the_callers_rows(family, has_mask):
    (stock, ours, _), shapes = pair(family), []
    ids, positions = torch.arange(2, 26).view(2, 12), (torch.arange(12) % 6).expand(2, 12)
    mask = {"attention_mask": (ids < 24).long()} if has_mask else {}
    ours.model.layers[1].register_forward_hook(lambda module, args, out: shapes.append(out.shape[:2]))
    found = ours(input_ids=ids, position_ids=positions, labels=ids, **mask).logits
    assert shapes == [(2, 12)]
    assert_close(found.flatten(0, 1)[:22], stock(input_ids=ids.view(4, 6)).logits.flatten(0, 1)[:22])


def test_hooks_and_logits_processors_see_stocks_rollout():
    (stock, ours, calls), sides = pair(), ([], [])
    prompts = without_labels(padded_batch(EXAMPLES, "left")) | {"max_new_tokens": 6, "do_sample": False}
    prompts["eos_token_id"] = stock.generate(**prompts)[0, -5].item()
    for model, seen in zip((ours, stock), sides, strict=True):
        model.eval().generate(**prompts, logits_processor=[lambda ids, now, seen=seen: seen.append(now) or now])
        model.model.norm.register_forward_hook(lambda module, args, out, seen=seen: seen.append(out))
        model.generate(**prompts)
    assert_close(*sides)
    assert calls("rollouts") == 1


def test_always_unpad_gives_the_speed_back_to_a_loss_that_ignores_padding():
    framework = AccelerationFramework(
        {"plugins": {"training": {"attention": {"padding_free": {"always_unpad": True}}}}}
    )
    ours, real = framework.augmentation(build())[0], BATCH["attention_mask"].bool()
    assert_close(*(model(**without_labels(BATCH)).logits[real] for model in (ours, build())))
    assert calls_of(framework, "unpadding") == 1


class Distilling(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        loss = output.loss + F.kl_div(output.logits.log_softmax(-1), torch.tensor(1 / 131), reduction="batchmean") / 20
        return (loss, output) if return_outputs else loss


def trained(tmp_path, is_ours, kind=Trainer, side="right", arguments=(), **options):
    args = TrainingArguments(tmp_path, **two_steps(**dict(arguments)))
    rows = [each | {"labels": each["input_ids"]} for each in random_examples(prefix=4)]
    trainer = kind(build(lora=True), args, partial(padded_batch, side=side), rows, rows[:4], **options)
    framework = boost(trainer) if is_ours else None
    return train_for_updates(trainer), trainer, partial(calls_of, framework)


@pytest.mark.parametrize(
    ("options", "unpadded"),
    [
        ({"kind": Distilling}, 1),
        ({"compute_loss_func": lambda out, labels, num_items_in_batch: out.logits.square().mean()}, 0),
        ({"arguments": {"label_smoothing_factor": 0.1}}, 2),
        ({"arguments": {"label_smoothing_factor": 0.1}, "side": "left"}, 0),
    ],
    ids=["compute_loss", "compute_loss_func", "smoothing", "smoothing, left"],
)
def test_a_trainers_other_losses(tmp_path, options, unpadded):
    ours, _, calls = trained(tmp_path, True, **options)
    assert_parity(ours, trained(tmp_path, False, **options)[0])
    assert calls("unpadding") == unpadded


def test_metrics_and_callbacks_read_stocks_logits_and_the_trainers_own_loss_stays_fast(tmp_path, monkeypatch):
    seen, made = [], []

    class Reading(TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            seen.append(model(**BATCH).logits.detach())

    monkeypatch.setattr(LazyTensor, "__init__", lambda *args: made.append(1))
    (_, ours, calls), (_, stock, _) = (trained(tmp_path, each, callbacks=[Reading()]) for each in (True, False))
    assert_close(seen[:2], seen[2:])
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-4)
    assert (calls("lm_head"), calls("unpadding"), len(made)) == (2 + 1, 2 + 1 + 1, 1)
    assert_close(*(trainer.predict(trainer.eval_dataset).predictions for trainer in (ours, stock)))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow
def test_a_compiled_model_defers_its_logits_too(lora):
    stock, ours, calls = pair(lora=lora)
    compiled, loss = torch.compile(ours, backend="aot_eager"), partial(LOSS_SUMMARIES["attribute"], batch=BATCH)
    assert all(compiled(**BATCH).logits.computed is None for _ in range(2))
    assert calls("lm_head") == 2
    assert_parity(gradients_of(ours, lambda _: loss(compiled)), gradients_of(stock, loss))
