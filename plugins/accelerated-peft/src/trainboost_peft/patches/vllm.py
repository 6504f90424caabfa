"""Generating with vLLM while a quantised model trains. vLLM runs a dense model, and is sent the merged weights."""

import json
import shutil
import struct
import tempfile
import weakref
from collections.abc import Iterable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel, TrainingArguments

from trainboost import ConfigurationError
from trainboost_kit.compat.transformers import unmark_quantized
from trainboost_kit.compat.trl_vllm import replace_sent_weights
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.models.files import copy_processor, quantization_of, read_config, read_tokenizer
from trainboost_peft.patches.adapters import recorded_base
from trainboost_peft.patches.gptq.settings import has_settings_file
from trainboost_peft.patches.merged_weights import merged_weights

_OWN_NAME, _IS_PREPARED = "_trainboost_own_name", "_trainboost_sends_merged"


def use_dense_checkpoint(model: Model, train_args: TrainingArguments | None) -> None:
    """A trainer's constructor starts vLLM on `name_or_path`, and a quantised engine takes no dense weights."""
    inner, base = causal_lm(model), recorded_base(model)
    if not (base and getattr(train_args, "use_vllm", False) and getattr(train_args, "vllm_mode", "") == "colocate"):
        return
    source = {"revision": base.revision, "trust_remote_code": getattr(train_args, "trust_remote_code", False)}
    if quantization_of(stored := read_config(base.name, **source)) or has_settings_file(stored):
        folder = Path(tempfile.mkdtemp(prefix="trainboost-vllm-"))
        weakref.finalize(inner, shutil.rmtree, folder, ignore_errors=True)
        _write_blank_model(inner, folder)
        read_tokenizer(base.name, **source).save_pretrained(folder)
        copy_processor(folder, base.name, revision=base.revision)
        vars(inner).setdefault(_OWN_NAME, inner.name_or_path)
        inner.name_or_path = str(folder)


def send_merged_weights(trainer: Any) -> None:
    """TRL merges an adapter only into a parameter, and a quantised layer's `weight` isn't one."""
    if not getattr(trainer.args, "use_vllm", False):
        return
    inner = causal_lm(trainer.model)
    folder, inner.name_or_path = inner.name_or_path, vars(inner).pop(_OWN_NAME, inner.name_or_path)
    for config in getattr(trainer.model, "peft_config", {}).values():
        if config.base_model_name_or_path == folder:  # the trainer installed this adapter
            config.base_model_name_or_path = inner.name_or_path
    replace_sent_weights(trainer, partial(merged_weights, trainer.model))
    setattr(inner, _IS_PREPARED, True)


def require_merged_weights(model: Model, train_args: TrainingArguments) -> None:
    if getattr(train_args, "use_vllm", False) and not hasattr(causal_lm(model), _IS_PREPARED):
        raise ConfigurationError("vLLM would not get the adapter. Call `framework.prepare(trainer)` first.")


def _write_blank_model(model: PreTrainedModel, folder: Path) -> None:
    """Every parameter is sent before anything is generated, so only the buffers need their values."""
    config = deepcopy(model.config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
        unmark_quantized(each)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    with torch.device("meta"):
        dense = type(model)(deepcopy(config))
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    _write_zeros(folder / "model.safetensors", dense.named_parameters())
    buffers = {name.replace(".base_layer", ""): each for name, each in model.named_buffers()}
    if saved := buffers.keys() & dense.state_dict().keys():
        save_file({name: buffers[name].contiguous() for name in saved}, folder / "buffers.safetensors")


def _write_zeros(path: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """A sparse safetensors file of zeros, which takes no room on disk."""
    table, end = {}, 0
    for name, tensor in tensors:
        start, end = end, end + 2 * tensor.numel()
        table[name] = {"dtype": "F16", "shape": [*tensor.shape], "data_offsets": [start, end]}
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + end)
