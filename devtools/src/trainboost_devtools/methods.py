"""Tiny jobs for TRL's preference, reinforcement and distillation trainers, to run stock and accelerated."""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, set_seed

from trainboost import AccelerationFramework, Report, boost
from trainboost.config import Source
from trainboost_kit.testing.models import lora_config, tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import TrainedRun, assert_parity, train_for_updates, two_steps

_GROUPS = {"num_generations": 4, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
_SAMPLING = {"max_completion_length": 6, "temperature": 0.8}
_METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "dpo": ("DPO", {}),
    "kto": ("KTO", {}),
    "reward": ("Reward", {}),
    "grpo": ("GRPO", _GROUPS | _SAMPLING | {"beta": 0.1}),
    "rloo": ("RLOO", _GROUPS | _SAMPLING),
    "distillation": ("Distillation", _SAMPLING),
}
METHODS = tuple(_METHODS)
PAIRS = [
    {"prompt": f"Twice {3**n}{'?' * (n % 3)}", "chosen": f" is {2 * 3**n}", "rejected": f" is not {n}{'!' * n}"}
    for n in range(12)
]
_TIMES = ("runtime", "_per_second", "time", "flos")


def uneven_reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    return [sum(ids) % 7 / 6 for ids in completion_ids]


def tiny_classifier(family: str = "llama", labels: int = 1, **overrides: Any) -> Any:
    source = tiny_model(family, num_labels=labels, **overrides)
    model = AutoModelForSequenceClassification.from_config(source.config)
    model.base_model.load_state_dict(source.base_model.state_dict())
    model.score.weight.data.normal_(std=0.3)
    return model


def method_trainer(
    method: str,
    folder: str,
    make: Callable[..., Any] | None = None,
    has_lora: bool = True,
    parts: Callable[[], Mapping[str, Any]] = dict,
    framework: AccelerationFramework | None = None,
    **arguments: Any,
) -> Any:
    """`make(seed=...)` gives the model and any teacher, and `parts()` more arguments for the trainer."""
    name, defaults = _METHODS[method]
    make = make or (tiny_classifier if method == "reward" else tiny_model)
    model, more = make(seed=0), {}
    if not has_lora:  # the trainer loads its reference by name
        model.save_pretrained(folder)
        model.config.name_or_path = folder
    if method == "distillation":
        more = {"teacher_model": make(seed=1)}
    elif "num_generations" in defaults:
        more = {"reward_funcs": uneven_reward}
    if has_lora:
        more["peft_config"] = lora_config()
        more["peft_config"].task_type = "SEQ_CLS" if method == "reward" else "CAUSAL_LM"
    rows = Dataset.from_list(PAIRS)
    rows = rows.select_columns("prompt") if "temperature" in defaults else rows
    args = getattr(trl, f"{name}Config")(folder, **two_steps(**defaults | arguments))
    more |= {"train_dataset": rows, "eval_dataset": rows.take(4), "processing_class": tiny_tokenizer(), **parts()}
    if framework:
        model, (more["peft_config"],) = framework.augmentation(model, args, (more.get("peft_config"),))
    set_seed(0)
    trainer = getattr(trl, f"{name}Trainer")(model, args=args, **more)
    if framework:
        framework.prepare(trainer)
    return trainer


def train_method(method: str, config: Source | None, **job: Any) -> TrainedRun:
    """Two SGD steps with accumulation, and an evaluation: stock, or with the plugins in `config`."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = method_trainer(method, folder, **job)
        framework = None if config is None else boost(trainer, config)
        updates = train_for_updates(trainer)
        trainer.evaluate()
    return TrainedRun(updates, trainer.state.log_history, framework.report() if framework else Report(), trainer)


def assert_method_parity(method: str, config: Source, **job: Any) -> TrainedRun:
    """Updates and logs equal stock's. Both runs sample from the same random numbers, and so the same completions."""
    stock, ours = (train_method(method, each, **job) for each in (None, config))
    if not any(update.any() for update in stock.updates.values()):
        raise AssertionError("stock learned nothing, so there is nothing to compare")
    assert_parity(ours.updates, stock.updates)
    assert_same_logs(ours.logs, stock.logs)
    return ours


def assert_same_logs(ours: Sequence[Mapping[str, float]], stock: Sequence[Mapping[str, float]]) -> None:
    for step, (found, expected) in enumerate(zip(ours, stock, strict=True)):
        for name in expected:  # a plugin may log more
            a, b = found[name], expected[name]
            is_same = a == b or math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-4) or (math.isnan(a) and math.isnan(b))
            if not (is_same or any(word in name for word in _TIMES)):
                raise AssertionError(f"In log {step}, {name} is {a}, and stock's is {b}")
