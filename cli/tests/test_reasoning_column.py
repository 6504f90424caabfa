"""A `reasoning` column is trained as the model's template writes reasoning."""

import json
import re
from pathlib import Path

import pytest

from trainboost import ConfigurationError
from trainboost_cli.job.template_files import find_template
from trainboost_kit.data.examples import Reader

ROW = {"question": "Legs?", "reasoning": "Count.", "answer": "Eight."}
QUESTION, ANSWER = {"role": "user", "content": "Legs?"}, {"role": "assistant", "content": "Eight."}
REASONED = {**ANSWER, "reasoning_content": "Count."}


@pytest.fixture
def plan(cli, model):
    """Gives the status, all that was printed, and the example's trained text."""

    def run(row, *flags):
        Path("rows.jsonl").write_text(json.dumps(row))
        status, out, error = cli("plan", "--model", model, "--data", "rows.jsonl", *flags)
        example = re.sub(r"\n *\| ?", "\n", out.partition("in [[ ]]:")[2])
        return status, out + error, "".join(re.findall(r"\[\[(.*?)]]", example, re.DOTALL))

    return run


def answers(row, **options):
    (example,) = Reader(**options).convert([(1, row)], "row")
    return example.get("completion") or example["messages"][1:]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen3", "<think>\nCount.\n</think>\n\nEight.<|im_end|>"),
        ("qwen3_5_think", "Count.\n</think>\n\nEight.<|im_end|>"),
        ("qwen3_5_nothink", "Count.\n</think>\n\nEight.<|im_end|>"),
        ("deepseek_r1_distill", "Count.\n</think>\n\nEight.<"),
        ("deepseek_r1_distill_v2", "<think>\nCount.\n</think>\n\nEight.<"),
        ("olmo3_think", "Count.\n</think>\n\nEight."),
        ("gemma4", "<|channel>thought\nCount.\n<channel|>Eight.<turn|>"),
        ("gemma4_v5", "<|channel>thought\nCount.\n<channel|>Eight.<turn|>"),
        ("gptoss", "<|channel|>analysis<|message|>Count.<|end|><|start|>assistant<|channel|>final<|message|>Eight."),
    ],
)
def test_it_is_trained_in_the_templates_own_form(plan, template, expected):
    status, printed, trained = plan(ROW, "--chat_template_path", template)
    assert status == 0, printed
    assert trained.startswith(expected), printed


@pytest.mark.parametrize("row", [ROW, {"messages": [QUESTION, REASONED, QUESTION, ANSWER]}], ids=["column", "earlier"])
def test_a_template_without_reasoning_stops_the_command_and_the_cure_works(plan, row):
    status, printed, _ = plan(row)
    assert status == 2
    assert re.search(r"drops the reasoning.*--chat_template_path.*qwen3", printed, re.DOTALL)
    assert plan(row, "--chat_template_path", "qwen3")[0] == plan(row, "--accept_data_loss")[0] == 0


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        {"Question": "Legs?", "Reasoning Content": " <think>\nCount.\n</think>\n", "Answer": "Eight."},
        {"prompt": "Legs?", "completion": "Eight.", "reasoning": "Count."},
        {"messages": [QUESTION, ANSWER], "reasoning": "on", "reasoning_content": "Count."},
        {"messages": [QUESTION, {**ANSWER, "content": "<think>\n\n</think>\n\nEight."}], "reasoning": "Count."},
        {"messages": [QUESTION, REASONED], "reasoning": "Other words."},
    ],
)
def test_each_shape_gives_it_to_the_answer(row):
    assert answers(row) == [REASONED]


@pytest.mark.parametrize("value", [None, " ", "off", True, "high"])
@pytest.mark.parametrize("row", [ROW, {"prompt": "Legs?", "completion": "Eight."}])
def test_a_blank_or_a_setting_is_no_reasoning_but_is_templated(row, value):
    assert answers(row | {"reasoning": value}) == [ANSWER]


def test_a_table_has_it_too(tmp_path):
    (path := tmp_path / "rows.csv").write_text("Question;Reasoning;Answer\nLegs?;Count.;Eight.\n")
    assert [each["completion"] for each in Reader().read_file(path)] == [[REASONED]]


def test_the_last_releases_runs_and_a_named_answer_are_read_as_before():
    assert answers(ROW, rules=1) == [ANSWER]
    named = Reader.from_flags({"prompt_column": "question", "completion_column": "reasoning"})
    assert answers(ROW, columns=named.columns) == [{**ANSWER, "content": "Count."}]


def test_what_cannot_be_trained_is_refused():
    with pytest.raises(ConfigurationError, match=r"no chat template.*--chat_template_path"):
        answers(ROW, as_chat=False)
    with pytest.raises(ConfigurationError, match="has a list in 'reasoning'"):
        answers(ROW | {"reasoning": ["One.", "Two."]})


def test_a_template_is_found_by_its_name():
    assert Path(find_template("Qwen2.5")).name == "qwen2_5.jinja"
    assert Path(find_template("gpt-oss")).name == "gptoss.jinja"
    assert find_template("Qwen/Qwen3-0.6B") == "Qwen/Qwen3-0.6B"
    with pytest.raises(ConfigurationError, match="qwen3_5_think"):
        find_template("qwen3_5_thin")
    with pytest.raises(ConfigurationError, match=r"\.jinja file"):
        find_template("Qwen/Qwen3-0.6B", takes_models=False)
