"""When rows that share a prefix may also share its dropout masks.

Each row's masks keep stock's distribution, but the rows are no longer independent. So the expected gradient is stock's
only if the loss is a sum of terms that each depend on one row.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel, TrainingArguments

from trainboost_kit.compat.trl_methods import has_trl_loss
from trainboost_kit.contracts import head as protocol
from trainboost_kit.contracts.trainers import trl_method

if TYPE_CHECKING:
    from transformers import Trainer


_SUMS_OVER_ROWS = ("sft", "grpo", "rloo", "distillation")
_UNKNOWN_LOSS = "there is dropout, and the loss is not known to be a sum over rows"


@dataclass
class SharedMasks:
    is_wanted: bool = True
    method: str | None = None
    """The TRL method, if the trainer is TRL's."""
    has_other_loss: bool = False
    has_trainer: bool = False
    """Whether a stock trainer makes the calls. Merged ones ask for scores, even if it doesn't."""

    def note_arguments(self, train_args: TrainingArguments | None) -> None:
        self.method = trl_method(train_args)
        ranks_tokens = getattr(train_args, "top_entropy_quantile", 1.0) < 1
        self.has_other_loss = self.method not in (None, *_SUMS_OVER_ROWS) or ranks_tokens

    def note_trainer(self, trainer: "Trainer") -> None:
        self.has_trainer = True
        self.has_other_loss |= not has_trl_loss(trainer) or getattr(trainer, "compute_loss_func", None) is not None

    def fallback_reason(self, backbone: PreTrainedModel, request: dict[str, Any]) -> str | None:
        """`request` holds the arguments of a call with labels, and is empty for any other."""
        if not self.is_wanted:
            return "there is dropout, and share_under_dropout is off"
        is_sum = self.method or self.has_trainer or not request.get("fused_lm_head")
        is_known = self.method == "distillation" or (request and is_sum)
        if self.has_other_loss or not is_known:
            return _UNKNOWN_LOSS
        # SFT's rows may be one conversation's branches, whose common tokens are the same tokens.
        if protocol.wants_router_logits(backbone, request) and self.method != "sft":
            return "under dropout, the router's balancing loss needs independent rows"
        return None
