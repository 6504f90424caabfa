"""The model's and the optimizer's state by parameter name, so that it fits any layout."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainboost_distributed.patches.shards import read_buffers, write_buffers
from trainboost_distributed.ranks import gather_objects
from trainboost_distributed.saving import boxes
from trainboost_distributed.saving.boxes import Boxed
from trainboost_distributed.shard_specs import ShardSpec, ShardSpecs
from trainboost_kit.compat.torch import tree_map_only

SHARDS = "shards"
# The stock names, so that a trainer without this plugin fails to load them, and doesn't resume with a fresh optimizer.
SMALL_STATE, SCHEDULER = "optimizer.pt", "scheduler.pt"


def save_state(
    folder: Path, specs: ShardSpecs, optimizer: torch.optim.Optimizer, scheduler: torch.optim.lr_scheduler.LRScheduler
) -> None:
    """Tensors of a parameter's shape go into the shards. Rank 0 writes the rest."""
    specs.reshard()
    tensors, small, groups = {}, {}, _group_numbers(optimizer)
    for spec in _trained(specs):
        state = optimizer.state.get(spec.parameter, {})
        large = {key: value for key, value in state.items() if _is_like(value, spec)}
        if spec.box:
            tensors[spec.name] = Boxed.like(spec, spec.parameter)
            tensors |= {f"{spec.name}:{key}": Boxed.like(spec, value) for key, value in large.items()}
        small[spec.name] = {
            "group": groups.get(spec.parameter),
            "large": {key: value.dtype for key, value in large.items()},
            "small": tree_map_only(Tensor, Tensor.cpu, {key: state[key] for key in state.keys() - large.keys()}),
        }
    boxes.write(tensors, folder / SHARDS)
    of_all_ranks = gather_objects(small)
    if dist.get_rank() == 0:
        state = {
            "parameters": {name: entry for each in of_all_ranks for name, entry in each.items()},
            "groups": [{key: group[key] for key in group.keys() - {"params"}} for group in optimizer.param_groups],
            "buffers": read_buffers(specs.model),
        }
        torch.save(state, folder / SMALL_STATE)
        torch.save(scheduler.state_dict(), folder / SCHEDULER)


def load_model(folder: Path, specs: ShardSpecs) -> None:
    specs.reshard()
    tensors = {spec.name: Boxed.like(spec, spec.parameter) for spec in _trained(specs) if spec.box}
    boxes.read(tensors, folder / SHARDS)
    write_buffers(specs.model, _small_state(folder)["buffers"])


def load_optimizer(
    folder: Path, specs: ShardSpecs, optimizer: torch.optim.Optimizer, scheduler: torch.optim.lr_scheduler.LRScheduler
) -> None:
    saved, states = _small_state(folder), {}
    tensors: dict[str, Boxed] = {}
    entries = {spec.parameter: saved["parameters"][spec.name] for spec in _trained(specs)}
    for spec in _trained(specs):
        entry = entries[spec.parameter]
        large = {key: torch.zeros_like(spec.parameter, dtype=dtype) for key, dtype in entry["large"].items()}
        states[spec.parameter] = entry["small"] | large
        tensors |= {f"{spec.name}:{key}": Boxed.like(spec, value) for key, value in large.items() if spec.box}
    boxes.read(tensors, folder / SHARDS)

    # Layouts split the optimizer's groups differently. Each resumes from the saved one with its first parameter.
    sources = [
        next((entries[each]["group"] for each in group["params"] if each in entries), min(at, len(saved["groups"]) - 1))
        for at, group in enumerate(optimizer.param_groups)
    ]
    numbered = zip(sources, optimizer.state_dict()["param_groups"], strict=True)
    optimizer.load_state_dict(
        {
            "state": {number: states[p] for number, p in enumerate(_group_numbers(optimizer)) if states.get(p)},
            "param_groups": [saved["groups"][source] | {"params": group["params"]} for source, group in numbered],
        }
    )
    schedule = torch.load(folder / SCHEDULER, weights_only=True)
    for key, value in schedule.items():
        if isinstance(value, list) and len(value) == len(saved["groups"]):
            schedule[key] = [value[source] for source in sources]
    scheduler.load_state_dict(schedule)


def _small_state(folder: Path) -> dict[str, Any]:
    return torch.load(folder / SMALL_STATE, map_location="cpu", weights_only=True)


def _trained(specs: ShardSpecs) -> list[ShardSpec]:
    return [spec for spec in specs if spec.is_trained and spec.compute_box]


def _group_numbers(optimizer: torch.optim.Optimizer) -> dict[Tensor, int]:
    return {parameter: number for number, group in enumerate(optimizer.param_groups) for parameter in group["params"]}


def _is_like(value: object, spec: ShardSpec) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == spec.parameter.shape
