"""`grpo --tools` and `--environment`, with a model whose turns are scripted."""

import json
import shlex
import shutil
import subprocess
import sys
from html import unescape
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, CLIPImageProcessorPil, LlavaProcessor
from trl import GRPOTrainer

from trainboost_cli.methods import load_method, reward_functions
from trainboost_cli.methods.toolbox import load_toolbox
from trainboost_cli.report.episodes import episode_html
from trainboost_kit.models.templates import with_default_kwargs
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer
from trainboost_kit.testing.vision import tiny_vision_model

TOOLS = '''
import sys, time
from json import dumps

print("imported")

def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return a + b

def run(code: str):
    """Runs.

    Args:
        code: Python.
    """
    return eval(code)

def _hidden(): ...

def _tokens(completion_ids, **columns):
    return [*map(len, completion_ids)]

def length(completions, **columns):
    return [len(each[-1]["content"]) for each in completions]
'''
ENVIRONMENT = '''
import asyncio

class Counter:
    def reset(self, start, **row):
        self.count = int(start)
        return f" It is {self.count}."

    def step(self, by: int) -> int:
        """Counts on.

        Args:
            by: How far.
        """
        while by < 0:
            pass
        self.count += by
        return self.count

    async def twice(self, by: int) -> int:
        """Doubles.

        Args:
            by: How far.
        """
        await asyncio.sleep(100 * (by < 0))
        return 2 * self.step(by)

    def get_reward(self):
        return self.count

def seen(environments, **columns):
    return [each.count / 100 for each in environments]

class Picky(Counter):
    def reset(self): ...

class Broken(Counter):
    def __init__(self):
        raise OSError("no board")

class Numeric(Counter):
    def reset(self, **row):
        return 3
'''
FIRST_RANK_CALLS = """
import os, trl
stock = trl.GRPOTrainer._generate_single_turn

def _turn(trainer, prompts, *args, **kwargs):
    trainer.generation_config.max_new_tokens, tokenizer = 2, trainer.processing_class
    stock(trainer, prompts, *args, **kwargs)
    calls = os.environ["RANK"] == "0" and "tool_response" not in tokenizer.decode(prompts[0])
    texts = [CALL if calls else "a" * (1 + at) for at in range(len(prompts))]
    return tokenizer([each + tokenizer.eos_token for each in texts])["input_ids"], None, None

trl.GRPOTrainer._generate_single_turn = _turn
"""
JOB = "--data rows.jsonl --num_generations 2 --per_device_train_batch_size 2 --max_completion_length 2000"
WITH_TOOLS = "--tools tools.py --reward_funcs tools.py:length"
END = "<|im_end|>"
ENDS = {"gptoss": "<|return|>", "deepseek_r1_distill": "<\uff5cend\u2581of\u2581sentence\uff5c>", "gemma4": "<turn|>"}


def published(name):
    return files("trl").joinpath(f"chat_templates/{name}.jinja").read_text(encoding="utf-8")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def make_tokenizer(template, end=END):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": end, "bos_token": "<s>"})
    tokenizer.chat_template = template
    return tokenizer


def after_reasoning(template):
    thought = {"thinking": "Hm."} if template == "gptoss" else {"reasoning_content": "Hm."}
    earlier = {"content": "<think>Hm.</think>2"} if template.startswith("deepseek") else {"content": "2", **thought}
    return [{"role": "user", "content": "1+1?"}, {"role": "assistant", **earlier}, {"role": "user", "content": "So?"}]


@pytest.fixture
def grpo(cli, monkeypatch):
    """Each of the two rollouts takes its next turn from its script. `grpo.seen` has the ids before each turn."""
    Path("tools.py").write_text(TOOLS)
    Path("game.py").write_text(ENVIRONMENT)
    Path("rows.jsonl").write_text(json.dumps({"question": "Go <b>on</b>.", "start": 5}) + "\n")
    tiny_model(vocab_size=140, num_hidden_layers=1, max_position_embeddings=4096).save_pretrained("model")
    make_tokenizer(published("qwen2_5")).save_pretrained("model")

    def run(flags, scripts=(["a"], ["bb"]), status=0, command="grpo"):
        def turn(trainer, prompts, *args, **kwargs):
            tokenizer, found = trainer._tokenizer, []
            run.seen.append(prompts)
            if all(len(each) <= len(run.seen[0][0]) for each in prompts):
                left[:] = map(list, scripts)
            for script in [each for each in left if each][: len(prompts)]:
                found.append(tokenizer(script.pop(0) + tokenizer.eos_token)["input_ids"])
            return found, None, None

        run.seen, left = [], []
        monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", turn)
        found, out, error = cli(*command.split(), "--model", "model", *JOB.split(), *flags.split())
        assert found == status, error
        return out + error

    return run


