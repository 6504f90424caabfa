"""What plugins may know about a trainer: its method, the models that it runs, and the rows that it gives them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainingArguments

from trainboost_kit.contracts.head import IGNORE_INDEX, causal_lm

if TYPE_CHECKING:
    from transformers import Trainer

KNOWN_CALLS = (None, "sft", "reward", "dpo", "kto", "grpo", "rloo", "distillation")
"""The methods that `expected_calls` describes."""
_BESIDE_TEXT = ("pixel_values", "token_type_ids", "mm_token_type_ids", "sampling_mask")


def trl_method(train_args: TrainingArguments | None) -> str | None:
    """Such as "sft" or "grpo", from the name of TRL's config class. None for plain `Trainer`'s arguments."""
    kinds = [kind for kind in type(train_args).__mro__ if kind.__module__.partition(".")[0] == "trl"]
    return kinds[0].__name__.removesuffix("Config").lower() if kinds else None


def frozen_models(trainer: "Trainer") -> list[PreTrainedModel]:
    """Its reference, teachers and reward models. The trainer reads them only at real tokens, and with no gradient."""
    teachers = getattr(trainer, "teacher_models", {}).values()
    found = getattr(trainer, "ref_model", None), *teachers, *getattr(trainer, "reward_funcs", ())
    unwrapped = (trainer.accelerator.unwrap_model(each) for each in found if isinstance(each, nn.Module))
    return [each for each in map(causal_lm, unwrapped) if isinstance(each, PreTrainedModel)]


def generates(train_args: TrainingArguments) -> bool:
    """Whether the trainer makes its own rows, from the prompts in its data."""
    return trl_method(train_args) in ("grpo", "rloo", "distillation")


def scoring_models(trainer: "Trainer") -> list[Any]:
    """Those that its loss calls on every row, the trained one first. Several teachers get only some rows each."""
    teachers = [*getattr(trainer, "teacher_models", {}).values()]
    others = [getattr(trainer, "ref_model", None)] if trl_method(trainer.args) in ("dpo", "kto") else teachers
    others = [trainer.accelerator.unwrap_model(each) for each in others if each is not None and len(others) == 1]
    return [trainer.model, *others]


def expected_calls(train_args: TrainingArguments, inputs: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The tensors with which a method of `KNOWN_CALLS` will call its models, in its loss on these `inputs`."""
    method = trl_method(train_args)
    if generates(train_args):
        ids, mask = (torch.cat((inputs[f"prompt_{n}"], inputs[f"completion_{n}"]), 1) for n in ("ids", "mask"))
        scored = torch.nn.functional.pad(inputs["completion_mask"], (inputs["prompt_ids"].shape[1], 0))
        return [_labelled(ids, mask, scored) | {name: inputs[name] for name in _BESIDE_TEXT if name in inputs}]
    if method in ("dpo", "kto"):
        others = {name: inputs[name] for name in _BESIDE_TEXT if name in inputs}
        names = ("input_ids", "attention_mask", "completion_mask")
        prefixes = ("", "KL_") if "KL_input_ids" in inputs else ("",)
        return [_labelled(*(inputs[prefix + name] for name in names)) | others for prefix in prefixes]
    return [{name: value for name, value in inputs.items() if (method, name) != ("reward", "margin")}]


def _labelled(ids: Tensor, mask: Tensor, scored: Tensor) -> dict[str, Tensor]:
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(scored == 0, IGNORE_INDEX)}
