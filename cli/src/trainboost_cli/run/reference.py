"""The reference of a method that has one: the model as it was when the run began."""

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
from trainboost_kit.contracts.staging import setting
from trainboost_kit.models.adapters import rewrites_base

_ADAPTER = "ref"  # TRL's name for its frozen copy of an adapter that it is given


@contextmanager
def loading_reference(job: Job, options: dict[str, Any]) -> Iterator[None]:
    """Round the trainer's constructor. For full fine-tuning, it loads the model again, and needs the same options."""
    logger = logging.getLogger(job.method.trainer_class.__module__)

    def is_news(record: logging.LogRecord) -> bool:
        return "`model_init_kwargs`" not in record.getMessage()  # it warns that they don't apply to the loaded model

    logger.addFilter(is_news)
    try:
        with setting(job.args, model_init_kwargs=options if job.method.passes(job.args).has_reference else None):
            yield
    finally:
        logger.removeFilter(is_news)


def check_adapter(job: Job) -> None:
    has_reference = job.method.passes(job.args).has_reference or getattr(job.args, "precompute_ref_log_probs", False)
    if has_reference and job.adapter and getattr(job.adapter.adapter, "bias", "none") != "none":
        raise ConfigurationError(
            f"{job.adapter.name} trains its base's biases, so its reference would change with it. "
            "Run `trainboost merge`, and train a new adapter on the result."
        )


@contextmanager
def copying_adapter(model: Any) -> Iterator[None]:
    """Round the trainer's constructor, which adds the copy and may use it at once.

    TRL copies only tensors with ".default." in their names. Token rows and LoRA on embeddings end in ".default".
    """

    def add_copy(name: str, config: Any) -> None:
        config = copy(config)
        if rewrites_base(config):  # a second time
            config.init_lora_weights = True
        type(model).add_adapter(model, name, config)
        weights = dict(model.named_parameters(remove_duplicate=False))
        for key, weight in weights.items():
            if (twin := re.sub(r"\.default(?=\.|$)", f".{name}", key)) != key:
                weights[twin].data = weight.detach().clone()

    with setting(model, add_adapter=add_copy) if causal_lm(model) is not model else nullcontext():
        yield


def settle_adapter(job: Job, trainer: Trainer) -> None:
    """A new adapter needs no copy, as the base is its reference. That of an older one must not be saved beside it."""
    if _ADAPTER not in getattr(trainer.model, "peft_config", ()):
        return
    if job.adapter:
        internals.rebind(trainer, "save", partial(_save_trained, trainer.model, internals.method(trainer, "save")))
    else:
        trainer.model.delete_adapter(_ADAPTER)


def _save_trained(model: Any, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with setting(model, save_pretrained=partial(model.save_pretrained, selected_adapters=[model.active_adapter])):
        stock(*args, **kwargs)
