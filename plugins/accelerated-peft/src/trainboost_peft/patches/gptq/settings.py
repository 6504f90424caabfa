"""What a GPTQ checkpoint says about itself, and where its weights are."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from trainboost import UnsupportedModelError
from trainboost_kit.models.files import quantization_of
from trainboost_peft.ops.gptq import WIDTHS, ZeroStyle
from trainboost_peft.patches.source import Source

SETTINGS_FILE = "quantize_config.json"

_OTHER_CHECKPOINT = "Use a plain GPTQ checkpoint, or make one from the dense model with `trainboost quantize`."


def has_settings_file(config: PreTrainedConfig) -> bool:
    """auto-gptq's older checkpoints have only this file to show that they are quantised."""
    try:
        return Source(config.name_or_path, {"config": config}).find(SETTINGS_FILE) is not None
    except OSError:  # the load itself will say what is wrong with the name
        return False


def read_settings(source: Source) -> dict[str, Any] | None:
    """The settings, with auto-gptq's defaults for those left out. None for a dense checkpoint."""
    given = {**(source.read_json(SETTINGS_FILE) or {}), **quantization_of(source.config)}
    if not given:
        return None
    settings = {"group_size": -1, **given}
    method = settings.get("quant_method") or settings.get("method") or "gptq"
    layout = "marlin" if settings.get("is_marlin_format") else _layout(settings)
    if method != "gptq":
        cure = f"Use the '{'bitsandbytes' if method == 'bitsandbytes' else 'prequantized'}' section instead."
        raise UnsupportedModelError(f"{source.name} is quantised with {method}, not GPTQ. {cure}")
    if layout not in ("gptq", "gptq_v2") or settings.get("pack_dtype", "int32") != "int32":
        kind = layout if layout not in ("gptq", "gptq_v2") else settings["pack_dtype"]
        raise UnsupportedModelError(f"{source.name} is packed in the {kind} layout. {_OTHER_CHECKPOINT}")
    bits, group_size = settings.get("bits"), settings["group_size"]
    if type(bits) is not int or bits not in WIDTHS:
        raise UnsupportedModelError(f"{source.name} has 'bits': {bits!r}, not one of {WIDTHS}. {_OTHER_CHECKPOINT}")
    if type(group_size) is not int or not (group_size > 0 or group_size == -1):
        raise UnsupportedModelError(f"{source.name} has 'group_size': {group_size!r}. It must be positive, or -1.")
    return settings


def new_settings(bits: int, group_size: int, symmetric: bool, act_order: bool) -> dict[str, Any]:
    """The v1 format is the most widely read, but its readers disagree about a zero point of 0.

    So it is used only for a symmetric grid, which has no such zero point.
    """
    layout = "gptq" if symmetric else "gptq_v2"
    grid = {"bits": bits, "group_size": group_size, "sym": symmetric, "desc_act": act_order}
    return {"quant_method": "gptq", "checkpoint_format": layout, **grid}


def zero_style(settings: dict[str, Any]) -> ZeroStyle:
    if _layout(settings) == "gptq_v2":
        return "exact"
    return "less_one_with_borrow" if "gptqmodel:" in str(settings.get("meta")).lower() else "less_one"


def weights_file(source: Source, settings: dict[str, Any]) -> str:
    """The file, or the index of the shards. auto-gptq names it after its settings, or as its user chose."""
    stems = (
        settings.get("model_file_base_name"),
        "model",
        f"gptq_model-{settings['bits']}bit-{settings['group_size']}g",
    )
    names = [f"{Path(stem).name}.safetensors{index}" for stem in stems if stem for index in ("", ".index.json")]
    folder = Path(source.name, source.arguments.get("subfolder", ""))
    for pattern in ("*.safetensors.index.json", "*.safetensors"):
        if len(found := list(folder.glob(pattern))) == 1:
            names.append(found[0].name)
    for name in names:
        if source.find(name):
            return name
    raise UnsupportedModelError(
        f"{source.name} has no {' or '.join(dict.fromkeys(names[::2]))}. Only safetensors files are read, since a .bin "
        f"or .pt file can run code. If the file has another name, give it as 'model_file_base_name' in {SETTINGS_FILE}."
    )


def _layout(settings: dict[str, Any]) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
