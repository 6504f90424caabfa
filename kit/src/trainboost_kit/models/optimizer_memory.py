"""Measures an optimizer's memory: the real one takes a step on a fake weight of each shape."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
import transformers
from transformers import TrainingArguments

from trainboost_kit.compat.torch import FakeTensorMode, without_dispatch_modes
from trainboost_kit.host.tensor_memory import StorageCounter

Weight = tuple[torch.Size, torch.dtype]


class OptimizerMemory(NamedTuple):
    """In bytes: what it holds from its first step on, and its temporaries during a step."""

    state: int = 0
    scratch: int = 0


def measure_optimizer(args: TrainingArguments | None, weights: Iterable[Weight], is_on_cpu: bool) -> OptimizerMemory:
    """The optimizer that a trainer builds from `args`. With none, or one that can't be measured, it counts AdamW."""
    counts = Counter(weights)
    if args is not None:
        try:
            with without_dispatch_modes(), warnings.catch_warnings(action="ignore"):
                return _measure(args, counts, is_on_cpu)
        except Exception as error:  # its package is missing, or it needs the real model or real values
            warnings.warn(f"The optimizer can't be measured, so it is counted as AdamW: {error}", stacklevel=2)
    return OptimizerMemory(sum(2 * count * shape.numel() * dtype.itemsize for (shape, dtype), count in counts.items()))


def _measure(args: TrainingArguments, counts: Counter[Weight], is_on_cpu: bool) -> OptimizerMemory:
    optimizer_class, options = transformers.Trainer.get_optimizer_cls_and_kwargs(args)  # imported on first use
    state = scratch = 0
    for (shape, dtype), count in counts.items():
        with FakeTensorMode(allow_non_fake_inputs=True), StorageCounter() as counter:
            weight = torch.empty(shape, dtype=dtype, device="cpu", requires_grad=True)
            weight.grad = torch.empty_like(weight)
            optimizer = optimizer_class([weight], **options)
            # On a GPU, torch's unfused optimizers default to `foreach`, which updates all weights at once.
            group = optimizer.param_groups[0]
            if is_foreach := not is_on_cpu and "foreach" in group and not group.get("fused"):
                group["foreach"] = True
            if hasattr(optimizer, "train"):  # a schedule-free one
                optimizer.train()
            with torch.compiler.set_stance("force_eager"):  # torchao compiles its step
                optimizer.step()
        state += count * (counter.live_bytes - 2 * weight.nbytes)
        temporaries = counter.peak_bytes - counter.live_bytes
        scratch = scratch + count * temporaries if is_foreach else max(scratch, temporaries)
    return OptimizerMemory(state, scratch)
