"""Races whole GRPO steps with tool turns, in TRL's own loop, against stock.

The untrained model calls no tool. So every turn is held to the length of a call, and once TRL has parsed it, a call of
the calculator is put in its place. Both sides then sample, parse, render, score and train as many tokens.
"""

import json
import sys
import tempfile
import time
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

from running import MODEL, OUTPUT, python

_PROMPTS, _GROUP, _TOOL_TURNS, _TURN_TOKENS = 2, 8, 4, 32
_STOCK_ROWS = 2  # in a microbatch


def calculator(expression: str) -> str:
    """Evaluates an arithmetic expression.

    Args:
        expression: The expression, such as 12 * 7.
    """
    left, right = expression.split("*")
    return str(int(left) * int(right))


def _reward(completions: list[Any], **columns: Any) -> list[float]:
    """No row is at its group's mean, so every one has a gradient."""
    return [float(row % 2) for row in range(len(completions))]


def make_trainer(is_ours: bool, data: Path, steps: int, folder: str) -> Any:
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
    rows = [{"prompt": json.loads(line)["prompt"]} for line in data.read_text().splitlines()[: steps * _PROMPTS]]
    args = trl.GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        max_steps=steps,
        shuffle_dataset=False,
        num_generations=_GROUP,
        per_device_train_batch_size=_STOCK_ROWS,
        gradient_accumulation_steps=_PROMPTS * _GROUP // _STOCK_ROWS,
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


def time_step(trainer: Any) -> dict[str, Any]:
    """The last one. The first step warms up, with one tool turn."""
    from transformers import PrinterCallback, TrainerCallback
    from trl.trainer import grpo_trainer

    from trainboost_cli.machine import peak_memory

    parse, numbers, times = grpo_trainer.parse_response, count(100), []

    def parse_as_call(*args: Any, **kwargs: Any) -> dict[str, Any]:
        call = {"name": "calculator", "arguments": {"expression": f"{next(numbers)} * 37"}}
        return parse(*args, **kwargs) | {"tool_calls": [{"type": "function", "function": call}]}

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            trainer.max_tool_calling_iterations = _TOOL_TURNS if times else 1

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times.append(time.perf_counter())

    trainer.add_callback(Clock())
    trainer.remove_callback(PrinterCallback)
    with mock.patch.object(grpo_trainer, "parse_response", parse_as_call):
        trainer.train()
    before, last = trainer.state.log_history[-3:-1]
    work = [last[name] for name in ("tools/call_frequency", "tools/failure_frequency", "completions/mean_length")]
    return {
        "seconds": times[-1] - times[-2],
        "work": [*work, last["num_tokens"] - before["num_tokens"], last["frac_reward_zero_std"]],
        "precision": str(trainer.model.dtype).removeprefix("torch."),
        "bytes": peak_memory(trainer.args.device),
    }


def race_agents(folder: Path) -> None:
    OUTPUT.mkdir(parents=True, exist_ok=True)
    found = {}
    for name in ("stock", "trainboost"):
        python(__file__, name, folder / "gsm8k-train.jsonl", result := OUTPUT / f"agents-{name}.json")
        found[name] = json.loads(result.read_text())
    print(
        "\n| | Precision | Seconds a step | Ratio | Memory | Tool calls a row | Sampled tokens a row |\n"
        + "|---" * 7
        + "|"
    )
    for name, each in found.items():
        speed = f"{each['seconds']:.1f} | {found['stock']['seconds'] / each['seconds']:.2f}"
        calls, _, sampled, *_ = each["work"]
        print(f"| {name} | {each['precision']} | {speed} | {each['bytes'] / 1e9:.2f} GB | {calls:g} | {sampled:g} |")
    expected = [_TOOL_TURNS, 0, (_TOOL_TURNS + 1) * _TURN_TOKENS, found["stock"]["work"][3], 0]
    if any(each["work"] != expected for each in found.values()):
        sys.exit("The two sides did different work.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        facts = time_step(make_trainer(sys.argv[1] != "stock", Path(sys.argv[2]), 2, scratch))
    Path(sys.argv[3]).write_text(json.dumps(facts))
