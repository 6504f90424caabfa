"""Column types for `datasets` that keep a row's content exactly."""

import json
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datasets import Image, Json
from datasets.features.features import register_feature

from trainboost_kit.data.picture_files import open_picture


@dataclass
class ExactJson(Json):
    """The library's own `Json` rounds numbers, which a chat template then prints."""

    _type: str = field(default="ExactJson", init=False, repr=False)

    def encode_example(self, value: Any) -> str | None:
        return value if value is None or isinstance(value, str) else json.dumps(value, default=str)

    def decode_example(self, text: str | None, token_per_repo_id: Any = None) -> Any:
        return None if text is None else json.loads(text)


@dataclass
class Picture(Image):
    """Decoded by `open_picture`, which keeps what 16-bit and transparent images show."""

    _type: str = field(default="Picture", init=False, repr=False)

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> Any:
        return open_picture(Path(value["path"])) if isinstance(value, dict) else value


with warnings.catch_warnings(action="ignore"):  # it warns that this is experimental
    register_feature(ExactJson, "ExactJson")
    register_feature(Picture, "Picture")
