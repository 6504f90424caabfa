"""The grouped products' tiles. They depend on the GPU and the weights, and never on the batch."""

from functools import cache

from trainboost_kit.kernels.devices import Hardware
from trainboost_kit.kernels.launching import next_power_of_2

_LOW_RANK = 64
"""A product with a side this short, such as LoRA's rank, is bound by the reads of its other operand."""


@cache
def product_tile(gpu: Hardware, itemsize: int, width: int, depth: int, has_interleaved_gate: bool) -> dict[str, int]:
    if itemsize == 4:  # exact float32 products run outside the tensor cores, and need more registers
        rows, columns, step, warps, stages = 64, 64, 16, 8, 3
    elif width <= _LOW_RANK:
        rows, columns, step, warps, stages = 64, _LOW_RANK, 64, 4, 4
    elif gpu.architecture == "sm90":
        rows, columns, step, warps, stages = 128, 256, 64, 8, 4
        if has_interleaved_gate:  # which would spill registers
            columns, stages = 128, 3
    else:
        rows, columns, step, warps, stages = 128, 128, 32, 8, 4
    return {"ROWS": rows, "WIDTH": _fit(width, columns), "DEPTH": _fit(depth, step), **_options(gpu, warps, stages)}


@cache
def weight_grad_tile(gpu: Hardware, itemsize: int, height: int, width: int) -> dict[str, int]:
    if itemsize == 4:
        lines, columns, step, warps, stages = 64, 64, 16, 8, 3
    elif height <= _LOW_RANK:
        lines, columns, step, warps, stages = _LOW_RANK, 64, 64, 4, 5
    elif gpu.architecture == "sm90":
        lines, columns, step, warps, stages = 128, 128, 64, 4, 5
    else:
        lines, columns, step, warps, stages = 128, 128, 32, 8, 4
    return {"HEIGHT": _fit(height, lines), "WIDTH": _fit(width, columns), "ROWS": step, **_options(gpu, warps, stages)}


def _fit(length: int, most: int) -> int:
    return min(most, max(16, next_power_of_2(length)))


def _options(gpu: Hardware, warps: int, stages: int) -> dict[str, int]:
    if gpu.is_amd:  # a warp has 64 lanes there, and more lanes would each load too little
        warps = min(warps, 4)
    return {"num_warps": warps, "num_stages": stages if gpu.shared_bytes > 64 << 10 else 2}
