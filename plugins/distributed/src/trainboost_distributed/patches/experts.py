"""Expert parallelism: each rank holds some of the experts, and tokens travel to theirs and back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainboost import PatchRecord, UnsupportedModelError
from trainboost_distributed.ops.collectives import AllToAll
from trainboost_distributed.patches.calls import intercept
from trainboost_distributed.ranks import Group, own_share
from trainboost_distributed.shard_specs import ShardSpecs
from trainboost_kit.compat.peft import stock_name
from trainboost_kit.contracts.experts import find_experts, routing_of
from trainboost_kit.contracts.head import Model


def find_expert_modules(model: Model, degree: int) -> dict[str, Any]:
    """Each layer's experts, with the adapters that wrap them."""
    found = {}
    for name, experts in find_experts(model).items():
        if (count := len(experts.down_proj)) % degree:
            raise UnsupportedModelError(
                f"'ep_degree' of {degree} doesn't divide the model's {count} experts. Choose one that does."
            )
        if any(len(each) != count for each in (*experts.parameters(), *experts.buffers())):
            raise UnsupportedModelError(f"'ep_degree' can't split {name}, whose experts share weights. Use 'fsdp'.")
        path = stock_name(name)
        found[path] = model.get_submodule(path)
    if not found:
        raise UnsupportedModelError(f"{type(model).__name__} has no experts to split. Set 'ep_degree' to 1.")
    return found


def split_experts(outermost: Any, specs: ShardSpecs, group: Group, record: PatchRecord) -> None:
    experts = outermost.get_base_layer() if hasattr(outermost, "base_layer") else outermost
    span = own_share(len(experts.down_proj), group)
    for spec in specs.within(experts):
        spec.narrow(0, span)
    adapter = outermost
    while adapter is not experts:
        for name, rank in adapter.r.items():
            specs.at(adapter.lora_A[name], "weight").narrow(0, range(span.start * rank, span.stop * rank))
            specs.at(adapter.lora_B[name], "weight").narrow(2, span)
        adapter.num_experts, adapter = len(span), adapter.base_layer
    experts.num_experts = len(span)
    intercept(outermost, _Dispatch(len(span), group, record))


class _Dispatch:
    def __init__(self, own_experts: int, group: Group, record: PatchRecord) -> None:
        self._own_experts, self._group, self._record = own_experts, group, record

    def __call__(self, call: Callable[..., Tensor], hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        self._record.calls += 1
        indices, weights = routing_of(*routing, **named)
        group, ranks, choices = self._group, self._group.size(), indices.flatten()
        counts = torch.bincount(choices, minlength=ranks * self._own_experts).view(ranks, -1)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        sent, received = torch.stack([counts, arriving]).sum(2).tolist()
        order = choices.argsort(stable=True)
        # The experts see the whole group's tokens, but their gradient must be the mean over its ranks. So gradients
        # are divided by the number of ranks on their way to the experts, and multiplied again on their return.
        rows = AllToAll.apply(hidden_states[order // indices.shape[1]], sent, received, group, ranks)
        experts = torch.arange(self._own_experts, device=rows.device).repeat(ranks)
        experts = experts.repeat_interleave(arriving.flatten(), output_size=len(rows))
        if not len(rows):  # with no row at all, this rank would drop out of backward, and the others would wait
            rows, experts = nn.functional.pad(rows, (0, 0, 0, 1)), experts.new_zeros(1)
        results = call(rows, experts[:, None], weights.new_ones(len(rows), 1))[: sum(received)]
        results = AllToAll.apply(results, received, sent, group, 1 / ranks)[order.argsort()]
        return (results.view(*weights.shape, -1) * weights[..., None]).sum(1).to(hidden_states.dtype)
