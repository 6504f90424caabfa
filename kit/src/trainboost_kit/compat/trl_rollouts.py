"""The private names with which TRL's online trainers generate."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import torch
from transformers import StopStringCriteria

from trainboost_kit.compat.generation import STOPPING_CRITERIA
from trainboost_kit.compat.trainer import wrap_method

EPISODES = "_generate"
"""The method that gives a batch of prompts their completions, with every turn and tool call."""


def without_checkpointing(trainer: Any) -> AbstractContextManager[None]:
    """TRL would switch it off and on for each turn, and each time transformers adds a hook to the model."""
    disable = import_module("trl.models.utils").disable_gradient_checkpointing
    return disable(trainer.accelerator.unwrap_model(trainer.model), trainer.args.gradient_checkpointing_kwargs)


def stop_string_criteria(tokenizer: Any, strings: str | list[str]) -> StopStringCriteria:
    """Building them sorts the vocabulary, even when transformers has their tables."""
    return _criteria(tokenizer, len(tokenizer), (strings,) if isinstance(strings, str) else tuple(strings))


@lru_cache(2)
def _criteria(tokenizer: Any, size: int, strings: tuple[str, ...]) -> StopStringCriteria:
    return StopStringCriteria(tokenizer, list(strings))


def allow_stop_strings(trainer: Any, model: Any) -> None:
    """TRL gives the `model`'s `generate` no tokenizer, and would train on the padding that follows a stop string."""
    if not (strings := getattr(getattr(trainer, "generation_config", None), "stop_strings", None)):
        return
    own, pad = trainer._tokenizer, trainer.generation_config.pad_token_id

    def unpadded(prompt: list[int], ids: list[int]) -> list[int]:
        end = max((place + 1 for place, token in enumerate(ids) if token != pad), default=0)
        has_stopped = end and stop_string_criteria(own, strings)(torch.tensor([prompt + ids[:end]]), None)
        return ids[:end] if has_stopped else ids

    def turn(stock: Callable[..., Any], prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        found = stock(prompt_ids, *args, **kwargs)
        completions = found[0] if isinstance(found, tuple) else found
        completions[:] = map(unpadded, prompt_ids, completions)
        return found

    wrap_method(model, STOPPING_CRITERIA, partial(_with_tokenizer, own))  # a closure couldn't be pickled
    wrap_method(trainer, "_generate_single_turn", turn)


def _with_tokenizer(own: Any, stock: Callable[..., Any], *args: Any, tokenizer: Any = None, **kwargs: Any) -> Any:
    return stock(*args, tokenizer=own if tokenizer is None else tokenizer, **kwargs)
