"""Races GRPO's update, without its generation, with and without a backward for rows whose advantage is zero."""

import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from running import MODEL, OUTPUT, python

_GROUP = 8
# Whether the skip is on, or None for stock; and whether one of a step's two groups has equal rewards.
_CONTENDERS = {
    "half equal, stock": (None, True),
    "half equal, no skip": (False, True),
    "half equal, ours": (True, True),
    "none equal, no skip": (False, False),
    "none equal, ours": (True, False),
}


def race_zero_advantage(folder: Path, steps: int = 4) -> None:
    """A step has two GSM8K questions, each with eight worked answers as its completions. The first isn't timed."""
    OUTPUT.mkdir(parents=True, exist_ok=True)
    runs, result = {}, OUTPUT / "zero-advantage.json"
    for name in _CONTENDERS:
        python(__file__, name, folder / "gsm8k-train.jsonl", steps, result)
        runs[name] = json.loads(result.read_text())
    print("\n| Rewards, and contender | Seconds for an update | Against no skip | Rows skipped |\n|---|---|---|---|")
    for name, run in runs.items():
        base = runs[f"{name.partition(',')[0]}, no skip"]
        ratio = statistics.median(theirs / own for theirs, own in zip(base["seconds"], run["seconds"], strict=True))
        print(f"| {name} | {statistics.mean(run['seconds']):.2f} | {ratio:.2f}x | {run['skipped']} |")
        if not all(math.isclose(*pair, rel_tol=1e-3) for pair in zip(run["logged"], base["logged"], strict=True)):
            sys.exit(f"'{name}' logged other figures: {run['logged']}, against {base['logged']}.")
    print("\nAt each step, they logged the same tokens, entropy and gradient norm.")


def _run(contender: str, data: Path, steps: int) -> dict[str, Any]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback, set_seed
    from trl import GRPOConfig, GRPOTrainer

    from trainboost import boost
    from trainboost.allocator import keep_freed_memory

    keep_freed_memory()
    skips, has_equal = _CONTENDERS[contender]
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    answers, starts, seconds = (row["completion"][0]["content"] for row in rows), [], []

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        tokenizer = trainer.processing_class
        prompt_ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        ids = [[*tokenizer(next(answers))["input_ids"][:127], tokenizer.eos_token_id] for _ in prompts]
        return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": None}

    def reward(completions: list[Any], **columns: Any) -> list[float]:
        starts.append(time.perf_counter())
        return [0.0 if has_equal and row < _GROUP else float(row % 2) for row in range(len(completions))]

    class Timer(TrainerCallback):
        def on_step_end(self, *unused: Any, **kwargs: Any) -> None:
            seconds.append(time.perf_counter() - starts[-1])

    set_seed(0)
    with tempfile.TemporaryDirectory() as output:
        args = GRPOConfig(
            output,
            max_steps=steps,
            num_generations=_GROUP,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=4,
            activation_checkpointing=False,
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
            reward,
            args,
            Dataset.from_list(rows[: 2 * steps]).select_columns("prompt"),
            callbacks=[Timer()],
            peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            rollout_func=rollout,
        )
        plugins = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {"skip_zero_advantage": skips}}}
        framework = None if skips is None else boost(trainer, {"plugins": {"training": plugins}})
        trainer.train()
    record = framework and framework.report()["PaddingFreePlugin"].patches.get("skipped_backward")
    logged = [log[key] for log in trainer.state.log_history[:steps] for key in ("num_tokens", "entropy", "grad_norm")]
    return {"seconds": seconds[1:], "logged": logged, "skipped": f"{record.calls} of {record.rows}" if record else 0}


if __name__ == "__main__":
    name, data, steps, result = sys.argv[1:]
    Path(result).write_text(json.dumps(_run(name, Path(data), int(steps))))
