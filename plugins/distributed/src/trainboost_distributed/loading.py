"""Loads a model with its layers' matrices sharded by rows: each rank reads and holds only some rows of each.

The layout can't be applied yet, because the trainer is still to add the adapters, and they must start as in a stock
run. transformers' `DistributedConfig` does the reading, through a parallel style of ours.
"""

import re
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.distributed import DistributedConfig
from transformers.distributed.parallel_utils import ParallelInterface, replace_layer_number_by_wildcard
from transformers.distributed.tensor_parallel import TensorParallelLayer

from trainboost_kit.compat.transformers import unmark_distributed
from trainboost_kit.models.structure import repeated_layers

_BY_ROWS, _WHOLE = "trainboost_by_rows", "trainboost_whole"


class _Whole(TensorParallelLayer):
    def install_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return module


class _ByRows(_Whole):
    def shard_param(self, module: Any, param: str, mesh: DeviceMesh, **kwargs: Any) -> None:
        empty = module._parameters[param]
        rows = len(empty)
        # The largest number of shards that divides the ranks and leaves no shard empty.
        shards = max(n for n in range(1, mesh.size() + 1) if mesh.size() % n == 0 and (n - 1) * -(-rows // n) < rows)
        parts = distribute_tensor(empty, _mesh(mesh, shards), [Replicate(), Shard(0)], src_data_rank=None)
        module._parameters[param] = nn.Parameter(parts, empty.requires_grad)


ParallelInterface.register(_WHOLE, _Whole())
ParallelInterface.register(_BY_ROWS, _ByRows())


@cache
def _mesh(world: DeviceMesh, shards: int) -> DeviceMesh:
    return init_device_mesh(world.device_type, (world.size() // shards, shards), mesh_dim_names=("copies", "rows"))


def sharded_load_arguments(model: PreTrainedModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """What `from_pretrained` needs to shard the weights of this skeleton as it reads them."""
    # Matrices that the loader concatenates stay whole, since their shards wouldn't line up. Stacked experts' do.
    converters = (each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter))
    joined = [pattern for each in converters for pattern in each.target_patterns]
    inside = {id(parameter) for layer in repeated_layers(model) for parameter in layer.parameters()}
    plan = dict.fromkeys(model.tp_plan, _WHOLE)
    for name, parameter in model.named_parameters():
        least_dimensions = 3 if any(re.search(pattern, name) for pattern in joined) else 2
        if id(parameter) in inside and parameter.ndim >= least_dimensions:
            plan[replace_layer_number_by_wildcard(name)] = _BY_ROWS
    config = DistributedConfig(tp_size=dist.get_world_size(), tp_plan=plan)
    return {**arguments, "device_map": None, "distributed_config": config}


class GatherOnUse:
    """Until the layout is applied, each layer gathers its weights while it runs. So all ranks can generate at once."""

    def __init__(self, model: PreTrainedModel) -> None:
        unmark_distributed(model)
        for module in model.modules():
            if hasattr(module, "config"):
                vars(module.config).pop("distributed_config", None)
        model.init_parallel_plans()
        self._shards: list[tuple[nn.Module, str, nn.Parameter]] = []
        layers = repeated_layers(model)
        self._hooks = [layer.register_forward_pre_hook(self._gather) for layer in layers]
        self._hooks += [layer.register_forward_hook(self._reshard, always_call=True) for layer in layers]

    def end(self) -> None:
        for hook in self._hooks:
            hook.remove()
        _mesh.cache_clear()

    def _gather(self, layer: nn.Module, args: Any) -> None:
        for module in layer.modules():
            for name, parameter in module._parameters.items():
                if isinstance(parameter, DTensor):
                    self._shards.append((module, name, parameter))
                    module._parameters[name] = nn.Parameter(parameter.detach().full_tensor(), requires_grad=False)

    def _reshard(self, *unused: Any) -> None:
        while self._shards:
            module, name, parameter = self._shards.pop()
            module._parameters[name] = parameter
