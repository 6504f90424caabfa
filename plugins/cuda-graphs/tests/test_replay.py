"""On the simulated GPU, which freezes what a capture freezes, and whose pools really share memory."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from peft import get_peft_model

from trainboost import AccelerationFramework
from trainboost_cuda_graphs.pool import GraphPool
from trainboost_devtools.hooks import unnoticed
from trainboost_devtools.methods import assert_method_parity
from trainboost_devtools.pretend_gpu import counting, kernel_time
from trainboost_kit.patching.parity import relative_errors
from trainboost_kit.testing.models import (
    VOCAB,
    enable_checkpointing,
    lora_config,
    padded_batch,
    random_examples,
    tiny_model,
)
from trainboost_kit.testing.parity import assert_parity, dense_twin, gradients, train_two_steps
from trainboost_moe.patches.experts import states_of

pytestmark = pytest.mark.pretend_gpu
slow = pytest.mark.slow


def config(fused=False, **options):
    training = {"attention": {"padding_free": {}}, "cuda_graphs": {"when": "always", **options}}
    return {"plugins": {"training": training | ({"fused_ops_and_kernels": {}} if fused else {})}}


def build(family="llama", lora=None, **sizes):
    model = tiny_model(family, **{"num_attention_heads": 2, "num_key_value_heads": 1, **sizes})
    return (model if lora is None else get_peft_model(model, lora_config(**lora))).cuda()


def boosted(model, **options):
    framework = AccelerationFramework(config(**options))
    framework.augmentation(model)
    return model, framework.report()["CudaGraphsPlugin"].patches["cuda_graphs"]


def batch(seed, prefix=0):
    """Each has other lengths, and from 17 to 24 tokens that are computed."""
    torch.manual_seed(seed)
    lengths = [3 + seed % 3, 11 - seed % 4, 6 + seed % 2]
    lengths[1] -= prefix
    shared = torch.randint(2, VOCAB, (prefix,)).tolist()
    rows = [shared + torch.randint(2, VOCAB, (length,)).tolist() for length in lengths]
    padded = padded_batch([{"input_ids": row, "labels": row} for row in rows])
    return {name: each.cuda() for name, each in padded.items()} | {"use_cache": False}


def until_replayed(model, record, step=gradients, **options):
    calls = record.calls
    for seed in range(4):
        step(model, batch(seed, **options))
    assert record.calls == calls + 1, record


def grads(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def test_replays_equal_stock_however_they_overlap():
    stock, (model, record) = build(num_hidden_layers=1), boosted(build(num_hidden_layers=1))
    until_replayed(model, record, prefix=4)

    def overlapping(model):
        model.zero_grad()
        first, second = model(**batch(4, prefix=4)).loss, model(**batch(5)).loss
        first.backward(retain_graph=True)
        held = torch.autograd.grad(second, [*model.parameters()])
        (2 * first).backward()
        return grads(model) | {str(index): each for index, each in enumerate(held)}

    with counting() as counts:
        found = overlapping(model)
    assert_parity(found, overlapping(stock))
    assert (record.calls, counts.replays) == (3, 8)
    assert not counts.triton


@slow
@pytest.mark.parametrize(
    ("family", "lora", "fused"),
    [("llama", {}, True), ("qwen2", None, True), ("gemma2", {}, True), ("mistral", None, False), ("gpt2", {}, False)],
)
def test_training_equals_stock(family, lora, fused):
    stock, (model, record) = build(family, lora), boosted(build(family, lora), fused=fused)
    for each in (stock, model):
        enable_checkpointing(each)
    for seed in range(6):  # a graph must read the weights as they are now
        assert_parity(gradients(model, batch(seed, prefix=4)), gradients(stock, batch(seed, prefix=4)))
        for each in (stock, model):
            torch.optim.SGD(each.parameters(), lr=0.01).step()
    assert record.calls == 3


@slow
@pytest.mark.parametrize("arguments", [{}, {"neftune_noise_alpha": 1e-6, "activation_checkpointing": True}])
def test_under_the_trainer(arguments):
    examples = [{name: row[:1] * 9 + row[-1:] for name, row in each.items()} for each in random_examples(24)]
    examples = [{name: row[index % 2 :] for name, row in each.items()} for index, each in enumerate(examples)]
    arguments = {"max_steps": 6, "per_device_train_batch_size": 2, "learning_rate": 0.01, "use_cpu": False} | arguments
    ours, stock = (
        train_two_steps(build(num_hidden_layers=1).cpu(), examples, each, lora_config(), **arguments)
        for each in (config(fused=True, when="host_bound"), None)
    )
    assert_parity(ours.updates, stock.updates)
    assert ours.report["CudaGraphsPlugin"].patches["cuda_graphs"].calls >= 2, ours.report


@slow
def test_dpo_replays_the_policy_and_the_reference():
    def make(seed):
        return build(num_hidden_layers=1).cpu()

    job = {"max_steps": 6, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "learning_rate": 0.05}
    rows = Dataset.from_list([{"prompt": f"Say {n}", "chosen": f" {n}", "rejected": f" {n + 1}"} for n in range(6)])
    run = assert_method_parity("dpo", config(), make=make, parts=lambda: {"train_dataset": rows}, use_cpu=False, **job)
    assert run.report["CudaGraphsPlugin"].patches["cuda_graphs"].calls >= 6, run.report


@slow
def test_experts():
    sizes = {"num_hidden_layers": 1, "experts_implementation": "eager"}
    plugins = config()
    plugins["plugins"]["training"]["moe"] = {"megablocks": {}}
    framework = AccelerationFramework(plugins)
    stock, model = build("mixtral", **sizes), framework.augmentation(build("mixtral", **sizes))[0]
    until_replayed(model, framework.report()["CudaGraphsPlugin"].patches["cuda_graphs"])
    assert_parity(gradients(model, batch(5)), gradients(stock, batch(5)))

    def choices(inputs):
        logits = stock(**inputs, output_router_logits=True).router_logits[0][inputs["attention_mask"].flatten() == 1]
        return logits.topk(stock.config.num_experts_per_tok).indices.flatten().cpu()

    (state,) = states_of(model).values()  # it counts each real token once, replayed or not
    assert (
        state.load.diff().tolist() == torch.cat([choices(batch(seed)) for seed in (0, 1, 2, 3, 5)]).bincount().tolist()
    )


@slow
@pytest.mark.parametrize(
    "section", [{"bitsandbytes": {"quant_type": "nf4"}}, {"auto_gptq": {"from_quantized": False, "group_size": 32}}]
)
def test_four_bit_weights(tmp_path, section):
    tiny_model(hidden_size=64, intermediate_size=64, num_hidden_layers=1).save_pretrained(tmp_path)
    plugins = config(fused=True)
    plugins["plugins"]["peft"] = quantized = {"quantization": section}
    framework = AccelerationFramework(plugins)
    model = framework.model_loader(str(tmp_path), dtype=torch.float32, device_map={"": "cuda"})
    model = framework.augmentation(model, None, (lora_config(),))[0].train()
    stock = get_peft_model(dense_twin(tmp_path, {"plugins": {"peft": quantized}}), lora_config()).cuda().train()
    stock.load_state_dict({name: each for name, each in model.named_parameters() if each.requires_grad}, strict=False)
    until_replayed(model, framework.report()["CudaGraphsPlugin"].patches["cuda_graphs"])
    assert_parity(gradients(model, batch(5)), gradients(stock, batch(5)))


@slow
@pytest.mark.parametrize(("where", "fused"), [("adapters", False), ("adapters", True), ("attention", False)])
def test_dropout_is_fresh_on_each_replay_and_the_same_in_its_backward(where, fused):
    in_flash = {"attention_dropout": 0.3, "hidden_size": 32, "dtype": torch.bfloat16}
    options = in_flash if where == "attention" else {"lora": {"lora_dropout": 0.3}}
    model, record = boosted(build(num_hidden_layers=1, **options), fused=fused)
    enable_checkpointing(model)
    until_replayed(model, record)
    first, other = batch(5), batch(6)
    alone = gradients(model, first)
    model.zero_grad()
    torch.manual_seed(0)
    losses = [model(**each).loss for each in (first, first, other)]
    state = torch.cuda.get_rng_state()
    losses[0].backward()
    assert losses[0] != losses[1]
    assert_parity(grads(model), alone)
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert record.calls == 5


@slow
@pytest.mark.pretend_gpu(triton="off")
def test_flash_attention_under_autocast():
    sizes = {"lora": {}, "hidden_size": 32}
    stock, (model, record) = build(**sizes), boosted(build(**sizes))
    until_replayed(model, record, lambda *args: gradients(*args, autocast=torch.float16))
    for each in (stock, model):  # autocast's cached copies would now be stale
        for parameter in each.parameters():
            parameter.data.mul_(1.1)
    errors = relative_errors(gradients(model, batch(5), autocast=torch.float16), gradients(stock, batch(5)))
    assert record.calls == 2
    assert max(errors.values()) < 0.02


@slow
def test_padding_adds_nothing_after_a_batch_of_nan():
    stock, (model, record) = build(num_hidden_layers=1), boosted(build(num_hidden_layers=1))

    def step(model, inputs, factor=1.0):
        embeddings = model.get_input_embeddings()(inputs.pop("input_ids")) * factor
        model.zero_grad()
        model(inputs_embeds=embeddings, **inputs).loss.backward()
        return grads(model)

    until_replayed(model, record, step)
    assert all(each.isnan().any() for each in step(model, batch(5), torch.nan).values())
    assert_parity(step(model, batch(6)), step(stock, batch(6)))
    assert record.calls == 3


@slow
def test_a_reference_pass_between_forward_and_backward():
    stock, (model, record) = build(lora={}, num_hidden_layers=1), boosted(build(lora={}, num_hidden_layers=1))

    def step(model, inputs):
        model.zero_grad()
        loss = model(**inputs).loss
        with model.disable_adapter(), torch.inference_mode():
            reference = model(**inputs).loss
        (loss * reference.item()).backward()
        return grads(model)

    for seed in range(4):
        step(model, batch(seed))
    with counting() as counts:
        found = step(model, batch(4))
    assert_parity(found, step(stock, batch(4)))
    assert (record.calls, counts.replays) == (4, 3)


@slow
@pytest.mark.parametrize("fault", ["forward", "backward", "wait", "event"])
def test_a_frozen_scalar_or_a_wait_falls_back(fault):
    stock, (model, record), scale = build(num_hidden_layers=1), boosted(build(num_hidden_layers=1)), [1.0]
    faults = {
        "forward": lambda x: x * scale[0],
        "backward": lambda x: x.detach() + (x - x.detach()) * scale[0],
        "wait": lambda x: x * x.new_ones(()).item(),
        "event": lambda x: torch.cuda.synchronize() or x,
    }
    for each in (stock, model):
        each.model.layers[0].input_layernorm.register_forward_hook(unnoticed(lambda _, args, x: faults[fault](x)))
    with pytest.warns(UserWarning, match="without CUDA graphs"):  # noqa: PT031
        for seed in range(5):
            scale[0] = 1 + seed / 100
            assert_parity(gradients(model, batch(seed)), gradients(stock, batch(seed)))
    assert not record.calls
    assert ({"wait": "waits for the GPU", "event": "can't be captured"}.get(fault, "differs from an eager run")) in str(
        record
    )


@slow
def test_changes_to_the_model_are_seen():
    models = stock, model = build(lora={}, num_hidden_layers=1), build(lora={}, num_hidden_layers=1)
    record, seen, calls = boosted(model)[1], [], 0

    def first_layer(model):
        return model.base_model.model.model.layers[0]

    def move(model):
        weight = first_layer(model).mlp.up_proj.base_layer.weight
        weight.data = weight.data * 2

    def watch(model):
        first_layer(model).mlp.register_forward_hook(lambda *args: seen.append(model))

    changes = [move, lambda model: first_layer(model).mlp.up_proj.scale_layer(3), watch]
    for change in changes:
        for seed in range(4):
            gradients(model, batch(seed))
        assert record.calls > calls
        calls = record.calls
        for each in models:
            change(each)
        with pytest.warns(UserWarning, match="hook") if change is watch else nullcontext():
            assert_parity(gradients(model, batch(5)), gradients(stock, batch(5)))
        assert record.calls == calls
    assert seen == [model, stock]


@slow
def test_a_parameters_hook_sees_only_real_steps():
    (model, record), seen = boosted(build(num_hidden_layers=1)), []
    model.model.norm.weight.register_hook(lambda grad: seen.append((grad, grad.clone())))
    until_replayed(model, record)
    gradients(model, batch(5))
    assert len(seen) == 5
    assert all(torch.equal(*pair) for pair in seen)


@slow
def test_a_new_parameter_on_the_same_memory_gets_the_gradient():
    stock, (model, record) = build(num_hidden_layers=1), boosted(build(num_hidden_layers=1))
    until_replayed(model, record)
    model.model.norm.weight = torch.nn.Parameter(model.model.norm.weight.data)
    assert_parity(gradients(model, batch(5)), gradients(stock, batch(5)))
    for each in model.parameters():  # as a trip to the CPU does, if the allocator gives back the same memory
        memory, each.data = each.data, each.data.cpu()
        each.data = memory
    found = torch.autograd.grad(model(**batch(5)).loss, [*model.parameters()])
    assert_parity(dict(zip(grads(stock), found, strict=True)), grads(stock))
    assert record.calls == 3


@slow
def test_one_batch_again_and_again_and_copies():
    stock, (model, record) = build(num_hidden_layers=1), boosted(build(num_hidden_layers=1))
    until_replayed(model, record, lambda model, _: gradients(model, batch(0)))
    unpickled = pickle.loads(pickle.dumps(copy.deepcopy(model).cpu()))
    for twin in (model, copy.deepcopy(model), unpickled.cuda()):
        assert_parity(gradients(twin, batch(1)), gradients(stock, batch(1)))


@slow
def test_two_threads_share_the_graphs():
    stock, (model, record) = build(num_hidden_layers=1), boosted(build(num_hidden_layers=1))
    until_replayed(model, record)
    batches, barrier = [batch(4), batch(5)], threading.Barrier(2, timeout=60)

    def step(inputs):
        loss = model(**inputs).loss
        barrier.wait()
        return dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, [*model.parameters()]), strict=True))

    with ThreadPoolExecutor(2) as threads:
        for found, inputs in zip([*threads.map(step, batches)], batches, strict=True):
            assert_parity(found, gradients(stock, inputs))
    assert record.calls == 3


@slow
def test_ddp_reduces_the_replayed_gradients(tmp_path):
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    stock, (model, record) = build(num_hidden_layers=1), boosted(build(num_hidden_layers=1))
    wrapped = torch.nn.parallel.DistributedDataParallel(model, device_ids=[0])

    def doubled(state, bucket):
        (future := torch.futures.Future()).set_result(2 * bucket.buffer())
        return future

    wrapped.register_comm_hook(None, doubled)
    for seed in range(5):
        model.zero_grad()
        wrapped(**batch(seed)).loss.backward()
    assert_parity({name: each / 2 for name, each in grads(model).items()}, gradients(stock, batch(4)))
    assert record.calls == 2


@slow
@pytest.mark.parametrize(
    ("options", "seconds", "reason"),
    [({"when": "host_bound"}, 1.0, "the GPU is the limit"), ({"max_memory": "1KB"}, 0.0, "no room")],
)
def test_it_stands_aside(options, seconds, reason):
    model, record = boosted(build(num_hidden_layers=1), **options)
    with kernel_time(seconds), counting() as counts:
        for seed in range(5):
            gradients(model, batch(seed))
    assert not counts.replays
    assert sum(count for cause, count in record.fallbacks.items() if reason in cause) == 3


@pytest.fixture
def pools(monkeypatch):
    """Those that are alive. Memory that only the garbage collector frees would come too late for a retry."""
    alive, stock = weakref.WeakSet(), GraphPool.__init__
    monkeypatch.setattr(GraphPool, "__init__", lambda self, device: alive.add(self) or stock(self, device))
    gc.disable()
    yield alive
    gc.enable()


@slow
@pytest.mark.parametrize("when", ["warm-up", "capture"])
def test_a_job_that_fits_only_with_checkpointing_still_fits(pools, when):
    stock, (model, record), held = build(num_hidden_layers=1), boosted(build(num_hidden_layers=1)), weakref.WeakSet()
    layer = model.model.layers[0]

    def fill(module, args, output):
        is_late = when == "warm-up" or torch.cuda.is_current_stream_capturing()
        if output.shape[1] > 24 and not layer.gradient_checkpointing and is_late:
            held.add(last := output.new_empty(1 << 22))
            raise torch.OutOfMemoryError(f"CUDA out of memory, with {last.nbytes} bytes in use")

    enable_checkpointing(model)
    layer.mlp.register_forward_hook(unnoticed(fill))
    until_replayed(model, record)
    large = batch(1) | {"input_ids": torch.randint(2, VOCAB, (2, 16)).cuda(), "attention_mask": None}
    large["labels"] = large["input_ids"]
    for _ in range(2):
        assert_parity(gradients(model, large), gradients(stock, large))
        assert not held
        assert len(pools) == (when == "warm-up")  # a pool that grew in vain is freed
    assert record.fallbacks["there is no room for its graph's memory"] == 2
    for seed in range(2):
        assert_parity(gradients(model, batch(seed)), gradients(stock, batch(seed)))
    assert record.calls > 1


@slow
def test_the_graphs_make_way_for_a_longer_batch(pools, monkeypatch):
    model, record = boosted(build(num_hidden_layers=1))
    until_replayed(model, record)
    loss = model(**batch(4)).loss
    loss.backward()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 1 << 30))
    gradients(model, batch(0))
    assert (record.calls, len(pools)) == (3, 1)
    large = {"input_ids": (tokens := torch.randint(2, VOCAB, (2, 32)).cuda()), "labels": tokens, "use_cache": False}
    gradients(model, large)
    assert not pools  # though the loop still holds a replay's loss
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@slow
def test_the_pool_leaves_room_for_an_optimizers_first_step(monkeypatch):
    model, record = boosted(build(num_hidden_layers=1, vocab_size=1 << 14))
    trained = sum(each.nbytes for each in model.model.parameters())
    monkeypatch.setattr("trainboost_cuda_graphs.layers._spare", lambda device: 8 * trained)  # twice the pool, and more
    for seed in range(3):
        gradients(model, batch(seed))
    assert "no room" in str(record)
