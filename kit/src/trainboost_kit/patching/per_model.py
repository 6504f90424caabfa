"""Moved."""

from trainboost_kit.models.per_model import *  # noqa: F403
