"""Decides which of the coming microbatches run together. Every rank decides the same."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from trainboost import PatchRecord
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.contracts.trainers import expected_calls, scoring_models, trl_method
from trainboost_kit.patching.patches import LeaveStock
from trainboost_padding_free.merging.calls import Interceptor, is_compiled
from trainboost_padding_free.merging.cap import has_fused_head, most_on_any_rank
from trainboost_padding_free.merging.passes import Pass, cut
from trainboost_padding_free.merging.rows import Rows
from trainboost_padding_free.patches.patcher import backbone_patch

if TYPE_CHECKING:
    from transformers import Trainer

_ALONE = 1 << 40  # a size above any cap
_TREE_SHARE = 0.1  # below this share of repeated tokens, a microbatch counts whole
OTHER_RANK = "another rank can't merge its microbatch"


class Microbatch(NamedTuple):
    calls: Sequence[Rows] = ()
    tokens: int = _ALONE
    """The most on any rank."""
    reason: str | None = None
    """Why it can't be merged."""


class Scheduler:
    def __init__(self, trainer: "Trainer", record: PatchRecord) -> None:
        self._trainer, self.record = trainer, record
        self._active: list[Interceptor] = []
        self._known: dict[nn.Module, Interceptor] = {}

    def find_models(self, wrapper: nn.Module | None = None) -> list[Interceptor]:
        """The trained model, which the trainer calls as `wrapper`, and those of the others that can be merged too."""
        model, *others = scoring_models(self._trainer)
        if self._active and self._active[0].patch is not backbone_patch(model):  # as in a hyperparameter search
            self._known.clear()
        first = self._interceptor(model, wrapper if is_compiled(wrapper) else model)
        rest = (self._interceptor(each, each) for each in others)
        self._active = [first, *(each for each in rest if each and not each.problem)] if first else []
        return self._active

    def read(self, batches: Sequence[Any], refusal: str | None, reads_padding: bool = False) -> list[Microbatch]:
        """Call it on every rank."""
        own = [Microbatch(reason=refusal) if refusal else self._read(each, reads_padding) for each in batches]
        sizes = most_on_any_rank(self._trainer, [each.tokens for each in own])
        return [
            Microbatch(reason=each.reason or OTHER_RANK) if size == _ALONE else each._replace(tokens=size)
            for each, size in zip(own, sizes, strict=True)
        ]

    def passes(self, microbatches: Sequence[Microbatch], cap: int) -> list[Pass | None]:
        """For each microbatch its pass, or None if it runs alone."""
        found: list[Pass | None] = []
        for members in cut([each.tokens for each in microbatches], cap):
            if len(members) > 1:
                calls = [microbatches[at].calls for at in members]
                found += [Pass(calls, self._active, self.record)] * len(members)
            else:
                found.append(None)
                if reason := microbatches[members[0]].reason:
                    self.record.count(reason)
        return found

    def _interceptor(self, model: Any, outermost: Any) -> Interceptor | None:
        """The same one each time, so that the model's attributes return to the same values."""
        if (patch := backbone_patch(model)) is None:
            return None
        module = patch.module if trl_method(self._trainer.args) == "distillation" else outermost
        return self._known.setdefault(module, Interceptor(module, causal_lm(model), patch))

    def _read(self, batch: Any, reads_padding: bool) -> Microbatch:
        try:
            if not isinstance(batch, Mapping):
                raise LeaveStock("the batch has no rows of tokens")
            patches = [each.patch for each in self._active]
            calls = [Rows(each, patches, reads_padding) for each in expected_calls(self._trainer.args, batch)]
            if trl_method(self._trainer.args) == "sft":
                self._count_repeats(calls[0])
        except LeaveStock as reason:
            return Microbatch(reason=str(reason))
        return Microbatch(calls, max(map(len, calls)))

    def _count_repeats(self, rows: Rows) -> None:
        """Examples with several branches count by what is computed. They run alone if merging would copy that out."""
        trainer, first, args = self._trainer, self._active[0], self._trainer.args
        examples = args.per_device_train_batch_size if first.model.training else args.per_device_eval_batch_size
        repeated = rows.repeated() if len(rows.documents) > examples else 0
        if repeated < _TREE_SHARE * len(rows) or not first.patch.planner.always_shares():
            return
        needs_states = getattr(trainer, "aux_loss_enabled", False) or trainer.label_smoother is not None
        if needs_states or not has_fused_head(first.model):
            raise LeaveStock("its documents share long prefixes, and its loss needs more than each token's score")
        rows.saved = repeated
