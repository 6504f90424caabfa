// Products of a few rows with many, as in generating. The many are read once, as they lie, and never packed.
#pragma once

#include "small_products.h"

// left right^T. `right` is float32 or bfloat16, and `left` is as wide as it.
struct Dots {
  Block left;
  Matrix right;
};

constexpr int kDotColumns = 4;

struct EightLanes {
  typedef float Vector __attribute__((vector_size(32), aligned(4), may_alias));
  typedef uint32_t Words __attribute__((vector_size(32)));
  typedef uint16_t Halves __attribute__((vector_size(16), aligned(2), may_alias));
};

struct SixteenLanes {
  typedef float Vector __attribute__((vector_size(64), aligned(4), may_alias));
  typedef uint32_t Words __attribute__((vector_size(64)));
  typedef uint16_t Halves __attribute__((vector_size(32), aligned(2), may_alias));
};

template <typename Types>
struct DotTile {
  using Vector = typename Types::Vector;
  using Words = typename Types::Words;
  using Halves = typename Types::Halves;
  static constexpr int Width = sizeof(Vector) / sizeof(float);

  INLINE void load(Vector& out, const float* source) { out = *reinterpret_cast<const Vector*>(source); }
  INLINE void load(Vector& out, const uint16_t* source) {
    out = (Vector)(__builtin_convertvector(*reinterpret_cast<const Halves*>(source), Words) << 16);
  }

  template <int Rows, typename Stored>
  INLINE void step(Vector (&sums)[Rows][kDotColumns], Block left, const Stored* const* right, int64_t k) {
    Vector rows[Rows], column;
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) load(rows[i], left[i] + k);
#pragma GCC unroll 8
    for (int j = 0; j < kDotColumns; ++j) {
      load(column, right[j] + k);
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) sums[i][j] += rows[i] * column;
    }
  }

  // Even and odd values of `pass` prefetch different halves of what comes two tiles later.
  template <int Rows, typename Stored>
  INLINE void add(Vector (&sums)[Rows][kDotColumns], const Dots& dots, int64_t top, int64_t first, int64_t pass) {
    const Stored* right[kDotColumns];
    for (int j = 0; j < kDotColumns; ++j)
      right[j] = reinterpret_cast<const Stored*>(dots.right.data) + std::min(first + j, dots.right.rows - 1) * dots.right.stride;
    const int64_t depth = dots.right.columns, whole = depth / Width * Width;
    const int64_t ahead = (2 * kDotColumns + pass % 2 * 2) * dots.right.stride;
    for (int64_t k = 0; k < whole; k += Width) {
      __builtin_prefetch(right[0] + ahead + k);
      __builtin_prefetch(right[1] + ahead + k);
      step<Rows>(sums, dots.left.from(top, 0), right, k);
    }
    if (whole == depth) return;
    float left_tail[Rows * Width] = {};
    Stored right_tail[kDotColumns][Width] = {};
    for (int i = 0; i < Rows; ++i) std::copy_n(dots.left[top + i] + whole, depth - whole, left_tail + i * Width);
    for (int j = 0; j < kDotColumns; ++j) {
      std::copy_n(right[j] + whole, depth - whole, right_tail[j]);
      right[j] = right_tail[j];
    }
    step<Rows>(sums, {left_tail, Width}, right, 0);
  }

  // The totals of four vectors, side by side.
  INLINE void store(float* out, const Vector (&sums)[kDotColumns], int64_t count) {
    Lanes a[kDotColumns];
#pragma GCC unroll 8
    for (int j = 0; j < kDotColumns; ++j) {
      const Vector sum = sums[j];
      a[j] = reinterpret_cast<const Lanes*>(&sum)[0];
      if constexpr (Width == 16) a[j] += reinterpret_cast<const Lanes*>(&sum)[1];
    }
    const Lanes b = MIX(a[0], a[1], 0, 8, 1, 9, 4, 12, 5, 13) + MIX(a[0], a[1], 2, 10, 3, 11, 6, 14, 7, 15);
    const Lanes c = MIX(a[2], a[3], 0, 8, 1, 9, 4, 12, 5, 13) + MIX(a[2], a[3], 2, 10, 3, 11, 6, 14, 7, 15);
    const Lanes d = MIX(b, c, 0, 1, 8, 9, 4, 5, 12, 13) + MIX(b, c, 2, 3, 10, 11, 6, 7, 14, 15);
    const Lanes totals = d + MIX(d, d, 4, 5, 6, 7, 0, 1, 2, 3);
    if (count >= kDotColumns) return void(std::memcpy(out, &totals, kDotColumns * sizeof(float)));
    for (int64_t j = 0; j < count; ++j) out[j] = totals[j];
  }

  template <int Rows>
  INLINE void strip(Block out, const Dots* terms, int count, int64_t top, int64_t rows, int64_t first) {
    for (; top + Rows <= rows; top += Rows) {
      Vector sums[Rows][kDotColumns] = {};
      for (int term = 0; term < count; ++term) {
        const int64_t pass = (top + Rows - 1) / Rows;
        if (terms[term].right.itemsize == 4) add<Rows, float>(sums, terms[term], top, first, pass);
        else add<Rows, uint16_t>(sums, terms[term], top, first, pass);
      }
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) store(out[top + i] + first, sums[i], terms->right.rows - first);
    }
    if constexpr (Rows > 1)
      if (top < rows) strip<Rows - 1>(out, terms, count, top, rows, first);
  }
};

[[maybe_unused]] VECTORISED void dots_narrow(Block out, const Dots* terms, int count, int64_t rows) {
  for (int64_t j = 0; j < terms->right.rows; j += kDotColumns) DotTile<EightLanes>::strip<3>(out, terms, count, 0, rows, j);
}

#ifdef __x86_64__
[[maybe_unused]] static __attribute__((target("avx512f,avx512bw,fma"))) void dots_wide(Block out, const Dots* terms,
                                                                                       int count, int64_t rows) {
  for (int64_t j = 0; j < terms->right.rows; j += kDotColumns) DotTile<SixteenLanes>::strip<4>(out, terms, count, 0, rows, j);
}
#endif

// out = the first `rows` rows of the sum of `count` terms, whose right sides have equally many rows.
INLINE void sum_dots(Block out, const Dots* terms, int count, int64_t rows) {
#ifdef __x86_64__
  static const bool is_wide = has_wide_vectors() && __builtin_cpu_supports("avx512bw");
  if (is_wide) return dots_wide(out, terms, count, rows);
#endif
  dots_narrow(out, terms, count, rows);
}
