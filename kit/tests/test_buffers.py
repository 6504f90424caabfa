"""The pool of CPU buffers, judged by bytes, page faults and the contents of tensors."""

import copy
import io
import pickle
import platform
import random
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

from trainboost import allocator
from trainboost_kit.compat.cpu_allocator import CHECKED_VERSIONS
from trainboost_kit.compat.torch import FakeTensorMode
from trainboost_kit.host import buffers
from trainboost_kit.host.buffers import POOL_CALLBACK, has_pool, idle_bytes, pool_buffers, pool_problem, release_buffers
from trainboost_kit.host.memory import MIB
from trainboost_kit.host.tensor_memory import StorageCounter

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="the pool needs Linux")

PAGE = 2 * MIB
X = torch.ones(1)
VERSION = ".".join(torch.__version__.split(".")[:2])


class Runs(nn.Module):
    """A model whose forward is whatever function it is given."""

    def __init__(self):
        super().__init__()
        pool_buffers(self)

    def forward(self, x, function):
        return function()


@pytest.fixture(autouse=True)
def empty_pool(monkeypatch):
    monkeypatch.setattr(allocator, "returns_freed_memory", False)
    # With this, the tests try the pool on a torch that is newer than any checked so far.
    monkeypatch.setattr(buffers, "CHECKED_VERSIONS", (*CHECKED_VERSIONS, VERSION))
    if not has_pool():
        buffers._install.cache_clear()
    assert pool_problem() is None
    for finalizer in [*buffers._TRAINING.values()]:  # as if the models of earlier tests had been dropped
        finalizer()
    buffers._PASSES.clear()


