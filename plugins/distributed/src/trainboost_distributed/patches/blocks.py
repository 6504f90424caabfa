"""Tensor parallelism inside a layer. A block is an attention or an MLP: column-parallel layers, then a row one.

Each rank takes some heads or some of the MLP's width. The block's outputs are summed once, and so are the gradients of
its input. The model's own `tp_plan` says which layer is which.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.distributed.parallel_utils import replace_layer_number_by_wildcard

from trainboost import PatchRecord, UnsupportedModelError
from trainboost_distributed.ops.collectives import CopyToGroup, ReduceFromGroup
from trainboost_distributed.ranks import Group, own_share
from trainboost_distributed.shard_specs import ShardSpecs

_COLUMNS, _ROWS, _SHARED = "colwise", "rowwise", "replicated_with_grad_allreduce"


@dataclass
class ParallelBlock:
    module: nn.Module
    columns: list[Any]
    row: Any


def find_blocks(model: PreTrainedModel, degree: int) -> tuple[dict[str, ParallelBlock], dict[str, str]]:
    """The blocks that can be split, and for each other one the reason why it stays whole."""
    blocks, left = {}, {}
    for name, module in model.named_modules():
        prefix = replace_layer_number_by_wildcard(name)
        styles = {
            child: model.tp_plan.get(f"{prefix}.{key}")
            for key, child in module.named_children()
            if [*child.parameters()]
        }
        if not any(style and style.startswith(_ROWS) for style in styles.values()):
            continue
        columns, rows = ([child for child in styles if styles[child] == kind] for kind in (_COLUMNS, _ROWS))
        is_simple = {*styles.values()} <= {_COLUMNS, _ROWS, _SHARED} and not [*module.parameters(recurse=False)]
        if not (is_simple and columns and len(rows) == 1):
            left[name] = "transformers' plan for it needs more than one all-reduce"
        elif not all(map(_is_splittable, (*columns, *rows))):
            left[name] = "its layers are neither plain linear ones nor plain LoRA"
        else:
            blocks[name] = ParallelBlock(module, columns, rows[0])
    if not blocks:
        cause = next(iter(left.values()), "transformers has no plan for its layers")
        raise UnsupportedModelError(f"'tensor_parallel' can't split {type(model).__name__}: {cause}. Use 'fsdp'.")
    config = model.config.get_text_config()
    for key in ("num_attention_heads", "num_key_value_heads"):
        if (heads := getattr(config, key, None)) and heads % degree:
            raise UnsupportedModelError(
                f"'tensor_parallel' can't share {heads} heads ({key}) among {degree} ranks. "
                "Choose a degree that divides them, or use 'fsdp' or 'pipeline_parallel'."
            )
    return blocks, left


def split_block(block: ParallelBlock, specs: ShardSpecs, group: Group, record: PatchRecord) -> None:
    for layer in block.columns:
        span = own_share(_base(layer).out_features, group)
        for linear in (_base(layer), *getattr(layer, "lora_B", {}).values()):
            for spec in specs.within(linear):
                spec.narrow(0, span)
    base = _base(block.row)
    for linear in (base, *getattr(block.row, "lora_A", {}).values()):
        specs.at(linear, "weight").narrow(1, own_share(base.in_features, group))
    # What stays whole inside a block, such as one of LoRA's factors, gets only this rank's part of its gradient.
    added_once = None if base.bias is None else specs.at(base, "bias")
    for spec in specs.within(block.module):
        if spec.compute_box and spec.compute_box.sizes == spec.shape and spec is not added_once:
            spec.reductions.append((group, 1))
    hooks = _Hooks(base, group, record)
    block.module.register_forward_pre_hook(hooks.copy_input, with_kwargs=True)
    block.row.register_forward_pre_hook(hooks.withhold_bias)
    block.row.register_forward_hook(hooks.reduce_output, always_call=True)


class _Hooks:
    """A block's collectives. They are hooks, so that other plugins' patches run inside them."""

    def __init__(self, row: nn.Linear, group: Group, record: PatchRecord) -> None:
        self._row, self._group, self._record = row, group, record
        self._bias: Any = None

    def copy_input(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (CopyToGroup.apply(args[0], self._group), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": CopyToGroup.apply(kwargs["hidden_states"], self._group)}

    def withhold_bias(self, *unused: Any) -> None:
        """The row layer's bias must be added once, after the all-reduce."""
        self._bias, self._row._parameters["bias"] = self._row.bias, None

    def reduce_output(self, layer: nn.Module, args: Any, part: Tensor | None) -> Tensor | None:
        self._row._parameters["bias"] = self._bias
        if part is None:  # the layer raised, or a recomputation stopped early
            return None
        self._record.calls += 1
        total = ReduceFromGroup.apply(part, self._group)
        return total if self._bias is None else total + self._bias.to(total.dtype)


def _base(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _is_splittable(layer: Any) -> bool:
    if type(_base(layer)) is not nn.Linear:
        return False
    if layer is _base(layer):
        return True
    is_lora = hasattr(layer, "lora_B") and not hasattr(layer, "parameter_name") and not layer.lora_variant
    return is_lora and all(factor.bias is None for factor in layer.lora_B.values())
