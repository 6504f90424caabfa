"""Every message reaches the trained tokens, or the user is told."""

import json
import re
from pathlib import Path

import pytest
import trl

from trainboost_kit.testing.models import tiny_tokenizer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
USER, ANSWER = {"role": "user", "content": "Legs?"}, {"role": "assistant", "content": "Eight."}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "dim", "arguments": '{"level": 30}'}}]}
PICKY = (
    "{% for m in messages if m.role != 'narrator' %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture
def plan(cli, model):
    """Gives the status, all that was printed, and the example's trained text."""

    def run(conversations, *flags, template=None):
        Path("rows.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations))
        Path("t.jinja").write_text(template or tiny_tokenizer().chat_template)
        status, out, error = cli(
            "plan", "--model", model, "--data", "rows.jsonl", "--chat_template_path", "t.jinja", *flags
        )
        return status, out + error, "".join(re.findall(r"\[\[(.*?)]]", out.partition("in [[ ]]:")[2], re.DOTALL))

    return run


@pytest.mark.parametrize("flags", [[], ["--dataset_streaming", "--max_steps", 1]], ids=["stored", "streamed"])
def test_a_few_rows_that_lose_text_are_counted_and_many_are_refused(plan, flags):
    whole, lossy = [USER, ANSWER], [USER, {"role": "narrator", "content": "A pause."}, ANSWER]
    status, printed, _ = plan([*[whole] * 30, lossy, whole], *flags, template=PICKY)
    assert status == 0
    assert (
        "1 of 32 rows. The first is rows.jsonl, line 31, where it drops message 2, whose role is 'narrator'" in printed
    )
    assert re.search(r"rows: (the first )?31\n", printed)
    status, printed, _ = plan([whole, lossy, lossy], *flags, template=PICKY)
    assert status == 2
    assert "2 of 3 rows. The first is rows.jsonl, line 2" in printed


@pytest.mark.parametrize(
    ("turns", "template", "message"),
    [
        ([USER, CALL], None, "drops a tool call in message 2"),
        ([USER, {**ANSWER, "content": "Legs?"}], "{{ messages[0].content }}", "drops message 2"),
        ([USER, ANSWER], "{{ raise_exception('Roles must alternate') }}", "fails (Roles must alternate)"),
        (
            [USER, {**ANSWER, "content": "<think>Count.</think>Eight."}],
            "{% for m in messages %}{{ m.content.split('>')[-1] }}{% endfor %}",
            "drops the reasoning in message 2",
        ),
    ],
    ids=["tool call", "text that another message has too", "error", "reasoning"],
)
def test_what_a_template_cannot_show_is_refused(plan, turns, template, message):
    status, printed, _ = plan([turns], template=template)
    assert status == 2
    assert f"rows.jsonl, line 1, where it {message}" in printed


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe", "deepseekv3"])
def test_real_templates_show_a_call_with_its_arguments_quoted_once(name):
    from trainboost_cli.job.rendering import Template
    from trainboost_cli.job.template_check import TemplateCheck
    from trainboost_kit.data.data_loss import DataLoss
    from trainboost_kit.data.examples import Reader

    earlier = {**ANSWER, "content": "<think>Count.</think>Eight."}  # some drop that reasoning, on purpose
    template = Template(tiny_tokenizer(), (TEMPLATES / f"{name}.jinja").read_text())
    template.processor.bos_token = "<end>"
    row = {"messages": [USER, earlier, USER, CALL, {"role": "tool", "content": 'It is "dim".'}, ANSWER]}
    (example,) = Reader(inspect=(check := TemplateCheck(template, DataLoss()))).convert([(1, row)], "row")
    text = template.render(example["messages"], example)
    assert check.conclude() == []
    assert re.search(r'level(": ?|</arg_key>\s*<arg_value>)30', text)


@pytest.mark.parametrize("flags", [[], ["--dataset_streaming", "--max_steps", 1]], ids=["stored", "streamed"])
def test_a_message_with_weight_0_is_context(plan, flags):
    turns = [USER, {**ANSWER, "content": "7 or ~", "weight": 0}, USER, ANSWER]
    assert plan([turns], *flags)[2] == ":Legs?<end>a:u:Legs?<end>a:Eight.<end>"
    marked = PICKY.replace(
        "{{ m.content }}<end>", "{% if m.role == 'user' %}{{ m.content }}<end>{% else %}X{% endif %}"
    )
    marked = marked.replace("X", "{% generation %}{{ m.content }}<end>{% endgeneration %}")
    assert plan([turns], "--assistant_only_loss", *flags, template=marked)[2] == "Eight.<end>"


def test_the_trainer_gets_the_labels_that_the_summary_shows(cli, model, during_step):
    seen = []
    rows = {
        "weights": {"messages": [USER, {**ANSWER, "weight": 0}, {**USER, "weight": 0}, {**ANSWER, "content": "8"}]},
        "tokens": {"input_ids": tiny_tokenizer()("Legs?8..")["input_ids"], "completion_mask": [0] * 5 + [1] * 3},
    }
    rows["tokens"]["attention_mask"] = [1] * 6 + [0] * 2
    for name, row in rows.items():
        Path("rows.jsonl").write_text(json.dumps(row))
        during_step(1, lambda trainer: seen.append([each for each in trainer.train_dataset[0]["labels"] if each > 0]))
        assert cli("train", "--model", model, "--data", "rows.jsonl", "--max_steps", 1, "--output", name)[0] == 0
    assert [tiny_tokenizer().decode(each) for each in seen] == ["u:Legs?<end>a:u:a:8<end>", "8"]


def test_a_call_with_weight_0_is_context_in_a_template_that_needs_it(plan):
    turns = [USER, {**CALL, "weight": 0}, {"role": "tool", "content": "Dark."}, ANSWER]
    template = PICKY.replace(
        "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}{{ c.function }}{% endfor %}"
    )
    template += "{% if messages[2] and not messages[1].tool_calls %}{{ raise_exception('No call') }}{% endif %}"
    _, printed, trained = plan([turns], template=template)
    assert trained == ":Legs?<end>a:t:Dark.<end>a:Eight.<end>", printed
