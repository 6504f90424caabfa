"""A `datasets` column of JSON that keeps its numbers. The library's own rounds them, and a template prints them."""

import json
import warnings
from dataclasses import dataclass, field
from typing import Any

from datasets import Json
from datasets.features.features import register_feature


@dataclass
class ExactJson(Json):
    _type: str = field(default="ExactJson", init=False, repr=False)

    def encode_example(self, value: Any) -> str | None:
        return value if value is None or isinstance(value, str) else json.dumps(value, default=str)

    def decode_example(self, text: str | None, token_per_repo_id: Any = None) -> Any:
        return None if text is None else json.loads(text)


with warnings.catch_warnings(action="ignore"):  # that this is experimental
    register_feature(ExactJson, "ExactJson")
