"""Between backward and the optimizer: the all-reduces that DDP and FSDP don't make, and clipping by the global norm."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import Trainer

from trainboost_distributed.layout import DdpOptions, as_dtype
from trainboost_distributed.ranks import Group
from trainboost_distributed.shard_specs import ShardSpecs, local
from trainboost_kit.compat.torch import multiply_each
from trainboost_kit.compat.trainer import leave_norm_to_accelerator


def clip_globally(trainer: Trainer, specs: ShardSpecs, options: DdpOptions) -> None:
    """Replaces `accelerator.clip_grad_norm_`, which would see only this rank's shards.

    The trainer calls it once a step, even with clipping off, so the remaining all-reduces happen there too.
    """
    accelerator = trainer.accelerator

    def clip_grad_norm_(parameters: Any, max_norm: float) -> Tensor:
        accelerator.unscale_gradients()
        _finish_reductions(specs, options)
        gradients = {spec: local(spec.parameter.grad) for spec in specs if spec.parameter.grad is not None}
        counted = [each for spec, each in gradients.items() if dist.get_rank() in spec.owners.values()]
        square = torch.nn.utils.get_total_norm(counted).to(specs.device, torch.float32).square()
        dist.all_reduce(square)
        norm = square.sqrt()
        if max_norm != float("inf") and gradients:
            scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            multiply_each([*gradients.values()], scale.to(next(iter(gradients.values())).device))
        return norm

    accelerator.clip_grad_norm_ = clip_grad_norm_
    leave_norm_to_accelerator(trainer)


def _finish_reductions(specs: ShardSpecs, options: DdpOptions) -> None:
    """All ranks reduce in the same order: that of each bucket's first parameter."""
    pending: dict[tuple[int, Group, int, torch.dtype], list[Tensor]] = defaultdict(list)
    for spec in specs:
        for turn, (group, divisor) in enumerate(spec.reductions if spec.is_trained and spec.compute_box else ()):
            if spec.parameter.grad is None:
                spec.parameter.grad = torch.zeros_like(spec.parameter)
            pending[turn, group, divisor, spec.dtype].append(local(spec.parameter.grad))
    for (_, group, divisor, dtype), gradients in pending.items():
        reduce_dtype = as_dtype(options.reduce_dtype) if divisor > 1 else None
        for bucket in _buckets(gradients, options.bucket_cap_mb * 2**20):
            flat = torch.cat([each.flatten() for each in bucket]).div_(divisor).to(specs.device, reduce_dtype or dtype)
            dist.all_reduce(flat, group=group)
            for each, total in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
                each.copy_(total.view(each.shape))


def _buckets(tensors: list[Tensor], capacity: float) -> Iterator[list[Tensor]]:
    bucket, size = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        if (size := size + tensor.nbytes) >= capacity or tensor is tensors[-1]:
            yield bucket
            bucket, size = [], 0
