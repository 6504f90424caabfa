"""Turns a bad --model, or a failed load, into one message with a cure. It imports nothing heavy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from traceback import walk_tb

from trainboost.errors import ConfigurationError, TrainboostError
from trainboost_kit.models.files import check_files, find_file, is_gguf


def check_model_path(name: str) -> None:
    path = Path(name)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":
                return
        if path.suffix.lower() == ".gguf":
            raise ConfigurationError(f"{name} is not a GGUF file: it doesn't begin as one. Download it again.")
        raise ConfigurationError(f"{name} is a file, but not GGUF. Give --model the folder that holds config.json.")
    if is_gguf(name):
        if name.startswith((".", "/", "~")) or name.count("/") < 2:
            raise ConfigurationError(f"{name} doesn't exist. Check the path, or write OWNER/REPO/FILE for the hub's.")
        return
    if (found := sorted(path.glob("*.gguf"))) and not any(path.glob("*config.json")):
        raise ConfigurationError(f"{name} holds GGUF files. Give --model one of them, such as {found[0]}.")
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ConfigurationError(f"The model folder {name} doesn't exist. Check the path.")


@contextmanager
def explaining_load(name: str, flag: str = "--model", base: str | None = None) -> Iterator[None]:
    """Turn a failure to load `name`, or the `base` of that adapter, into one message."""
    try:
        yield
    except TrainboostError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if is_from_hub_kernel(error):
            raise ConfigurationError(
                f"Can't get a kernel from the Hub: {cause}\n"
                "Go online once, or drop what asks for it: use_kernels, or a Hub kernel as --attn_implementation."
            ) from error
        if advice := gated_advice(error):
            raise ConfigurationError(f"Can't load the model {name}: {advice}") from error
        for folder in filter(None, map(_local_folder, (name, base or name))):
            check_files(folder)
        if not isinstance(error, OSError | ValueError):
            raise
        name = f"{name}, or its base {base}" if base and base != name else name
        hint = f"\n{flag} takes a hub name, or a folder with config.json, safetensors weights and a tokenizer."
        raise ConfigurationError(
            f"Can't load the model {name}: {cause}{hint if _lacks_files(Path(name), error) else ''}"
        ) from error


def gated_advice(error: BaseException | None) -> str | None:
    """What to do, if a gated repository on the Hub caused this error."""
    from huggingface_hub.errors import GatedRepoError

    while error is not None and not isinstance(error, GatedRepoError):
        error = error.__cause__
    if error is None:
        return None
    page = re.sub(r"/(resolve|tree|revision)/.*|/api(/models)?(?=/)|\?.*", "", str(error.response.url))
    return f"its repository is gated. Ask for access at {page} and then log in, with `hf auth login` or HF_TOKEN."


def is_from_hub_kernel(error: BaseException) -> bool:
    """Whether it, or an error behind it, arose in the `kernels` package."""
    if any(frame.f_globals.get("__name__", "").startswith("kernels.") for frame, _ in walk_tb(error.__traceback__)):
        return True
    return error.__cause__ is not None and is_from_hub_kernel(error.__cause__)


def _local_folder(name: str) -> Path | None:
    """For a hub name, its folder in the cache."""
    if Path(name).is_dir():
        return Path(name)
    for filename in ("config.json", "adapter_config.json"):
        with suppress(OSError, ValueError):
            if path := find_file(name, filename, local_files_only=True):
                return Path(path).parent
    return None


def _lacks_files(folder: Path, error: Exception) -> bool:
    if not folder.is_dir():
        return isinstance(error, OSError)
    return not all(any(folder.glob(pattern)) for pattern in ("config.json", "*.safetensors", "tokenizer*"))
