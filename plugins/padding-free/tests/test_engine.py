"""Both engines give the tokens and scores that a stock model gives for each prompt alone."""

import copy
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice

import numpy as np
import pytest
import torch
from peft import PrefixTuningConfig, PromptTuningConfig, get_peft_model

from trainboost import AccelerationFramework, ConfigurationError
from trainboost_devtools.hooks import unnoticed
from trainboost_kit.kernels.cpu_graph import CpuGraph
from trainboost_kit.models.engine import Completion, Sampling, engine_of
from trainboost_kit.models.generation import NotFiniteError
from trainboost_kit.testing.models import FAMILIES, MIXTURES, VOCAB, lora_config, random_examples, tiny_model
from trainboost_kit.testing.parity import dense_twin, load_with, train_two_steps
from trainboost_padding_free.ops.prompt_pool import PromptPool

ENDS = list(range(1, VOCAB, 9))  # so many that rows finish at different steps
SHOTS = list(range(20, 31))
DEFAULTS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}, "moe": {"megablocks": {}}}


def prompts(count=7, seed=0):
    """After a common start, except the last. The third is a prefix of the fifth, and the fourth repeats the first."""
    random = np.random.default_rng(seed)
    found = [SHOTS + random.integers(2, VOCAB, random.integers(1, 9)).tolist() for _ in range(count - 1)]
    found[3], found[4] = found[0], [*found[2], 7, 8]
    return [*found, [5]]


def choices(count=7):
    return [(each, [[4], [5, 6, 7], [5, 6, 9, 3], [], [5, 6]]) for each in prompts(count)]


def model_of(family="llama", ends=ENDS, **overrides):
    model = tiny_model(family, **overrides).eval()
    model.generation_config.eos_token_id = ends
    return model


def alone(stock, prompt, limit, index=0, **options):
    ids = torch.tensor([prompt], device=stock.device)
    tokens = stock.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, **options)
    tokens = tokens[0, len(prompt) :].tolist()
    has_ended = tokens[-1] in (stock.generation_config.eos_token_id or ())
    return Completion(index, tokens[:-1] if has_ended else tokens, not has_ended)


def assert_answers(engine, stock, batch_size=3, limit=9, rows=None):
    rows = rows or prompts()
    expected = [alone(stock, each, limit, index) for index, each in enumerate(rows)]
    assert sorted(engine.generate(iter(rows), limit, batch_size)) == expected


@torch.no_grad()
def assert_scores(engine, stock):
    for (prompt, options), found in zip(choices(), engine.score(iter(choices())), strict=True):
        for option, ours in zip(options, found, strict=True):
            scores = stock(torch.tensor([prompt + option], device=stock.device)).logits[0].log_softmax(-1).cpu()
            expected = scores[-len(option) - 1 : -1][range(len(option)), option]
            torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)


def assert_chats(engine, stock):
    """A next turn, a rewritten one, and the same again."""
    first = prompts()[1]
    turn = [*first, *alone(stock, first, 6).tokens, 3, 4]
    for prompt in (first, turn, [*turn[:5], 9, 9], [*turn[:5], 9, 9]):
        assert list(engine.stream(prompt, 6)) == alone(stock, prompt, 6).tokens


def assert_all(model, stock):
    for check in (assert_answers, assert_scores, assert_chats):
        check(engine_of(model), stock)


def count_tokens(model):
    """The tokens of each call of the layers, that isn't a replay."""
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(unnoticed(lambda _, args: seen.append(args[0].shape)))
    return seen


def slow_but(quick, families):
    return [each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in families]


@pytest.fixture(params=["stock", "fast"])
def either(request, unpad):
    return lambda model: (request.param == "stock" or unpad(model)) and engine_of(model)


@pytest.mark.parametrize("family", slow_but(["gemma2"], [*FAMILIES, *MIXTURES, "cohere", "gpt2", "gpt_neox"]))
def test_each_family_equals_stock(unpad, monkeypatch, family):
    monkeypatch.setattr("trainboost_padding_free.patches.engine.PASS_TOKENS", 25)
    monkeypatch.setattr("trainboost_padding_free.patches.batching.PASS_TOKENS", 12)
    monkeypatch.setattr("trainboost_padding_free.patches.engine._HEAD_ROWS", 5)
    stock, ours = model_of(family), model_of(family)
    records = unpad(ours)
    assert_all(ours, stock)
    assert (records()["engine"].calls, records()["engine"].fallbacks) == (18, {})


