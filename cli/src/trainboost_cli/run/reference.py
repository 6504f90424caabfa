"""The frozen reference model of DPO, KTO, GRPO and RLOO: the model as it was when the run began."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import partial
from typing import Any

from transformers import Trainer

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_kit.compat import trainer as internals
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.models.adapters import rewrites_base
from trainboost_kit.patching.attributes import replacing

_ADAPTER = "ref"  # TRL's name for its frozen copy of an adapter that it is given


@contextmanager
def loading_reference(job: Job, options: dict[str, Any]) -> Iterator[None]:
    """Wraps the trainer's constructor. For full fine-tuning, that loads the model again, and needs the same options."""
    logger = logging.getLogger(job.method.trainer_class.__module__)

    def is_relevant(record: logging.LogRecord) -> bool:
        return "`model_init_kwargs`" not in record.getMessage()  # it warns that they don't apply to the loaded model

    logger.addFilter(is_relevant)
    try:
        with replacing(job.args, "model_init_kwargs", options if job.method.passes(job.args).has_reference else None):
            yield
    finally:
        logger.removeFilter(is_relevant)


def check_adapter(job: Job) -> None:
    has_reference = job.method.passes(job.args).has_reference or getattr(job.args, "precompute_ref_log_probs", False)
    if has_reference and job.adapter and getattr(job.adapter.adapter, "bias", "none") != "none":
        raise ConfigurationError(
            f"{job.adapter.name} trains its base's biases, so its reference would change with it. "
            "Run `trainboost merge`, and train a new adapter on the result."
        )


@contextmanager
def copying_adapter(model: Any) -> Iterator[None]:
    """Wraps the trainer's constructor, which copies the adapter as the reference, and may use the copy at once.

    TRL copies only tensors with ".default." in their names. Token rows and LoRA on embeddings end in ".default".
    """

    def add_copy(name: str, config: Any) -> None:
        config = copy(config)
        if rewrites_base(config):  # it must not do so a second time
            config.init_lora_weights = True
        type(model).add_adapter(model, name, config)
        weights = dict(model.named_parameters(remove_duplicate=False))
        for key, weight in weights.items():
            if (twin := re.sub(r"\.default(?=\.|$)", f".{name}", key)) != key:
                weights[twin].data = weight.detach().clone()

    with replacing(model, "add_adapter", add_copy) if causal_lm(model) is not model else nullcontext():
        yield


def finish_adapter_copy(job: Job, trainer: Trainer) -> None:
    """Drop the reference copy of a new adapter, whose reference is the base. Keep any other's copy out of saves."""
    if _ADAPTER not in getattr(trainer.model, "peft_config", ()):
        return
    if job.adapter:
        internals.rebind(trainer, "save", partial(_save_trained, trainer.model, internals.method(trainer, "save")))
    else:
        trainer.model.delete_adapter(_ADAPTER)


def _save_trained(model: Any, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with replacing(model, "save_pretrained", partial(model.save_pretrained, selected_adapters=[model.active_adapter])):
        stock(*args, **kwargs)
