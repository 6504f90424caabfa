"""What "equals stock" means, and the runs that measure it."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import TrainingArguments

from trainboost import AccelerationFramework, Report
from trainboost_kit.contracts.head import Model
from trainboost_kit.models.loading import load_model
from trainboost_kit.patching.parity import TOLERANCE, relative_errors

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import Trainer


def assert_parity(ours: Mapping[str, Tensor], stock: Mapping[str, Tensor]) -> None:
    name, error = max(relative_errors(ours, stock).items(), key=lambda item: item[1])
    if error > TOLERANCE:
        raise AssertionError(f"{name} differs from stock by {error:.2e}")


def gradients(model: Model, batch: Mapping[str, Any], *, autocast: torch.dtype | None = None) -> dict[str, Tensor]:
    """Every gradient of the model's own loss on one batch."""
    torch.manual_seed(0)
    model.zero_grad()
    with torch.autocast(model.device.type, dtype=autocast, enabled=autocast is not None):
        loss = model(**batch).loss
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


@dataclass
class TrainedRun:
    updates: dict[str, Tensor]
    logs: list[dict[str, float]]
    report: Report
    trainer: Any


def train_two_steps(
    model: Model,
    examples: Sequence[Mapping[str, list[int]]],
    config: Mapping[str, Any] | None = None,
    peft_config: "PeftConfig | None" = None,
    **arguments: Any,
) -> TrainedRun:
    """Two SGD steps with accumulation under an unmodified SFTTrainer: stock, or with the plugins in `config`.

    Not AdamW, which magnifies rounding so much that stock misses the bound against itself.
    `model` may be a folder, which the plugins then load.
    """
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from trainboost_kit.testing.models import tiny_tokenizer

    framework = None if config is None else AccelerationFramework(config)
    if isinstance(model, Path):
        model = load_with(model, framework)
    with tempfile.TemporaryDirectory() as folder:
        args = SFTConfig(**{"output_dir": folder, **two_steps(**arguments)})
        if framework:
            model, (peft_config,) = framework.augmentation(model, args, modifiable_args=(peft_config,))
        data = Dataset.from_list(list(examples))
        trainer = SFTTrainer(
            model,
            args,
            train_dataset=data,
            eval_dataset=data,
            processing_class=tiny_tokenizer(),
            peft_config=peft_config,
        )
        if framework:
            framework.prepare(trainer)
        updates = train_for_updates(trainer)
    return TrainedRun(updates, trainer.state.log_history, framework.report() if framework else Report(), trainer)


def train_for_updates(trainer: "Trainer") -> dict[str, Tensor]:
    trainable = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    start = {name: p.detach().clone() for name, p in trainable.items()}
    trainer.train()
    return {name: p.detach() - start[name] for name, p in trainable.items()}


def dense_twin(folder: Path, config: Any) -> Any:
    """A stock model with the weights that these plugins load, dequantised."""
    model = load_with(folder, AccelerationFramework(config))
    return model.dequantize(torch.float32) if getattr(model, "is_quantized", False) else model


def load_with(folder: Path, framework: AccelerationFramework | None) -> Any:
    load = framework.model_loader if framework and framework.requires_custom_loading else load_model
    return load(str(folder), dtype=torch.float32)


def two_steps(**arguments: Any) -> dict[str, Any]:
    """The trainer's arguments, under the names that this transformers has for them."""
    name = "activation" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient"
    settings = _TWO_STEPS | arguments
    return {key.replace("activation_checkpointing", f"{name}_checkpointing"): settings[key] for key in settings}


_TWO_STEPS = {
    "max_steps": 2,
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "activation_checkpointing": False,
    "bf16": False,
    "use_cpu": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