@pytest.mark.parametrize("family", slow_but(["llama"], ["llama", "mistral", "lfm2", "qwen3_5_text", "falcon_h1"]))
def test_the_stock_engine_equals_stock(family):
    assert_all(model_of(family), model_of(family))


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 5, "long_factor": [5.0] * 5, "rope_theta": 100.0}


@pytest.mark.slow_where(family="xlstm")
@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("rwkv", {"attention_hidden_size": 40}, {}),
        ("xlstm", {"hidden_size": 128, "num_heads": 2, "num_blocks": 2}, {}),
        ("bart", {"decoder_layers": 2, "decoder_attention_heads": 4, "forced_eos_token_id": None}, {}),
        ("llama", {"rope_parameters": {**LONGROPE, "original_max_position_embeddings": 16}}, {}),
        ("llama", {"ends": [45]}, {"no_repeat_ngram_size": 1}),
        ("llama", {"ends": list(range(1, VOCAB, 2))}, {"min_length": 6}),
    ],
)
def test_a_batch_changes_no_answer_where_padding_would(family, config, settings):
    (model := model_of(family, **config)).generation_config.update(**settings)
    assert_answers(engine_of(model), model, 9, 5, [[*SHOTS, *SHOTS], [42], [5], [6, 7], [9, 8], [44]])


@pytest.mark.slow_where(count=60)
@pytest.mark.parametrize(("count", "batch_size", "ends"), [(20, 10, ENDS), (60, 17, ENDS[:2])])
def test_slots_are_refilled_and_one_recording_serves_many_prompts(unpad, monkeypatch, count, batch_size, ends):
    stock, ours, recorded, record = model_of(ends=ends), model_of(ends=ends), [], CpuGraph.__init__
    unpad(ours)
    assert_answers(engine := engine_of(ours), stock, batch_size, 80, prompts(count))
    seen, waiting = count_tokens(ours), iter(prompts(200))
    monkeypatch.setattr(CpuGraph, "__init__", lambda graph, step: recorded.append(step) or record(graph, step))
    assert len(list(islice(engine.generate(waiting, 9, batch_size), 50))) == 50
    assert len(list(waiting)) >= 150 - 2 * batch_size
    assert {rows for rows, _ in seen} == {1, batch_size}  # prefills, and full steps
    assert 1 <= len(recorded) <= 4


def test_a_shared_prefix_runs_once_and_memory_is_flat(unpad, monkeypatch):
    model, sizes, start = model_of(), [], PromptPool.start_pass
    unpad(model)
    list((engine := engine_of(model)).score(choices()))
    seen, rows = count_tokens(model), [[*SHOTS, 2 + each % 120, 3, 4] for each in range(240)]
    monkeypatch.setattr("trainboost_padding_free.patches.engine.PASS_TOKENS", 20)
    monkeypatch.setattr(
        PromptPool, "start_pass", lambda pool, kept: (start(pool, kept), sizes.append(pool._capacity))[0]
    )
    list(engine.generate(rows, 1, 8))
    assert sum(length for _, length in seen) == len(SHOTS) + 3 * len(rows)
    seen.clear()
    list(engine.score((each, [[5, 6], [5, 7], [8]]) for each in rows))
    assert sum(length for _, length in seen) == len(SHOTS) + 4 * len(rows)
    assert max(sizes) < 50


def test_a_chat_computes_only_what_is_new_even_after_an_abandoned_answer(either):
    stock, ours = model_of(ends=None), model_of(ends=None)
    answer = list((engine := either(ours)).stream(SHOTS, 5))
    seen, turn = count_tokens(ours), [*SHOTS, *answer, 3, 4]
    tokens = engine.stream(turn, 9)
    last = [*turn, next(tokens), next(tokens), 7]
    assert seen[0] == (1, 3)
    tokens.close()
    seen.clear()
    assert list(engine.stream(last, 5)) == alone(stock, last, 5).tokens
    assert seen[0][1] <= 2


