"""Moved."""

from trainboost_kit.compat.rebinding import *  # noqa: F403
