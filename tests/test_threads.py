"""Two threads may use one model at once, and two models may share a config."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import FunctionType

import pytest
import torch
from peft import get_peft_model
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from trainboost import AccelerationFramework
from trainboost_devtools.hooks import unnoticed
from trainboost_kit.patching import threads
from trainboost_kit.patching.probing import evaluating
from trainboost_kit.patching.threads import SharedLock
from trainboost_kit.testing.models import enable_checkpointing, lora_config, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients
from trainboost_kit.testing.vision import picture_batch, tiny_vision_model

pytestmark = pytest.mark.filterwarnings("ignore:trainboost")
FIRST, SECOND = (padded_batch(random_examples(3 + seed, seed=seed, prefix=6)) for seed in (0, 1))
TIMEOUT = 20
assert_close = partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)


def boosted(model):
    """The model, and a function that gives a patch's number of calls."""
    framework = AccelerationFramework.from_defaults(model.config)

    def calls(name):
        return sum(each.patches[name].calls for each in framework.report().values() if name in each.patches)

    return framework.augmentation(model)[0], calls


@contextmanager
def paused(module, job, skipped=0):
    """Runs `job` in a thread, which waits before a call of `module` for the length of the block. Gives its future."""
    arrived, may_go, main, seen = threading.Event(), threading.Event(), threading.get_ident(), []

    def wait(*unused):
        if threading.get_ident() != main:
            seen.append(None)
            if len(seen) > skipped:
                arrived.set()
                assert may_go.wait(TIMEOUT)

    with module.register_forward_pre_hook(unnoticed(wait)), ThreadPoolExecutor(1) as pool:
        future = pool.submit(job)
        try:
            assert arrived.wait(TIMEOUT), future.result(0)
            yield future
            assert not future.done(), "the paused thread gave up, so the two calls didn't overlap"
        finally:
            may_go.set()


def without_labels(batch):
    return {name: each for name, each in batch.items() if name != "labels"}


def train(model, batch):
    return torch.autograd.grad(model(**batch).loss, [each for each in model.parameters() if each.requires_grad])


def score(model, batch):
    with torch.no_grad():
        return model(**batch).loss


def infer(model, batch):
    with torch.no_grad():
        return model(**without_labels(batch)).logits


def read_late(model, batch):
    return model(**batch).logits.detach()


def generate(model, batch):
    prompts = {name: each.flip(1) for name, each in without_labels(batch).items()}
    return model.generate(**prompts, max_new_tokens=3, min_new_tokens=3, do_sample=False, pad_token_id=0)


def assert_same(job, found, expected):
    if job is train:
        assert_parity(dict(enumerate(found)), dict(enumerate(expected)))
    else:
        assert_close(found, expected)


@pytest.mark.parametrize("second", [train, score, infer, read_late, generate])
@pytest.mark.parametrize("first", [train, generate])
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_a_whole_call_falls_inside_another_threads(family, first, second):
    stock, (ours, calls) = tiny_model(family).train(), boosted(tiny_model(family).train())
    generate(ours, FIRST)  # the first-batch checks
    with paused(ours.model.layers[-1].mlp, partial(first, ours, FIRST)) as other:
        assert_same(second, second(ours, SECOND), second(stock, SECOND))
    assert_same(first, other.result(), first(stock, FIRST))
    jobs = [first, second]
    assert calls("unpadding") == sum(each in (train, score, read_late) for each in jobs)
    assert calls("lm_head") == sum(each in (train, read_late) for each in jobs)
    assert calls("rollouts") == 1 + jobs.count(generate)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_keeps_its_own_documents_and_scored_tokens(reentrant):
    add_fused_lm_head = pytest.importorskip("trl.trainer.utils").add_fused_lm_head
    stock, (ours, calls) = tiny_model().train(), boosted(tiny_model().train())
    for model in (stock, ours):
        add_fused_lm_head(model)
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": reentrant})
    first, second = ({**each, "fused_lm_head": True} for each in (FIRST, SECOND))
    loss = ours(**first).loss
    with paused(ours.model.layers[-1].post_attention_layernorm, loss.backward) as other:
        assert_close(score(ours, second), score(stock, second))
    other.result()
    assert_parity({name: each.grad for name, each in ours.named_parameters()}, gradients(stock, first))
    assert (calls("unpadding"), calls("lm_head")) == (2, 2)


def test_a_call_falls_inside_another_threads_first_check():
    stock, (ours, calls) = tiny_model("gemma2").eval(), boosted(tiny_model("gemma2").eval())
    with paused(ours.model.layers[1], partial(score, ours, FIRST), skipped=1) as other:  # in its flat half
        assert_close([job(ours, SECOND) for job in (infer, score)], [job(stock, SECOND) for job in (infer, score)])
    assert_close(other.result(), score(stock, FIRST))
    assert calls("unpadding") == 2


