"""One decoder layer, forward and backward, on a packed row of more and more documents."""

import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from trainboost import AccelerationFramework
from trainboost_devtools.tensor_memory import MemoryTracker

_LENGTH = 200


def measure_scaling(name: str) -> None:
    print(f"\nOne layer of {name}, frozen, on documents of {_LENGTH} tokens")
    for config in (None, "configs/padding-free.yaml"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(name, num_hidden_layers=1), dtype=torch.float32
        )
        model.requires_grad_(False).train()
        if config:
            AccelerationFramework(config).augmentation(model)
        for documents in (4, 40):
            seconds = min(_step(model, documents) for _ in range(4))
            with MemoryTracker() as memory:
                _step(model, documents)
            figures = f"{1000 * seconds:,.0f} ms, {memory.peak_bytes / 1e6:,.0f} MB"
            print(f"{'padding-free' if config else 'stock':12}  {documents:2} documents: {figures}", flush=True)


def _step(model: Any, documents: int) -> float:
    embeddings = torch.randn(1, documents * _LENGTH, model.config.hidden_size, requires_grad=True)
    positions = torch.arange(_LENGTH).repeat(1, documents)
    start = time.perf_counter()
    model.model(inputs_embeds=embeddings, position_ids=positions, use_cache=False)[0].sum().backward()
    return time.perf_counter() - start
