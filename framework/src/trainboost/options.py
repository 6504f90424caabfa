"""Typed options for a plugin's section."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from trainboost.errors import ConfigurationError, suggest


class Options(BaseModel):
    """Declare a plugin's keys as fields. Their docstrings are what `trainboost plugins` shows."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, section: Mapping[str, Any]) -> Self:
        """From `section`, the mapping that the plugin's constructor got. Raises a `ConfigurationError`."""
        if unknown := [key for key in section if key not in cls.model_fields]:
            raise ConfigurationError(
                " ".join(f"Unknown key '{key}'. {suggest(str(key), cls.model_fields)}" for key in unknown)
            )
        try:
            return cls.model_validate(section)
        except ValidationError as error:
            # A union reports one problem for each of its members.
            place = error.errors()[0]["loc"][:1]
            cure = "; or ".join(problem["msg"] for problem in error.errors() if problem["loc"][:1] == place)
            raise ConfigurationError(f"Bad value for '{place[0]}': {cure}." if place else f"{cure}.") from None