def results_in(grpo):
    text = AutoTokenizer.from_pretrained("model").decode(max((ids for each in grpo.seen for ids in each), key=len))
    return [part.split("\n</tool_response>")[0] for part in text.split("<tool_response>\n")[1:]]


def test_only_the_models_own_tokens_are_trained(grpo):
    scripts = [call("add", a=20, b=22), "It is 42."], ["No."]
    update = "--optim sgd --learning_rate 1 --max_grad_norm 1e9 --dtype float32 --loss_type dapo"
    printed = grpo(f"{WITH_TOOLS} {update} --max_steps 1 --output run", scripts)
    assert results_in(grpo) == ["42"]
    tokenizer, model = AutoTokenizer.from_pretrained("run"), AutoModelForCausalLM.from_pretrained("model")
    (prompt, _), (before_answer,) = grpo.seen
    assert f"most {len(prompt):,}\n" in printed
    assert printed.count("imported") == 1
    assert '"name": "run"' in (text := tokenizer.decode(prompt))
    assert not any(name in text for name in ("length", "dumps", "_hidden"))

    rewards = torch.tensor([9.0, 3.0])
    good, bad = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    turns = [(prompt, scripts[0][0], good), (before_answer, scripts[0][1], good), (prompt, "No.", bad)]
    total, count = 0, 0
    for context, text, advantage in turns:
        ids = tokenizer(text + END)["input_ids"]
        scores = model(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1].log_softmax(-1)
        total, count = total + advantage * scores[range(len(ids)), ids].sum(), count + len(ids)
    (total / count).backward()
    trained = load_file("run/model.safetensors")
    for name, weight in model.named_parameters():
        assert (trained[name] - weight - weight.grad).norm() <= 1e-4 * weight.grad.norm(), name


def test_whatever_goes_wrong_in_a_tool_goes_back_to_the_model(grpo):
    expected = {
        call("run", code="1/0"): "{'error': 'division by zero'}",
        call("run", code="sys.exit(3)"): "{'error': 'It tried to exit, with 3.'}",
        call("run", code="9**9**9**9"): "{'error': 'Timed out after 0.2 seconds.'}",
        call("run", code="[1, 2]"): "[1, 2]",
        call("run", code="[{'type': 'text', 'text': 'hi'}]"): "hi",
        call("run", code="chr(0xD800)"): "?",
        call("run", code="__import__('asyncio').sleep(0, 'awaited')"): "awaited",
        call("run", code="'x' * 10**7"): "{'error': 'The result is too long, at 10,000,000 characters.'}",
        call("add", a=1): """{'error': "add() missing 1 required positional argument: 'b'"}""",
        call("length"): "{'error': 'Tool length not found.'}",
    }
    grpo(f"{WITH_TOOLS} --tool_timeout 0.2 --max_steps 1 --output run", (["\n".join(expected), "Oh dear."], ["No."]))
    assert results_in(grpo) == [*expected.values()]
    assert "Share of tool calls that failed" in Path("run/report.html").read_text()
    assert ",0.6" in Path("run/steps.csv").read_text()


@pytest.mark.slow
def test_no_malformed_call_ends_the_run(grpo):
    deep = '{"name": "add", "arguments": {"a": ' + 600 * "[" + 600 * "]" + "}}"
    for body in (1500 * "[", deep, '{"name": "\\ud800", "arguments": {}}', '{"arguments": {}}', "[1]"):
        grpo(f"{WITH_TOOLS} --max_steps 1 --output run --overwrite", ([f"<tool_call>{body}</tool_call>"], ["No."]))
        assert results_in(grpo) == []


@pytest.mark.slow
def test_the_commands_that_a_run_prints_work_and_no_secret_is_kept(grpo, cli):
    scripts = [call("run", code="'hf_' + 34 * 'q'"), call("step", by=1), "Done."], ["No."]
    printed = grpo(f"{WITH_TOOLS} --environment game.py:Counter --use_peft --max_steps 1 --output run", scripts)
    assert results_in(grpo)[0] == (secret := f"hf_{34 * 'q'}")
    assert not [path for path in Path("run").rglob("*.*") if secret.encode() in path.read_bytes()]
    for line in (line for line in printed.splitlines() if line.startswith(("Saved to", "Did it"))):
        command = line.split("trainboost ")[1].replace("HELD_OUT_FILE", "rows.jsonl").replace("2000", "5")
        status, _, error = cli(*shlex.split(command))
        assert status == 0, error
    (page,) = (path for path in Path().rglob("report.html") if path.parent.name != "run")
    assert "Go &lt;b&gt;on&lt;/b&gt;. It is 5." in page.read_text()


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_that_a_neighbour_imports_runs_once(tmp_path, order):
    (tmp_path / f"state{order + 1}.py").write_text("CALLS = []\ndef calls(): return CALLS")
    (tmp_path / "user.py").write_text(f"from state{order + 1} import calls")
    names = [f"{tmp_path}/{name}.py:calls" for name in (f"state{order + 1}", "user")]
    first, second = map(reward_functions.load, names[::order])
    assert first() is second()


