"""Tensor parallelism around the layers: the vocabulary is split, and ranks run each other's batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainboost import ConfigurationError, PatchRecord, UnsupportedModelError
from trainboost_distributed.ops.collectives import CopyToGroup, ReduceFromGroup, keep_own
from trainboost_distributed.ops.vocabulary import score_labels
from trainboost_distributed.patches.calls import Batch, as_batch, gather_batches, gathered
from trainboost_distributed.ranks import Group, own_share
from trainboost_distributed.shard_specs import ShardSpecs
from trainboost_kit.compat.torch import tree_flatten, tree_unflatten
from trainboost_kit.contracts import head as protocol
from trainboost_kit.contracts.head import Model
from trainboost_kit.outputs.readers import Readers


class Vocabulary:
    """Scores a batch through the model's own forward, so that its scaling and soft-capping apply.

    Under a `group` of one rank, or if an adapter wraps them, the embeddings and the head stay whole.
    """

    def __init__(self, model: Model, specs: ShardSpecs, group: Group, record: PatchRecord) -> None:
        self._model, self._group, self._record = model, group, record
        self._labelled: Tensor | None = None
        self._readers = Readers.of(model)
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._size = len(head.weight)
        self.is_split = group.size() > 1 and isinstance(embeddings, nn.Embedding) and type(head) is nn.Linear
        self._span = own_share(self._size, group) if self.is_split else range(self._size)
        self._head = head
        if self.is_split:
            self._split(embeddings, head, specs)
        elif group.size() > 1:
            record.left["lm_head"] = "an adapter wraps the embeddings or the head"

    def _split(self, embeddings: nn.Embedding, head: nn.Linear, specs: ShardSpecs) -> None:
        self._tokens = own_share(len(embeddings.weight), self._group)
        for spec in specs.within(embeddings, head):
            spec.narrow(0, own_share(spec.shape[0], self._group))
        padding = -1 if embeddings.padding_idx is None else embeddings.padding_idx
        embeddings.padding_idx = self._tokens.index(padding) if padding in self._tokens else None
        embeddings.register_forward_pre_hook(self._own_tokens)
        embeddings.register_forward_hook(self._sum_embeddings, prepend=True)
        head.register_forward_pre_hook(lambda head, args: CopyToGroup.apply(args[0], self._group))
        head.register_forward_hook(self._whole_logits)
        self._record.patched = ["embeddings", "lm_head"]

    def score(self, call: Callable[..., Any], batch: Batch) -> protocol.TokenScores:
        if batch.get("fused_lm_head") and not self.is_split:
            return call(**batch)
        targets = protocol.next_token_targets(batch.get("labels"), batch.get("shift_labels"))
        labelled = self._labelled = targets != protocol.IGNORE_INDEX
        hook = self._head.register_forward_pre_hook(lambda head, args: args[0][labelled][None], prepend=True)
        try:
            # With `shift_labels` alone the model takes no loss, but other plugins still see what will be read.
            with self._readers.trusting(batch):
                output = call(**protocol.without_score_arguments(batch), shift_labels=targets)
        finally:
            hook.remove()
            self._labelled = None
        logits, labels = output.logits[0], targets[labelled]
        if logits.shape != (len(labels), len(self._span)):
            raise UnsupportedModelError(f"{type(self._model).__name__} reshapes its logits. Use 'fsdp'.")
        if ((labels < 0) | (labels >= self._size)).any():
            raise ValueError(f"A label lies outside the vocabulary of {self._size}. Check the tokenizer.")
        self._record.calls += self.is_split
        scores = score_labels(logits, labels - self._span.start, self._group if self.is_split else None)
        spread = (each.new_zeros(labelled.shape).masked_scatter(labelled, each) for each in scores)
        return protocol.token_scores(self._model, batch, output, *spread)

    def _own_tokens(self, embeddings: nn.Module, args: tuple[Tensor]) -> Tensor:
        self._is_own = (args[0] >= self._tokens.start) & (args[0] < self._tokens.stop)
        return (args[0] - self._tokens.start) * self._is_own

    def _sum_embeddings(self, embeddings: nn.Module, args: Any, vectors: Tensor) -> Tensor:
        return ReduceFromGroup.apply(vectors * self._is_own[..., None], self._group)

    def _whole_logits(self, head: nn.Module, args: Any, logits: Tensor) -> Tensor:
        if self._labelled is not None:
            return logits
        padded = nn.functional.pad(logits, (self._span.start, self._size - self._span.stop))
        return ReduceFromGroup.apply(padded, self._group)


class TensorParallel:
    """Takes over the model's calls. Each rank gets back the results of its own batch."""

    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, group: Group, device: torch.device) -> None:
        self._model, self._vocabulary, self._group, self._device = model, vocabulary, group, device

    def __call__(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = as_batch(args, kwargs)
        if any(batch.get(name) is not None for name in ("cache", "past_key_values")):
            self._check_same_tokens(batch["input_ids"])
            return call(**batch)
        with gathered(self._model, {"use_cache": False, **batch}, self._group, self._device) as (batches, trusted):
            outputs = [tree_flatten(self._run(call, *each)) for each in zip(batches, trusted, strict=True)]
        leaves, structure = outputs[self._group.rank()]
        if any(map(_has_gradient, leaves)):
            own = iter(keep_own([[*filter(_has_gradient, each)] for each, _ in outputs], self._group))
            leaves = [next(own) if _has_gradient(leaf) else leaf for leaf in leaves]
        return tree_unflatten(leaves, structure)

    def _run(self, call: Callable[..., Any], batch: Batch, trusted: Batch | None) -> Any:
        is_training = self._model.training and torch.is_grad_enabled() and batch.get("labels") is not None
        if batch.get("fused_lm_head") or (is_training and trusted is not None):  # nobody reads the logits
            return self._vocabulary.score(call, batch)
        with Readers.of(self._model).trusting(trusted):
            return call(**batch)

    def _check_same_tokens(self, tokens: Tensor) -> None:
        """A cache holds this rank's heads for one batch, so that batch must be everyone's."""
        batches = gather_batches({"tokens": tokens}, self._group, self._device)
        if not all(torch.equal(each["tokens"], tokens) for each in batches):
            raise ConfigurationError(
                "Under 'tensor_parallel', ranks generate together. Give them the same prompt and the same seed."
            )


def _has_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
