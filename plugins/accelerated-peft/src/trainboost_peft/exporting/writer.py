"""Writes a GGUF file through the gguf package, a tensor at a time."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType

from trainboost import ConfigurationError
from trainboost_kit.host.progress import track
from trainboost_peft.exporting.weights import PendingTensor
from trainboost_peft.patches.source import FLOAT_DTYPES

_CHUNK = 1 << 22  # weights that are encoded at a time


def write_gguf(
    path: Path,
    keys: Mapping[str, Any],
    types: Mapping[str, tuple[Any, Any]],
    tensors: Sequence[PendingTensor],
    kind: str,
) -> None:
    """`kind` is the matrices' type. `types` has the value types of any keys that were copied from another file."""
    with closing(gguf.GGUFWriter(path, keys["general.architecture"])) as writer:
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in keys.items():
            if key != "general.architecture" and value != []:
                usual = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
                own, items = types.get(key, (usual, None))
                if items is not None and not isinstance(value, list):  # the other file had it for each layer
                    own, items = usual, None
                writer.add_key_value(key, value, own, items)
        kinds = [_kind_for(each, kind) for each in tensors]
        for each, own in zip(tensors, kinds, strict=True):
            shape = gguf.quant_shape_to_byte_shape(each.shape, own)
            writer.add_tensor_info(each.name, shape, np.dtype(np.uint8), math.prod(shape), own)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for each, own in zip(track(tensors, f"Writing {kind} tensors"), kinds, strict=True):
            writer.write_tensor_data(_encoded(each, own))


def _kind_for(tensor: PendingTensor, kind: str) -> GGMLQuantizationType:
    """llama.cpp computes with norms, biases, convolutions and a tower's positions only in float32."""
    if len(tensor.shape) != 2 or "conv1d" in tensor.name or "position_embd" in tensor.name:
        return GGMLQuantizationType.F32
    wanted = GGMLQuantizationType[kind]
    return GGMLQuantizationType.F16 if tensor.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _encoded(tensor: PendingTensor, kind: GGMLQuantizationType) -> np.ndarray:
    values = tensor.read().reshape(-1, tensor.shape[-1])
    data = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    for start in range(0, len(values), step := max(1, _CHUNK // values.shape[1])):
        part = values[start : start + step].to(FLOAT_DTYPES.get(kind.name, torch.float32)).contiguous()
        if not torch.stack(part.aminmax()).isfinite().all():
            cure = "Use --quant BF16." if values.isfinite().all() else "Export an earlier checkpoint."
            raise ConfigurationError(f"{tensor.name} has values that {kind.name} can't hold. {cure}")
        is_float = kind.name in FLOAT_DTYPES
        data[start : start + step] = part.view(torch.uint8).numpy() if is_float else gguf.quantize(part.numpy(), kind)
    return data
