"""Failures that a user can cure. Each message names the cause and the cure."""

from collections.abc import Iterable
from difflib import get_close_matches


class TrainboostError(ValueError):
    """The base of every error that trainboost raises on purpose."""


class ConfigurationError(TrainboostError):
    """The configuration is malformed, or asks for things that can't work together."""


class MissingPackageError(TrainboostError):
    """A configured plugin, or a package that it needs, is absent or broken."""


class UnsupportedModelError(TrainboostError):
    """A configured plugin can't serve this model."""


def suggest(key: str, known: Iterable[str]) -> str:
    """A sentence that offers the known key nearest to a mistyped one."""
    nearest = get_close_matches(key, list(known), n=1, cutoff=0)
    return f"Did you mean '{nearest[0]}'?" if nearest else "Remove it."
