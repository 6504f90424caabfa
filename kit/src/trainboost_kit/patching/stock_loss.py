"""Moved."""

from trainboost_kit.outputs.stock_loss import *  # noqa: F403
