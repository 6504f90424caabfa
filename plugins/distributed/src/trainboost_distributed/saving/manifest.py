"""A checkpoint's manifest. It is checked before any tensor is read."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from trainboost import ConfigurationError
from trainboost_kit.contracts.capabilities import RANKS_MANIFEST

FORMAT_VERSION = 1

_EARLIER = "Resume from an earlier checkpoint."


@dataclass(frozen=True)
class Manifest:
    ranks: int
    splits: dict[str, int]
    global_batch: int
    trained: dict[str, list[int]]
    """The shape of each trained parameter."""
    files: dict[str, int]
    """Sizes in bytes. Without them a missing shard would go unnoticed, and its weights would not be restored."""

    def write(self, folder: Path) -> None:
        (folder / RANKS_MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The checkpoint's manifest, or None for a stock checkpoint."""
        path = folder / RANKS_MANIFEST
        if not path.exists():
            return None
        try:
            content = json.loads(path.read_bytes())
            version = content.pop("format_version")
            manifest = cls(**content) if version == FORMAT_VERSION else None
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ConfigurationError(f"{path} is damaged. {_EARLIER}") from None
        if manifest is None:
            raise ConfigurationError(f"{path} has format version {version}. Upgrade trainboost-distributed.")
        for name, size in manifest.files.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise ConfigurationError(f"{folder / name} is missing or truncated. {_EARLIER}")
        return manifest
