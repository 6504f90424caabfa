"""Tools in `evaluate`, `chat` and `generate`, with a random model whose few words are whole calls."""

import io
import json
import runpy
import shutil
import sys
from functools import partialmethod
from html import unescape
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from trainboost_cli.evaluation import store
from trainboost_cli.run import opening
from trainboost_kit.models.engine import Answer
from trainboost_kit.models.saved import SavedModel
from trainboost_kit.models.training_record import TrainingRecord
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer

TOOLS = '''
import json

def add(a: int, b: int) -> str:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return f"<b>\\x1b[2J{a + b}"

class Counter:
    def reset(self, start=2, **row):
        self.count = start
        return f" From {start}."

    async def step(self) -> int:
        """Counts."""
        self.count += 1
        return self.count

    def get_reward(self):
        return self.count

def record(prompts, completions, completion_ids, environments=None, **columns):
    with open("seen.jsonl", "a") as file:
        for at, each in enumerate(zip(prompts, completions, completion_ids)):
            print(json.dumps([*each, environments and environments[at].count]), file=file)
    return [0.0] * len(prompts)
'''
END = "<|im_end|>"
CALLS = [("add", {"a": 1, "b": 2}), ("add", {"a": 1}), ("step", {})]
WORDS = [f"<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>" for name, given in CALLS]
WORDS = [*WORDS[:2], f"{WORDS[2]}\n{WORDS[0]}", "It is 7.", END]
ROWS = [{"question": f"{chr(97 + n) * (n + 40)}?", "answer": "3", "start": n} for n in range(8)]
EVALUATE = "evaluate --model model --data rows.jsonl --output out --max_new_tokens 250 --batch_size 3"


def published(name):
    return files("trl").joinpath(f"chat_templates/{name}.jinja").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("agent"), tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": END})
    tokenizer.add_tokens(WORDS[:-1])
    tokenizer.chat_template, words = published("qwen3"), tokenizer.convert_tokens_to_ids(WORDS)
    config = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "eos_token_id": tokenizer.eos_token_id}
    model = tiny_model(**config, num_hidden_layers=1, tie_word_embeddings=False)
    with torch.no_grad():  # a turn is one word, which sharp attention picks from the context, and then the end
        torch.manual_seed(2)
        attention, head = model.model.layers[0].self_attn, model.lm_head.weight.zero_()
        for each in (attention.q_proj, attention.o_proj):
            each.weight.mul_(8)
        head[words[:-1], 1:] = (rows := torch.randn_like(head[words[:-1], 1:])) - rows.mean(0)
        head[words[-1], 0], model.model.embed_tokens.weight[words, 0], model.model.norm.weight[0] = 0.5, 1e4, 1
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def run(cli, agent, monkeypatch):
    shutil.copytree(agent, "model")
    Path("tools.py").write_text(TOOLS)
    Path("rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))

    def run(command, status=0, lines=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
        found, out, error = cli(*command.split())
        assert found == status, error
        return out, error

    return run


def read(name):
    return [*map(json.loads, Path(name).read_text().splitlines())]


def recorded():
    """By prompt. The trial of a reward comes first, and is replaced."""
    found = {prompt[-1]["content"]: others for prompt, *others in read("seen.jsonl")}
    Path("seen.jsonl").unlink()
    return found


def stock_episodes(limit, turns=None):
    code, rows = (
        runpy.run_path("tools.py"),
        [{"prompt": [{"role": "user", "content": r["question"]}], **r} for r in ROWS],
    )
    greedy = {"generation_kwargs": {"do_sample": False}, "num_generations_eval": 1, "per_device_eval_batch_size": 8}
    limits = {"max_completion_length": limit, "max_tool_calling_iterations": turns}
    GRPOTrainer(
        AutoModelForCausalLM.from_pretrained("model"),
        code["record"],
        GRPOConfig("stock", use_cpu=True, bf16=False, report_to=[], **greedy, **limits),
        Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained("model"),
        tools=[code["add"]],
        environment_factory=code["Counter"],
    ).evaluate(Dataset.from_list(rows))
    return recorded()


@pytest.mark.parametrize(
    ("limit", "turns", "is_fast"),
    [
        (250, None, True),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(250, 1, True), (300, None, False)]),
    ],
)
def test_episodes_are_those_of_trls_loop(run, monkeypatch, limit, turns, is_fast):
    if not is_fast:
        monkeypatch.setattr(opening.AccelerationFramework, "augmentation", lambda *args: None)
    flags = "--tools tools.py:add --environment tools.py:Counter --metric tools.py:record number"
    out, _ = run(
        f"{EVALUATE.replace('250', str(limit))} {flags} {f'--max_tool_calling_iterations {turns}' * bool(turns)}"
    )
    ours, stock, lines = recorded(), stock_episodes(limit, turns), read("out/answers.jsonl")
    assert ours == stock
    episodes = [stock[f"{row['question']} From {row['start']}."] for row in ROWS]
    assert [[each["episode"], each["get_reward"]] for each in lines] == [[each[0], each[2]] for each in episodes]
    assert max(len(each["episode"]) for each in lines) > (2 if turns else 4)
    assert any(each["is_out_of_turns" if turns else "is_cut"] for each in lines)
    assert ("Raise --max_tool_calling_iterations" in out) == bool(turns)
    assert {each["answer"] for each in lines} == ({""} if turns else {"", "It is 7."})
    assert not any(each["number"] for each in lines)  # though a tool says 3
    page = Path("out/report.html").read_text()
    assert "add returned" in page
    assert ["<b>" in each for each in (page, unescape(page))] == [False, True]


