"""Other tools' ways to say that a message is only context. They all become OpenAI's, which is `weight: 0`."""

from typing import Any

from trainboost_kit.data.fields import RowError, canonical

# For each key, the value that has the message trained.
_MARKS = {
    **dict.fromkeys(("weight", "loss_weight", "loss", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable", "learn"), True),
    "masked": False,
}
_UNCLEAR = ("mask", "train_detail", "training_detail")
_VALUES: dict[object, bool] = {0: False, "0": False, "false": False, 1: True, "1": True, "true": True}
_CURE = "Mark the whole message instead: weight 1 to train on it, or 0 not to."


def with_weights(turns: Any, name: str) -> Any:
    """Convert the marks of a message or a list of them. Anything else in the list is left as it is."""
    if isinstance(turns, dict):
        return _weighted(turns, f"'{name}'")
    return [
        _weighted(each, f"message {number} of '{name}'") if isinstance(each, dict) else each
        for number, each in enumerate(turns, 1)
    ]


def _weighted(message: dict[str, Any], place: str) -> dict[str, Any]:
    parts = message["content"] if isinstance(message.get("content"), list) else []
    in_parts = {_is_trained(each, place) for each in parts if isinstance(each, dict) and each.get("type") == "text"}
    if len(in_parts) > 1:
        raise RowError(f"trains only some parts of {place}. {_CURE}")
    unmarked = {key: value for key, value in message.items() if canonical(key) not in _MARKS}
    return unmarked if _is_trained(message, place) and all(in_parts) else {**unmarked, "weight": 0}


def _is_trained(item: dict[str, Any], place: str) -> bool:
    is_trained = True
    for key, value in item.items():
        if (name := canonical(key)) in _UNCLEAR and value not in (None, []):
            raise RowError(f"has '{key}' in {place}, which can't be applied. {_CURE}")
        if name in _MARKS and value is not None:
            meaning = _VALUES.get(value if isinstance(value, int | float) else str(value).strip().lower())
            if meaning is None:
                raise RowError(f"has a {key} of {value!r} in {place}. {_CURE}")
            is_trained &= meaning == _MARKS[name]
    return is_trained
