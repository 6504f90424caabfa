"""When rows that share a prefix may also share its dropout masks.

Each row's masks keep stock's distribution, but the rows are no longer independent. So the expected gradient is stock's
only if the loss is a sum of terms that each depend on one row.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel, TrainingArguments

from trainboost_kit.contracts import head as protocol

if TYPE_CHECKING:
    from transformers import Trainer


_UNKNOWN_LOSS = "under dropout, only a loss that is known to sum over rows can share"


@dataclass
class SharedMasks:
    is_wanted: bool = True
    is_sft: bool = False
    """Whether TRL's supervised trainer reads the head's scores."""
    has_other_loss: bool = False

    def note_arguments(self, train_args: TrainingArguments | None) -> None:
        names = {kind.__name__ for kind in type(train_args).__mro__ if _package(kind) == "trl"}
        self.is_sft = "SFTConfig" in names
        self.has_other_loss = bool(names) and not self.is_sft

    def note_trainer(self, trainer: "Trainer") -> None:
        is_overridden = _package(trainer.compute_loss) not in ("trl", "transformers")
        self.has_other_loss |= is_overridden or getattr(trainer, "compute_loss_func", None) is not None

    def objection(self, backbone: PreTrainedModel, request: dict[str, Any]) -> str | None:
        """`request` holds the arguments of a call with labels, and is empty for any other."""
        if not self.is_wanted:
            return "there is dropout, and share_under_dropout is off"
        if self.has_other_loss or not request or (request.get("fused_lm_head") and not self.is_sft):
            return _UNKNOWN_LOSS
        if protocol.wants_router_logits(backbone, request):
            return "under dropout, the router's balancing loss needs independent rows"
        return None


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]
