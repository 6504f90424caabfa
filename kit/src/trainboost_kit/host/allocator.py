"""Moved."""

from trainboost.allocator import *  # noqa: F403
