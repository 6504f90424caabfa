"""Reads a --config file so that each value means what the same flag would. YAML alone reads `no` as false."""

import argparse
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from trainboost import ConfigurationError, read_yaml

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "off", "0"), False)


class RawValue(str):
    """A value as the file spells it, until its flag gives it a type."""


def read_config(path: str) -> dict[str, Any]:
    """Also sets the variables under `env`."""
    config = read_yaml(path)
    environment = config.pop("env", None) or {}
    if not isinstance(environment, dict):
        raise ConfigurationError(f"'env' in {path} must map names of environment variables to values.")
    os.environ.update({str(name): str(value) for name, value in environment.items()})
    spelled = (yaml.load(Path(path).read_bytes(), yaml.BaseLoader) if config and Path(path).is_file() else None) or {}
    for key in (key for key in config if "-" in str(key) and str(key).replace("-", "_") in config):
        raise ConfigurationError(
            f"{path} sets both '{key}' and '{key.replace('-', '_')}', which mean the same. Keep one."
        )
    return {str(key).replace("-", "_"): _raw(value, spelled.get(key, value)) for key, value in config.items()}


def typed(
    settings: Mapping[str, Any], parser: argparse.ArgumentParser, may_be_boolean: Collection[str] = ()
) -> dict[str, Any]:
    """The settings, with those that `parser` knows converted by their flags.

    The keys in `may_be_boolean` take either text or a boolean.
    """
    actions = {action.dest: action for action in reversed(parser._actions)}
    found = dict(settings)
    for key in settings.keys() & actions.keys():
        action, value = actions[key], settings[key]
        takes_list = action.nargs in ("+", "*")
        if isinstance(value, RawValue) and key in may_be_boolean and value.lower() in _BOOLEANS and not value.isdigit():
            found[key] = _BOOLEANS[value.lower()]
        elif isinstance(value, RawValue):
            found[key] = [_convert(action, value)] if takes_list else _convert(action, value)
        elif isinstance(value, list):
            found[key] = [_convert(action, each) if isinstance(each, RawValue) else each for each in value]
    return found


def listed(value: Any) -> list[Any]:
    """A setting that takes one value or several, as a list."""
    return value if isinstance(value, list) else [value] if value else []


def _raw(value: Any, spelled: Any) -> Any:
    if isinstance(value, list):
        return [_raw(*pair) for pair in zip(value, spelled, strict=True)]
    return value if value is None or isinstance(value, dict) else RawValue(spelled)


def _convert(action: argparse.Action, text: RawValue) -> Any:
    kind: Any = action.type or str
    try:
        if action.nargs == 0 or getattr(kind, "__name__", "") == "string_to_bool":
            return _BOOLEANS[text.lower()]
        if action.choices is not None and text not in map(str, action.choices):
            raise ValueError(text)
        if kind is int and "." in text and float(text).is_integer():
            return int(float(text))
        return kind(str(text)) if kind in (int, float) or action.choices else str(text)
    except (KeyError, ValueError):
        kinds = {int: "a whole number", float: "a number"}
        wanted = f"one of {', '.join(map(str, action.choices))}" if action.choices else kinds.get(kind, "true or false")
        raise ConfigurationError(f"In the --config file, {action.dest} is '{text}'. It must be {wanted}.") from None
