"""Names the cure when a trainer's own `compute_loss` reads the logits that the fused head never made."""

from functools import wraps
from typing import Any

from transformers import Trainer

from trainboost import TrainboostError
from trainboost_fused_ops.patches.head import HeadPatch
from trainboost_kit.contracts.head import causal_lm, fused_head


def explain_withheld_logits(trainer: Trainer) -> None:
    head, stock = fused_head(causal_lm(trainer.model)), trainer.compute_loss
    is_own = getattr(stock, "__module__", "").partition(".")[0] not in ("transformers", "trl")
    if not (isinstance(head, HeadPatch) and is_own):
        return

    @wraps(stock)
    def compute_loss(*args: Any, **kwargs: Any) -> Any:
        head.has_withheld = False
        try:
            return stock(*args, **kwargs)
        except (AttributeError, KeyError, TypeError, IndexError) as error:
            if not (head.has_withheld and any(word in str(error) for word in ("None", "logits", "tuple index"))):
                raise
            raise TrainboostError(
                f"compute_loss failed ({error}), it seems on the logits. The fused head makes none for a training call "
                "with labels. Call the model without labels, or set 'fast_loss: false'."
            ) from error

    trainer.compute_loss = compute_loss
