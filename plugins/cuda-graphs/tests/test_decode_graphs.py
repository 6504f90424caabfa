"""A rollout whose steps are replayed gives stock's tokens."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import get_peft_model

from trainboost import AccelerationFramework
from trainboost_devtools.hooks import unnoticed
from trainboost_devtools.pretend_gpu import counting, kernel_time
from trainboost_kit.testing.models import MIXTURES, lora_config, padded_batch, random_examples, tiny_model


def pair(family="llama", when="always", dropout=0.0, **plugins):
    """A stock model, ours, and a function that gives the record of decoding."""
    stock = get_peft_model(tiny_model(family), lora_config(lora_dropout=dropout)).cuda().eval()
    training = {"attention": {"padding_free": {}}, "cuda_graphs": {"when": when}, **plugins}
    framework = AccelerationFramework({"plugins": {"training": training}})
    ours = framework.augmentation(copy.deepcopy(stock))[0]
    return stock, ours, lambda: framework.report()["CudaGraphsPlugin"].patches.get("decode_graphs")


def generate(model, prompts=2, **options):
    batch = padded_batch(random_examples(prompts, prefix=7), "left")
    torch.manual_seed(1)
    options = {"max_new_tokens": 9, "eos_token_id": None, "do_sample": True, **options}
    return model.generate(**{name: batch[name].cuda() for name in ("input_ids", "attention_mask")}, **options)


def assert_same_tokens(stock, ours, **options):
    assert torch.equal(generate(ours, **options), generate(stock, **options))


INTERPRETED = [pytest.mark.slow, pytest.mark.pretend_gpu]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("qwen3", marks=pytest.mark.pretend_gpu(triton="off")),
        *(pytest.param(each, marks=INTERPRETED) for each in ("llama", "gemma2", "gpt_oss", "qwen3_moe")),
    ],
)
def test_a_replayed_token_costs_few_launches_and_no_wait(family):
    experts = {"moe": {"megablocks": {}}} if family in MIXTURES else {}
    stock, ours, record = pair(family, fused_ops_and_kernels={}, **experts)
    counts = []

    def between_steps(ids, scores, **unused):
        counts.append((found.launches, len([each for each in found.waits if "/trainboost_" in each.where])))
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    options = {"max_new_tokens": 7, "eos_token_id": 131, "do_sample": False}
    with counting() as found:
        tokens = generate(ours, stopping_criteria=[between_steps], **options)
    assert torch.equal(tokens, generate(stock, **options))
    assert (record().calls, record().fallbacks) == (2, {})
    assert counts[-1][0] - counts[-2][0] < 40  # nearly all are those of transformers' loop
    assert counts[-1][1] == counts[-3][1]


@pytest.mark.pretend_gpu(triton="off")
def test_finished_rows_leave_the_cache_grows_and_all_memory_comes_back(monkeypatch):
    (stock, ours, record), states = pair(), []
    monkeypatch.setattr("trainboost_padding_free.patches.decoder._MAX_REFERENCE_WASTE", 100)
    ours.lm_head.register_forward_pre_hook(unnoticed(lambda head, args: states.append(args[0])))
    assert_same_tokens(stock, ours, num_return_sequences=20, eos_token_id=list(range(1, 131, 9)), max_new_tokens=25)
    assert len({each.data_ptr() for each in states}) == len(states)  # no replay overwrites what the hook has kept
    sizes = sorted({len(each) for each in states[4:]})
    assert 2 <= len(sizes) <= 3
    assert sizes[0] <= 20
    states.clear()
    calls, reserved = record().calls, torch.cuda.memory_reserved()
    monkeypatch.setattr("trainboost_cuda_graphs.decoding.POOL_SHARE", 0)
    assert_same_tokens(stock, ours, max_new_tokens=70)
    assert record().calls - calls == 69 - 2 - 2 * 2  # after the first steps, two graphs are captured and checked
    states.clear()
    assert torch.cuda.memory_reserved() == reserved


@pytest.mark.pretend_gpu(triton="off")
def test_weights_may_change_between_rollouts_and_within_one():
    stock, ours, record = pair(fused_ops_and_kernels={})

    def move(model):
        for weight in model.parameters():
            weight.data = weight.data * 1.2

    for change in (lambda model: None, move, lambda model: model.merge_adapter()):
        change(stock), change(ours)
        with torch.autocast("cuda", dtype=torch.float32):
            assert_same_tokens(stock, ours)
    assert (record().calls, record().fallbacks) == (12, {})

    def changing(model, change):
        steps = iter(range(99))

        def criterion(ids, scores, **unused):
            if next(steps) == 5:
                change(model)
            return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

        return generate(model, stopping_criteria=[criterion])

    for change in (move, lambda model: model.base_model.disable_adapter_layers()):
        assert torch.equal(changing(ours, change), changing(stock, change))
    assert record().fallbacks == {"the model changed during the rollout": 6}


@pytest.mark.pretend_gpu(triton="off")
def test_dropout_draws_what_eager_steps_draw():
    _, ours, record = pair(dropout=0.3, attention={"padding_free": {"always_unpad": True}})
    generate(ours.train(), max_new_tokens=1)
    replayed = generate(ours)
    assert record().calls == 4
    ours.model.model.norm.register_forward_hook(lambda *args: None)
    assert torch.equal(generate(ours), replayed)
    assert record().fallbacks == {"a module has a hook or forward of yours": 8}


@pytest.mark.pretend_gpu(triton="off")
@pytest.mark.parametrize(("fault", "reason"), [("frozen", "differs from an eager run"), ("waits", "can't be captured")])
def test_a_graph_that_fails_is_reported_and_not_tried_again(monkeypatch, fault, reason):
    stock, ours, record = pair()

    def rsqrt(x, sound=torch.rsqrt):
        if fault == "waits":
            x.sum().item()
        return sound(x) * (2 if torch.cuda.is_current_stream_capturing() else 1)

    monkeypatch.setattr(torch, "rsqrt", rsqrt)
    with pytest.warns(UserWarning, match=reason) as caught:
        assert_same_tokens(stock, ours), assert_same_tokens(stock, ours)
    assert len([each for each in caught if reason in str(each.message)]) == 1
    assert not record().calls
    assert reason in str(record().fallbacks)


@pytest.mark.pretend_gpu(triton="off")
def test_it_replays_only_where_the_host_is_the_limit():
    stock, ours, record = pair(when="host_bound")
    assert_same_tokens(stock, ours)
    assert record().calls == 4
    stock, ours, record = pair(when="host_bound")
    with kernel_time(1):
        assert_same_tokens(stock, ours)
    assert (record().calls, record().fallbacks) == (0, {"the GPU is the limit, not the host": 6})


@pytest.mark.pretend_gpu(triton="off")
def test_recurrent_layers_and_a_second_thread_decode_eagerly():
    stock, ours, record = pair("qwen3_5_text", fused_ops_and_kernels={})
    assert_same_tokens(stock, ours)
    assert list(record().fallbacks) == ["recurrent layers carry their state in new tensors"]
    (stock, ours, record), meeting = pair(), threading.Barrier(2, timeout=30)

    def meet(ids, scores, **unused):
        meeting.wait()
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(generate, ours, stopping_criteria=[meet], do_sample=False) for _ in range(2)]
    assert all(torch.equal(job.result(), generate(stock, do_sample=False)) for job in jobs)
    assert list(record().fallbacks) == ["a capture would disturb another thread that uses the model"]
    assert_same_tokens(stock, copy.deepcopy(ours))
