import math

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from trainboost_fused_ops import cross_entropy, linear_log_probs
from trainboost_kit.contracts import recomputation
from trainboost_kit.testing.cases import Maker, relative_error, run_both_ways

ROWS, WIDTH, VOCAB = 23, 12, 67


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(recomputation, "FUSED_HEAD_BYTES", 5 * VOCAB * 4)


def problem(trainable=True, dtype=torch.float32):
    torch.manual_seed(0)
    make = Maker(dtype)
    return [
        make(ROWS, WIDTH),
        make(VOCAB, WIDTH, grad=trainable),
        make.labels(ROWS, VOCAB),
        make(VOCAB, grad=trainable),
    ]


def eager(hidden, weight, labels, bias, logit_scale=1.0, softcap=None):
    logits = functional.linear(hidden, weight, bias) * logit_scale
    log_p = (logits if softcap is None else softcap * torch.tanh(logits / softcap)).log_softmax(-1)
    scores = log_p.gather(1, labels.clamp(min=0)[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)
    return *(score * (labels >= 0) for score in scores), log_p.argmax(-1) == labels


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("transform", [{}, {"logit_scale": 0.3}, {"logit_scale": 1.7, "softcap": 2.5}])
@pytest.mark.parametrize(
    "objective",
    [lambda s: s[0], lambda s: s[0].sum(), lambda s: s[1], lambda s: s[:2]],
    ids=["uneven weights", "even weights", "entropy", "both"],
)
@pytest.mark.one_each("objective", backend="triton")
def test_every_gradient(objective, transform, trainable, backend):
    """Uneven upstream weights, scaling and soft-capping, a bias."""
    actual = run_both_ways(lambda *args: objective(linear_log_probs(*args, **transform)), problem(trainable))
    expected = run_both_ways(lambda *args: objective(eager(*args, **transform)), problem(trainable))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("frozen", [(0,), (0, 1), (3,), (1,)])
def test_any_input_may_be_frozen(frozen):
    inputs = [value.detach() if index in frozen else value for index, value in enumerate(problem())]
    actual, expected = (run_both_ways(lambda *args, f=f: f(*args)[0].sum(), inputs) for f in (linear_log_probs, eager))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def test_accuracy_gives_a_tie_to_the_earlier_token(backend):
    logits = torch.zeros(4, 5000)
    logits[:, [3, 4500]] = 2
    found = linear_log_probs(torch.eye(4), logits.t(), torch.tensor([3, 4500, 7, -100]))
    assert found.is_top1.tolist() == [True, False, False, False]


def test_a_confident_prediction_keeps_its_gradient_in_bfloat16(backend):
    logits = torch.zeros(1, 1001, dtype=torch.bfloat16)
    logits[0, 5] = math.log(999 * 1000)
    label = torch.tensor([5])
    exact = run_both_ways(functional.cross_entropy, [logits.double().requires_grad_(), label])[1]
    plain = run_both_ways(cross_entropy, [logits.requires_grad_(), label])[1]
    one = torch.ones(1, 1, dtype=torch.bfloat16)
    fused = run_both_ways(lambda w: -linear_log_probs(one, w.t(), label).log_probs.sum(), [logits])[1]
    assert relative_error(plain[0, 5], exact[0, 5]) < 2**-8
    assert relative_error(fused[0, 5], exact[0, 5]) < 2**-7


def test_sums_over_chunks_stay_in_float32(monkeypatch):
    """In bfloat16, a sum of 600 equal chunks would stall."""
    monkeypatch.setattr(recomputation, "FUSED_HEAD_BYTES", 1)
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    linear_log_probs(torch.ones(600, 1).bfloat16(), weight, torch.zeros(600).long()).log_probs.sum().backward()
    assert weight.grad[:, 0].tolist() == [300, -300]


def test_small_probabilities_survive_float16():
    """The loss scale arrives only in backward, after a frozen head has taken its gradient."""
    hidden = torch.zeros(1, 1, dtype=torch.float16, requires_grad=True)
    weight, bias = torch.ones(4001, 1).half(), torch.full((4001,), -18.0).half()
    weight[0], bias[0] = 0, 0
    (1024 * linear_log_probs(hidden, weight, torch.tensor([0]), bias).log_probs).sum().backward()
    assert hidden.grad.item() == pytest.approx(-1024 * 4000 * math.exp(-18), rel=0.01)


@pytest.mark.parametrize("labelled", [0, 1])
def test_sparse_or_absent_labels(labelled, backend):
    inputs = problem()
    inputs[2][labelled:] = -100
    actual, expected = (run_both_ways(lambda *args, f=f: f(*args)[0].sum(), inputs) for f in (linear_log_probs, eager))
    torch.testing.assert_close(actual, expected)
    assert (cross_entropy(torch.randn(ROWS, VOCAB), inputs[2]).item() == 0) == (labelled == 0)


@pytest.mark.parametrize("label", [VOCAB, -1])
def test_a_label_outside_the_vocabulary_is_an_error(label, backend):
    inputs = problem()
    inputs[2][4] = label
    for call in (lambda: linear_log_probs(*inputs), lambda: cross_entropy(torch.randn(ROWS, VOCAB), inputs[2])):
        with pytest.raises(ValueError, match=f"label {label} is outside the vocabulary of {VOCAB}"):
            call()


def test_banned_tokens_and_nan(backend):
    logits = torch.randn(2, 5000)
    logits[:, :4200] = -torch.inf
    inputs = [logits.requires_grad_(), torch.tensor([4300, 4999])]
    torch.testing.assert_close(run_both_ways(cross_entropy, inputs), run_both_ways(functional.cross_entropy, inputs))
    broken = torch.randn(1, 50).index_fill(1, torch.tensor([9]), torch.nan)
    assert cross_entropy(broken, torch.tensor([0])).isnan()


@pytest.mark.parametrize(("trainable", "products"), [(False, 2), (True, 3)])
def test_the_products_are_few_and_on_labelled_rows_only(trainable, products):
    from trainboost_devtools.tensor_memory import MemoryTracker

    inputs = problem(trainable)
    counted = {torch.ops.aten.addmm_: lambda total, left, right, **kwargs: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=counted) as counter, MemoryTracker():  # which opens the op up
        linear_log_probs(*inputs).log_probs.sum().backward()
    assert counter.get_total_flops() == products * 2 * (inputs[2] >= 0).sum() * WIDTH * VOCAB