def filled(size, value=1.0):
    return torch.full((size // 4,), value)


def faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def resident():
    return psutil.Process().memory_info().rss


def poison(model):
    """Overwrites whatever is free, in blocks small enough for any gap."""
    model(X, lambda: [filled(MIB // 8, torch.nan) for _ in range(8 * (idle_bytes() // MIB + 8))] and None)


def test_torchs_headers_have_the_layouts_that_the_pool_assumes(tmp_path):
    root, source = Path(torch.__file__).parent, Path(__file__).with_name("allocator_layout.cpp")
    flags = f"-I{root}/include", f"-L{root}/lib", "-lc10", f"-Wl,-rpath,{root}/lib"
    subprocess.run(["c++", "-std=c++20", source, *flags, "-o", tmp_path / "probe"], check=True)
    assert subprocess.run([tmp_path / "probe"]).returncode == 0


def test_the_pinned_torch_has_a_pool_and_an_unchecked_one_has_none(monkeypatch):
    pins = (Path(__file__).parents[2] / "requirements.txt").read_text()
    assert any(f"torch=={version}." in pins for version in CHECKED_VERSIONS)
    monkeypatch.setattr(torch, "__version__", "2.110.0")
    assert "only for torch 2.11 to" in buffers._install.__wrapped__()


def test_batches_of_any_length_reuse_the_pages_of_the_longest():
    model, lengths = Runs(), random.Random(0)
    weights = [torch.ones(1, requires_grad=True) for _ in range(4)]

    def step(size):
        def forward():
            x = filled(size)
            for weight in weights:
                x = x + (x * weight).relu()
            return x.sum()

        model(X, forward).backward()

    with StorageCounter() as counter:
        step(8 * MIB)
    kept, before = idle_bytes(), faults()
    assert counter.peak_bytes - 2 * PAGE <= kept <= counter.peak_bytes + 2 * PAGE
    for _ in range(10):
        step(lengths.randrange(MIB, 8 * MIB))
    assert faults() - before < 200  # of some 100,000 small pages, or 700 huge ones
    assert idle_bytes() == kept


def test_the_pool_does_not_grow_when_its_gaps_are_too_small():
    def leave_gaps():
        blocks = [filled(8 * MIB) for _ in range(8)]
        del blocks[::2]
        before = resident()
        blocks.append(filled(24 * MIB))
        assert resident() - before <= 3 * PAGE
        assert all(each.min() == 1 for each in blocks)

    Runs()(X, leave_gaps)


def test_blocks_never_overlap_in_any_thread():
    model = Runs()

    def churn(seed):
        choices, live = random.Random(seed), {}
        for turn in range(300):
            value = seed * 1000.0 + turn
            live[value] = filled(choices.choice([MIB // 8, choices.randrange(MIB // 8, 3 * MIB)]), value)
            if turn % 50 == 0:
                release_buffers()
            if len(live) > 12:
                low, high = live.pop(value := choices.choice([*live])).aminmax()
                assert low == value == high
        return live

    with ThreadPoolExecutor(3) as threads:
        found = [*threads.map(lambda seed: model(X, lambda: churn(seed)), range(3))]
    poison(model)
    assert all(each.eq(value).all() and each.data_ptr() % 64 == 0 for live in found for value, each in live.items())


def test_a_buffer_is_not_reused_while_anything_refers_to_it():
    model, weight = Runs(), torch.ones(1, requires_grad=True)

    def forward():
        return filled(MIB, 2.0)[5:9], filled(MIB, 3.0).numpy(), (filled(MIB, 4.0) * weight).mean()

    view, array, loss = model(X, forward)
    poison(model)
    release_buffers()
    loss.backward()
    assert view.eq(2).all()
    assert (array == 3).all()
    assert weight.grad == 4


def test_a_pooled_tensor_behaves_as_any_other():
    model = Runs()
    model(X, lambda: filled(16 * MIB).sum())
    before = idle_bytes()
    tensor = model(X, lambda: filled(4 * MIB))
    assert idle_bytes() < before
    torch.save(tensor, file := io.BytesIO())
    assert tensor.untyped_storage().nbytes() == 4 * MIB
    assert file.tell() < 4 * MIB + 4096
    copies = [pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor), tensor.to_mkldnn().to_dense()]
    copies += [tensor.clone().share_memory_(), tensor.clone().resize_(2 * MIB)[:MIB]]
    small = X.expand(8).to_mkldnn()  # oneDNN frees torch's blocks and the pool's through one function
    poison(model)
    assert all(each.equal(tensor) for each in copies)
    assert small.to_dense().sum() == 8


def test_a_lazy_clone_is_copied_on_its_first_write():
    model = Runs()
    first = model(X, lambda: filled(MIB))
    second, third = torch._lazy_clone(first), torch._lazy_clone(first)
    second.add_(1)
    del first
    poison(model)
    assert second.eq(2).all()
    assert third.add_(2).eq(3).all()


@pytest.mark.slow
@pytest.mark.pretend_gpu(triton="stub")
def test_a_model_on_a_gpu_opens_no_pass_and_pooled_tensors_can_be_pinned():
    model = Runs()
    model(X.cuda(), lambda: filled(8 * MIB).sum())
    assert idle_bytes() == 0
    pinned = model(X, lambda: filled(8 * MIB).pin_memory())
    poison(model)
    assert pinned.is_pinned()
    assert pinned.cuda().eq(1).all()


@pytest.mark.filterwarnings("ignore:.*(fork|worker process)")
def test_forked_workers_see_their_data_and_inherit_no_idle_pages():
    model = Runs()
    rows = model(X, lambda: [filled(MIB, float(index)) for index in range(4)])
    poison(model)

    def collate(batch):
        return idle_bytes(), model(X, lambda: batch[0] + 1)

    found = [*DataLoader(rows, num_workers=1, collate_fn=collate, multiprocessing_context="fork", timeout=60)]
    poison(model)
    assert found[0][0] == 0
    assert all(each.eq(index + 1).all() and rows[index].eq(index).all() for index, (_, each) in enumerate(found))


def test_the_users_own_tensors_are_not_kept():
    model = Runs()
    model(X, lambda: filled(8 * MIB).sum())
    kept, before = idle_bytes(), resident()
    filled(96 * MIB)
    assert idle_bytes() == kept
    assert resident() - before < 4 * PAGE
    with ThreadPoolExecutor(1) as thread:
        elsewhere = thread.submit(filled, 8 * MIB).result()
    assert idle_bytes() == kept
    assert elsewhere.min() == 1


def test_memory_goes_back_when_the_last_model_is_dropped():
    models = [Runs(), copy.deepcopy(Runs())]
    models[0](X, lambda: None)
    while models:
        models[-1](X, lambda: filled(64 * MIB).sum())
        before = resident()
        assert idle_bytes() >= 64 * MIB
        models.pop()
        assert idle_bytes() == 0
        assert before - resident() >= 60 * MIB


def test_inference_reuses_buffers_only_within_a_pass():
    def fail():
        filled(8 * MIB)
        raise ValueError(idle_bytes() >= 8 * MIB)

    model = Runs()
    with torch.no_grad(), pytest.raises(ValueError, match="True"):
        model(X, fail)
    assert idle_bytes() == 0


def test_results_kept_from_many_passes_take_no_more_than_their_size():
    def forward():
        scratch = [filled(size * share) for share in (4, 3, 1)]
        scratch[0] = filled(4 * size)
        return filled(size)

    model, size, before = Runs(), PAGE + MIB // 8, resident()
    with torch.no_grad():
        kept = [model(X, forward) for _ in range(40)]
    assert resident() - before < 1.25 * len(kept) * size


@pytest.mark.slow
def test_a_pool_that_has_gone_quiet_empties_itself():
    model = Runs()
    for _ in range(2):  # its thread ends, and starts again
        kept = model(X, lambda: (filled(64 * MIB) + 1)[:MIB].clone())
        assert idle_bytes() >= 64 * MIB
        deadline = time.monotonic() + 120
        while idle_bytes() and time.monotonic() < deadline:
            time.sleep(0.5)
        assert idle_bytes() == 0
        assert kept.eq(2).all()


def test_the_next_pass_closes_one_that_was_interrupted():
    def interrupt():
        raise KeyboardInterrupt

    model = Runs()
    with torch.no_grad():
        with pytest.raises(KeyboardInterrupt):
            model(X, interrupt)
        model(X, lambda: filled(8 * MIB).sum())
    assert idle_bytes() == 0


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_memory_is_kept_between_steps_and_goes_back_for_a_checkpoint_and_at_the_end(tmp_path, strategy):
    class Model(nn.Linear):
        def forward(self, x):
            return {"loss": (filled(8 * MIB) * self.bias).mean()}

    class Watch(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            seen.append(idle_bytes())

        def on_save(self, *args, **kwargs):
            saving.append(idle_bytes())

    model, seen, saving = Model(1, 1), [], []
    pool_buffers(model)
    options = {"save_strategy": strategy, "save_steps": 3, "use_cpu": True, "disable_tqdm": True, "report_to": []}
    args = TrainingArguments(tmp_path, per_device_train_batch_size=1, max_steps=4, **options)
    Trainer(model, args, train_dataset=3 * [{"x": X}], callbacks=[POOL_CALLBACK, Watch()]).train()
    assert len(seen) == 4
    assert min(seen[:2]) >= 16 * MIB
    assert saving == [0, 0]
    filled(8 * MIB)
    assert idle_bytes() == 0


def test_a_failed_allocation_raises_torchs_error_and_empties_the_pool():
    model = Runs()
    model(X, lambda: filled(8 * MIB).sum())
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        model(X, lambda: torch.empty(1 << 47, dtype=torch.uint8))
    assert idle_bytes() == 0


@pytest.mark.slow
def test_a_full_address_space_raises_and_the_process_goes_on():
    program = """
import ctypes, psutil, resource, torch
from trainboost_kit.host.buffers import pool_buffers, release_buffers
pool_buffers(model := torch.nn.Identity())
model(torch.ones(1))
malloc, blocks = ctypes.CDLL(None).malloc, []
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (300 << 20), limits[1]))
try:
    while True:
        blocks.append(torch.empty(4 << 20))
except RuntimeError as error:
    print(len(blocks), error)
kept = blocks[::2]
malloc.restype = ctypes.c_void_p
while malloc(32):
    pass
blocks.clear()
release_buffers()
resource.setrlimit(resource.RLIMIT_AS, limits)
assert all(each.fill_(1).sum() == 4 << 20 for each in kept)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert int(done.stdout.split()[0]) >= 16
    assert "can't allocate memory" in done.stdout


def test_the_profiler_sees_every_allocation():
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        Runs()(X, lambda: filled(8 * MIB))
    assert max(event.cpu_memory_usage for event in profile.function_events) == 8 * MIB


def test_fake_and_compiled_calls_open_no_pass():
    pool_buffers(model := nn.Identity())
    pool_buffers(model)
    assert len(model._forward_hooks) == 1
    with FakeTensorMode():
        model(torch.ones(1))
    torch.compile(lambda x: model(x) + 1, backend="eager", fullgraph=True)(X)
    assert not buffers._TRAINING


@pytest.mark.parametrize("how", ["variable", "return_freed_memory"])
def test_the_pool_can_be_turned_off(how, monkeypatch):
    if how == "variable":
        monkeypatch.setenv("TRAINBOOST_BUFFER_POOL", "0")
    else:
        monkeypatch.setattr(allocator, "_glibc", lambda: None)
        allocator.return_freed_memory()
    model = Runs()
    model(X, lambda: filled(8 * MIB).sum())
    assert not has_pool()
    assert idle_bytes() == 0


@pytest.mark.slow
def test_another_allocator_is_left_in_place():
    program = """
import ctypes, torch
from trainboost_kit.host.buffers import has_pool, pool_problem
c10 = ctypes.CDLL(torch._C.__file__)
other = ctypes.CFUNCTYPE(ctypes.c_void_p)(("_ZN3c1028GetDefaultMobileCPUAllocatorEv", c10))()
c10._ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh(ctypes.c_void_p(other), 0)
assert not has_pool() and torch.ones(1 << 20).sum() == 1 << 20
print(pool_problem())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "has been replaced" in done.stdout
