// Dot products of bfloat16 heads on 16-bit integers, which AVX2 multiplies faster than floats. Unlike in the kit's
// large product, each head is rounded once for many small products. It is scaled to a norm just under 2^15, so no sum
// can overflow, and a result is off by about 1e-5 of the product of the two norms.
#pragma once

#include "small_products.h"

constexpr int64_t kQuantizedRows = 6;  // are multiplied together
constexpr float kQuantizedNorm = 32700;

// Each element of `pairs` holds the bits of two terms, half a head apart. A head's values are those times its scale.
struct Quantized {
  Block pairs;
  float* scales;

  Quantized from_row(int64_t row) const { return {pairs.from(row, 0), scales + row}; }
};

// The sum of squares starts here, so that it is neither zero nor subnormal.
constexpr float kLeastSquares = 1e-36f;

INLINE void store_pair(float* out, float first, float second) {
  const float shifted[] = {first + 12582912.0f, second + 12582912.0f};  // leaves the nearest integer in the low bits
  uint32_t low, high;
  std::memcpy(&low, shifted, sizeof low), std::memcpy(&high, shifted + 1, sizeof high);
  low = (low & 0xffff) | high << 16;
  std::memcpy(out, &low, sizeof low);
}

INLINE Quantized new_quantized_rows(Scratch& scratch, int64_t rows, int64_t depth) {
  return {new_block(scratch, rows + kQuantizedRows, parts_of(depth, 2)), scratch.take(rows + kQuantizedRows)};
}

VECTORISED void quantize_rows(Quantized out, Block source, int64_t rows, int64_t depth) {
  const int64_t half = parts_of(depth, 2);
  for (int64_t i = 0; i < rows; ++i) {
    const float* row = source[i];
    float squares = kLeastSquares;
#pragma omp simd reduction(+ : squares)
    for (int64_t k = 0; k < depth; ++k) squares += row[k] * row[k];
    out.scales[i] = std::sqrt(squares) * (1 / kQuantizedNorm);
  }
  for (int64_t i = 0; i < rows; ++i) {
    const float *row = source[i], gain = 1 / out.scales[i];
    float* pairs = out.pairs[i];
#pragma omp simd
    for (int64_t k = 0; k < depth / 2; ++k) store_pair(pairs + k, row[k] * gain, row[half + k] * gain);
    if (depth % 2) store_pair(pairs + half - 1, row[half - 1] * gain, 0);
  }
}

VECTORISED Quantized quantize_columns(Scratch& scratch, Panels source, int64_t depth, int64_t columns) {
  const int64_t half = parts_of(depth, 2);
  const Quantized out{new_block(scratch, half, columns), scratch.take(round_up(columns, kPanel))};
  for (int64_t left = 0; left < columns; left += kPanel) {
    float squares[kPanel], gains[kPanel], zeros[kPanel] = {};
    std::fill_n(squares, kPanel, kLeastSquares);
    for (int64_t k = 0; k < depth; ++k) {
      const float* row = source.from(k, left).data;
#pragma omp simd
      for (int j = 0; j < kPanel; ++j) squares[j] += row[j] * row[j];
    }
#pragma omp simd
    for (int j = 0; j < kPanel; ++j) gains[j] = 1 / (out.scales[left + j] = std::sqrt(squares[j]) * (1 / kQuantizedNorm));
    for (int64_t k = 0; k < half; ++k) {
      const float *first = source.from(k, left).data, *second = half + k < depth ? source.from(half + k, left).data : zeros;
      float* pairs = out.pairs[k] + left;
#pragma omp simd
      for (int j = 0; j < kPanel; ++j) store_pair(pairs + j, first[j] * gains[j], second[j] * gains[j]);
    }
  }
  return out;
}

#ifdef __x86_64__
// AVX-512 multiplies floats as fast as this does integers.
INLINE bool has_int16_heads() {
  static const bool has = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && !has_wide_vectors();
  return has;
}

// out = left right. `out` needs room for whole panels, and for a multiple of kQuantizedRows.
static __attribute__((target("avx2,fma"))) void multiply(Block out, Quantized left, Quantized right, int64_t rows,
                                                         int64_t columns, int64_t depth) {
  typedef int32_t Ints __attribute__((vector_size(32), may_alias));
  for (int64_t top = 0; top < rows; top += kQuantizedRows) {
    for (int64_t j = 0; j < columns; j += kPanel) {
      Ints sums[kQuantizedRows][2] = {};
      for (int64_t k = 0; k < parts_of(depth, 2); ++k) {
        const Ints* panel = reinterpret_cast<const Ints*>(right.pairs[k] + j);
        const Ints first = panel[0], second = panel[1];
#pragma GCC unroll 6
        for (int i = 0; i < kQuantizedRows; ++i) {
          Ints pair, product;  // in assembly, since compilers reorder integer sums, and then run out of registers
          asm("vpbroadcastd %4, %2\n vpmaddwd %2, %5, %3\n vpmaddwd %2, %6, %2\n vpaddd %3, %0, %0\n vpaddd %2, %1, %1"
              : "+x"(sums[i][0]), "+x"(sums[i][1]), "=&x"(pair), "=&x"(product)
              : "m"(left.pairs[top + i][k]), "x"(first), "x"(second));
        }
      }
      const Lanes* scales = reinterpret_cast<const Lanes*>(right.scales + j);
#pragma GCC unroll 12
      for (int index = 0; index < 2 * kQuantizedRows; ++index) {
        const int i = index / 2, side = index % 2;
        const Lanes sum = __builtin_convertvector(sums[i][side], Lanes);
        reinterpret_cast<Lanes*>(out[top + i] + j)[side] = sum * scales[side] * left.scales[top + i];
      }
    }
  }
}
#else
INLINE bool has_int16_heads() { return false; }
INLINE void multiply(Block, Quantized, Quantized, int64_t, int64_t, int64_t) { std::abort(); }
#endif
