import json
from decimal import Decimal

import numpy
import pytest

from trainboost import ConfigurationError
from trainboost_cli.evaluation.metrics import LANGUAGE_MODEL, judge, last_number, pick
from trainboost_cli.evaluation.options import Options, find_option_columns
from trainboost_cli.evaluation.rows import Row
from trainboost_cli.evaluation.scores import Scores, compare


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("It costs $1,234.50.", "1234.5"),
        ("48/2 = <<48/2=24>>24\n#### 72", "72"),
        ("So it is -3.", "-3"),
        ("a loss of -$5", "-5"),
        ("a loss of $-5", "-5"),
        ("\N{MINUS SIGN}7 degrees", "-7"),
        ("pages 10-12", "12"),
        ("(2+3)-4", "4"),
        ("**25%**!", "25"),
        ("1, 2,3", "3"),
        ("1,2345", "2345"),
        ("about .5", "0.5"),
        ("Done...5", "5"),
        (r"\boxed{\frac{3}{4}}", "0.75"),
        ("3/4 of it", "0.75"),
        ("2.5e3 metres", "2500"),
        (r"an area of 50 cm^2, or $50 \text{ cm}^{2}$", "50"),
        (r"\boxed{\$1,\!000}", "1000"),
        (r"12\,500", "12500"),
        (r"-\$5", "-5"),
        ("it fell to \N{EN DASH}5", "-5"),
        (r"\tfrac{-1.5}{3}", "-0.5"),
        ("1/1,000", "0.001"),
        ("9" * 5000, "9" * 5000),
        ("no idea.", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_last_number(text, number):
    assert last_number(text) == (number and Decimal(number))


@pytest.mark.parametrize(
    ("metric", "answers"),
    [("number", ["So,\n#### -1,200", "It is $3.50.", r"$\boxed{4}$", "25%"]), ("exact", ["B2", "2024-01-05", "10:30"])],
)
def test_only_a_plain_number_is_scored_as_one_by_default(metric, answers):
    for answer in answers:
        assert pick(LANGUAGE_MODEL, [Row(0, 0, "", {"prompt": "?", "completion": answer}, {}, [])])[0][1] == metric


def test_reasoning_is_no_part_of_an_answer():
    assert judge("exact", "<think>\n\n</think>\n\nParis", "Paris") == 1
    assert judge("number", "<think>Is it 4?</think>I can't say.", "4") == 0


@pytest.mark.parametrize(
    ("columns", "answers", "right"),
    [
        ({"choices": ["x", "y", "z"]}, ["z", "x"], [2, 0]),
        ({"choices": '["x", "y", "z"]'}, ["(c)", "A"], [2, 0]),
        ({"Option 1": "x", "Option 2": "y", "Option 3": "z", "Option 4": ""}, [3, 1], [2, 0]),
        ({"options": {"A": "x", "B": "y"}}, [1.0, "0"], [1, 0]),
        ({"choices": {"text": ["x", "y"], "label": ["1", "2"]}}, ["2", "1"], [1, 0]),
        ({"choices": [1, 2, 30]}, [1, 30], [0, 2]),  # only the second row shows that the first is no index
    ],
)
def test_the_right_option_is_found(columns, answers, right):
    options = Options(find_option_columns(columns), None, None)
    found = [options.read(columns | {"answer": each}, "here")[1] for each in answers]
    assert [each[options.settle()[0]] for each in found] == right


def test_an_answer_that_is_both_a_text_and_an_index_needs_a_format():
    row, options = {"choices": ["1", "0"], "answer": 0}, Options(["choices"], None, None)
    options.read(row, "line 1")
    with pytest.raises(ConfigurationError, match=r"line 1.*--answer_format"):
        options.settle()
    assert Options(["choices"], None, "index").read(row, "line 1")[1] == {"index": 0}


def scores_of(metric, values):
    scores = Scores([metric], len(values))
    for at, value in enumerate(values):
        scores.add(at, value if isinstance(value, dict) else {metric: value})
    return scores


def difference(metric, first, second):
    return compare(scores_of(metric, first), scores_of(metric, second), metric)


@pytest.mark.parametrize("metric", ["exact", "margin", "loss"])
@pytest.mark.parametrize("rows", [1, 2, 5, 6, 40])
def test_rows_that_all_differ_alike_count_only_once_a_sign_test_would(metric, rows):
    found = difference(metric, [0] * rows, [1] * rows)
    assert found.low < found.value == 1 <= found.high
    assert found.verdict == ("noise" if rows < 6 else "worse" if metric == "loss" else "better")


@pytest.mark.parametrize("metric", ["exact", "rewards.py:is_right"])
def test_equal_scores_leave_room_for_a_difference(metric):
    found = difference(metric, [0, 1] * 5, [0, 1] * 5)
    assert found.verdict == "same"
    assert found.low < -0.2 < 0.2 < found.high


@pytest.mark.parametrize("rows", [3, 10, 100])
@pytest.mark.parametrize("metric", ["exact", "margin"])
def test_the_interval_covers_the_truth_and_is_paired(metric, rows):
    random, found = numpy.random.default_rng(0), []
    for _ in range(400):
        shared, noise = random.random(rows), random.normal(size=rows)
        pair = (shared < 0.5, shared < 0.6) if metric == "exact" else (100 * shared, 100 * shared + 0.1 + noise)
        found.append(difference(metric, *pair))
    assert numpy.mean([each.low <= 0.1 <= each.high for each in found]) >= 0.93
    spread = 0.3 if metric == "exact" else 1  # of one row's difference
    assert rows < 100 or numpy.mean([each.high - each.low for each in found]) < 1.2 * 2 * 1.96 * spread / 10


def test_a_small_difference_is_not_shown_as_zero():
    assert str(difference("margin", [0] * 9, [2e-5] * 9)).startswith("+2.0e-05")


def test_the_loss_is_weighted_and_compared_only_on_the_same_tokens():
    first = [{"loss": 1, "tokens": 3}, {"loss": 5, "tokens": 1}]
    assert scores_of("loss", first).means == {"loss": 2}
    assert difference("loss", first, [first[0], {"loss": 2, "tokens": 2}]).verdict == "incomparable"


def test_f1_is_the_mean_over_labels_and_its_interval_is_the_bootstraps():
    def labelled(right, found):
        return [{"reference": str(a), "answer": str(b)} for a, b in zip(right, found, strict=True)]

    scores = scores_of("f1", labelled("012012", "021001"))  # the example in scikit-learn's manual
    assert Scores.from_json(json.loads(json.dumps(scores.to_json()))).means == pytest.approx({"f1": 0.8 / 3})
    random = numpy.random.default_rng(0)
    right = random.choice(3, 300, p=[0.6, 0.3, 0.1])
    pair = [numpy.where(random.random(300) < share, right, random.choice(3, 300)) for share in (0.5, 0.8)]

    def f1(found, rows):
        pairs = ((right[rows] == label, found[rows] == label) for label in range(3))
        return numpy.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])

    samples = [f1(pair[1], rows) - f1(pair[0], rows) for rows in random.choice(300, (1000, 300))]
    found = difference("f1", *(labelled(right, each) for each in pair))
    assert [found.low, found.high] == pytest.approx(numpy.quantile(samples, [0.025, 0.975]), abs=0.015)
