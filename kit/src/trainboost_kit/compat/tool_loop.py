"""The private names of the loop in which GRPO's trainer calls tools."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from accelerate.utils import gather_object
from transformers import ProcessorMixin
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module
from trl import GRPOTrainer

from trainboost_kit.compat.trainer import wrap_method

Stock = Callable[..., Any]


def use_tools(trainer: Any, tools_of: Callable[[Any], dict[str, Any]], results_template: Any) -> None:
    """Each rollout calls `tools_of` its environment, and only the results are rendered with `results_template`."""

    def loop(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        for at, environment in enumerate(trainer.environments or ()):
            tools = tools_of(environment)
            for known in (trainer._sync_tool_dicts[at], trainer._async_tool_dicts[at]):
                known.update({name: tools.get(name, each) for name, each in known.items()})
        if hasattr(config := trainer.model.config, "max_position_embeddings"):
            return stock(*args, **kwargs)
        config.max_position_embeddings = getattr(config.get_text_config(), "max_position_embeddings", sys.maxsize)
        try:  # the loop reads it there, even if the model has a tower, or no positions
            return stock(*args, **kwargs)
        finally:
            del config.max_position_embeddings

    def suffix(stock: Stock, messages: Any) -> Any:
        own, trainer.chat_template = trainer.chat_template, results_template
        try:
            return stock(messages)
        finally:
            trainer.chat_template = own

    wrap_method(trainer, "_tool_call_loop", loop)
    wrap_method(trainer, "_get_tool_suffix_ids", suffix)


def tool_result_ids(
    processor: Any, results: list[Any], template: str | None, template_kwargs: Any, ends: list[int]
) -> list[int]:
    """What `GRPOTrainer` puts between a turn's end token and the next turn, without a trainer."""
    trainer = SimpleNamespace(
        processing_class=processor,
        _tokenizer=getattr(processor, "tokenizer", processor),
        _is_vlm=isinstance(processor, ProcessorMixin),
        chat_template=template,
        chat_template_kwargs=template_kwargs,
        eos_token_ids=ends,
    )
    return GRPOTrainer._get_tool_suffix_ids(trainer, results)


def take_turns_together(trainer: Any) -> None:
    """Ranks that share the weights must all generate, but TRL's loop ends on each when its own calls do."""

    def is_sharded() -> bool:
        return is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, trainer.model.modules()))

    def turn(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        if is_sharded():
            gather_object([True])
        return stock(*args, **kwargs)

    def loop(stock: Stock, prompts: Any, prompt_ids: Any, *args: Any, **kwargs: Any) -> Any:
        found = stock(prompts, prompt_ids, *args, **kwargs)
        while is_sharded() and any(gather_object([False])):
            idle_turn([prompt_ids[0][-8:]], None, {}, 1)
        return found

    idle_turn = trainer._generate_single_turn
    wrap_method(trainer, "_generate_single_turn", turn)
    wrap_method(trainer, "_tool_call_loop", loop)
