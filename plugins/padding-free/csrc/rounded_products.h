// Small products whose operands are rounded to bfloat16, as stock attention's are. Sums stay in float32.
#pragma once

#include "small_products.h"

#if defined(__x86_64__) && __has_include(<avx512bf16intrin.h>)
#include <immintrin.h>

#include <array>

#define PAIRED static __attribute__((target("avx512f,avx512bw,avx512bf16")))

// A pair is two values that are adjacent in the depth, in the room of one float.
PAIRED inline void store_pairs(float* out, const float* first, int64_t step, bool has_second, float factor) {
  const __m512 even = _mm512_loadu_ps(first), odd = _mm512_maskz_loadu_ps(-has_second, first + step);
  const __m512i lane = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  const __m512i order = _mm512_add_epi32(_mm512_mullo_epi32(lane, _mm512_set1_epi32(0x10001)), _mm512_set1_epi32(16 << 16));
  _mm512_storeu_si512(out, _mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh(odd * factor, even * factor)));
}

template <int Rows, int Count>
PAIRED inline void multiply_pairs(Block out, Block left, Block right, int64_t rows, int64_t pairs, bool add, float scale) {
  for (; rows >= Rows; rows -= Rows, out = out.from(Rows, 0), left = left.from(Rows, 0)) {
    __m512 sums[Rows][Count] = {};
    for (int64_t k = 0; k < pairs; ++k)
#pragma GCC unroll 32
      for (int at = 0; at < Rows * Count; ++at) {
        const int i = at / Count, j = at % Count;
        const __m512 factor = _mm512_set1_ps(left[i][k]), row = _mm512_loadu_ps(right[k] + j * kPanel);
        sums[i][j] = _mm512_dpbf16_ps(sums[i][j], (__m512bh)factor, (__m512bh)row);
      }
#pragma GCC unroll 32
    for (int at = 0; at < Rows * Count; ++at) {
      float* target = out[at / Count] + at % Count * kPanel;
      _mm512_storeu_ps(target, sums[at / Count][at % Count] * scale + _mm512_maskz_loadu_ps(-add, target));
    }
  }
  if constexpr (Rows > 1) multiply_pairs<(Rows + 1) / 2, Count>(out, left, right, rows, pairs, add, scale);
}

// As `multiply`, but it writes whole panels. `right` is rounded without its factor `scale`.
PAIRED void multiply_rounded(Block out, Block left, Panels right, int64_t rows, int64_t columns, int64_t depth,
                             bool add, float scale) {
  Scratch scratch;
  const int64_t pairs = parts_of(depth, 2);
  const Block a = new_block(scratch, rows, pairs), b = new_block(scratch, pairs, columns);
  for (int64_t k = 0; k < depth; k += 2)
    for (int64_t j = 0; j < columns; j += kPanel)
      store_pairs(b[k / 2] + j, right.from(k, j).data, right.row, k + 1 < depth, 1 / scale);
  for (int64_t k = 0; k < depth; k += 2 * kPanel) {
    const uint32_t inside = (uint64_t(1) << std::min(depth - k, 2 * kPanel)) - 1;
    for (int64_t i = 0; i < rows; ++i) {
      const float* run = left[i] + k;
      const __m512 low = _mm512_maskz_loadu_ps(inside, run), high = _mm512_maskz_loadu_ps(inside >> 16, run + kPanel);
      _mm512_storeu_si512(a[i] + k / 2, (__m512i)_mm512_cvtne2ps_pbh(high, low));
    }
  }
  for (int64_t j = 0; j < columns; j += 4 * kPanel) {
    constexpr std::array tiles{multiply_pairs<8, 1>, multiply_pairs<8, 2>, multiply_pairs<8, 3>, multiply_pairs<6, 4>};
    tiles[std::min<int64_t>(4, parts_of(columns - j, kPanel)) - 1](out.from(0, j), a, b.from(0, j), rows, pairs, add, scale);
  }
}
#endif

// `multiply`, in bfloat16 if the data came in that and it is faster. All rows have room for whole panels.
INLINE void multiply_as(int64_t itemsize, Block out, Block left, Panels right, int64_t rows, int64_t columns,
                        int64_t depth, bool add, float scale = 1) {
#ifdef PAIRED
  static const bool is_fast = has_fast_bfloat16();
  if (is_fast && itemsize == 2) return multiply_rounded(out, left, right, rows, columns, depth, add, scale);
#endif
  multiply(out, left, right, rows, columns, depth, add);
}
