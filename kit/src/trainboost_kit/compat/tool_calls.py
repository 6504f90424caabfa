"""The private parts of TRL's tool loop."""

from types import SimpleNamespace
from typing import Any

from transformers import ProcessorMixin
from trl import GRPOTrainer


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
