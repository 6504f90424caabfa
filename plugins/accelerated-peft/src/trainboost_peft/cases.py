"""Each product beside a plain linear layer on the dequantised weight, for the tests and for scripts/gpu-check."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from trainboost_kit.contracts.experts import PackedStack
from trainboost_kit.testing.cases import Case, Maker
from trainboost_peft.ops.blocks import KINDS, RUN
from trainboost_peft.ops.gptq import ZeroStyle, zero_shifts
from trainboost_peft.ops.linear import KERNELS, Packed, packed_linear
from trainboost_peft.ops.stack import DECODER, describe_stack
from trainboost_peft.patches.gptq.layer import packed_shapes

_HIDDEN, _INNER = 4096, 14336  # Llama-3-8B


def random_gptq(
    make: Maker, width: int, depth: int, bits: int, group_size: int, style: ZeroStyle, act_order: bool
) -> Packed:
    shapes = packed_shapes(width, depth, bits, group_size)
    words = (torch.randint(-(2**31), 2**31, shapes[name], device=make.device).int() for name in ("qweight", "qzeros"))
    tensors = [*words, make(*shapes["scales"], scale=2**-bits * depth**-0.5, grad=False, dtype=torch.float16)]
    if act_order:
        tensors.append(torch.randperm(depth, dtype=torch.int32, device=make.device) // group_size)
    return Packed("gptq", width, depth, [bits, group_size, *zero_shifts(style, bits)], tensors)


def random_codebook(make: Maker, width: int, depth: int, block_size: int, nested_size: int) -> Packed:
    def floats(count: int, scale: float = 1) -> Tensor:
        return make(count, scale=scale, grad=False, dtype=torch.float32)

    def random_bytes(count: int) -> Tensor:
        return torch.randint(256, (count,), dtype=torch.uint8, device=make.device)

    blocks, size = -(-width * depth // block_size), depth**-0.5
    tensors = [random_bytes((width * depth + 1) // 2), floats(16), floats(blocks, size)]
    if nested_size:
        tensors[2:] = random_bytes(blocks), floats(256), floats(-(-blocks // nested_size), size), floats(1, size)
    return Packed("codebook", width, depth, [block_size, nested_size], tensors)


def random_blocks(make: Maker, width: int, depth: int, kind: str, is_reordered: bool = False) -> Packed:
    """Any bytes, but scales that make the weights small."""
    _, weights, size = settings = KINDS[kind]
    count, unit = width * depth // weights, depth**-0.5
    blocks = torch.randint(256, (count, size), dtype=torch.uint8, device=make.device)
    scales = {"Q6_K": (208, 1, 2**-10), "Q8_0": (0, 1, 2**-6), "Q4_K": (0, 2, 2**-8), "Q5_K": (0, 2, 2**-9)}
    at, values, scale = scales.get(kind, (0, 1 + kind.endswith("_1"), 2**-3))
    dtype = {"F32": torch.float32, "BF16": torch.bfloat16}.get(kind, torch.float16)
    if kind.startswith("FP8"):
        blocks.masked_fill_(blocks % 128 == 127, 0)  # NaN
        dtype, scale = torch.float32, 2**-6
    elif not kind.startswith(("Q", "M")):
        values, scale = weights, 1
    if kind == "MXFP4":
        blocks[:, 0] = 120 + blocks[:, 0] % 4
    else:
        floats = make(count, values, scale=scale * unit, grad=False, dtype=dtype).contiguous().view(torch.uint8)
        blocks[:, at : at + floats.shape[1]] = floats
    runs = [torch.randperm(depth // RUN, dtype=torch.int32, device=make.device)] if is_reordered else []
    return Packed("blocks", width, depth, [*settings], [blocks.view(width, -1), *runs])


def stack_of(*parts: Sequence[Packed], is_interleaved: bool = False) -> PackedStack:
    """Each part has a weight for each expert."""
    layers = [(part[0], [tensor.dtype for tensor in part[0].tensors]) for part in parts]
    tensors = [torch.stack(column) for part in parts for column in zip(*(each.tensors for each in part), strict=True)]
    return PackedStack(DECODER, describe_stack(len(parts[0]), layers, is_interleaved), tensors)


def _eager(x: Tensor, weight: Packed, bias: Tensor) -> Tensor:
    shape, is_transposed = (weight.out_features, weight.in_features), weight.layout == "gptq"
    out = x.new_empty(shape[::-1] if is_transposed else shape)
    dense = KERNELS[weight.layout][0].reference(out, *weight.settings, *weight.tensors)
    return torch.nn.functional.linear(x, dense.t() if is_transposed else dense, bias)


def _cases(name: str, weight: Callable[[Maker, int, int], Packed], depths: tuple[int, int, int]) -> list[Case]:
    def inputs(make: Maker, rows: int, depth: int, width: int) -> tuple[Tensor, Packed, Tensor]:
        return make(rows, depth), weight(make, width, depth), make(width)

    def case(suffix: str, rows: tuple[int, ...], tokens: int) -> Case:
        shapes = list(zip(rows, depths, (5, 67, 131), strict=True))
        return Case(name + suffix, packed_linear, _eager, inputs, shapes, model_shape=(tokens, _HIDDEN, _INNER))

    return [case("", (17, 33, 20), 4096), case("_few_rows", (1, 16, 3), 1)]


def _gptq(name: str, bits: int, group_size: int, style: ZeroStyle, act_order: bool) -> list[Case]:
    weight = partial(random_gptq, bits=bits, group_size=group_size, style=style, act_order=act_order)
    return _cases(name, weight, (7, 75, 300))


CASES = [
    *_gptq("gptq4", 4, 128, "less_one", act_order=False),
    *_gptq("gptq4_act_order", 4, 32, "less_one_with_borrow", act_order=True),
    *_gptq("gptq3_act_order", 3, 64, "exact", act_order=True),
    *_cases("nf4", partial(random_codebook, block_size=64, nested_size=0), (7, 64, 320)),
    *_cases("nf4_double_quant", partial(random_codebook, block_size=64, nested_size=256), (75, 64, 320)),
    *_cases("q4_k", partial(random_blocks, kind="Q4_K", is_reordered=True), (256, 256, 512)),
    *_cases("q5_0", partial(random_blocks, kind="Q5_0"), (32, 96, 320)),
]