def test_what_tools_print_stays_out_of_the_answers(tmp_path, capsys):
    (path := tmp_path / "loud.py").write_text(TOOLS)
    _, run = load_toolbox([str(path)], None, None).functions
    assert run("print('called')") == "None"
    assert capsys.readouterr() == ("", "imported\ncalled\n")


def test_an_environment_keeps_its_state_and_gives_the_reward(grpo):
    calls = [call("step", by=2), call("twice", by=1), call("step", by=-1), call("twice", by=-1)]
    grpo("--environment game.py:Counter --tool_timeout 0.2 --max_steps 1 --output run", ([*calls, "Done."], ["No."]))
    assert results_in(grpo) == ["7", "16", *2 * ["{'error': 'Timed out after 0.2 seconds.'}"]]
    page = Path("run/report.html").read_text()
    assert "reward 8 (Counter 8)" in page
    assert "reward 5 (Counter 5)" in page
    assert "Go &lt;b&gt;on&lt;/b&gt;. It is 5." in page


@pytest.mark.slow
def test_a_resume_keeps_the_episodes_and_checks_the_tools(grpo):
    Path("job.yaml").write_text("tools: [tools.py:add]\nenvironment: game.py:Counter\nreward_funcs: game.py:seen\n")
    job = "--config job.yaml --max_steps 3 --save_steps 1 --save_total_limit 9 --output"
    grpo(f"{job} run", ([call("step", by=3), "Early."], ["No."]))
    resume = "--resume_from_checkpoint run/checkpoint-1"
    grpo(f"{job} later {resume} --tool_timeout 9", ([call("step", by=4), "Late."], ["No."]))
    page = unescape(Path("later/report.html").read_text())
    parts = ["Step 1: reward 8.08", '{"by": 3}', "step returned", "Early.", "Step 3: reward 9.09", "Late."]
    assert sorted(parts, key=page.index) == parts
    Path("tools.py").write_text(TOOLS.replace("a + b", "a - b"))
    assert "the tools' files was" in grpo(f"{job} other {resume}", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "expected"), [("plan", "GB"), ("verify", "OK: ")])
def test_plan_and_verify_take_tools(grpo, command, expected):
    scripts = [call("add", a=1, b=2), "It is 3."], ["No."]
    assert expected in grpo(WITH_TOOLS, scripts, command=f"{command} --method grpo")


@pytest.mark.slow
def test_sharded_ranks_may_take_different_numbers_of_turns(grpo):
    Path("ranks.py").write_text(f"{TOOLS}\nCALL = {call('add', a=1, b=2)!r}\n{FIRST_RANK_CALLS}")
    Path("fsdp.yaml").write_text(Path(__file__).parents[2].joinpath("configs/fsdp.yaml").read_text())
    flags = f"{JOB} --tools ranks.py:add --reward_funcs ranks.py:length --max_steps 1 --output run --accel fsdp.yaml"
    command = [sys.executable, "-m", "trainboost_cli", "grpo", "--model", "model", "--nproc", "2", *flags.split()]
    Path("rows.jsonl").write_text(2 * Path("rows.jsonl").read_text())
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    assert "add returned" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tools none.py", "none.py, which --tools names, doesn't exist"),
        ("--tools tools.py:ad", "has no function 'ad'"),
        ("--tools tools.py:length", "The tool length can't be described"),
        ("--tools tools.py:add twin.py", "Two tools are named add"),
        ("--tools game.py --reward_funcs game.py:seen", "A class goes to --environment"),
        ("--environment game.py", "Write game.py:class"),
        ("--environment game.py:seen", "must be a class"),
        ("--environment game.py:Picky", "It is given prompt, question, start"),
        ("--environment game.py:Broken", "no board (PATH/game.py, line"),
        ("--environment game.py:Numeric", "returns 3. It must return text"),
        ("--tool_timeout 3", "no effect without --tools"),
        (f"{WITH_TOOLS} --tool_timeout 0", "above 0"),
        (f"{WITH_TOOLS} --chat_template_path smollm2", "can't express tool calls and results. Train with --chat_"),
        (f"{WITH_TOOLS} --chat_template_path own.jinja", "can't parse its tool calls. Train with --chat_"),
        ("--tools tools.py:add --reward_funcs twin.py:_first", "any calls and their results, and then the answer"),
    ],
)
def test_mistakes_stop_it_before_the_weights_load(grpo, flags, expected):
    Path("model/model.safetensors").write_text("damaged")
    Path("own.jinja").write_text("{{ '' }}" + published("qwen2_5"))
    first = "def _first(completions, **columns):\n    return [len(only) for only, in completions]"
    Path("twin.py").write_text(TOOLS.split("def run")[0] + first)
    assert expected.replace("PATH", str(Path.cwd())) in grpo(f"{flags} --output run", status=2)


