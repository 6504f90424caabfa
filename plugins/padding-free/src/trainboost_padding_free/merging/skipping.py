"""Gives no backward to the rows of GRPO and RLOO whose advantage is zero.

The trainer still logs their scores, so a pass runs them in a call of their own, without a graph. That their gradient is
zero is only a prediction, which is checked when the gradient arrives.
"""

from collections.abc import Sequence
from copy import copy
from itertools import chain, pairwise
from os.path import commonprefix
from typing import Any

import torch

from trainboost import TrainboostError
from trainboost_kit.compat.torch import tree_leaves
from trainboost_kit.compat.trl_methods import LOSS, PREPARE_INPUTS
from trainboost_kit.contracts.trainers import trl_method
from trainboost_kit.patching.watchers import is_user_code
from trainboost_padding_free.merging.calls import Interceptor
from trainboost_padding_free.merging.cap import most_on_any_rank
from trainboost_padding_free.merging.passes import Call, Pass
from trainboost_padding_free.merging.rows import PackedRow, Rows

_BOTH, _FORWARD, _NEITHER = range(3)  # what a row needs, of forward and backward
_BACKWARD_COST = 1.5  # about the least that a token's backward costs, in forwards


class UnexpectedGradient(TrainboostError):
    """The loss has a term that `has_other_terms` doesn't know."""


def has_other_terms(trainer: Any) -> bool:
    """Whether a row may have a gradient whatever its advantage. RLOO's KL penalty is part of its rewards."""
    is_grpo = trl_method(trainer.args) == "grpo"
    has_term = is_grpo and (trainer.beta or trainer.entropy_coef or trainer.use_adaptive_entropy)
    methods = (getattr(trainer, name) for name in ("compute_loss", LOSS, PREPARE_INPUTS))
    return bool(has_term or trainer.aux_loss_enabled) or any(map(is_user_code, methods))


def row_needs(trainer: Any, batches: Sequence[Any]) -> list[list[int]]:
    """What each row of each microbatch needs, or nothing if no rank has a row to skip. Call it on every rank."""
    needs = []
    for mask, advantages in ((each["completion_mask"], each["advantages"]) for each in batches):
        unmasked = torch.where(advantages.reshape(len(mask), -1).any(1), _BOTH, _FORWARD)
        needs.append(torch.where(mask.any(1), unmasked, _NEITHER).tolist())
    return needs if any(most_on_any_rank(trainer, [max(chain([_BOTH], *needs))])) else []


class SkippingPass(Pass):
    def __init__(self, trainer: Any, whole: Pass, needs: Sequence[Sequence[int]]) -> None:
        """Make it on every rank."""
        super().__init__(whole.microbatches, whole.interceptors, whole.record)
        self._needs, self._has_other_ranks = needs, trainer.args.world_size > 1
        # Both calls compute the prefixes that they share, which a few short completions don't pay for.
        saved = self._distinct_tokens(_BOTH, _FORWARD) - self._distinct_tokens(_BOTH)
        if saved * _BACKWARD_COST < self._distinct_tokens(_FORWARD) - saved:
            self._needs = [[_BOTH if each == _FORWARD else each for each in own] for own in needs]
        self.skipped_rows = sum(each != _BOTH for each in chain(*self._needs))
        (self._is_split,) = most_on_any_rank(trainer, [int(_FORWARD in chain(*self._needs))])

    def _calls(self, interceptor: Interceptor, kwargs: dict[str, Any], kind: int) -> list[Call]:
        calls = []
        if self._is_split:
            with torch.no_grad():
                calls.append(self._call(interceptor, kwargs, _FORWARD))
            torch.clear_autocast_cache()  # or the next call would get weights that were cast without a graph
            for each in tree_leaves(calls[0][1]):
                if isinstance(each, torch.Tensor) and each.is_floating_point():
                    each.requires_grad_().register_hook(_expect_zero)
        # Even with no row to learn from, the ranks' collectives must match, and the optimizer must get zeros.
        is_needed = _BOTH in chain(*self._needs) or self._has_other_ranks or not calls
        if is_needed or all(each.grad is None for each in interceptor.module.parameters()):
            calls.append(self._call(interceptor, kwargs, _BOTH))
        return calls

    def _call(self, interceptor: Interceptor, kwargs: dict[str, Any], need: int) -> Call:
        """Without any such row, the model runs on two tokens whose scores nobody gets."""
        rows, ids = self._select(need), kwargs["input_ids"][:1, -2:]
        if not any(map(len, rows)):
            rows.append(Rows({"input_ids": ids, "labels": ids}, [interceptor.patch], reads_padding=False))
        return (row := PackedRow(rows, ids.device)), interceptor.run(row, kwargs)

    def _select(self, *wanted: int) -> list[Rows]:
        parts = [copy(calls[0]) for calls in self.microbatches]
        for rows, needs in zip(parts, self._needs, strict=True):
            rows.documents = [each for each in rows.documents if needs[each[0] // rows.shape[1]] in wanted]
        return parts

    def _distinct_tokens(self, *wanted: int) -> int:
        documents = sorted(rows.tokens[each].tolist() for rows in self._select(*wanted) for each in rows.documents)
        return sum(map(len, documents)) - sum(map(len, map(commonprefix, pairwise(documents))))


def _expect_zero(grad: torch.Tensor | None) -> None:
    if grad is not None and (grad.abs() > 0).any():  # not NaN, which a row gets only from scores that overflowed
        raise UnexpectedGradient(
            "A row whose advantage is zero has a gradient all the same. Set 'skip_zero_advantage: false' under "
            "'training.attention.padding_free'."
        )