@pytest.mark.parametrize("call", [1, 2])
def test_ctrl_c_between_layers_spoils_no_later_answer(unpad, call):
    stock, ours, calls = model_of(ends=None), model_of(ends=None), []
    unpad(ours)
    list((engine := engine_of(ours)).stream(SHOTS, 3))

    def interrupt(layer, args):
        calls.append(layer)
        if len(calls) == call:
            raise KeyboardInterrupt

    ours.model.layers[1].register_forward_pre_hook(unnoticed(interrupt))
    with pytest.raises(KeyboardInterrupt):
        list(engine.stream([*SHOTS, 3, 4, 5, 6], 5))
    assert list(engine.stream([*SHOTS, 3, 4, 5, 6, 7], 5)) == alone(stock, [*SHOTS, 3, 4, 5, 6, 7], 5).tokens


def test_sampling_draws_what_stock_draws(either):
    settings = {"temperature": 1.7, "top_p": 0.9, "top_k": 30, "min_p": 0.02, "repetition_penalty": 1.5}
    stock, engine = model_of(ends=None), either(model_of(ends=None))
    torch.manual_seed(3)
    expected = alone(stock, SHOTS, 20, do_sample=True, **settings)
    torch.manual_seed(3)
    assert list(engine.generate([SHOTS], 20, 4, Sampling(**settings))) == [expected]


