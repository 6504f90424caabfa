"""A mixture's experts on packed weights. They run one at a time, unless a plugin groups them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.integrations.moe import use_experts_implementation

from trainboost import PatchRecord, UnsupportedModelError
from trainboost_kit.compat.transformers import apply_gate, set_experts_name
from trainboost_kit.contracts.each_expert import run_gated
from trainboost_kit.contracts.experts import WEIGHTS
from trainboost_kit.patching.patches import is_plain_tensor
from trainboost_peft.ops.linear import packed_linear
from trainboost_peft.ops.packed import PackedWeight
from trainboost_peft.ops.stack import PackedStack, stack_weights
from trainboost_peft.patches.dense_view import DenseView
from trainboost_peft.patches.experts.split import expert_count, gate_and_up, join, move_to_meta
from trainboost_peft.patches.layer import QuantizedLinear, QuantizedModule, as_integers

_PARTS = {"gate_up_proj": ("gate_up_proj", "gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class _Stack(nn.ParameterList):
    """One layer of every expert. Each packed tensor is a frozen integer parameter with a row for each expert."""

    def __init__(self, layers: Sequence[QuantizedLinear]) -> None:
        weights: list[Any] = [layer.packed(whole=True) for layer in layers]
        if len({tuple((f.shape, f.dtype) if isinstance(f, Tensor) else f for f in each) for each in weights}) > 1:
            raise UnsupportedModelError("its experts are not all quantised alike. Use a checkpoint with one grid.")
        stacked = stack_weights(weights)
        super().__init__(nn.Parameter(as_integers(each), requires_grad=False) for each in stacked.tensors)
        self._format, fields = type(stacked), stacked._asdict()
        self.dtypes = {name: each.dtype for name, each in fields.items() if isinstance(each, Tensor)}
        self._settings = fields | dict.fromkeys(self.dtypes)
        self._shapes = [each.shape for each in self]
        self._needed = max(len(layer.packed().tensors) for layer in layers)  # without a g_idx that is in order

    def packed(self) -> PackedWeight:
        """With a first dimension of experts in each tensor."""
        tensors: list[Any] = [*self._parameters.values()]
        if [each.shape for each in tensors] != self._shapes:  # a kernel would read past the end of a smaller one
            raise ValueError("The experts' packed tensors no longer have their shapes. Load the model again.")
        pairs = zip(tensors[: self._needed], self.dtypes.items(), strict=False)
        typed = {name: each if each.dtype == dtype else each.view(dtype) for each, (name, dtype) in pairs}
        return self._format(**{**self._settings, **typed})


def _count_call(experts: Any, args: Any) -> None:
    experts.record.count()


@use_experts_implementation
class QuantizedExperts(QuantizedModule):
    """Takes the place of a stock module. No child is a linear layer, so PEFT adapts it just as it would that module."""

    stacks: Any
    gate_up_proj_bias: Tensor
    down_proj_bias: Tensor
    _stock: Any

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.record = PatchRecord("")
        self.register_forward_pre_hook(_count_call)  # whichever implementation runs

    @classmethod
    def of(cls, stock: Any, experts: Sequence[Mapping[str, QuantizedLinear]], dtype: torch.dtype) -> Self:
        config = copy.copy(stock.config)
        set_experts_name(config, "eager")  # transformers' other implementations need dense weights
        self: Any = cls(config)
        move_to_meta(stock)
        settings = {key: value for key, value in vars(stock).items() if isinstance(value, bool | int | float)}
        vars(self).update(settings, _stock=stock, compute_dtype=dtype)
        # The underscore keeps PEFT's `target_modules` from matching these names.
        self.stacks = nn.ModuleDict({f"{part}_": _Stack([each[part] for each in experts]) for part in experts[0]})
        for name in stock._parameters:
            if name in WEIGHTS:  # PEFT finds a target among the parameters, and then reads the property
                placeholder = self.stacks["down_proj_"][0].new_zeros(len(experts))
                self._parameters[name] = nn.Parameter(placeholder, requires_grad=False)
            else:
                parts = [part for part in _PARTS[name.removesuffix("_bias")] if part in experts[0]]
                biases = [torch.stack([each[part].bias.detach() for each in experts]) for part in parts]
                self.register_parameter(name, nn.Parameter(join(self, biases, 1).to(dtype)))
        return self

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        return run_gated(self, self._matmul, hidden_states, *routing, **named)

    def dense_weight(self, name: str, expert: int, dtype: torch.dtype) -> Tensor:
        weights = [weight.dequantize(dtype) for weight in self._packed(name, expert)]
        # GPTQ decodes to `[inputs, outputs]`, so joining the transposes keeps memory in order.
        return weights[0] if len(weights) == 1 else join(self, [weight.t() for weight in weights], 1).t()

    def weight_stack(self, name: str) -> PackedStack | None:
        stacks = self._stacks(name)
        if not all(is_plain_tensor(each) for stack in stacks for each in stack._parameters.values()):
            return None
        return PackedStack(tuple([stack.packed() for stack in stacks]), not self.is_concatenated)

    @property
    def gate_up_proj(self) -> Tensor:
        return self._view("gate_up_proj")

    @property
    def down_proj(self) -> Tensor:
        return self._view("down_proj")

    def to_dense(self, dtype: torch.dtype) -> nn.Module:
        """The stock module, with these weights."""
        dense = copy.copy(self._stock)
        dense._parameters = {}
        for name in self._stock._parameters:
            del vars(dense)[name]
            value = self._whole(name, dtype) if name in WEIGHTS else getattr(self, name).to(dtype)
            dense.register_parameter(name, nn.Parameter(value, value.requires_grad))
        return dense.train(self.training)

    def gptq_tensors(self, names: Mapping[str, str]) -> Iterator[tuple[str, Tensor]]:
        """What a per-expert GPTQ checkpoint holds."""
        for expert in range(expert_count(self._stock)):
            for part, name in names.items():
                stack = self.stacks[f"{part}_"]
                for tensor, (key, dtype) in zip(stack, stack.dtypes.items(), strict=True):
                    yield f"{expert}.{name}.{key}", tensor[expert].view(dtype).clone()
            if self.has_bias:
                gate_up = self.gate_up_proj_bias[expert]
                halves = (gate_up[each] for each in gate_and_up(self, len(gate_up)))
                for name, bias in zip(names.values(), (*halves, self.down_proj_bias[expert]), strict=True):
                    yield f"{expert}.{name}.bias", bias.detach().clone()

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        return apply_gate(self._stock, gate_up)

    def _matmul(self, name: str, expert: int, x: Tensor) -> Tensor:
        return join(self, [packed_linear(x, weight) for weight in self._packed(name, expert)], 1)

    def _packed(self, name: str, expert: int) -> list[PackedWeight]:
        return [stack.packed().select(expert) for stack in self._stacks(name)]

    def _stacks(self, name: str) -> list[Any]:
        stacks = self.stacks._modules
        return [stacks[f"{part}_"] for part in _PARTS[name] if f"{part}_" in stacks]

    def _whole(self, name: str, dtype: torch.dtype) -> Tensor:
        weights = (self.dense_weight(name, expert, dtype) for expert in range(expert_count(self._stock)))
        return torch.stack([weight.t() if self.is_transposed else weight for weight in weights])

    def _view(self, name: str) -> Tensor:
        shape, device = getattr(self._stock, name).shape, self.stacks["down_proj_"][0].device
        return DenseView(partial(self._whole, name, self.compute_dtype), shape, self.compute_dtype, device)
