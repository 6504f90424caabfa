"""The private names of the loop in which GRPO's trainer calls tools."""

import sys
from collections.abc import Callable
from typing import Any


def use_tools(trainer: Any, tools_of: Callable[[Any], dict[str, Any]], results_template: Any) -> None:
    """Each rollout calls `tools_of` its environment, and only the results are rendered with `results_template`."""
    loop, suffix = trainer._tool_call_loop, trainer._get_tool_suffix_ids

    def tool_call_loop(*args: Any, **kwargs: Any) -> Any:
        for at, environment in enumerate(trainer.environments or ()):
            tools = tools_of(environment)
            for known in (trainer._sync_tool_dicts[at], trainer._async_tool_dicts[at]):
                known.update({name: tools.get(name, each) for name, each in known.items()})
        if hasattr(config := trainer.model.config, "max_position_embeddings"):
            return loop(*args, **kwargs)
        config.max_position_embeddings = getattr(config.get_text_config(), "max_position_embeddings", sys.maxsize)
        try:  # the loop reads it there, even if the model has a tower, or no positions
            return loop(*args, **kwargs)
        finally:
            del config.max_position_embeddings

    def tool_suffix_ids(messages: Any) -> Any:
        own, trainer.chat_template = trainer.chat_template, results_template
        try:
            return suffix(messages)
        finally:
            trainer.chat_template = own

    trainer._tool_call_loop, trainer._get_tool_suffix_ids = tool_call_loop, tool_suffix_ids