@pytest.mark.parametrize("setting", [{"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 1}], ids=str)
def test_the_generation_config_holds(unpad, setting):
    stock, ours = model_of(), model_of()
    records = unpad(ours)
    for each in (stock, ours):
        each.generation_config.update(**setting)
    assert_answers(engine_of(ours), stock)
    assert bool(records()["engine"].calls) == ("repetition_penalty" in setting)


def test_stop_and_the_last_position_end_a_row(either):
    stock, ours = (model_of("gpt2", None, max_position_embeddings=16) for _ in range(2))
    engine, rows = either(ours), [SHOTS, [5], [6], [*SHOTS, 3, 4, 5, 6]]
    found = sorted(engine.generate(rows, 9, 4, stop=lambda index, tokens: index == 2 and len(tokens) == 3))
    expected = [alone(stock, rows[index], limit, index) for index, limit in enumerate([5, 9, 3, 1])]
    assert found == [each._replace(is_cut=each.index != 2) for each in expected]
    for too_long in (engine.generate([[3] * 16], 1, 1), engine.score([([3] * 15, [[4, 5, 6]])])):
        with pytest.raises(ConfigurationError, match="17 positions, and the model has 16"):
            list(too_long)


def test_nan_raises(either):
    list((engine := either(model := model_of())).score(choices()))
    model.lm_head.weight.data[3] = torch.nan
    for results in (engine.generate([SHOTS], 3, 2), engine.score(choices()), engine.stream(SHOTS, 3)):
        with pytest.raises(NotFiniteError):
            list(results)


@pytest.mark.slow
def test_adapters_are_switched_between_engines(unpad):
    stock = get_peft_model(model_of(), lora_config())
    stock.add_adapter("other", lora_config(modules_to_save=["lm_head"]))
    records = unpad(ours := copy.deepcopy(stock))
    for name in ("default", "other", None):
        for each in (stock, ours) if name else ():
            each.set_adapter(name)
        with nullcontext() if name else stock.disable_adapter(), nullcontext() if name else ours.disable_adapter():
            assert_all(ours, stock.eval())
    assert not records()["engine"].fallbacks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: model_of("lfm2"), "recurrent"),
        (
            lambda: get_peft_model(model_of(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
            "virtual",
        ),
        (
            lambda: get_peft_model(model_of(), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
            "virtual",
        ),
        (lambda: get_peft_model(model_of(), lora_config(alora_invocation_tokens=[22, 23])), "row to row"),
    ],
)
def test_other_models_take_the_stock_engine_and_are_reported(make, reason):
    stock = make().eval()
    framework = AccelerationFramework({"plugins": {"training": DEFAULTS}})
    ours = framework.augmentation(copy.deepcopy(stock))[0]
    assert_answers(engine_of(ours), stock)
    assert_scores(engine_of(ours), stock)
    assert_chats(engine_of(ours), stock)
    record = framework.report()["PaddingFreePlugin"].patches["engine"]
    assert not record.calls
    assert reason in str(record.fallbacks)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("bf16", [False, True])
def test_a_model_that_a_trainer_holds(family, bf16):
    adapter = partial(lora_config, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    options = {"peft_config": adapter(), "bf16": bf16, "activation_checkpointing": True}
    framework = {"plugins": {"training": DEFAULTS}}
    model = train_two_steps(model_of(family), random_examples(), framework, **options).trainer.model
    (stock := get_peft_model(model_of(family), adapter()).eval()).load_state_dict(model.state_dict())
    stock.generation_config.eos_token_id = model.generation_config.eos_token_id
    engine = engine_of(model)
    if bf16:
        ours, exact = (torch.cat([*chain(*each.score(choices()))]) for each in (engine, engine_of(stock)))
        assert 1e-4 < (ours - exact).abs().median() < 0.1
        assert len(list(engine.generate(prompts(), 9, 3))) == 7
    else:
        assert_all(model, stock)
    assert not engine._record.fallbacks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugins", "reasons"),
    [
        ({"training": DEFAULTS, "peft": {"quantization": {"bitsandbytes": {"quant_type": "nf4"}}}}, ""),
        ({"training": {**DEFAULTS, "layer_streaming": {"memory_budget": "8GiB", "resident_layers": 0}}}, "streamed"),
    ],
)
def test_packed_and_streamed_weights(tmp_path, plugins, reasons):
    model_of(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    framework = AccelerationFramework({"plugins": plugins})
    stock = dense_twin(tmp_path, {"plugins": plugins if "peft" in plugins else {"training": DEFAULTS}})
    ours, _ = framework.augmentation(load_with(tmp_path, framework).requires_grad_(False))
    assert_all(ours, stock)
    record = framework.report()["PaddingFreePlugin"].patches["engine"]
    assert reasons in str(record.fallbacks)
    assert bool(record.calls) != bool(reasons)


@pytest.mark.slow
def test_only_rows_that_would_change_the_rotary_frequencies_run_stock(unpad):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock, ours = (model_of(rope_parameters=dict(rope), max_position_embeddings=16) for _ in range(2))
    records = unpad(ours)
    assert_answers(engine_of(ours), stock, 1, rows=[[5], SHOTS, [6, 7]])
    assert (records()["engine"].calls, [*records()["engine"].fallbacks.values()]) == (2, [1])


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("qwen3", marks=[pytest.mark.slow, pytest.mark.pretend_gpu(triton="off")]),
        pytest.param("gpt_oss", marks=[pytest.mark.slow, pytest.mark.pretend_gpu]),
    ],
)
def test_on_a_gpu_with_decode_graphs(family):
    stock = get_peft_model(model_of(family), lora_config(target_modules=["q_proj"])).cuda().eval()
    framework = AccelerationFramework({"plugins": {"training": {**DEFAULTS, "cuda_graphs": {"when": "always"}}}})
    assert_all(framework.augmentation(copy.deepcopy(stock))[0], stock)
    assert not framework.report()["PaddingFreePlugin"].patches["engine"].fallbacks
    graphs = framework.report()["CudaGraphsPlugin"].patches["decode_graphs"]
    assert graphs.calls
    assert not graphs.fallbacks


def test_the_head_never_gets_an_empty_input():
    """Kernels leave that to their reference, which for a packed head decodes every weight."""
    stock, sizes = model_of(), []
    model = AccelerationFramework({"plugins": {"training": DEFAULTS}}).augmentation(copy.deepcopy(stock))[0]
    model.lm_head.register_forward_pre_hook(unnoticed(lambda module, args: sizes.append(args[0].numel())))
    assert_scores(engine := engine_of(model), stock)
    assert engine._problem is None
    assert min(sizes) > 0
