// For the formats that store each output's weights together. `decode(values, n)` writes those of output n.
#pragma once

#include "dots.h"

INLINE float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

INLINE float with_sign(float value, uint32_t sign) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return from_bits(bits | sign << 31);
}

template <typename Decode>
void dequantize_rows(const Matrix& out, int64_t threads, Decode decode) {
  for_each_row(out.rows, out.columns, threads, [&](int64_t n) {
    Scratch scratch;
    const Block values = out.row(n).target(scratch);
    decode(values.data, n);
    out.row(n).write(values);
  });
}

// out = x weight^T, for a few rows of x.
template <typename Decode>
void multiply_rows(float* out, const float* x, int64_t stride, int64_t rows, int64_t width, int64_t depth,
                   int64_t threads, Decode decode) {
  constexpr int64_t kOutputs = 4;  // that are decoded before they are multiplied
  for_each_row(parts_of(width, kOutputs), kOutputs * depth, threads, [&](int64_t part) {
    Scratch scratch;
    const int64_t first = part * kOutputs, count = std::min(kOutputs, width - first);
    float* decoded = scratch.take(count * depth);
    for (int64_t i = 0; i < count; ++i) decode(decoded + i * depth, first + i);
    const Dots term{{const_cast<float*>(x), stride}, {reinterpret_cast<char*>(decoded), count, depth, depth, sizeof(float)}};
    sum_dots({out + first, width}, &term, 1, rows);
  });
}
