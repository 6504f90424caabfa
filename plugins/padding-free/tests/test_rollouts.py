"""`generate` on our cache gives stock's tokens."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from op_cases.padding_free import dense_attention
from transformers import DynamicCache, LogitsProcessorList

from trainboost_devtools.hooks import unnoticed
from trainboost_devtools.pretend_gpu import counting, kernel_time
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.kernels.cpu_graph import CpuGraph
from trainboost_kit.testing.cases import Maker, relative_error
from trainboost_kit.testing.models import FAMILIES, MIXTURES, padded_batch, random_examples, tiny_model, tiny_tokenizer
from trainboost_padding_free.ops.decoding import ATTEND_NEW_TOKENS
from trainboost_padding_free.ops.prefix_cache import PrefixCache
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

ENDS = list(range(1, 131, 9))  # so many that rows finish at different steps


def prompts(side="left"):
    """Three prompts with a common start, each twice."""
    batch = padded_batch(2 * random_examples(3, prefix=7), side)
    return {name: batch[name] for name in ("input_ids", "attention_mask")}


def generate(model, inputs=None, **options):
    torch.manual_seed(1)
    return model.eval().generate(**(inputs or prompts()), **{"max_new_tokens": 9, "eos_token_id": ENDS, **options})


@pytest.mark.one_each("family")
@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("family", [*FAMILIES, *MIXTURES, "gpt2", "gpt_neox"])
def test_each_family_gives_stock_tokens(unpad, family, do_sample):
    stock, ours = tiny_model(family), tiny_model(family)
    records = unpad(ours)
    assert torch.equal(generate(ours, do_sample=do_sample), generate(stock, do_sample=do_sample))
    assert records()["rollouts"].calls == 1


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6, "top_k": 9, "top_p": 0.9, "min_p": 0.02},
        {"repetition_penalty": 1.6, "no_repeat_ngram_size": 2, "min_new_tokens": 4},
        {"bad_words_ids": [[5], [7, 8]], "suppress_tokens": [3], "forced_eos_token_id": 1},
        {
            "logits_processor": LogitsProcessorList(
                [lambda ids, scores: scores + (ids[:, -2:-1] % 5) * scores.roll(1, 1)]
            )
        },
        {"num_return_sequences": 3},
        {"guidance_scale": 1.5},  # its processor calls the model too
        {"eos_token_id": None, "max_new_tokens": 70},  # the cache grows
    ],
    ids=lambda options: next(iter(options)),
)
def test_sampling_draws_what_stock_draws(unpad, options):
    stock, ours = tiny_model(), tiny_model()
    records = unpad(ours)
    assert torch.equal(generate(ours, do_sample=True, **options), generate(stock, do_sample=True, **options))
    assert records()["rollouts"].calls == 1


def test_each_distinct_token_runs_once_and_finished_rows_not_at_all(unpad, monkeypatch):
    model, seen, replay = tiny_model(), [], CpuGraph.replay
    unpad(model)
    model.model.layers[0].register_forward_pre_hook(
        unnoticed(lambda layer, args: seen.append(args[0].shape[:2].numel()))
    )
    generate(model)  # the first call also compares with stock
    seen.clear()
    monkeypatch.setattr(CpuGraph, "replay", lambda graph: seen.append(len(graph.output[0])) or replay(graph))
    tokens = generate(model, do_sample=True)[:, prompts()["input_ids"].shape[1] :]
    assert seen[0] == 7 + sum(len(each["input_ids"]) - 7 for each in random_examples(3, prefix=7))
    running = (torch.isin(tokens, torch.tensor(ENDS)).cumsum(1) == 0).sum(0)[:-1].tolist()
    assert seen[1:] == running
    assert running[-1] < 6


@pytest.mark.pretend_gpu(triton="off")
def test_a_decoded_token_adds_no_wait_and_finished_rows_still_leave(unpad):
    stock, ours, rows = tiny_model().cuda(), tiny_model().cuda(), []
    inputs = {name: each.cuda() for name, each in prompts().items()}
    unpad(ours)
    generate(ours, inputs)
    ours.model.norm.register_forward_pre_hook(unnoticed(lambda norm, args: rows.append(len(args[0]))))

    def our_waits(tokens):
        with counting() as counts, kernel_time(1):
            found = generate(ours, inputs, do_sample=True, max_new_tokens=tokens)
        assert torch.equal(found, generate(stock, inputs, do_sample=True, max_new_tokens=tokens))
        return [wait for wait in counts.waits if "/transformers/" not in wait.where]

    assert our_waits(1) == our_waits(9)
    assert rows[-1] < rows[-8]


@pytest.mark.pretend_gpu(triton="off")
def test_finished_rows_leave_though_their_mask_always_arrives_a_step_late(unpad, monkeypatch):
    def late_event():
        return SimpleNamespace(query=partial(next, iter([False]), True))

    stock, ours, rows = tiny_model().cuda(), tiny_model().cuda(), []
    inputs = {name: each.cuda() for name, each in prompts().items()}
    unpad(ours)
    ours.model.norm.register_forward_pre_hook(unnoticed(lambda norm, args: rows.append(len(args[0]))))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: SimpleNamespace(record_event=late_event))
    assert torch.equal(generate(ours, inputs, do_sample=True), generate(stock, inputs, do_sample=True))
    assert rows[-1] < 6


def test_stop_strings_a_streamer_and_an_error_midway_are_as_in_stock(unpad):
    stock, ours, tokenizer = tiny_model(), tiny_model(), tiny_tokenizer()
    records = unpad(ours)

    def fail(ids, scores, **unused):
        if ids.shape[1] > prompts()["input_ids"].shape[1] + 3:
            raise KeyboardInterrupt
        return torch.zeros(len(ids), dtype=torch.bool)

    def streamed(model, **options):
        tokens = []
        generate(model, do_sample=True, streamer=SimpleNamespace(put=tokens.append, end=list), **options)
        return torch.stack(tokens[1:], 1)

    with pytest.raises(KeyboardInterrupt):
        generate(ours, stopping_criteria=[fail])
    plain = streamed(stock)
    stops = {"stop_strings": [tokenizer.decode(plain[row, row]) for row in (1, 3)], "tokenizer": tokenizer}
    for ends in (ENDS, None):
        assert torch.equal(streamed(ours, eos_token_id=ends, **stops), streamed(stock, eos_token_id=ends, **stops))
    assert not torch.equal(streamed(stock, **stops), plain)
    assert records()["rollouts"].calls == 2


def test_returned_scores_and_logits_are_stocks_in_finished_rows_too(unpad):
    stock, ours = tiny_model(), tiny_model()
    unpad(ours)
    options = dict.fromkeys(("do_sample", "return_dict_in_generate", "output_scores", "output_logits"), True)
    found, expected = generate(ours, **options), generate(stock, **options)
    torch.testing.assert_close((found.scores, found.logits), (expected.scores, expected.logits))


def test_two_threads_generate_at_once_while_a_third_scores(unpad):
    stock, ours, meeting = tiny_model().eval(), tiny_model().eval(), threading.Barrier(3, timeout=30)
    records, batch = unpad(ours), padded_batch(random_examples(2))
    inputs = [prompts(), {name: each[1:4] for name, each in prompts().items()}]

    def meet(ids, scores, **unused):
        meeting.wait()
        meeting.wait()
        return torch.zeros(len(ids), dtype=torch.bool)

    def score():
        for _ in range(4):
            meeting.wait()
            loss = ours(**batch, use_cache=False).loss
            meeting.wait()
        return loss

    options = {"max_new_tokens": 4, "min_new_tokens": 4}
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(generate, ours, each, stopping_criteria=[meet], **options) for each in inputs]
        torch.testing.assert_close(pool.submit(score).result(), stock(**batch).loss)
    for job, each in zip(jobs, inputs, strict=True):
        assert torch.equal(job.result(), generate(stock, each, **options))
    assert records()["rollouts"].calls == 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda: {"num_beams": 2}, "neither greedy nor sampling"),
        (lambda: {"use_cache": False}, "another kind of cache"),
        (lambda: {"past_key_values": DynamicCache()}, "its own cache"),
        (lambda: {"inputs": prompts("right")}, "elsewhere than on the left"),
    ],
)
def test_other_settings_run_stock_and_are_reported(unpad, options, reason):
    stock, ours = tiny_model(), tiny_model()
    records = unpad(ours)
    assert torch.equal(generate(ours, **options()), generate(stock, **options()))
    assert not records()["rollouts"].calls
    assert reason in str(records()["rollouts"].fallbacks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"window": 11, "softcap": 1.5, "sinks": torch.linspace(-1, 2, 6)}], ids=len)
@pytest.mark.parametrize("name", ["reference", "native", "triton"])
@pytest.mark.one_each(name="triton")
def test_attention_on_the_cache_against_float64(name, options, dtype):
    context = pytest.importorskip("trainboost_kit.testing.interpreter").interpreted if name == "triton" else nullcontext
    torch.manual_seed(0)
    make, settings = Maker(dtype), Settings(0.3, **options)
    paths = [np.r_[0:70, 70:79], np.r_[0:70, 79:80], np.r_[0:70], np.r_[80:85]]
    prompt, new = [make(85, 2, 24, grad=False) for _ in range(2)], [make(4, 2, 2, 24, grad=False) for _ in range(2)]
    cache, query = PrefixCache(paths, 5), make(4, 6, 24, grad=False)
    cache.admit([tuple(each.flatten(1) for each in prompt)], dict(enumerate(paths)), [])
    with use_backend(name), context():
        for step in range(2):
            rows = cache.start_step(torch.device("cpu")).rows
            found = cache.attend(query[rows, :, None], *(each[rows, step, :, None] for each in new), settings)
            cache.drop(np.array([False, True, False, False]))
    assert ATTEND_NEW_TOKENS.last_backend == name
    for ours, row in zip(found, rows.tolist(), strict=True):
        keys = [torch.cat((old[paths[row]], own[row])).double() for old, own in zip(prompt, new, strict=True)]
        exact = dense_attention(query[row, None].double(), *keys, Spans([1], [len(keys[0])]), settings)
        assert relative_error(ours, exact) < 4 * torch.finfo(dtype).eps
