"""What plugins may know about a trainer: its method, and the models that it runs beside the one that it trains."""

from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from trainboost_kit.contracts.head import causal_lm

if TYPE_CHECKING:
    from transformers import Trainer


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
