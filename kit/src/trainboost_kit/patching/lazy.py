"""Moved."""

from trainboost_kit.outputs.lazy import *  # noqa: F403
