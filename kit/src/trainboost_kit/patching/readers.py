"""Moved."""

from trainboost_kit.outputs.readers import *  # noqa: F403
