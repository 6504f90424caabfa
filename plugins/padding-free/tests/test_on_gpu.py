"""On the simulated GPU: which back end is chosen, how each is called, and what a step waits for."""

import sys
import warnings
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from op_cases.padding_free import CASES, attend_by_token
from torch.utils.checkpoint import checkpoint

from trainboost.errors import TrainboostError
from trainboost_devtools.hooks import unnoticed
from trainboost_devtools.pretend_gpu import counting
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.testing.cases import Maker, check_case, run_both_ways
from trainboost_kit.testing.models import enable_checkpointing, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients
from trainboost_padding_free.ops import choice, cudnn, flash
from trainboost_padding_free.ops.attention import backends_that_ran
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

NAMED = {case.name: case for case in CASES}
SHAPE = 131, 4, 2, 24


def run(lengths, dtype=torch.bfloat16, **options):
    """Gives the name of the back end."""
    x = torch.randn(sum(lengths), 1, 8, dtype=dtype, device="cuda", requires_grad=True)
    attend_by_token(x, x, x, spans := Spans(lengths, lengths), Settings(0.3, **options))
    (name,) = backends_that_ran(spans)
    return name


def on_gpu(batch):
    return {name: value.cuda() if torch.is_tensor(value) else value for name, value in batch.items()}


def timed_as(**seconds):
    """Each back end still runs, but seems to take this long."""
    real = choice._time

    def time(backend, *args):
        real(backend, *args)
        return seconds[backend.name.replace(" ", "_")]

    return mock.patch.object(choice, "_time", side_effect=time)


@pytest.mark.pretend_gpu(triton="off")
def test_each_library_against_float64():
    ops = {
        "torch_varlen": "_flash_attention",
        "torch_efficient": "_efficient_attention",
        "cudnn": "_scaled_dot_product_cudnn_attention",
        "cudnn_on_equal_rows": "_scaled_dot_product_cudnn_attention",
        "with_sinks": "_flash_attention",
    }
    for name, op in ops.items():
        case = NAMED.get(f"attention_by_{name}") or NAMED[f"attention_{name}"]
        for shape in ((9, 1, 1, 8), SHAPE):
            check_case(case, shape, torch.float16, "cuda")
        with counting() as counts:
            run_both_ways(case.op, case.inputs(Maker(torch.float16, "cuda"), *SHAPE))
        assert counts.aten[f"aten::{op}_backward"] == (4 if name == "cudnn" else 1), name


@pytest.mark.pretend_gpu(triton="off")
def test_flash_attn_gets_its_documented_arguments(monkeypatch):
    aten, seed = torch.ops.aten, torch.zeros(2, device="cuda")

    def forward(*args, dropout_p, softmax_scale, causal, window_size, softcap, return_attn_probs):
        window = {"window_size_left": window_size[0], "window_size_right": window_size[1]}
        return aten._flash_attention_forward(*args, dropout_p, causal, False, scale=softmax_scale, **window)[:3]

    def backward(*args, dropout_p, softmax_scale, causal, softcap, alibi_slopes, deterministic, **window):
        found = aten._flash_attention_backward(
            *args[:6], *args[9:], dropout_p, causal, seed, seed, scale=softmax_scale, **window
        )
        for target, gradient in zip(args[6:9], found, strict=True):
            target.copy_(gradient)

    interface = SimpleNamespace(_flash_attn_varlen_backward=backward)
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=forward))
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", interface)
    monkeypatch.setattr(flash, "_has_flash_attn", lambda: True)
    check_case(NAMED["attention_in_window"], SHAPE, torch.bfloat16, "cuda")
    assert run([9, 4]) == "flash-attn"


@pytest.mark.pretend_gpu(triton="stub", capability=75)
def test_a_t4_takes_one_launch_and_gives_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for options in ({}, {"window": 5}, {"sinks": torch.ones(1, device="cuda")}):
            assert run([9, 4], torch.float16, **options) == "torch efficient"
        assert run([9, 4], torch.float16, softcap=2.0) == "triton"
    with counting() as counts:
        run([9, 4, 20, 1], torch.float16)
    assert (counts.aten["aten::_efficient_attention_forward"], counts.waits) == (1, [])


@pytest.mark.pretend_gpu(triton="off")
def test_a_faulty_library_warns_or_with_a_forced_back_end_raises(monkeypatch, unpad):
    def zeros(query, *args, **options):
        return torch.zeros_like(query), query.new_zeros(query.shape[1], len(query), dtype=torch.float32)

    monkeypatch.setattr(flash, "flash_attention", SimpleNamespace(default=zeros))
    with pytest.warns(UserWarning, match="'torch varlen' failed its first-use check"):
        check_case(NAMED["attention"], SHAPE, torch.bfloat16, "cuda")
    model = tiny_model(head_dim=8, dtype=torch.bfloat16).cuda()
    unpad(model)
    with use_backend("triton"), pytest.raises(TrainboostError, match="'torch varlen' failed its first-use check"):
        model(**on_gpu(padded_batch(random_examples(3))))


