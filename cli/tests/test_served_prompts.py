"""What DPO, KTO and reward models train on, and what `evaluate` scores. Prompts come from `apply_chat_template`."""

import json
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOTrainer

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import make_job, read_values
from trainboost_cli.job.loading import gather_inputs
from trainboost_cli.job.template_files import published_templates
from trainboost_kit.testing.models import tiny_model
from trainboost_kit.testing.vocabularies import trained_tokenizer

R1 = "deepseek_r1_distill"
TEMPLATES = [R1, "gptoss", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "gemma3", "gemma4_v10"]
RESULT = {"role": "tool", "name": "add", "content": "=2"}


def user(text):
    return {"role": "user", "content": text}


def answer(text, thought=None):
    return {"role": "assistant", "content": text} | ({"reasoning_content": thought} if thought else {})


def for_template(template, value):
    """gpt-oss has its own name for reasoning."""
    return json.loads(json.dumps(value).replace("reasoning_content", "thinking")) if template == "gptoss" else value


def call(thought):
    return answer("", thought) | {"tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {}}}]}


HISTORY = [user("One?"), answer("1", "earlier"), user("Two?")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(template):
        folder, tokenizer = tmp_path_factory.mktemp("model"), trained_tokenizer("qwen2")
        tokenizer.chat_template = Path(published_templates()[template]).read_text()
        tokenizer.add_tokens(sorted(set(re.findall(r"<[^<>\s'\"]{2,30}>", tokenizer.chat_template))), True)
        tokenizer.add_tokens(["\n\n"])  # which merges with the end of a prefilled `<think>\n`
        tiny_model(vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=2048).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return str(folder), AutoTokenizer.from_pretrained(folder)

    return save


@pytest.fixture
def make(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(method, template, rows, **overrides):
        settings = {"model_name_or_path": saved(template)[0], "dataset_name": write(rows), "method": method}
        return make_job(read_values(settings | {"allocator": "system", "accel": "none"}, []), **overrides)

    return run


def write(rows):
    Path("rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return "rows.jsonl"


def tokens(job):
    inputs = gather_inputs(job)
    return [*job.method.token_rows(inputs.splits.train, inputs.processor, job.args)]


def served(tokenizer, prompt, **options):
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **options)["input_ids"]


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


CASES = [(method, template) for method in ("dpo", "kto") for template in TEMPLATES]


@pytest.mark.parametrize(
    ("method", "template"),
    [
        each if each in [("dpo", R1), ("kto", "gptoss")] else pytest.param(*each, marks=pytest.mark.slow)
        for each in CASES
    ],
)
def test_the_prompt_is_the_served_one_and_the_answer_keeps_its_reasoning(make, saved, method, template):
    tokenizer, thinks, calls = saved(template)[1], template != "gemma3", template not in ("gemma3", R1)
    good, bad, plan = ([answer("Yes.", thinks and "mine")], [answer("No.")], call("plan"))
    cases = [(HISTORY, good), (HISTORY[:1], good)]
    cases += [([*HISTORY, plan, RESULT], good), (HISTORY, [plan, RESULT, *good])] * calls
    cases = for_template(template, cases)
    rows = [pair(prompt, chosen, bad) for prompt, chosen in cases]
    rows += [{"chosen": prompt + chosen, "rejected": prompt + bad} for prompt, chosen in cases]
    options = {"enable_thinking": True}
    for implicit in (False, True):
        own = [each | {"chat_template_kwargs": options} for each in rows if ("prompt" not in each) == implicit]
        found = tokens(make(method, template, own))
        sides = [(each.prompt, ids) for side in ("chosen", "good", "rejected", "bad") for each in found
                 if (ids := each.answers.get(side))]  # fmt: skip
        expected = cases + [(prompt, bad) for prompt, _ in cases]
        for (prompt_ids, answer_ids), (prompt, messages) in zip(sides, expected, strict=True):
            assert prompt_ids == served(tokenizer, prompt, **options)
            said = [
                each[key] for each in messages for key in ("thinking", "reasoning_content", "content") if each.get(key)
            ]
            assert re.search(".*".join(said), text := tokenizer.decode(answer_ids), re.DOTALL)
            assert "earlier" not in text
            if tokenizer.decode(prompt_ids).endswith("<think>\n"):
                assert text.index("</think>") < text.index(said[-1])


def test_answers_that_no_one_text_serves_are_refused(make, saved):
    rows = [pair(HISTORY[:1], [*HISTORY[1:], answer("2", "mine")], [answer("No.")])]
    with pytest.raises(ConfigurationError, match=r"rewrites a turn once the next follows.*--no_turn_trees"):
        tokens(make("dpo", "qwen3", rows))
    one_pass = saved("qwen3")[1].apply_chat_template(rows[0]["prompt"] + rows[0]["chosen"])["input_ids"]
    (row,) = tokens(make("dpo", "qwen3", rows, no_turn_trees=True))
    assert row.prompt + row.answers["chosen"] == one_pass


@pytest.mark.parametrize(("method", "rules"), [("dpo", {"data_rules": 1}), ("reward", {})])
def test_an_older_run_and_a_reward_model_get_one_pass(make, saved, method, rules):
    """That is how `grpo` gives a reward model its texts."""
    example = pair(HISTORY, [answer("Yes.")], [answer("No.")])
    (row,) = tokens(make(method, R1, [example], **rules))
    one_pass = saved(R1)[1].apply_chat_template(example["prompt"] + example["chosen"])["input_ids"]
    assert row.prompt + row.answers["chosen"] == one_pass


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--dataset_streaming"])
def test_the_trainer_gets_those_tokens_and_the_saved_template_is_the_models(cli, saved, monkeypatch, flags):
    (folder, tokenizer), batches, step = saved(R1), [], DPOTrainer.training_step
    monkeypatch.setattr(DPOTrainer, "training_step", lambda *args: batches.append(args[2]) or step(*args))
    data = write([pair(HISTORY, [answer("Yes.", "mine")], [answer("No.", "other")])] * 2)
    more = f"--max_steps 1 --accel none --max_length 200 --per_device_train_batch_size 1 --output run {flags}"
    status, _, error = cli("dpo", "--model", folder, "--data", data, *more.split())
    assert status == 0, error
    ids, is_answer = batches[0]["input_ids"][0], batches[0]["completion_mask"][0].bool()
    assert ids[: is_answer.int().argmax()].tolist() == served(tokenizer, HISTORY)
    assert tokenizer.decode(ids[is_answer]).startswith("mine\n</think>\n\nYes.")
    assert AutoTokenizer.from_pretrained("run").chat_template == tokenizer.chat_template


@torch.no_grad()
def log_probs(model, tokenizer, prompt, text):
    context, own = served(tokenizer, prompt), tokenizer(text, add_special_tokens=False)["input_ids"]
    scores = model(torch.tensor([context + own])).logits[0, len(context) - 1 : -1].log_softmax(-1)
    return scores[range(len(own)), own]


@pytest.mark.parametrize(
    ("template", "form"),
    [
        ("qwen3", "<think>\n{}\n</think>\n\n{}<|im_end|>\n"),
        pytest.param(R1, "{}\n</think>\n\n{}<｜end▁of▁sentence｜>", marks=pytest.mark.slow),  # noqa: RUF001
    ],
)
def test_evaluate_scores_each_answer_on_its_served_context(cli, saved, template, form):
    def scores(row, *flags):
        status, _, error = cli("evaluate", "--model", folder, "--data", write([row]), "--overwrite", *flags)
        assert status == 0, error
        return json.loads(Path("evaluation/scores.json").read_text())[folder]

    folder, tokenizer = saved(template)
    model, good, bad = AutoModelForCausalLM.from_pretrained(folder), answer("Yes.", "mine"), answer("No.", "other")
    turns = [(HISTORY[:1], "earlier", "1"), (HISTORY, "mine", "Yes."), (HISTORY, "other", "No.")]
    first, chosen, rejected = (log_probs(model, tokenizer, prompt, form.format(*said)) for prompt, *said in turns)
    found = scores({"messages": [*HISTORY, good]}, "--metric", "loss", "--assistant_only_loss")
    assert found["loss"] == pytest.approx(-torch.cat([first, chosen]).mean().item(), rel=1e-4)
    found = scores(pair(HISTORY, [good], [bad]), "--metric", "margin", "loss")
    assert found["margin"] == pytest.approx((chosen.sum() - rejected.sum()).item(), abs=1e-3)
    assert found["loss"] == pytest.approx(-chosen.mean().item(), rel=1e-4)


@pytest.mark.slow
def test_a_runs_loss_metric_is_its_held_out_loss_on_trees(cli, saved):
    """The rows are on one line, so only their prompts tell which are held out."""
    rows = [{"messages": [*HISTORY[:2], user(f"{n}?"), answer("Yes.", "mine")]} for n in range(8)]
    Path("rows.json").write_text(json.dumps(rows))
    flags = "--data rows.json --eval_fraction 0.25 --metric loss --max_steps 1 --dtype float32 --output run"
    status, _, error = cli("sft", "--model", saved("qwen3")[0], *flags.split())
    assert status == 0, error
    first = json.loads(Path("run/trainer_state.json").read_text())["log_history"][0]
    assert first["eval_metric_loss"] == pytest.approx(first["eval_loss"], rel=1e-4)
