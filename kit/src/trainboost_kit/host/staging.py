"""Moved."""

from trainboost_kit.contracts.staging import *  # noqa: F403
