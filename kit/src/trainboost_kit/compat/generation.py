"""The private names of transformers' `generate`."""

STOPPING_CRITERIA = "_get_stopping_criteria"
"""The model's method that `generate` calls last before it decodes, with the final `generation_config`."""
