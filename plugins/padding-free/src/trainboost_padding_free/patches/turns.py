"""Keeps a rollout's keys and values for a next call of `generate` that continues its rows, as after a tool call.

They serve only a model that is as it was: its modules' settings, its autocast, and the content of every weight, since
a write through `.data` or by a fused optimizer leaves no other trace.
"""

from bisect import bisect
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainboost_kit.contracts.graphs import replay_obstacle
from trainboost_kit.contracts.placement import Placement, placement_of
from trainboost_kit.host.memory import free_memory
from trainboost_kit.kernels.tensors import product_dtype
from trainboost_kit.kernels.upcast import stored
from trainboost_kit.patching.state import current_state
from trainboost_padding_free.ops.decoding import Pair
from trainboost_padding_free.ops.prompt_pool import PromptPool
from trainboost_padding_free.patches import checks
from trainboost_padding_free.patches.backbone import BackbonePatch
from trainboost_padding_free.spans import Indices

_SHARE_OF_FREE = 1 / 16  # that may be kept when nobody has said that another turn will come
_LEAST_STEPS, _LEAST_PROMPT = 16, 256  # a call below both is so short that the checksum would slow it
_BLOCK = 251  # words: a prime, so that swapping a matrix's columns moves words between the sums
_SMALL = 1 << 17  # words in a weight, up to which several of its rows may lie in one block


class Version(NamedTuple):
    settings: tuple[Any, ...]
    checksum: Tensor


class Turn(NamedTuple):
    """What one call of `generate` has computed."""

    version: Version
    pool: PromptPool
    prompts: list[Indices]
    given: list[Tensor]
    """The tokens that the steps have run, each `[rows, 1]`."""
    steps: Indices
    """How many of them each row has run."""
    own: list[Pair]

    def resume(self, version: Version, prompts: list[Indices]) -> PromptPool | None:
        if not _continues(self.prompts, prompts):  # a repeated call starts afresh, so that it rounds as the first did
            return None
        if version.settings != self.version.settings or not torch.equal(version.checksum, self.version.checksum):
            return None
        if self.given:
            rows = zip(self.prompts, torch.cat(self.given, 1).tolist(), self.steps, strict=True)
            answers = {slot: (prompt, tokens[:steps]) for slot, (prompt, tokens, steps) in enumerate(rows)}
            self.pool.add_answers(answers, (self.own.pop(0) for _ in self.pool.layers), ())
        return self.pool


class LastTurn:
    """Holds at most one turn, which only one thread can take. A copy holds none, nor does one without a `model`."""

    def __init__(self, model: nn.Module | None = None, is_in_trainer: bool = False) -> None:
        self._model, self._is_in_trainer, self._turns = model, is_in_trainer, deque[Turn](maxlen=1)
        self._prompts: list[Indices] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_turns": deque(maxlen=1)}

    def take(self) -> Turn | None:
        with suppress(IndexError):
            return self._turns.pop()
        return None

    def keep(self, turn: Turn) -> None:
        size = sum(each.nbytes for pair in (*turn.pool.layers, *turn.own) for each in pair)
        if self._is_in_trainer or size <= _SHARE_OF_FREE * free_memory(turn.version.checksum.device):
            self._turns.append(turn)

    def version(self, backbone: BackbonePatch, prompts: list[Indices], steps: int, is_cpu: bool) -> Version | None:
        """None if this call isn't kept. A short one, or any on a GPU, is kept only if it continues the last."""
        earlier, self._prompts = self._prompts, prompts
        is_long = steps >= _LEAST_STEPS or max(map(len, prompts)) >= _LEAST_PROMPT
        if not (self._is_in_trainer or (is_cpu and is_long) or _continues(earlier, prompts)):
            return None
        if (model := self._model) is None or backbone.support.recurrent_layers or placement_of(model) != Placement():
            return None
        state = current_state(model)
        # A trainer's rows may share dropout masks. Elsewhere a seed must give the same masks, whatever ran before.
        if not backbone.planner.may_share_prompts() or (not self._is_in_trainer and state.derive(checks.has_dropout)):
            return None
        weights = [*{id(each): stored(each) for each in state.weights()}.values()]
        if state.derive(replay_obstacle) or not all(map(_has_own_values, weights)):
            return None
        dtype = product_dtype(backbone.module.get_input_embeddings().weight)
        return Version((state, dtype, torch.is_inference_mode_enabled()), _checksum(weights))


def _continues(earlier: list[Indices], later: list[Indices]) -> bool:
    """Whether any later prompt is an earlier one and more."""
    ordered, starts = sorted(each.tobytes() for each in later), (each.tobytes() for each in earlier)
    return any(text.startswith(start) for start in starts for text in ordered[bisect(ordered, start) :][:1])


def _has_own_values(weight: Tensor) -> bool:
    """Unlike one that is sharded, streamed or offloaded."""
    is_wrapper = type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (is_wrapper or weight.is_meta or weight.is_sparse) and weight.untyped_storage().nbytes() > 0


def _checksum(weights: Sequence[Tensor]) -> Tensor:
    """Of their bits. It reads each weight once, as a decode step does, and doesn't wait for the device."""
    sums: list[Tensor] = []
    for weight in weights:
        words = weight.as_subclass(Tensor).detach().contiguous().view(-1).view(torch.uint8)
        if not (len(words) | int(words.storage_offset())) % 8:
            words = words.view(torch.int64)
        whole = len(words) // _BLOCK * _BLOCK
        sums += words[:whole].view(-1, _BLOCK).sum(0 if whole <= _SMALL else 1), words[whole:]
    joined = torch.cat([each.to(sums[0].device) for each in sums])
    joined ^= joined >> 32  # or an even number of changed signs, in the top bit, would cancel
    return joined.mul_(torch.arange(1, 2 * len(joined), 2, device=joined.device)).sum()