@pytest.mark.pretend_gpu(triton="stub")
def test_the_fastest_is_chosen_once_for_each_class_of_batch():
    with timed_as(triton=3, torch_varlen=2, cudnn=1) as timed:
        assert run([1024]) == run([512, 512]) == "cudnn"
        assert run([300, 20, 90]) == "torch varlen"  # short documents aren't worth cuDNN's plans
        assert run([1024], window=100) == "torch varlen"
        assert run([1024], window=4096) == "cudnn"
        assert run([1024], softcap=2.0) == "triton"
        before = timed.call_count
        assert (run([1270]), run([310, 50, 70])) == ("cudnn", "torch varlen")
        assert timed.call_count == before
    with timed_as(triton=1.01, torch_varlen=1, cudnn=2):
        assert (run([1024]), run([2048])) == ("cudnn", "triton")  # a choice stays, and a near tie changes nothing
    assert len({cudnn.rounded(length) for length in range(4096, 8192)}) <= 17


@pytest.mark.pretend_gpu(triton="stub")
def test_deterministic_algorithms_get_a_fixed_choice():
    with timed_as(triton=3, torch_varlen=2, cudnn=1) as timed:
        assert run([1024]) == "cudnn"
        torch.use_deterministic_algorithms(True)
        assert run([1024]) == run([300, 20]) == "triton"
        assert timed.call_count == 3


@pytest.mark.pretend_gpu(triton="off")
def test_checks_and_timings_leave_checkpoints_and_the_random_stream_alone():
    case = NAMED["attention"]
    inputs = list(case.inputs(Maker(torch.bfloat16, "cuda"), 1024, 1, 1, 8))
    inputs[3], state = Spans([512, 512], [512, 512]), torch.get_rng_state()
    with timed_as(torch_varlen=2, cudnn=1) as timed:
        out = checkpoint(case.op, *inputs, use_reentrant=False, preserve_rng_state=False)
        assert timed.call_count == 2
        assert torch.equal(state, torch.get_rng_state())
    found, expected = (torch.autograd.grad(each.sum(), inputs[:3]) for each in (out, case.op(*inputs)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.pretend_gpu(triton="stub")
def test_a_step_waits_once_and_never_in_a_layer(unpad, monkeypatch):
    """Each batch is of a new class, so that it is timed. Stubbed kernels would fail the model's trial."""
    monkeypatch.setattr("trainboost_padding_free.patches.checks.near", lambda *args: True)
    for family, backend in (("llama", "torch varlen, triton"), ("gemma2", "triton")):
        model = tiny_model(family, head_dim=8, dtype=torch.bfloat16).cuda()
        if family == "gemma2":  # older transformers default to SDPA, which ignores the cap
            model.set_attn_implementation("eager")
        records = unpad(model)
        enable_checkpointing(model)
        model(**on_gpu(padded_batch(random_examples(3, prefix=8)))).loss.backward()
        for rows in (30, 70):
            batch = on_gpu(padded_batch(random_examples(rows, prefix=8)))
            with timed_as(triton=2, torch_varlen=1), in_layers(model) as waits:
                model(**batch).loss.backward()
            with counting() as counts:
                model(**batch).loss.backward()
            assert waits == []
            assert len(counts.waits) == 1
            if family == "gemma2":  # forward twice, two gradients, and the sum for shared keys
                assert sum(counts.triton.values()) == 5 * len(model.model.layers)
        assert records()["unpadding"].backend == backend


@contextmanager
def in_layers(model):
    """The waits of the layers' forward passes."""
    waits, starts = [], []
    with counting() as counts, ExitStack() as stack:
        for layer in model.model.layers:
            stack.enter_context(
                layer.register_forward_pre_hook(unnoticed(lambda *args: starts.append(len(counts.waits))))
            )
            note = unnoticed(lambda *args: waits.extend(counts.waits[starts[-1] :]))
            stack.enter_context(layer.register_forward_hook(note))
        yield waits


@pytest.mark.pretend_gpu(triton="off")
@pytest.mark.slow
def test_full_rows_stay_whole_and_go_as_one_batch(unpad):
    model = tiny_model(head_dim=8, num_hidden_layers=1, dtype=torch.bfloat16).cuda()
    records, ids = unpad(model), torch.randint(2, 100, (2, 512), device="cuda")
    ids[1, :6] = ids[0, :6]
    with timed_as(torch_varlen=2, cudnn=1):
        model(input_ids=ids, labels=ids)
    with counting() as counts:
        model(input_ids=ids, labels=ids)
    assert counts.aten["aten::_scaled_dot_product_cudnn_attention"] == 1
    assert (records()["unpadding"].backend, records()["shared_prefixes"].calls) == ("cudnn", 0)


@pytest.mark.pretend_gpu(gpus=2, triton="off")
def test_a_model_on_two_gpus(unpad):
    from accelerate import dispatch_model

    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    model = dispatch_model(tiny_model(head_dim=8), places | {"model.layers.1": 1, "model.norm": 1, "lm_head": 1})
    records, batch = unpad(model), padded_batch(random_examples(4, prefix=8))
    found = {name: gradient.cpu() for name, gradient in gradients(model, on_gpu(batch)).items()}
    assert_parity(found, gradients(tiny_model(head_dim=8), batch))
    assert (records()["unpadding"].backend, records()["shared_prefixes"].calls) == ("torch efficient", 1)


@pytest.mark.pretend_gpu
@pytest.mark.slow
def test_caps_and_sinks_train_through_triton(unpad):
    for family in ("gemma2", "gpt_oss"):
        model, batch = tiny_model(family).cuda(), padded_batch(random_examples(4, prefix=8))
        records = unpad(model)
        found = {name: gradient.cpu() for name, gradient in gradients(model, on_gpu(batch)).items()}
        assert_parity(found, gradients(tiny_model(family), batch))
        assert records()["unpadding"].backend == "triton"
