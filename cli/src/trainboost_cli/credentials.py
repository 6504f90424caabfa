"""Keeps tokens and passwords out of whatever is saved or shown."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

# A tokenizer's settings end in "token" too, so only the names of access tokens count.
_SECRET_NAME = re.compile(
    r"(?i:^token$|(^|[_-])((hub|hf|auth|access|api|session|secret|private)[_-]?(token|key)|pass|pwd|authorization)$"
    r"|(password|passwd|secret|credentials?)$)|^[A-Z0-9_]*(TOKEN|_KEY|_PAT)$"
)
_SECRET_TEXT = re.compile(
    r"""(?<=://)[^\s/@"']+@|\bhf_[A-Za-z0-9]{30,}\b|(?<=\bBearer )[\w.~+/-]{16,}"""
    r"""|(?<=[\w/][?&])(?i:[\w-]*(key|token|sig|signature|secret|password))=[^\s&"']+"""
)


def hide_secrets(text: str) -> str:
    """Remove passwords and keys in URLs, and anything that looks like a Hub or bearer token."""
    return _SECRET_TEXT.sub("", text)


def without_secrets(value: Any) -> Any:
    """A copy of these settings without secrets at any depth, even inside a value that is a JSON string."""
    if isinstance(value, Mapping):
        return {name: without_secrets(each) for name, each in value.items() if not _SECRET_NAME.search(str(name))}
    if isinstance(value, list):
        return [without_secrets(each) for each in value]
    if type(value) is not str:
        return value
    with suppress(ValueError):
        if isinstance(inner := json.loads(value), dict) and (kept := without_secrets(inner)) != inner:
            return json.dumps(kept)
    return hide_secrets(value)