def test_other_methods_and_plain_prompts_are_refused(grpo, cli):
    assert "If `reset` writes the task" in cli("grpo", "--model", "model", "--environment", "game.py:Counter")[2]
    assert "Only `trainboost grpo` calls tools" in grpo(WITH_TOOLS, status=2, command="rloo")
    Path("rows.jsonl").write_text('{"prompt": "1 + 1 ="}\n')
    assert "Add --prompt_column prompt" in grpo(WITH_TOOLS, status=2)


def test_a_file_may_list_its_tools(tmp_path):
    (path := tmp_path / "listed.py").write_text(TOOLS + "\n__all__ = ['run']")
    assert [each.__name__ for each in load_toolbox([str(path)], None, None).functions] == ["run"]


@pytest.mark.slow
@pytest.mark.parametrize("defaults", [{}, {"enable_thinking": False}])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4"])
def test_with_tools_prompts_are_rendered_as_they_are_served(grpo, name, defaults):
    served = make_tokenizer(template := with_default_kwargs(published(name), defaults), ENDS.get(name, END))
    served.save_pretrained("model")
    prompt = after_reasoning(name)
    Path("rows.jsonl").write_text(json.dumps({"prompt": prompt}) + "\n")
    grpo("--tools tools.py:add --reward_funcs tools.py:_tokens --max_steps 1 --output run")
    tools = load_toolbox(["tools.py:add"], None, None).schemas
    assert grpo.seen[0][0] == served.apply_chat_template(prompt, tools=tools, add_generation_prompt=True)["input_ids"]
    assert "Hm." not in served.decode(grpo.seen[0][0])
    assert AutoTokenizer.from_pretrained("run").chat_template == template


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "deepseek_r1_distill", "gemma4"])
@pytest.mark.parametrize("method", ["grpo", "rloo", "distillation"])
def test_without_tools_prompts_are_rendered_as_they_are_served(grpo, cli, monkeypatch, method, name):
    def turn(trainer, prompts, *args, **kwargs):
        raise ValueError(f"sampling after {prompts[0]}")

    (served := make_tokenizer(published(name), ENDS.get(name, END))).save_pretrained("model")
    Path("rows.jsonl").write_text(2 * (json.dumps({"prompt": after_reasoning(name)}) + "\n"))
    monkeypatch.setattr(load_method(method).trainer_class, "_generate_single_turn", turn)
    rewards = "--num_generations 2 --reward_funcs tools.py:_tokens"
    flags = "--teacher_model_name_or_path model" if method == "distillation" else rewards
    *_, error = cli(method, *f"--model model --data rows.jsonl --per_device_train_batch_size 2 {flags}".split())
    assert str(served.apply_chat_template(after_reasoning(name), add_generation_prompt=True)["input_ids"]) in error


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--use_peft", "--dtype float32"])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.parametrize("has_processor", [False, True])
def test_a_model_with_a_vision_tower_calls_tools(grpo, family, has_processor, flags):
    shutil.rmtree("model")
    tokenizer, template = make_tokenizer(published("qwen3_vl")), published("qwen3_vl")
    tokenizer.add_tokens(["<|image_pad|>"], special_tokens=True)
    tokenizer.add_tokens(["\n", " "])  # Qwen's tokenizer class would look for them as bytes
    processor = LlavaProcessor(
        CLIPImageProcessorPil(), tokenizer, 14, chat_template=template, image_token="<|image_pad|>"
    )
    for part in (tiny_vision_model(family, vocab_size=140, max_position_embeddings=4096), tokenizer):
        part.save_pretrained("model")
    if has_processor:
        processor.save_pretrained("model")
    flags += " --lora_target_modules up_proj" * ("peft" in flags)
    grpo(f"{WITH_TOOLS} {flags} --max_steps 1 --output run", ([call("add", a=1, b=2), "It is 3."], ["No."]))
    assert results_in(grpo) == ["3"]
    assert AutoTokenizer.from_pretrained("run").chat_template == template


def test_a_long_episode_is_shown_in_part():
    page = episode_html(1000 * [{"role": "tool", "name": "<i>", "content": 10_000 * "x" + "<script>"}])
    assert len(page) < 500_000
    assert "(900 more)" in page
    assert not any(tag in page for tag in ("<i>", "<script>"))
