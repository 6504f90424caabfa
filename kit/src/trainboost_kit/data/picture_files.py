"""Turns what a row gives for a picture into the path of a file that is known to open."""

import base64
import hashlib
import io
import mimetypes
import unicodedata
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname, urlopen

from trainboost_kit.data.fields import RowError
from trainboost_kit.host.files import atomic

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
MAX_PIXELS = 80_000_000
INSTALL = (
    "Run: pip install pillow num2words. A processor that takes video too, as Qwen's do, also needs: "
    "pip install torchvision, from the index that your torch came from."
)

# Some others, such as EPS, would run a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "TGA")
_LIGHT, _MIN_CONTRAST = 224, 128  # of 255
_MAX_FETCHED_BYTES, _FETCH_SECONDS = 64 << 20, 30


def find_picture(source: Any, folder: Path, store: Path, may_fetch: bool) -> Path:
    """A path is relative to `folder`. A picture that is in the row itself, or is fetched, goes into `store`."""
    if isinstance(source, dict):  # as `datasets` and OpenAI have them
        source = source.get("bytes") or source.get("path") or source.get("url")
    if hasattr(source, "save"):
        (source if source.mode in ("RGBA", "I;16") else _as_rgb(source)).save(buffer := io.BytesIO(), "PNG")
        source = buffer.getvalue()
    if not isinstance(source, str | bytes):
        raise RowError("has something other than a path where a picture belongs. Fix it, or remove the row.")
    name = "a picture" if isinstance(source, bytes) or source.startswith("data:") else f"the picture {source[:200]}"
    try:
        content = source if isinstance(source, bytes) else _locate(source.strip(), folder, may_fetch)
    except RowError:
        raise
    except (OSError, ValueError) as error:
        raise RowError(f"has {name}, which can't be read ({error}). Fix it.") from None
    if isinstance(content, Path):
        open_picture(content, name)
        return content
    open_picture(io.BytesIO(content), name)
    if not (path := store / hashlib.sha256(content).hexdigest()[:32]).exists():
        store.mkdir(parents=True, exist_ok=True)
        with atomic(path) as staged:
            staged.write_bytes(content)
    return path


def is_picture(text: str, folder: Path) -> bool:
    """For a path that may be any file's: whether its suffix, or else its content, is a picture's."""
    if text.lower().endswith(SUFFIXES) or (mimetypes.guess_type(text)[0] or "").startswith("image/"):
        return True
    try:
        from PIL import Image

        with warnings.catch_warnings(action="ignore"), Image.open(_locate(text, folder, False), formats=_FORMATS):
            return True
    except Exception as error:  # no file, another kind of file, or no Pillow
        return type(error).__name__ == "DecompressionBombError"


def open_picture(file: Path | io.BytesIO, name: str = "a picture") -> Any:
    """The image in RGB, rotated as its EXIF data says."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise RowError(f"has {name}, and Pillow is not installed. {INSTALL}") from None
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _as_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise RowError(f"has {name}, which has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, SyntaxError, ValueError):
        raise RowError(f"has {name}, which is damaged, or is none of {', '.join(_FORMATS)}. Save it again.") from None


def _as_rgb(image: Any) -> Any:
    """Pillow's own conversion clips values over 255, and drops the alpha channel, which may hold the drawing."""
    import numpy
    from PIL import Image

    if image.mode[0] in "IF":
        values = numpy.array(image, dtype="float32")
        finite = values[numpy.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        black, white = min(low, 0.0), max(high, 1.0 if image.mode == "F" else 65535.0)
        # A narrow band of values is widened, and keeps its place between black and white.
        width = max(255 * (high - low) / (white - black), _MIN_CONTRAST) if high > low else 0.0
        start = (255 - width) * (low - black) / ((low - black) + (white - high) or 1)
        values = start + (numpy.nan_to_num(values, nan=low).clip(low, high) - low) * (width / (high - low or 1))
        image = Image.fromarray(values.round().astype("uint8"))
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        counts = image.convert("L").histogram(mask=image.getchannel("A"))
        is_light = sum(counts[_LIGHT:]) > sum(counts[:_LIGHT]) * 20  # it wouldn't show on white
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _locate(text: str, folder: Path, may_fetch: bool) -> Path | bytes:
    if text.startswith("data:"):
        return base64.b64decode(text.partition(",")[2])
    if text.lower().startswith(("http://", "https://")):
        if not may_fetch:
            raise RowError(f"has the picture {text[:200]}, which is a URL. Add --fetch_images to download it.")
        with urlopen(text, timeout=_FETCH_SECONDS) as response:
            if len(content := response.read(_MAX_FETCHED_BYTES + 1)) > _MAX_FETCHED_BYTES:
                raise ValueError(f"it has over {_MAX_FETCHED_BYTES >> 20} MiB")
        return content
    written = url2pathname(urlparse(text).path) if text.startswith("file://") else text
    slashed = written.replace("\\", "/")
    accented = [unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")]  # macOS takes accents apart
    paths = [folder / Path(each).expanduser() for each in (written, slashed, *accented)]
    if path := next((each for each in paths if each.is_file()), None):
        return path.resolve()
    raise RowError(f"has the picture {text[:200]}, but {paths[1]} doesn't exist. Paths are relative to the data file.")
