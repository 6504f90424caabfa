"""Gives a reward model its texts as it was trained on them. TRL's online trainers add no special tokens."""

from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trainboost_kit.models.files import context_length, find_file
from trainboost_kit.models.training_record import TrainingRecord


class RewardTokenizer:
    """Stands in for a reward model's tokenizer. Only plain text needs them, since a chat template writes its own."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel, is_plain: bool) -> None:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.truncation_side = "left"  # what is scored comes last
        self._tokenizer, self._is_plain = tokenizer, is_plain
        # TRL's reward trainer ends plain text with the end token. Encoders from elsewhere have only their tokenizer's.
        name = model.config.name_or_path
        ends = tokenizer.cls_token is None or find_file(name, TrainingRecord.file_name)
        self._end = (tokenizer.eos_token or "") if is_plain and ends else ""
        self._longest = context_length(model.config.get_text_config())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: list[str], **options: Any) -> Any:
        texts = [each.removesuffix(self._end) + self._end for each in text]
        options |= {
            "add_special_tokens": self._is_plain,
            "truncation": bool(self._longest),
            "max_length": self._longest,
        }
        return self._tokenizer(text=texts, **options)
