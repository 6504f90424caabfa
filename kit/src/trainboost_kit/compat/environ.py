"""The private storage of `os.environ`. The public lookup of an unset variable takes microseconds."""

import os
from typing import Any

ENCODED_ENVIRON: dict[Any, Any] = vars(os.environ)["_data"]
"""Its keys are those of `os.environ.encodekey`."""
