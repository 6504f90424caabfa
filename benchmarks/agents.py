"""Races whole GRPO steps with tool turns, in TRL's own loop, against stock.

The untrained model calls no tool. So every turn is held to the length of a call, and once TRL has parsed it, a call of
the calculator is put in its place. Both sides then sample, parse, render, score and train as many tokens.
The gain follows the prompt's length, which stock runs again for each row and turn, so there are two toolboxes.
"""

import json
import sys
import tempfile
import time
from itertools import count, pairwise
from pathlib import Path
from typing import Any
from unittest import mock

from running import MODEL, OUTPUT, python

_GROUP, _TOOL_TURNS, _TURN_TOKENS = 8, 4, 32
_STOCK_ROWS = 2  # in a microbatch: stock's memory grows by gigabytes with each
_OTHER_TOOLS = {
    "search": ("Searches the web, and gives the best results.", "query", "The words to search for."),
    "open_page": ("Gives the text of a web page.", "address", "The address of the page."),
    "read_file": ("Gives the text of a file.", "path", "The path of the file."),
    "run_python": ("Runs a program, and gives what it prints.", "code", "The program's source."),
    "convert": ("Converts a quantity to other units.", "request", "Such as: 3 miles in km."),
    "solve": ("Solves an equation for its unknown.", "equation", "Such as: 2 * x + 1 = 7."),
    "take_note": ("Keeps a note for later turns.", "text", "What to remember."),
}
_STEPS = (1, 1), (1, _TOOL_TURNS), (1 + len(_OTHER_TOOLS), _TOOL_TURNS)
"""The tools in each step's prompt, and its tool turns. The first step warms up."""


def calculator(expression: str) -> str:
    """Evaluates an arithmetic expression.

    Args:
        expression: The expression, such as 12 * 7.
    """
    left, right = expression.split("*")
    return str(int(left) * int(right))


def _schema(name: str, purpose: str, argument: str, meaning: str) -> dict[str, Any]:
    properties = {argument: {"type": "string", "description": meaning}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": purpose, "parameters": parameters}}


def _reward(completions: list[Any], **columns: Any) -> list[float]:
    """No row is at its group's mean, so every one has a gradient."""
    return [float(row % 2) for row in range(len(completions))]


def make_trainer(is_ours: bool, data: Path, folder: str) -> Any:
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import trainboost
    from trainboost.allocator import keep_freed_memory
    from trainboost_cli.machine import default_dtype

    keep_freed_memory()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja").read_text()
    rows = [{"prompt": json.loads(line)["prompt"]} for line in data.read_text().splitlines()[: len(_STEPS)]]
    args = trl.GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        max_steps=len(_STEPS),
        shuffle_dataset=False,
        num_generations=_GROUP,
        per_device_train_batch_size=(size := _GROUP if is_ours else _STOCK_ROWS),
        gradient_accumulation_steps=_GROUP // size,
        max_completion_length=512,
        max_tool_calling_iterations=_TOOL_TURNS,
        generation_kwargs={"min_new_tokens": _TURN_TOKENS, "max_new_tokens": _TURN_TOKENS},
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=default_dtype("cpu", in_torch=not is_ours))
    adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.GRPOTrainer(
        model,
        _reward,
        args,
        Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=adapter,
        tools=[calculator],
    )
    if is_ours:
        trainboost.boost(trainer)
    return trainer


def time_steps(trainer: Any) -> list[dict[str, Any]]:
    from transformers import PrinterCallback, TrainerCallback
    from trl.trainer import grpo_trainer

    from trainboost_cli.machine import peak_memory

    parse, numbers, times = grpo_trainer.parse_response, count(100), list[tuple[float, int]]()
    toolbox = [calculator, *(_schema(name, *each) for name, each in _OTHER_TOOLS.items())]

    def parse_as_call(*args: Any, **kwargs: Any) -> dict[str, Any]:
        call = {"name": "calculator", "arguments": {"expression": f"{next(numbers)} * 37"}}
        return parse(*args, **kwargs) | {"tool_calls": [{"type": "function", "function": call}]}

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            tools, trainer.max_tool_calling_iterations = _STEPS[len(times)]
            trainer.tools = toolbox[:tools]

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times.append((time.perf_counter(), peak_memory(trainer.args.device)))

    trainer.add_callback(Clock())
    trainer.remove_callback(PrinterCallback)
    with mock.patch.object(grpo_trainer, "parse_response", parse_as_call):
        trainer.train()
    logs, found = trainer.state.log_history, []
    for step, ((start, _), (end, peak)) in enumerate(pairwise(times), 1):
        log, sampled = logs[step], logs[step]["completions/mean_length"]
        prompt = (log["num_tokens"] - logs[step - 1]["num_tokens"]) / _GROUP - sampled
        work = prompt, log["tools/call_frequency"], sampled, log["tools/failure_frequency"], log["frac_reward_zero_std"]
        found.append({"seconds": end - start, "bytes": peak, "work": work, "dtype": str(trainer.model.dtype)[6:]})
    return found


def race_agents(folder: Path) -> None:
    OUTPUT.mkdir(parents=True, exist_ok=True)
    found = []
    for name in ("stock", "trainboost"):
        python(__file__, name, folder / "gsm8k-train.jsonl", result := OUTPUT / f"agents-{name}.json")
        found.append(json.loads(result.read_text()))
    print("\n| Tools | Prompt tokens | Tool turns | Sampled tokens a row | Stock's step | Ours | Ratio |")
    print("|---" * 7 + "|")
    for (tools, turns), stock, ours in zip(_STEPS[1:], *found, strict=True):
        if not stock["work"] == ours["work"] == [stock["work"][0], turns, (turns + 1) * _TURN_TOKENS, 0, 0]:
            sys.exit(f"The two sides did different work: {stock['work']} and {ours['work']}.")
        work = [f"{each:g}" for each in (tools, *ours["work"][:3])]
        sides = [f"{each['seconds']:.1f} s, {each['bytes'] / 1e9:.2f} GB, {each['dtype']}" for each in (stock, ours)]
        print("", *work, *sides, f"{stock['seconds'] / ours['seconds']:.2f}", "", sep=" | ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        facts = time_steps(make_trainer(sys.argv[1] != "stock", Path(sys.argv[2]), scratch))
    Path(sys.argv[3]).write_text(json.dumps(facts))
