"""The job's ranks, and the groups that a layout makes of them."""

import os
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainboost import ConfigurationError
from trainboost_distributed.layout import ParallelLayout

T = TypeVar("T")
Group = Any
"""A process group."""


def count_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def join(device: torch.device | None = None) -> None:
    """Start torch.distributed, unless the trainer's arguments or the host have. A lone process becomes rank 0 of 1."""
    if dist.is_initialized():
        return
    on_gpu = torch.cuda.is_available() if device is None else device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    alone: dict[str, Any] = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if on_gpu else "gloo", **alone)


class Groups:
    """Tensor-parallel neighbours have adjacent ranks, since they exchange the most. Stages lie furthest apart."""

    def __init__(self, layout: ParallelLayout, timeout_seconds: float) -> None:
        self._timeout = timedelta(seconds=timeout_seconds)
        grid = torch.arange(dist.get_world_size()).view(layout.stages, -1, layout.tp_degree)
        self.tensor = self._along(grid)
        self.data = self._along(grid.transpose(1, 2))
        self.pipeline = self._along(grid.transpose(0, 2))
        self.model = self._along(grid.transpose(0, 1).flatten(1))
        """The ranks that together hold one copy of the model, under tensor and pipeline parallelism."""
        self.pipeline_ends = self._along(grid[sorted({0, layout.stages - 1})].transpose(0, 2))
        self.experts = self._along(grid.view(-1, layout.ep_degree))
        self.expert_replicas = self._along(grid.view(-1, layout.ep_degree).t())

    def _along(self, grid: Tensor) -> Group:
        """This rank's group, of those along the last dimension."""
        members = grid.reshape(-1, grid.shape[-1]).tolist()
        if len(members[0]) == dist.get_world_size():
            return dist.group.WORLD
        return dist.new_subgroups_by_enumeration(members, self._timeout)[0]


def gather_objects(own: T, group: Group = None) -> list[T]:
    found: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(found, own, group)
    return found


def own_share(total: int, group: Group) -> range:
    """This rank's part of `range(total)`, which is split into runs of nearly equal length."""
    return range(total * group.rank() // group.size(), total * (group.rank() + 1) // group.size())


def check_reducible(name: str, device: torch.device) -> None:
    """Raise if the back end can't all-reduce this dtype, before the first backward would."""
    try:
        dist.all_reduce(torch.ones(2, device=device).to(getattr(torch, name)).div_(1))
    except (RuntimeError, TypeError) as error:
        raise ConfigurationError(
            f"The {dist.get_backend()} back end can't average gradients in {name}. "
            "Set 'reduce_dtype' to bfloat16, float16 or float32."
        ) from error