def test_a_call_falls_inside_another_threads_late_read():
    stock, (ours, calls) = tiny_model().eval(), boosted(tiny_model().eval())
    with torch.no_grad():
        logits = ours(**FIRST).logits
    with paused(ours.model.layers[1], logits.detach) as other:
        assert_same(train, train(ours, SECOND), train(stock, SECOND))
    assert_close(other.result(), infer(stock, FIRST))
    assert calls("unpadding") == 2


@pytest.mark.slow
def test_each_thread_has_its_own_pictures():
    stock, (ours, calls) = tiny_vision_model("gemma3").train(), boosted(tiny_vision_model("gemma3").train())
    first, second = picture_batch("gemma3", [0, 1, 0]), picture_batch("gemma3", [1, 1, 0])
    score(ours, first)
    with paused(ours.model.language_model, partial(score, ours, first)) as other:
        assert_close(score(ours, second), score(stock, second))
    assert_close(other.result(), score(stock, first))
    assert calls("unpadding") == 3


def test_a_check_mutes_the_users_hooks_only_in_its_own_thread():
    model, seen = tiny_model().eval(), []
    model.model.norm.register_forward_hook(lambda *unused: seen.append(threading.get_ident()))
    with evaluating(model.model), ThreadPoolExecutor(1) as pool:
        infer(model, FIRST)
        pool.submit(infer, model, FIRST).result(TIMEOUT)
    assert len(seen) == 1
    assert seen != [threading.get_ident()]


def test_a_change_of_the_model_waits_for_running_calls_and_holds_back_new_ones():
    lock, events, inside, may_end = SharedLock(), [], threading.Event(), threading.Event()

    def change():
        with lock.shared(), lock.exclusive():
            events.append("change begins")
            inside.set()
            assert may_end.wait(TIMEOUT)
            events.append("change ends")

    def call():
        with lock.shared():
            events.append("second call")

    with ThreadPoolExecutor(2) as pool:
        with lock.shared():
            pool.submit(change)
            assert not inside.wait(0.05)
            events.append("first call")
        assert inside.wait(TIMEOUT)
        with pytest.raises(TimeoutError):
            pool.submit(call).result(0.05)
        may_end.set()
    assert events == ["first call", "change begins", "change ends", "second call"]


def test_a_call_that_never_ends_is_waited_for_once(monkeypatch):
    lock = SharedLock()
    lock.enter()

    def change():
        with lock.exclusive():
            pass

    with ThreadPoolExecutor(1) as pool:
        for patience in (0, 2 * TIMEOUT):
            monkeypatch.setattr(threads, "_PATIENCE", patience)
            pool.submit(change).result(TIMEOUT)


@pytest.mark.parametrize(
    ("job", "place"),
    [
        (train, "trainboost_padding_free.patches.interface.Settings"),
        (generate, "trainboost_padding_free.patches.interface.Settings"),
        (train, "trainboost_fused_ops.patches.head.score_rows"),
    ],
    ids=["attention", "decoding", "head"],
)
def test_ctrl_c_leaves_nothing_of_the_call_behind(job, place, monkeypatch):
    stock, ours = tiny_model().train(), boosted(tiny_model().train())[0]
    hidden = torch.randn(1, 3, stock.config.hidden_size)
    job(ours, FIRST)

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    def check(backbone):
        with evaluating(backbone):
            pass

    monkeypatch.setattr(place, interrupt)
    with pytest.raises(KeyboardInterrupt):
        job(ours, FIRST)
    assert_close(ours.lm_head(hidden), stock.lm_head(hidden))
    waiting = threading.Thread(target=check, args=[ours.model], daemon=True)
    waiting.start()
    waiting.join(TIMEOUT)
    assert not waiting.is_alive()
    weight = weakref.ref(ours.lm_head.weight)
    del ours
    gc.collect()
    assert weight() is None


def test_the_config_stays_stocks_during_a_call_and_serves_a_second_model():
    ours, calls = boosted(tiny_model().eval())
    other = AutoModelForCausalLM.from_config(ours.config).eval()
    other.load_state_dict(ours.state_dict())
    expected, settings = infer(other, SECOND), dict(vars(ours.config))
    score(ours, FIRST)
    with paused(ours.model.layers[1], partial(score, ours, FIRST)):
        assert vars(ours.config) == settings
        assert all(layer.self_attn.config is ours.config for layer in ours.model.layers)
        assert torch.equal(infer(other, SECOND), expected)
    assert calls("unpadding") == 2


