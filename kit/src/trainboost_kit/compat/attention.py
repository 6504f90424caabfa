"""The private name by which transformers chooses an attention implementation and its masks."""

from dataclasses import dataclass
from typing import Any


@dataclass
class RenamedConfig:
    """A view of a config that names another attention implementation."""

    original: Any
    _attn_implementation: str

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def get_text_config(self, *args: Any, **kwargs: Any) -> "RenamedConfig":
        return RenamedConfig(self.original.get_text_config(*args, **kwargs), self._attn_implementation)
