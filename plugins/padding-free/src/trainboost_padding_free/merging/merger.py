"""Installs merging on one trainer."""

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

_SCHEDULER = "_trainboost_merging"


def merge_microbatches(trainer: "Trainer", memory_effects: Collection[str], record: PatchRecord) -> None:
    """`record` counts the merged calls, and the microbatches that had a reason to run alone."""
    record.patched = ["microbatches"]
    if earlier := vars(trainer).get(_SCHEDULER):
        earlier.record = record
        return
    scheduler = vars(trainer)[_SCHEDULER] = Scheduler(trainer, record)
    cap = PassCap(trainer, memory_effects)
    MergedSteps(trainer, scheduler, cap)
    MergedEvaluations(trainer, scheduler, cap)
    if trl_method(trainer.args) in ("grpo", "rloo") and not is_user_code(getattr(trainer, SCORES)):
        MergedScoring(trainer, scheduler, cap)
