"""The private name by which transformers' mask functions choose an implementation."""

from typing import Any


class RenamedConfig:
    """A view of a config that names another attention implementation."""

    def __init__(self, config: Any, name: str) -> None:
        self._config, self._attn_implementation = config, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def get_text_config(self, *args: Any, **kwargs: Any) -> "RenamedConfig":
        return RenamedConfig(self._config.get_text_config(*args, **kwargs), self._attn_implementation)