def test_a_later_turn_prefills_only_what_is_new(run, monkeypatch):
    from trainboost_padding_free.ops.prompt_pool import PromptPool

    def start_pass(pool, kept):
        return counts.append(pool.pending) or stock(pool, kept)

    counts, stock = [], PromptPool.start_pass
    monkeypatch.setattr(PromptPool, "start_pass", start_pass)
    monkeypatch.setattr(Answer, "__init__", partialmethod(note_prompt, prompts := [], Answer.__init__))
    run(f"{EVALUATE} --tools tools.py:add --limit 3")
    assert len(prompts) > 3
    assert sum(counts) < len(prompts[0]) + 3 * (250 + 50)  # the tools' description once, and then each episode


def note_prompt(answer, prompts, begin, index, prompt, *others):
    prompts.append(prompt)
    begin(answer, index, prompt, *others)


@pytest.mark.slow
def test_it_goes_on_after_an_interrupt_but_not_with_other_tools(run, monkeypatch):
    command, add = f"{EVALUATE} --tools tools.py:add --limit 4", store.Store.add
    run(command.replace("out ", "whole "))

    def interrupt(saved, *args):
        add(saved, *args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(store.Store, "add", interrupt)
        run(command, status=130)
    assert "It goes on" in run(command)[0]
    assert read("out/answers.jsonl") == read("whole/answers.jsonl")
    Path("tools.py").write_text(TOOLS.replace("a + b", "a - b"))
    assert "differs from this one in the tools" in run(command, status=2)[1]


@pytest.mark.slow
def test_chat_and_generate_give_evaluates_answers(run):
    tools = "--tools tools.py:add --environment tools.py:Counter"
    run(f"{EVALUATE} {tools} --limit 4")
    answers, flags = (
        [each["answer"] for each in read("out/answers.jsonl")],
        f"--model model {tools} --max_new_tokens 250",
    )
    generated, _ = run(f"generate {flags} --prompts rows.jsonl --batch_size 3")
    assert [json.loads(each)["answer"] for each in generated.splitlines()[:4]] == answers
    out, error = run(f"chat {flags}", lines=f"{ROWS[2]['question']}\n/clear\n" * 2)
    assert out.splitlines() == [answers[2]] * 2 == ["It is 7."] * 2
    assert error.count("call of add: ") == error.count("add returned: ") == 4
    assert "add returned: <b>\\x1b[2J3" in error
    assert "\x1b[2J" not in error


@pytest.mark.parametrize(
    ("template", "said", "kept"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nYes.", {"reasoning_content": "Hm."}),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.", {}),
    ],
)
def test_chats_history_is_rendered_as_it_is_served(run, monkeypatch, template, said, kept):
    tokenizer, prompts = AutoTokenizer.from_pretrained("model"), []
    tokenizer.chat_template = published(template)

    def stream(engine, prompt, *unused):
        prompts.append(tokenizer.decode(prompt))
        yield from tokenizer(said + END)["input_ids"]

    monkeypatch.setattr("trainboost_padding_free.patches.engine.PrefixEngine.stream", stream)
    run(f"chat --model model --chat_template_path {template}", lines="One?\nTwo?\n")
    messages = [{"role": "user", "content": "One?"}, {"role": "assistant", "content": "Yes.", **kept}]
    messages.append({"role": "user", "content": "Two?"})
    assert prompts[1] == tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert "Hm." not in prompts[1]


