"""Installs merging and skipping on one trainer."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from trainboost import PatchRecord
from trainboost_kit.compat.trl_methods import SCORES
from trainboost_kit.contracts.trainers import trl_method
from trainboost_kit.patching.watchers import is_user_code
from trainboost_padding_free.merging.cap import PassCap
from trainboost_padding_free.merging.evaluation import MergedEvaluations
from trainboost_padding_free.merging.schedule import Scheduler
from trainboost_padding_free.merging.scoring import MergedScoring
from trainboost_padding_free.merging.training import MergedSteps

if TYPE_CHECKING:
    from transformers import Trainer

_INSTALLED = "_trainboost_merging"


def merge_microbatches(
    trainer: "Trainer", memory_effects: Collection[str], record: PatchRecord | None, skipping: PatchRecord | None
) -> None:
    """`record` counts the merged calls, and `skipping` the rows that get no backward. None turns either off."""
    has_rewards = trl_method(trainer.args) in ("grpo", "rloo")
    skipping = skipping if has_rewards else None
    for each in filter(None, (record, skipping)):
        each.patched = ["microbatches"]
    if _INSTALLED not in vars(trainer):
        if not (record or skipping):
            return
        scheduler, cap = Scheduler(trainer, PatchRecord("")), PassCap(trainer, memory_effects) if record else None
        vars(trainer)[_INSTALLED] = scheduler, MergedSteps(trainer, scheduler, cap)
        if cap:
            MergedEvaluations(trainer, scheduler, cap)
        if cap and has_rewards and not is_user_code(getattr(trainer, SCORES)):
            MergedScoring(trainer, scheduler, cap)
    scheduler, steps = vars(trainer)[_INSTALLED]
    scheduler.record, steps.skipping = record or scheduler.record, skipping
