"""The plugin alone: exact at every level, and loud when it can't go on."""

import errno
import gc
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from peft import PrefixTuningConfig, get_peft_model
from transformers import TrainingArguments

from trainboost import AccelerationFramework, ConfigurationError, TrainboostError
from trainboost_devtools.budgets import LEVELS, budget_for, estimate_for
from trainboost_devtools.tensor_memory import activation_peak
from trainboost_kit.contracts.recomputation import logit_bytes
from trainboost_kit.host.buffers import has_pool, idle_bytes, release_buffers
from trainboost_kit.host.memory import parse_size
from trainboost_kit.patching.patches import installed_patch
from trainboost_kit.testing.models import enable_checkpointing, lora_config, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients
from trainboost_long_context.ops import offload
from trainboost_long_context.ops.checkpoint import LayerCheckpoint
from trainboost_long_context.patches import recompute_planner

LENGTH = 200


def batch(length=LENGTH, device="cpu"):
    ids = torch.randint(2, 131, (1, length), generator=torch.Generator().manual_seed(length)).to(device)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def make(family="llama", lora=True, dropout=0.0, **sizes):
    model = tiny_model(family, **{"num_hidden_layers": 4, "intermediate_size": 320, "layer_types": None, **sizes})
    return get_peft_model(model, lora_config(lora_dropout=dropout)) if lora else model


def held_to(model, budget, **options):
    if budget in LEVELS:
        on_cpu = model.device.type == "cpu"
        budget = f"{budget_for(budget, estimate_for(model, 1, LENGTH, {}, is_on_cpu=on_cpu))}B"
    framework = AccelerationFramework(
        {"plugins": {"training": {"long_context": {"activation_budget": budget, **options}}}}
    )
    framework.augmentation(model)
    return lambda: {name: each.calls for name, each in framework.report()["LongContextPlugin"].patches.items()}


def savings(calls):
    return {name for name, count in calls().items() if count} - {"activation_budget"}


@pytest.fixture
def poison(monkeypatch):
    """A tensor that was given up holds NaN as soon as nothing else has its memory."""
    release, poisoned = LayerCheckpoint.drop_activations, []

    def poisoning(self):
        before = {each.tensor.untyped_storage().data_ptr(): each.tensor for each in self._live() if each.is_activation}
        storages = [each.untyped_storage() for each in before.values()]
        del before
        release(self)
        for storage in storages:
            if torch._C._storage_Use_Count(storage._cdata) == 1:
                poisoned.append(storage.fill_(255))

    monkeypatch.setattr(LayerCheckpoint, "drop_activations", poisoning)
    return poisoned


@pytest.mark.one_each("level")
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "gpt_neox"])
@pytest.mark.parametrize("level", LEVELS)
def test_each_level_gives_stocks_gradients(poison, level, family, lora):
    calls = held_to(model := make(family, lora), level)
    assert_parity(gradients(model, batch()), gradients(make(family, lora), batch()))
    assert LEVELS[level] <= savings(calls) <= LEVELS["least" if level == "tiles" else level]
    assert bool(poison) == ("recomputation" in savings(calls))


@pytest.mark.parametrize("level", ["some", "least"])
def test_recomputing_draws_the_forward_passs_masks(level):
    """Tiles draw other masks than stock, so the gradient is compared with the change in their own loss."""
    calls = held_to(model := make(dropout=0.3), level)
    found, weights = gradients(model, batch()), dict(model.named_parameters())

    def loss_at(step):
        for name, each in found.items():
            weights[name].data += step * each
        torch.manual_seed(0)
        return model(**batch()).loss.item()

    assert savings(calls) == LEVELS[level]
    step = 0.02 / sum(each.square().sum().item() for each in found.values())
    assert loss_at(step) - loss_at(-2 * step) == pytest.approx(0.04, rel=2e-3)


def test_short_batches_pay_nothing_and_two_graphs_share_the_budget():
    calls = held_to(model := make(), "least")
    gradients(model, batch(8))
    assert not savings(calls)
    stock = make()
    for each in (model, stock):
        each.zero_grad()
        (each(**batch()).loss + each(**batch(LENGTH - 9)).loss).backward()
    assert_parity(
        *({name: p.grad for name, p in each.named_parameters() if p.requires_grad} for each in (model, stock))
    )
    assert savings(calls) == LEVELS["least"]


def test_stocks_checkpointing_still_recomputes_every_layer():
    enable_checkpointing(model := make())
    calls = held_to(model, "all")
    assert_parity(gradients(model, batch()), gradients(make(), batch()))
    assert calls()["recomputation"] == 4


