"""Runs the stages on torch's 1F1B schedule, inside the model's call.

1F1B interleaves backward with forward, before the trainer has said how much each token weighs. So it differentiates
the plain sum of log-probabilities and puts those gradients aside. The trainer's backward then scales and adds them.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import PreTrainedModel

from trainboost import ConfigurationError, PatchRecord, UnsupportedModelError
from trainboost_distributed.patches.calls import Batch, as_batch, gathered
from trainboost_distributed.patches.stage import STAGE_IO, StageDone, StageIO
from trainboost_distributed.patches.tensor import Vocabulary
from trainboost_distributed.ranks import Group, Groups, gather_objects
from trainboost_kit.contracts import head as protocol


class Pipeline:
    """Takes over the model's calls. Each rank gets back the scores of its own batch."""

    def __init__(
        self,
        model: PreTrainedModel,
        vocabulary: Vocabulary,
        groups: Groups,
        parts: int,
        device: torch.device,
        record: PatchRecord,
    ) -> None:
        self._model, self._vocabulary, self._groups = model, vocabulary, groups
        self._parts_per_batch = -(-parts // groups.model.size())
        self._empty = torch.empty(0, model.get_input_embeddings().weight.shape[1], dtype=model.dtype, device=device)
        self._record = record

    def __call__(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> protocol.TokenScores:
        batch = as_batch(args, kwargs)
        if batch.get("input_ids") is None or (batch.get("labels") is None and batch.get("shift_labels") is None):
            raise ConfigurationError(
                "Under 'pipeline_parallel' the model scores labels, and gives no logits. Generate from the saved model."
            )
        if protocol.wants_router_logits(self._model, batch):
            raise ConfigurationError(BALANCING_LOSS)
        self._record.calls += 1
        trained = [p for p in self._model.parameters() if p.requires_grad and torch.is_grad_enabled()]
        with gathered(self._model, batch, self._groups.model, self._empty.device) as (batches, _):
            stage = _Stage([part for each in batches for part in self._microbatches(each)], self._empty)
            stage.score = lambda part: self._vocabulary.score(call, part)
            accumulated = _swap_gradients(trained, [None] * len(trained))
            try:
                stage.run(self._groups.pipeline)
            finally:
                stashed = _swap_gradients(trained, accumulated)
        scores = stage.shared_scores(self._groups.pipeline).split([each["input_ids"].numel() for each in batches], 1)
        log_probs, entropy, is_top1 = scores[self._groups.model.rank()].unflatten(1, batch["input_ids"].shape)
        if torch.is_grad_enabled():
            labelled = protocol.next_token_targets(batch.get("labels"), batch.get("shift_labels")) >= 0
            log_probs = _ScaleStashedGradients.apply(
                log_probs.clone().requires_grad_(), labelled, self._groups.model, stashed, *trained
            )
        return protocol.token_scores(self._model, batch, None, log_probs, entropy, is_top1 > 0)

    def _microbatches(self, batch: Batch) -> list[Batch]:
        targets = protocol.next_token_targets(batch.pop("labels", None), batch.get("shift_labels"))
        batch, rows = {**batch, "shift_labels": targets}, len(targets)
        by_row = {
            name: value.tensor_split(min(rows, self._parts_per_batch))
            for name, value in batch.items()
            if isinstance(value, Tensor) and value.ndim > 1 and len(value) == rows
        }
        return [{**batch, **dict(zip(by_row, parts, strict=True))} for parts in zip(*by_row.values(), strict=True)]


BALANCING_LOSS = (
    "'pipeline_parallel' can't take the experts' balancing loss, which spans all layers. "
    "Set router_aux_loss_coef to 0, or use 'ep_degree' or 'fsdp'."
)


class _Stage(nn.Module):
    """One run of the schedule. torch fixes a stage's shapes, so hidden states are padded to the largest microbatch."""

    score: Callable[[Batch], protocol.TokenScores]

    def __init__(self, microbatches: list[Batch], empty: Tensor) -> None:
        super().__init__()
        self._microbatches = microbatches
        self._buffer = empty.new_empty(max(each["input_ids"].numel() for each in microbatches), empty.shape[1])
        self._tokens: list[int] = []
        self._scores: list[Tensor] = []
        self._autocast = torch.get_autocast_dtype(empty.device.type), torch.is_autocast_enabled(empty.device.type)

    def run(self, group: Group) -> None:
        count, device = len(self._microbatches), self._buffer.device
        is_first, is_last = group.rank() == 0, group.rank() == group.size() - 1
        dummies = torch.zeros(count, device=device)  # the schedule needs an input and a target to split
        self._buffer.requires_grad_(torch.is_grad_enabled())
        total = torch.zeros(1, device=device, requires_grad=torch.is_grad_enabled())
        shapes = dummies[:1] if is_first else self._buffer, total if is_last else self._buffer
        stage = PipelineStage(self, group.rank(), group.size(), device, *shapes, group=group)
        schedule = Schedule1F1B(stage, count, lambda total, dummy: total.sum(), scale_grads=False)
        run = schedule.step if torch.is_grad_enabled() else schedule.eval
        with torch.autocast(device.type, enabled=False):  # backward runs outside it in a stock step too
            run(*[dummies] * is_first, target=dummies, return_outputs=False)

    def forward(self, received: Tensor) -> Tensor:
        stage_io, scores = StageIO(received), None
        batch = {**self._microbatches[len(self._tokens)], STAGE_IO: stage_io}
        with suppress(StageDone), torch.autocast(received.device.type, *self._autocast):
            scores = self.score(batch)
        if stage_io.tokens < 0:
            raise UnsupportedModelError("'pipeline_parallel' can't reach this model's layers. Use 'fsdp'.")
        self._tokens.append(stage_io.tokens)
        if stage_io.sent is None:
            assert scores is not None
            self._scores.append(torch.stack([scores[name].flatten().float() for name in _SCORES]).detach())
            return scores["log_probs"].sum().float()[None]
        sent = nn.functional.pad(stage_io.sent, (0, 0, 0, len(self._buffer) - stage_io.tokens)).to(self._buffer.dtype)
        return sent.requires_grad_(torch.is_grad_enabled()) if sent.is_leaf else sent

    def shared_scores(self, group: Group) -> Tensor:
        """The last stage's, with a column for each token of each microbatch."""
        if any(each != self._tokens for each in gather_objects(self._tokens, group)):
            raise UnsupportedModelError("The stages unpad a batch differently. Remove the 'padding_free' section.")
        size = len(_SCORES), sum(each["input_ids"].numel() for each in self._microbatches)
        scores = torch.cat(self._scores, 1) if self._scores else self._buffer.new_empty(size, dtype=torch.float32)
        dist.broadcast(scores, group=group, group_src=group.size() - 1)
        return scores


_SCORES = ("log_probs", "entropy", "is_top1")


def _swap_gradients(parameters: list[Tensor], gradients: list[Tensor | None]) -> list[Tensor | None]:
    old = [parameter.grad for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return old


class _ScaleStashedGradients(torch.autograd.Function):
    """Its backward scales the gradients that 1F1B put aside by the loss's weight for a token, and returns them."""

    @staticmethod
    def forward(
        ctx: Any, log_probs: Tensor, labelled: Tensor, group: Group, stashed: list[Any], *trained: Tensor
    ) -> Tensor:
        ctx.labelled, ctx.group, ctx.stashed = labelled, group, stashed
        return log_probs.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        extremes = torch.stack([grad, -grad]).masked_fill(~ctx.labelled, -torch.inf).amax((1, 2))
        dist.all_reduce(extremes, dist.ReduceOp.MAX, ctx.group)
        most, least = extremes[0].item(), -extremes[1].item()
        if most - least > 1e-6 * abs(most):
            raise ConfigurationError("'pipeline_parallel' needs a loss that weighs all tokens alike. Use 'fsdp'.")
        scale = 0.0 if most < least else most / ctx.group.size()  # `most < least` if no rank has a label
        stashed, ctx.stashed = ctx.stashed, None
        return None, None, None, None, *(None if each is None else each.mul_(scale) for each in stashed)
