"""Stands in for NCCL: gloo, held to NCCL's rules."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

_ON_FLAT_BUFFERS = [
    *["_allgather_base", "all_gather_single", "_reduce_scatter_base", "reduce_scatter_single"],
    *["alltoall_base", "all_to_all_single", "send", "recv"],
]
_COLLECTIVES = ["allreduce", "reduce", "broadcast", "allgather", "gather", "scatter", *_ON_FLAT_BUFFERS]


def _is_nccl(group: Any) -> bool:
    return dist.get_backend(group) == "nccl"


def _with_rules(name: str) -> Callable[..., Any]:
    stock = getattr(dist.ProcessGroup, name)

    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in tree_leaves((args, kwargs)):
            if not isinstance(tensor, torch.Tensor) or not _is_nccl(group):
                continue
            if not tensor.is_cuda:
                raise RuntimeError(f"No backend type associated with device type cpu ({name})")
            if tensor.device.index != int(os.environ.get("LOCAL_RANK", 0)):
                raise RuntimeError(f"Duplicate GPU detected: another rank has {tensor.device} ({name})")
            if tensor.dtype == torch.int16:
                raise TypeError(f"Input tensor data type is not supported for NCCL process group: Short ({name})")
            if name in _ON_FLAT_BUFFERS and not tensor.is_contiguous():
                raise ValueError(f"Tensors must be contiguous ({name})")
        return stock(group, *args, **kwargs)

    return collective


def install() -> None:
    initialize, make_group, object_device = (
        c10d.init_process_group,
        c10d._new_process_group_helper,
        c10d._get_object_coll_device,
    )

    @wraps(initialize)
    def initialize_unbound(backend: Any = None, *args: Any, device_id: Any = None, **kwargs: Any) -> None:
        initialize(backend or "nccl", *args, **kwargs)

    def make_gloo_group(size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any) -> Any:
        group, store = make_group(size, rank, ranks, dist.Backend("gloo"), *args, **kwargs)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = (backend, store)
        return group, store

    for module in (dist, c10d):
        vars(module).update(init_process_group=initialize_unbound, is_nccl_available=lambda: True)
    vars(c10d).update(
        default_pg_nccl_timeout=c10d.default_pg_timeout,
        _new_process_group_helper=make_gloo_group,
        _get_object_coll_device=lambda group=None: "cuda" if _is_nccl(group) else object_device(group),
    )
    vars(torch.cuda.nccl).update(version=lambda: (0, 0, 0))
    for name in _COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _with_rules(name))
