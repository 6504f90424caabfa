"""PEFT's LoRA layers, over any base layer. Adapters can be switched at any time, so each call is judged afresh."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost.kit.patching import LeaveStock, Patch, has_hooks, is_plain_linear, is_plain_tensor
from trainboost.kit.probing import agree, probing, random_linear, random_tensor, stand_in
from trainboost_fused_ops.ops.lora import add_lora, lora_linear


class LoraPatch(Patch):
    @classmethod
    def concerns(cls, module: nn.Module) -> bool:
        is_on_experts = getattr(module, "num_experts", 1) > 1  # the MoE plugin's concern
        return {"base_layer", "lora_A", "lora_B"} <= module._modules.keys() and not is_on_experts

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        adapters = list(self.module.lora_A.values())
        adapts_parameter = hasattr(module, "parameter_name")  # `target_parameters`, whose base may be any module
        if adapts_parameter or not adapters or not all(isinstance(adapter, nn.Linear) for adapter in adapters):
            raise LeaveStock("not an adapter on a linear layer")
        with probing():
            twin = stand_in(
                module,
                base_layer=random_linear(6, 5),
                lora_A=nn.ModuleDict({"probe": random_linear(6, 2, bias=False)}),
                lora_B=nn.ModuleDict({"probe": random_linear(2, 5, bias=False)}),
                lora_dropout=nn.ModuleDict({"probe": nn.Identity()}),
            )
            vars(twin).update(_active_adapter=["probe"], scaling={"probe": 0.7}, _disable_adapters=False)
            vars(twin).update(merged_adapters=[], lora_variant={})
            x = random_tensor(2, 3, 6)
            if not agree(partial(twin, x), partial(_run, twin, x), [x, *twin.lora_A.parameters()]):
                raise LeaveStock("it computes something other than plain LoRA")

    def objection(self, *args: Any, **kwargs: Any) -> str | None:
        layer = self.module
        if layer.disable_adapters or layer.merged:
            return "adapters are disabled or merged"
        names = _active(layer)
        if not names:
            return "no adapter of this layer is active"
        for name in names:
            lora_a, lora_b, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
            if name in layer.lora_variant:
                return "the adapter is a LoRA variant, such as DoRA"
            if not (is_plain_linear(lora_a) and is_plain_linear(lora_b)) or has_hooks(dropout):
                return "the adapter is sharded or has hooks"
            if lora_a.bias is not None or lora_b.bias is not None:
                return "the adapter has a bias"
            if type(dropout) not in (nn.Identity, nn.Dropout) or _rate(dropout) >= 1:
                return "the adapter's dropout is unusual"
        return super().objection(*args, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        return _run(self.module, x)


def _run(layer: Any, x: Tensor) -> Tensor:
    base = layer.base_layer
    out = None if is_plain_linear(base) and (base.bias is None or is_plain_tensor(base.bias)) else base(x)
    for name in _active(layer):
        adapter = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
        rate = _rate(layer.lora_dropout[name])
        if out is None:
            out = lora_linear(x, base.weight, base.bias, *adapter, dropout=rate)
        else:
            out = add_lora(out, x, *adapter, dropout=rate)
    assert out is not None
    return out


def _active(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _rate(dropout: nn.Module) -> float:
    return dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
