"""Quantises a model one decoder block at a time, each on what the quantised blocks before it give."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainboost import UnsupportedModelError
from trainboost_kit.models.structure import decoder_layers
from trainboost_peft.patches.gptq.targets import by_input, grid_of, layers_to_quantize, packed_layer
from trainboost_peft.patches.layer import linear_shape
from trainboost_peft.quantizing.float32 import in_float32, outside_blocks_in_float32, widened_on
from trainboost_peft.quantizing.solver import solve

TOKENS_PER_BATCH = 1024


class _Stop(Exception):
    """Ends a forward pass early, once the inputs of interest are recorded."""


@dataclass
class _Call:
    """What the model hands a block beside the hidden states: masks, positions and so on."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, block: nn.Module, hidden: Tensor) -> Tensor:
        return _first(block(hidden, *self.args, **self.kwargs))


@torch.no_grad()
def quantize_blocks(
    model: PreTrainedModel, windows: Tensor, settings: dict[str, Any], device: torch.device
) -> Iterator[str]:
    """Replaces the model's linear layers, and yields each block's name once it is done."""
    blocks, targets = decoder_layers(model), layers_to_quantize(model)
    outputs = _check_replay(model, windows[:1, :8].to(device))
    batches = windows.to(device).split(max(1, TOKENS_PER_BATCH // windows.shape[1]))
    with outside_blocks_in_float32(model, device):
        hiddens, calls = map(list, zip(*(_record_calls(model, batch, outputs) for batch in batches), strict=True))
    for index, (prefix, block) in enumerate(blocks.items()):
        names = [name.removeprefix(f"{prefix}.") for name in targets if name.startswith(f"{prefix}.")]
        home = next(block.parameters()).device
        with widened_on(block, device):
            runs = [(hidden, each[index]) for hidden, each in zip(hiddens, calls, strict=True)]
            for group, gram in _gram_matrices(block, names, runs):
                _quantize_group(block, group, gram, settings)
            del runs
            if index + 1 < len(blocks):
                for position, each in enumerate(calls):
                    hiddens[position] = each[index].run(block, hiddens[position])
        block.to(home)
        yield prefix


def _quantize_group(block: nn.Module, names: list[str], gram: Tensor, settings: dict[str, Any]) -> None:
    """Layers with one input, such as query, key and value, are solved as one."""
    layers: list[Any] = [block.get_submodule(name) for name in names]
    weight = torch.cat([by_input(layer, layer.weight) for layer in layers], dim=1)
    levels = solve(weight, gram, grid_of(settings), settings["damp_percent"], settings["desc_act"])
    bounds = pairwise([0, *accumulate(linear_shape(layer)[0] for layer in layers)])
    for name, layer, (start, end) in zip(names, layers, bounds, strict=True):
        block.set_submodule(name, packed_layer(layer, levels.outputs(start, end), settings))


def _gram_matrices(
    block: nn.Module, names: list[str], runs: list[tuple[Tensor, _Call]]
) -> list[tuple[list[str], Tensor]]:
    """Each group of layers that read one input, with that input's x^T x over all the tokens."""
    seen: dict[str, list[Tensor]] = {name: [] for name in names}
    with _hooking_inputs(block, names, lambda name, x: seen[name].append(x)):
        runs[0][1].run(block, runs[0][0])
    groups: dict[object, list[str]] = {}
    for name, inputs in seen.items():
        groups.setdefault(tuple(map(id, inputs)) or name, []).append(name)
    sizes = {group[0]: linear_shape(block.get_submodule(group[0]))[1] for group in groups.values()}
    grams = {name: runs[0][0].new_zeros(size, size) for name, size in sizes.items()}
    for name, gram in grams.items():
        for x in seen[name]:
            _add_upper_gram(gram, x)
    seen.clear()
    for hidden, call in runs[1:]:
        with _hooking_inputs(block, list(grams), lambda name, x: _add_upper_gram(grams[name], x)):
            call.run(block, hidden)
    return [(group, grams[group[0]].triu() + grams[group[0]].triu(1).t()) for group in groups.values()]


def _add_upper_gram(gram: Tensor, x: Tensor) -> None:
    """The matrix is symmetric, so most of what lies below its diagonal is skipped."""
    rows, step = x.reshape(-1, len(gram)), max(128, -(-len(gram) // 6))
    for start in range(0, len(gram), step):
        gram[start : start + step, start:].addmm_(rows[:, start : start + step].t(), rows[:, start:])


@contextmanager
def _hooking_inputs(block: nn.Module, names: list[str], see: Callable[[str, Tensor], None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name in names:
            layer = block.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, args, name=name: see(name, args[0])))
        yield


def _record_calls(model: PreTrainedModel, tokens: Tensor, outputs: list[Any]) -> tuple[Tensor, list[_Call]]:
    """The first block's input, and each block's other arguments. No block runs: `outputs` shows their form."""
    blocks, inputs, calls = list(decoder_layers(model).values()), [], list[_Call]()

    def note(*args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        inputs.append(hidden)
        calls.append(_Call(args[1:], kwargs))
        if len(calls) == len(blocks):
            raise _Stop
        real = outputs[len(calls) - 1]
        return hidden if isinstance(real, Tensor) else (hidden, *real[1:])

    try:
        for block in blocks:
            block.forward = note
        with suppress(_Stop):
            model(input_ids=tokens, use_cache=False)
    finally:
        for block in blocks:
            del block.forward
    return inputs[0], calls


def _check_replay(model: PreTrainedModel, tokens: Tensor) -> list[Any]:
    """Raise unless running the blocks one by one gives what the model gives. Returns their outputs."""
    blocks, outputs = list(decoder_layers(model).values()), list[Any]()
    with in_float32(model, tokens.device):
        with ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(lambda _, args, output: outputs.append(output)))
            model(input_ids=tokens, use_cache=False)
        hidden, calls = _record_calls(model, tokens, outputs)
        for block, call in zip(blocks, calls, strict=True):
            hidden = call.run(block, hidden)
    expected = _first(outputs[-1])
    if (hidden - expected).norm() > 1e-3 * expected.norm():
        raise UnsupportedModelError(
            f"The layers of {type(model).__name__} can't be run one at a time, as GPTQ needs. Use --load_in_4bit."
        )
    return outputs


def _first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
