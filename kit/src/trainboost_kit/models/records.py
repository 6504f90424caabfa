"""The base of our versioned JSON files beside a model. Stock libraries ignore them."""

import json
import os
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError

from trainboost.errors import UnsupportedModelError
from trainboost_kit.host.files import write_atomic


class Record(BaseModel):
    file_name: ClassVar[str]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls.model_validate_json(Path(path).read_bytes())
        except ValidationError as error:
            if any(problem["loc"] == ("format_version",) for problem in error.errors()):
                raise UnsupportedModelError(f"{path} was written by a later trainboost. Upgrade it.") from None
            problem = error.errors()[0]
            cause = ": ".join([*map(str, problem["loc"][:1]), problem["msg"]])
            raise UnsupportedModelError(f"{path} is damaged ({cause}). Copy it again from the run.") from None

    def write(self, folder: str | os.PathLike[str]) -> None:
        write_atomic(Path(folder, self.file_name), json.dumps(self.model_dump(mode="json"), indent=2))