def test_a_budget_that_is_too_small_names_the_least():
    held_to(model := make(), "100KB")
    with pytest.raises(ConfigurationError, match="least that works is") as refusal:
        model(**batch())
    least = str(refusal.value).partition("works is ")[2].partition(":")[0]
    held_to(model := make(), least)
    assert activation_peak(model, lambda: model(**batch()).loss.backward()) <= parse_size(least)


@pytest.mark.parametrize("clash", ["activation_offloading", "torch_compile"])
def test_a_clash_is_refused(clash, tmp_path):
    setattr(args := TrainingArguments(tmp_path), clash, True)
    framework = AccelerationFramework({"plugins": {"training": {"long_context": {}}}})
    with pytest.raises(ConfigurationError, match=f"{clash} and an activation budget"):
        framework.check_job(tiny_model().config, args, None)


def test_a_full_disk_is_named_and_the_model_goes_on(monkeypatch, tmp_path):
    held_to(model := make(), "least", scratch_dir=str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", lambda dir: Path("/dev/full").open("r+b"))  # noqa: SIM115
        with pytest.raises(TrainboostError, match=f"{tmp_path}: {os.strerror(errno.ENOSPC)}"):
            model(**batch())
    assert_parity(gradients(model, batch()), gradients(make(), batch()))


def test_scratch_files_have_no_name_and_go_with_the_graph(tmp_path):
    def open_files():
        return [
            each for each in Path("/proc/self/fd").iterdir() if each.exists() and str(tmp_path) in str(each.readlink())
        ]

    held_to(model := make(), "least", scratch_dir=str(tmp_path))
    gc.disable()
    try:
        for finish in (torch.Tensor.backward, id):
            loss = model(**batch()).loss
            assert open_files()
            assert not [*tmp_path.iterdir()]
            finish(loss)
            del loss
            assert not open_files()
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_kill_leaves_no_scratch_file(tmp_path):
    program = f"import os, torch, {offload.__name__} as o\nkept = o.ScratchFiles('.').put(torch.ones(9))\n"
    program += "os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, timeout=120).returncode == -signal.SIGKILL
    assert not [*tmp_path.iterdir()]


@pytest.mark.pretend_gpu(triton="off")
def test_on_a_gpu_copies_have_their_own_stream_and_are_waited_for(monkeypatch):
    """Here each copy happens only when its event is waited for, so a missing wait would leave NaN."""
    pending, log = {}, []

    def copy(store, target, source):
        pending[event := object()] = target.fill_(torch.nan), source
        log.append("in" if target.is_cuda else "out")
        return event

    def wait_for(store, event):
        target, source = pending.pop(event)
        target.copy_(source)
        log.append("wait")

    stock = gradients(make().cuda(), batch(device="cuda"))
    calls = held_to(model := make().cuda(), "least")
    waits = []
    for name in ("wait_stream", "wait_event"):
        monkeypatch.setattr(torch.cuda.Stream, name, lambda stream, other, name=name: waits.append(name))
    assert_parity(gradients(model, batch(device="cuda")), stock)
    assert waits.count("wait_stream") == waits.count("wait_event") == 2 * calls()["offloading"] > 2

    monkeypatch.setattr(offload.PinnedMemory, "copy", copy)
    monkeypatch.setattr(offload.PinnedMemory, "wait_for", wait_for)
    assert_parity(gradients(model, batch(device="cuda")), stock)
    assert not pending
    assert "wait in wait" in " ".join(log).partition("in ")[2]


def test_only_the_first_batch_is_refused_if_that_is_asked():
    held_to(model := make(), "300KB", strict="first_batch")
    with pytest.raises(ConfigurationError, match="too small"):
        model(**batch())
    held_to(model := make(), "300KB", strict="first_batch")
    model(**batch(4))
    with pytest.warns(match="may pass the activation budget"):
        model(**batch())


def test_a_layer_that_keeps_more_than_its_estimate_turns_to_tiles(monkeypatch):
    """The budget is the least with which whole layers seem to fit."""
    model, count = make(), LayerCheckpoint._count
    estimate, stock = estimate_for(model, 1, LENGTH, {}), gradients(model, batch())

    def count_more(self):
        count(self)
        self.size += self.has_activations * (self._function.args[0] is None) * estimate.whole.saved

    monkeypatch.setattr(LayerCheckpoint, "_count", count_more)
    calls = held_to(model, f"{estimate.layer_inputs + estimate.whole.reserve}B")
    assert_parity(gradients(model, batch()), stock)
    assert "tiles" in savings(calls)


def test_a_hook_inside_an_mlp_sees_the_whole_batch():
    calls, shapes = held_to(model := make(), "100KB", strict=False), set()
    model.base_model.model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *args: shapes.add(args[2].shape))
    with pytest.warns(match="may pass the activation budget"):
        assert_parity(gradients(model, batch()), gradients(make(), batch()))
    assert (shapes, "tiles" in savings(calls)) == ({(1, LENGTH, 320)}, True)