@pytest.mark.parametrize("kind", ["bert", "dots1"])  # masks made in a method, and in lambdas
def test_masks_are_found_wherever_a_forward_makes_them(kind):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": 131, "num_key_value_heads": 2, "first_k_dense_replace": 2, "is_decoder": True}
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes)).eval()
    ours, calls = boosted(copy.deepcopy(stock))
    assert_close(score(copy.deepcopy(ours), FIRST), score(stock, FIRST))
    assert_close(score(ours, FIRST), score(stock, FIRST))
    assert calls("unpadding") == 2  # a copy counts in the same record


def test_later_changes_of_the_config_are_seen():
    stock, (ours, calls) = tiny_model("mistral").train(), boosted(tiny_model("mistral").train())
    train(ours, FIRST)
    for model in (stock, ours):
        model.config.sliding_window = 3
        model.set_attn_implementation("eager")
    assert_same(train, train(ours, FIRST), train(stock, FIRST))
    assert calls("unpadding") == 2
    assert_close(*(each(**without_labels(FIRST), output_attentions=True).attentions for each in (ours, stock)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_during_a_call_runs_flat_on_its_own_config(duplicate):
    stock, ours = (get_peft_model(tiny_model("mistral"), lora_config()).train() for _ in range(2))
    train(boosted(ours)[0], FIRST)
    with paused(ours.get_decoder().norm, partial(score, ours, FIRST)):
        hooks = ours.get_decoder().norm._forward_pre_hooks
        hooks.clear()  # the pause's own can't be pickled
        twin, tokens = duplicate(ours), []
    twin.config.sliding_window = stock.config.sliding_window = 3
    twin.get_decoder().norm.register_forward_pre_hook(unnoticed(lambda module, args: tokens.append(args[0].shape[0])))
    enable_checkpointing(twin)
    assert_same(train, train(twin, SECOND), train(stock, SECOND))
    assert tokens == [1]
    assert ours.config.sliding_window != 3


def test_a_later_forward_of_an_attention_runs_flat_unless_it_needs_a_real_mask():
    stock, (ours, calls) = tiny_model().train(), boosted(tiny_model().train())
    train(ours, FIRST)
    attention, counts = ours.model.layers[0].self_attn, []
    routed = attention.forward

    def reading_the_mask(attention_mask, **kwargs):
        return routed(attention_mask=attention_mask.clone(), **kwargs)

    reading_the_mask = FunctionType(reading_the_mask.__code__, vars(torch), closure=reading_the_mask.__closure__)
    for forward in (reading_the_mask, partial(type(attention).forward, attention), partial(routed), routed):
        attention.forward = forward  # as a library's would be
        for _ in range(2):
            assert_same(train, train(ours, FIRST), train(stock, FIRST))
        counts.append(calls("unpadding"))
    assert counts == [1, 3, 5, 7]


def with_own_forward(model, name):
    module = model.get_submodule(name)
    module.forward = partial(type(module).forward, module)
    return model.train()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_an_attention_whose_forward_was_replaced_first_runs_flat(attention):
    stock, ours = (with_own_forward(tiny_model("mistral"), "model.layers.1.self_attn") for _ in range(2))
    ours, calls = boosted(ours)
    for model in (stock, ours):
        model.set_attn_implementation(attention)
    assert_same(train, train(pickle.loads(pickle.dumps(ours)), FIRST), train(stock, FIRST))
    enable_checkpointing(ours)
    train(ours, FIRST)
    with paused(ours.model.layers[1].self_attn, partial(train, ours, FIRST)) as other:
        assert_same(train, train(ours, SECOND), train(stock, SECOND))
    assert_same(train, other.result(), train(stock, FIRST))
    assert_close(*([job(model.eval(), FIRST) for job in (infer, generate)] for model in (ours, stock)))
    assert (calls("unpadding"), calls("rollouts")) == (3, 1)
    assert ours.model.layers[1].self_attn.config is ours.config


def test_a_text_model_whose_forward_was_replaced_first_runs_flat():
    stock, ours = (with_own_forward(tiny_vision_model("gemma3"), "model.language_model") for _ in range(2))
    ours, calls = boosted(ours)
    assert_close(score(ours, FIRST), score(stock, FIRST))
    assert calls("unpadding") == 1


def test_an_attention_function_of_the_users_is_never_bypassed(monkeypatch):
    def on_long_rows(module, query, *args, **kwargs):
        return sdpa_attention_forward(module, query * (2 if query.shape[2] > 10 else 1), *args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, "mine", on_long_rows)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "mine", sdpa_mask)
    stock, (ours, calls) = tiny_model().train(), boosted(tiny_model().train())
    for attention in ("mine", "sdpa"):
        for model in (stock, ours):
            model.set_attn_implementation(attention)
        assert_same(train, train(ours, FIRST), train(stock, FIRST))
    assert calls("unpadding") == 1
