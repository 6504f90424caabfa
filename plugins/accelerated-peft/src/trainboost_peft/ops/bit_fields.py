"""Small unsigned integers, laid end to end down the rows of 32-bit words, lowest bits first.

A 3-bit field may begin in one word and end in the next.
"""

import torch
from torch import Tensor


def word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each column."""
    start = torch.arange(count, dtype=torch.int32, device=words.device) * bits
    shift = start[:, None] % 32
    fields = words[start // 32] >> shift
    if 32 % bits:
        found = (32 - shift).clamp(max=bits)
        fields = fields & ((1 << found) - 1) | words[(start + bits - 1) // 32] << found
    return fields & (2**bits - 1)


def pack(fields: Tensor, bits: int) -> Tensor:
    start = torch.arange(len(fields), dtype=torch.int32, device=fields.device) * bits
    fields, shift = fields.int(), start[:, None] % 32
    words = fields.new_zeros(word_count(len(fields), bits), fields.shape[1])
    words.index_add_(0, start // 32, fields << shift)  # fields don't overlap, so adding sets their bits
    if 32 % bits:
        words.index_add_(0, (start + bits - 1) // 32, fields >> (32 - shift).clamp(max=bits))
    return words