def test_bad_input_is_refused_before_any_weights_load(run, monkeypatch, model):
    monkeypatch.setattr(SavedModel, "load", lambda *args, **kwargs: pytest.fail("the weights were loaded"))
    Path("picky.py").write_text("class Picky:\n    def reset(self, board, **row): ...")
    for command, cause in {
        f"evaluate --model model {model} --data rows.jsonl --tools tools.py:add": f"{model}: The chat template",
        f"chat --model {model} --tools tools.py:add": "--chat_template_path qwen2_5",
        f"{EVALUATE} --environment picky.py:Picky": "'board'",
        "chat --model model --environment picky.py:Picky": "'board'",
        f"{EVALUATE} --tools tools.py:add --metric get_reward": "needs an --environment",
        f"{EVALUATE} --max_tool_calling_iterations 2": "needs --tools",
        f"{EVALUATE} --chat_template_kwargs [1]": "must be a JSON object",
        "chat --model model --tools tools.py:add --raw": "--raw uses no chat template",
    }.items():
        assert cause in run(command, status=2)[1]


def test_a_model_that_was_trained_with_tools_gets_a_hint(run):
    TrainingRecord(tools=["add"]).write("model")
    hint = "trained with tools that it lacks here: add"
    assert hint in run(f"{EVALUATE} --limit 1 --metric number")[0]
    assert "episode" not in read("out/answers.jsonl")[0]
    assert hint in run("chat --model model")[1]
    assert hint not in run("chat --model model --tools tools.py:add")[1]


@pytest.mark.slow
def test_grpo_scores_and_samples_with_its_tools(run):
    flags = "--tools tools.py:add --environment tools.py:Counter --metric get_reward"
    run(f"{EVALUATE} {flags}")
    steps = "--max_steps 1 --num_generations 4 --per_device_train_batch_size 4 --num_generations_eval 1"
    job = "--model model --data rows.jsonl --eval_data rows.jsonl --output run --max_completion_length 250"
    out, _ = run(f"grpo {job} {steps} {flags} --temperature 9 --sample_prompt {ROWS[0]['question']}")
    first = json.loads(Path("run/trainer_state.json").read_text())["log_history"][0]
    assert first["eval_get_reward"] == json.loads(Path("out/scores.json").read_text())["model"]["get_reward"]
    assert "a?\n  call of add" in out


@pytest.mark.slow
def test_a_key_in_a_tools_result_reaches_no_file(run):
    Path("tools.py").write_text(TOOLS.replace("<b>", "https://example.org/find?key=sesame "))
    run(f"{EVALUATE} --tools tools.py:add")
    assert "example.org" in Path("out/answers.jsonl").read_text()
    assert not [path for path in Path("out").iterdir() if b"sesame" in path.read_bytes()]
