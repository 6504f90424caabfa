"""The private names of transformers' `generate`, and one that its versions spell differently."""

from transformers.generation import GenerateDecoderOnlyOutput

CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
"""Its argument, and its output's field."""
LOGITS_PROCESSORS = "_get_logits_processor"
STOPPING_CRITERIA = "_get_stopping_criteria"
"""The model's method that `generate` calls last before it decodes, with the final `generation_config`."""
