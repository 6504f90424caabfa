"""Turns what a row gives for a picture into the path of a file that is known to open."""

import base64
import hashlib
import io
import unicodedata
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname, urlopen

from trainboost_kit.data.fields import RowError
from trainboost_kit.host.files import atomic

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
MOST_PIXELS = 80_000_000
INSTALL = "Run: pip install pillow num2words, which are the extra 'vision' of trainboost-cli."

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # others, such as EPS, would run a program
_MOST_FETCHED_BYTES, _FETCH_SECONDS = 64 << 20, 30


def find_picture(source: Any, folder: Path, store: Path, may_fetch: bool = False) -> Path:
    """A path is relative to `folder`. A picture that is in the row itself, or is fetched, goes into `store`."""
    if isinstance(source, dict):  # as `datasets` and OpenAI have them
        source = source.get("bytes") or source.get("path") or source.get("url")
    if hasattr(source, "save"):
        source.save(buffer := io.BytesIO(), "PNG")
        source = buffer.getvalue()
    if not isinstance(source, str | bytes):
        raise RowError("has something other than a path where a picture belongs. Fix it, or remove the row.")
    name = "a picture" if isinstance(source, bytes) or source.startswith("data:") else f"the picture {source[:200]}"
    try:
        content = source if isinstance(source, bytes) else _locate(source.strip(), folder, may_fetch)
    except (OSError, ValueError) as error:
        raise (
            error if isinstance(error, RowError) else RowError(f"has {name}, which can't be read ({error}). Fix it.")
        ) from None
    if isinstance(content, Path):
        open_picture(content, name)
        return content
    open_picture(io.BytesIO(content), name)
    if not (path := store / hashlib.sha256(content).hexdigest()[:32]).exists():
        store.mkdir(parents=True, exist_ok=True)
        with atomic(path) as staged:
            staged.write_bytes(content)
    return path


def open_picture(file: Path | io.BytesIO, name: str = "a picture") -> Any:
    """Decoded, and turned as its EXIF data says."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise RowError(f"has {name}, and Pillow is not installed. {INSTALL}") from None
    too_large = f"has {name}, which has over {MOST_PIXELS:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise RowError(too_large) from None
    except (OSError, SyntaxError, ValueError):
        raise RowError(f"has {name}, which is damaged, or is none of {', '.join(_FORMATS)}. Save it again.") from None


def _locate(text: str, folder: Path, may_fetch: bool) -> Path | bytes:
    if text.startswith("data:"):
        return base64.b64decode(text.partition(",")[2])
    if text.lower().startswith(("http://", "https://")):
        if not may_fetch:
            raise RowError(f"has the picture {text[:200]}, which is a URL. Add --fetch_images to download it.")
        with urlopen(text, timeout=_FETCH_SECONDS) as response:
            if len(content := response.read(_MOST_FETCHED_BYTES + 1)) > _MOST_FETCHED_BYTES:
                raise ValueError(f"it has over {_MOST_FETCHED_BYTES >> 20} MiB")
        return content
    written = url2pathname(urlparse(text).path) if text.startswith("file://") else text
    slashed = written.replace("\\", "/")
    accented = [unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")]  # macOS takes accents apart
    paths = [folder / Path(each).expanduser() for each in (written, slashed, *accented)]
    if path := next((each for each in paths if each.is_file()), None):
        return path.resolve()
    raise RowError(f"has the picture {text[:200]}, but {paths[1]} doesn't exist. Paths are relative to the data file.")
