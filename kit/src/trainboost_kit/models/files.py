"""Finds a model's files, and reads what its config says of them. It needs no torch."""

import json
import math
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import ZipFile

from trainboost.errors import UnsupportedModelError
from trainboost_kit.compat import transformers as compat

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


REDOWNLOAD = "Download or copy the checkpoint again."
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")

_CONFIG = "config.json"
# Their positions begin after the padding token's number.
_OFFSET_POSITIONS = ("roberta", "camembert", "longformer", "mpnet", "data2vec-text", "ibert", "luke", "xmod", "esm")
_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def is_gguf(name: object) -> bool:
    """Whether a model's name is that of one file, here or on the hub. Ollama's files have no suffix."""
    path = Path(str(name))
    return path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())


def absolute_name(name: str) -> str:
    """A model's name that works from any directory. A link to a file keeps its name, by which shards are found."""
    path = Path(name)
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name) if path.exists() else name


def find_file(name: str, filename: str, **hub: Any) -> str | None:
    """The path of a file in a folder or a hub repository, or None."""
    return None if is_gguf(name) else compat.find_file(name, filename, **hub)


def locate(name: str, **source: Any) -> Path:
    """The local path of a model's config, or of its GGUF file."""
    hub = hub_arguments(source)
    return Path(
        gguf_reader(name).open_file(name, **hub).name if is_gguf(name) else find_file(name, _CONFIG, **hub) or name
    )


def resolve_revision(name: str, **source: Any) -> str | None:
    """The commit that a hub model's revision stands for now. A branch or a tag may later mean another."""
    if Path(name).exists():
        return None
    found = re.search(r"/snapshots/([0-9a-f]{40})/", locate(name, **source).as_posix())
    return found[1] if found else source.get("revision")


def copy_processor(folder: Path, name: str, **hub: Any) -> None:
    """Copy the processor's files from the model `name`, unless `folder` has some. The processor need not load here."""
    if any((folder / each).exists() for each in PROCESSOR_FILES):
        return
    template = () if (folder / "chat_template.jinja").exists() else ("chat_template.json",)
    for filename in (*PROCESSOR_FILES, "video_preprocessor_config.json", *template):
        if path := find_file(name, filename, **hub):
            shutil.copyfile(path, folder / filename)


def read_config(name: str, **source: Any) -> "PreTrainedConfig":
    """`AutoConfig.from_pretrained`, which also takes a GGUF file."""
    from transformers import AutoConfig

    return (
        gguf_reader(name).read_config(name, **source) if is_gguf(name) else AutoConfig.from_pretrained(name, **source)
    )


def read_tokenizer(name: str, **source: Any) -> Any:
    """`AutoTokenizer.from_pretrained`, which also takes a GGUF file."""
    from transformers import AutoTokenizer

    read = gguf_reader(name).read_tokenizer if is_gguf(name) else AutoTokenizer.from_pretrained
    return read(name, **source)


def gguf_reader(name: str) -> Any:
    for entry in entry_points(group="trainboost.model_files", name="gguf"):
        return entry.load()
    raise UnsupportedModelError(f"{name} is a file, and GGUF files need the package trainboost-peft. Install it.")


def hub_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `from_pretrained` that say where the files are."""
    return {key: arguments[key] for key in _HUB_ARGUMENTS if key in arguments}


def without_hub_kernels(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`from_pretrained`'s arguments with Hub kernels off unless asked for. Their download fails offline."""
    is_asked = arguments.get("use_kernels") or (arguments.get("use_kernels") is None and arguments.get("kernel_config"))
    return {**arguments, "use_kernels": bool(is_asked)}


def quantization_of(config: "PreTrainedConfig") -> dict[str, Any]:
    found = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    return as_settings(found)


def context_length(config: "PreTrainedConfig") -> int | None:
    """None for a model that states none, as a recurrent one may."""
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(context, int) or context < 1:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(context, int(rope["factor"] * rope.get("original_max_position_embeddings", context)))
    if not rope and any(name in config.model_type for name in _OFFSET_POSITIONS):
        return context - (config.pad_token_id or 0) - 1
    return context


def count_positions(config: "PreTrainedConfig") -> int | None:
    """The hard length limit of a model with absolute position embeddings. None for others, which only get worse."""
    is_unbounded = getattr(config, "rope_parameters", None) or not getattr(config, "position_biased_input", True)
    return None if is_unbounded else context_length(config)


def fixed_frequencies_limit(config: "PreTrainedConfig") -> float:
    """Dynamic RoPE and LongRoPE choose their frequencies by the batch's largest position, once it passes this."""
    settings = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for each in (settings, *settings.values()):
        if isinstance(each, dict) and each.get("rope_type") in ("dynamic", "longrope"):
            limits.append(each.get("original_max_position_embeddings") or config.max_position_embeddings)
    return min(limits)


def is_dequantizable(config: "PreTrainedConfig") -> bool:
    """Whether transformers can make its weights dense as it loads them, with no plugin."""
    return quantization_of(config).get("quant_method") in ("mxfp4", "fp8", "compressed-tensors")


def as_settings(quantization_config: Any) -> dict[str, Any]:
    """A quantisation config as a dictionary. transformers takes either an object or a mapping."""
    return quantization_config.to_dict() if hasattr(quantization_config, "to_dict") else dict(quantization_config or {})


def check_files(folder: Path, cure: str = REDOWNLOAD) -> None:
    """Raise with the name of the first file in a model's or checkpoint's folder that is cut short or damaged."""
    from safetensors import safe_open

    readers: dict[str, Callable[[Path], Any]] = {
        ".safetensors": lambda path: safe_open(path, "numpy"),
        ".json": lambda path: nullcontext(json.loads(path.read_bytes())),
        **dict.fromkeys((".pt", ".pth"), ZipFile),
    }
    for path in sorted(each for each in folder.glob("*") if each.suffix in readers and not each.name.startswith(".")):
        try:
            with readers[path.suffix](path):
                pass
        except Exception as error:  # each reader has errors of its own
            raise UnsupportedModelError(f"{path} is truncated or damaged ({error}). {cure}") from None


def require_all_weights(name: str, loading_info: Mapping[str, Any], new_modules: Collection[str] = ()) -> None:
    """Raise if the checkpoint lacks a weight outside `new_modules`. transformers would initialise it at random."""
    prefixes = tuple(f"{each}." for each in new_modules)
    if missing := sorted(key for key in loading_info["missing_keys"] if not key.startswith(prefixes)):
        is_pooler = all(".pooler." in key for key in missing)
        cure = "A new pooler must train with the head, so load it without quantising." if is_pooler else REDOWNLOAD
        raise UnsupportedModelError(f"{name} lacks {len(missing)} weights, such as {missing[0]}. {cure}")
