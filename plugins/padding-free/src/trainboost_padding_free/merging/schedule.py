"""Decides which of the coming microbatches run together. Every rank decides the same."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from trainboost import PatchRecord
from trainboost_kit.contracts.trainers import expected_calls, scoring_models, trl_method
from trainboost_kit.patching.patches import LeaveStock
from trainboost_padding_free.merging.calls import Interceptor
from trainboost_padding_free.merging.cap import most_on_any_rank
from trainboost_padding_free.merging.passes import Pass, cut
from trainboost_padding_free.merging.rows import Rows
from trainboost_padding_free.patches.patcher import backbone_patch

if TYPE_CHECKING:
    from transformers import Trainer

_ALONE = 1 << 40  # a size above any cap


class Microbatch(NamedTuple):
    calls: Sequence[Rows] = ()
    tokens: int = _ALONE
    """The most on any rank."""
    reason: str | None = None
    """Why this rank can't merge it."""


class Scheduler:
    def __init__(self, trainer: "Trainer", record: PatchRecord) -> None:
        self._trainer, self.record = trainer, record
        self._interceptors: dict[nn.Module, Interceptor] = {}

    def find_models(self) -> list[Interceptor]:
        """The trained model, and those of the others that can run without padding. Empty if the first can't."""
        found = {}
        for model in scoring_models(self._trainer):
            if patch := backbone_patch(model):
                module = patch.module if trl_method(self._trainer.args) == "distillation" else model
                known = self._interceptors.get(module)
                if not found or not (patch.problem or (known and known.problem)):
                    found[module] = known or Interceptor(module, patch)
            elif not found:
                break
        self._interceptors = found
        return [*found.values()]

    def read(self, batches: Sequence[Any], refusal: str | None, reads_padding: bool = False) -> list[Microbatch]:
        """Call it on every rank."""
        own = [Microbatch(reason=refusal) if refusal else self._read(each, reads_padding) for each in batches]
        sizes = most_on_any_rank(self._trainer, [each.tokens for each in own])
        return [each._replace(tokens=size) for each, size in zip(own, sizes, strict=True)]

    def passes(self, microbatches: Sequence[Microbatch], cap: int) -> list[Pass | None]:
        """For each microbatch its pass, or None if it runs alone."""
        found: list[Pass | None] = []
        for members in cut([each.tokens for each in microbatches], cap):
            if len(members) > 1:
                calls = [microbatches[at].calls for at in members]
                found += [Pass(calls, [*self._interceptors.values()], self.record)] * len(members)
            else:
                found.append(None)
                if reason := microbatches[members[0]].reason:
                    self.record.count(reason)
        return found

    def _read(self, batch: Any, reads_padding: bool) -> Microbatch:
        try:
            if not isinstance(batch, Mapping):
                raise LeaveStock("the batch has no rows of tokens")
            patches = [each.patch for each in self._interceptors.values()]
            calls = [Rows(each, patches, reads_padding) for each in expected_calls(self._trainer.args, batch)]
        except LeaveStock as reason:
            return Microbatch(reason=str(reason))
        return Microbatch(calls, max(map(len, calls)))