def test_a_budget_that_is_not_strict_warns():
    held_to(model := make(), "100KB", strict=False)
    with pytest.warns(UserWarning, match="may pass the activation budget"):
        assert_parity(gradients(model, batch()), gradients(make(), batch()))


def test_layers_that_share_keys_equal_stock_and_leave_nothing_behind():
    def gemma():
        sizes = {
            "head_dim": 12,
            "global_head_dim": 16,
            "hidden_size_per_layer_input": 6,
            "vocab_size_per_layer_input": 131,
        }
        layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
        return make("gemma4_text", lora=False, **sizes, **layers)

    calls = held_to(model := gemma(), "100KB", strict=False)
    with pytest.warns(UserWarning, match="may pass"):
        assert_parity(gradients(model, batch()), gradients(gemma(), batch()))
    gc.collect()
    assert calls()["recomputation"] == 4
    assert not any(type(each) is LayerCheckpoint for each in gc.get_objects())


@pytest.mark.parametrize(("optim", "recomputes"), [("sgd", False), ("adamw_torch", True)])
def test_an_automatic_budget_leaves_room_for_the_optimizer(monkeypatch, tmp_path, optim, recomputes):
    model = make(lora=False)
    room = estimate_for(model, 1, LENGTH, {}).everything * 11 // 10 + sum(each.nbytes for each in model.parameters())
    monkeypatch.setattr(recompute_planner, "usable_memory", lambda device: room * 5 // 4)
    framework = AccelerationFramework({"plugins": {"training": {"long_context": {}}}})
    framework.augmentation(model, TrainingArguments(tmp_path, optim=optim))
    assert_parity(gradients(model, batch()), gradients(make(lora=False), batch()))
    assert ("recomputation" in framework.report()["LongContextPlugin"].patches) == recomputes


def test_prefix_tuning_is_refused():
    with pytest.raises(ConfigurationError, match="learned prefix"):
        held_to(get_peft_model(tiny_model(), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)), "1GB")


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_two_threads_each_keep_their_own_plan(is_checkpointed):
    """A short batch runs, from start to end, while a long one waits inside a layer."""
    calls, stock = held_to(model := make(), "least"), make()
    if is_checkpointed:
        enable_checkpointing(model)
    layer, paused, seen = model.get_base_model().model.layers[1], [], {}

    def gradients_of(model, length):
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        return dict(zip(trained, torch.autograd.grad(model(**batch(length)).loss, [*trained.values()]), strict=True))

    def short():
        seen.update(tile=installed_patch(layer).tile, is_checkpointed=layer.gradient_checkpointing)
        assert_parity(gradients_of(model, 8), gradients_of(stock, 8))

    def pause(*unused):
        if not paused:
            paused.append(logit_bytes())
            with ThreadPoolExecutor(1) as thread:
                thread.submit(short).result(timeout=60)
            paused.append(logit_bytes())

    layer.input_layernorm.register_forward_hook(pause)
    assert_parity(gradients_of(model.train(), LENGTH), gradients_of(stock, LENGTH))
    assert seen == {"tile": None, "is_checkpointed": is_checkpointed}
    assert paused[0] == paused[1]
    assert (calls()["activation_budget"], savings(calls)) == (2, LEVELS["least"])


def test_a_budget_warns_where_there_is_no_buffer_pool(monkeypatch):
    monkeypatch.setattr(recompute_planner, "pool_problem", lambda: "it needs Linux")
    held_to(model := make(), "least")
    with pytest.warns(UserWarning, match="no buffer pool: it needs Linux. Call trainboost.return_freed_memory"):
        gradients(model, batch())


def test_the_pages_that_steps_keep_resident_stay_within_the_budget():
    if not has_pool():
        pytest.skip("there is no buffer pool here")
    calls = held_to(model := make(hidden_size=256, intermediate_size=1024, num_hidden_layers=8), "48MiB")
    release_buffers()
    for length in (640, 500, 580):
        gradients(model, batch(length))
    assert "recomputation" in savings(calls)
    assert parse_size("24MiB") < idle_bytes() <= 1.15 * parse_size("48MiB")
