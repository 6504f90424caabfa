"""Each product beside a plain linear layer on the dequantised weight, for the tests and for scripts/gpu-check."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.testing.cases import Case, Maker
from trainboost_peft.ops.blocks import BLOCK_TYPES, RUN, BlockWeight
from trainboost_peft.ops.codebook import CodebookWeight
from trainboost_peft.ops.fp8 import Fp8Weight
from trainboost_peft.ops.gptq import GptqWeight, ZeroStyle, zero_shifts
from trainboost_peft.ops.linear import packed_linear
from trainboost_peft.ops.packed import PackedWeight, reference_weight
from trainboost_peft.ops.stack import PackedStack, stack_weights
from trainboost_peft.patches.gptq.layer import packed_shapes

_HIDDEN, _INNER = 4096, 14336  # Llama-3-8B


def random_gptq(
    make: Maker, width: int, depth: int, bits: int, group_size: int, style: ZeroStyle, act_order: bool
) -> GptqWeight:
    shapes = packed_shapes(width, depth, bits, group_size)
    qweight, qzeros = (
        torch.randint(-(2**31), 2**31, shapes[n], device=make.device).int() for n in ("qweight", "qzeros")
    )
    scales = make(*shapes["scales"], scale=2**-bits * depth**-0.5, grad=False, dtype=torch.float16)
    g_idx = torch.randperm(depth, dtype=torch.int32, device=make.device) // group_size if act_order else None
    return GptqWeight(width, depth, qweight, qzeros, scales, g_idx, bits, group_size, *zero_shifts(style, bits))


def random_codebook(make: Maker, width: int, depth: int, block_size: int, nested_size: int) -> CodebookWeight:
    def floats(count: int, scale: float = 1) -> Tensor:
        return make(count, scale=scale, grad=False, dtype=torch.float32)

    blocks, size = -(-width * depth // block_size), depth**-0.5
    qweight, code = _random_bytes(make, (width * depth + 1) // 2), floats(16)
    scales: tuple[Any, Any, Any, Any] = floats(blocks, size), None, None, None
    if nested_size:
        scales = _random_bytes(make, blocks), floats(256), floats(-(-blocks // nested_size), size), floats(1, size)
    return CodebookWeight(width, depth, qweight, code, *scales, block_size, nested_size)


def random_fp8(make: Maker, width: int, depth: int, tile: tuple[int, int]) -> Fp8Weight:
    qweight, tiles = _random_bytes(make, width, depth), (-(-width // tile[0]), -(-depth // tile[1]))
    scales = make(*tiles, scale=2**-6 * depth**-0.5, grad=False, dtype=torch.float32)
    return Fp8Weight(width, depth, qweight.masked_fill_(qweight % 128 == 127, 0), scales, *tile)  # with no NaN


def random_blocks(make: Maker, width: int, depth: int, kind: str, is_reordered: bool = False) -> BlockWeight:
    """Any bytes, but scales that make the weights small."""
    _, weights, size = BLOCK_TYPES[kind]
    count, unit = width * depth // weights, depth**-0.5
    blocks = _random_bytes(make, count, size)
    scales = {"Q6_K": (208, 1, 2**-10), "Q8_0": (0, 1, 2**-6), "Q4_K": (0, 2, 2**-8), "Q5_K": (0, 2, 2**-9)}
    at, values, scale = scales.get(kind, (0, 1 + kind.endswith("_1"), 2**-3))
    dtype = {"F32": torch.float32, "BF16": torch.bfloat16}.get(kind, torch.float16)
    if not kind.startswith(("Q", "M")):
        values, scale = weights, 1
    if kind == "MXFP4":
        blocks[:, 0] = 120 + blocks[:, 0] % 4
    else:
        floats = make(count, values, scale=scale * unit, grad=False, dtype=dtype).contiguous().view(torch.uint8)
        blocks[:, at : at + floats.shape[1]] = floats
    runs = torch.randperm(depth // RUN, dtype=torch.int32, device=make.device) if is_reordered else None
    return BlockWeight(width, depth, blocks.view(width, -1), runs, *BLOCK_TYPES[kind])


def stack_of(*parts: Sequence[Any], is_interleaved: bool = False) -> PackedStack:
    """Each part has a weight for each expert."""
    return PackedStack(tuple(map(stack_weights, parts)), is_interleaved)


def _random_bytes(make: Maker, *shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, device=make.device)


def _eager(x: Tensor, weight: PackedWeight, bias: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, reference_weight(weight, x), bias)


def _cases(name: str, weight: Callable[[Maker, int, int], PackedWeight], depths: tuple[int, int, int]) -> list[Case]:
    def inputs(make: Maker, rows: int, depth: int, width: int) -> tuple[Tensor, PackedWeight, Tensor]:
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
    *_cases("fp8", partial(random_fp8, tile=(64, 128)), (32, 96, 320)),
]
