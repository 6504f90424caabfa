// Products of a few rows with many, as in generating. The many are read once, as they lie, and never packed.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "small_products.h"

// left right^T. `right` is float32 or bfloat16, or with `is_half` float16, and `left` is as wide as it.
struct Dots {
  Block left;
  Matrix right;
  bool is_half = false;
  Panels transposed = {};  // `left` again, for `sum_dots<true>`
};

constexpr int kDotColumns = 4;

namespace dots {

enum class Float16 : uint16_t {};

template <int Size, typename Value>
static __attribute__((noinline)) void pad(Value* run, const Value* source, int64_t count) {
  std::fill(std::copy_n(source, count, run), run + Size, Value{});
}

// Row j of `totals` becomes column `j * gap` of `out`.
[[maybe_unused]] static __attribute__((noinline)) void scatter(Block out, Block totals, int64_t rows, int64_t columns, int64_t gap) {
  for (int64_t j = 0; j * gap < columns; ++j)
    for (int64_t i = 0; i < rows; ++i) out[i][j * gap] = totals[j][i];
}

// Each of these widens 16-bit floats to a vector, with its own instructions. A tile takes `kRun` terms at a time.
struct Portable {
  using Vector = Lanes;
  typedef uint32_t Words __attribute__((vector_size(32)));
  typedef uint16_t Halves __attribute__((vector_size(16), aligned(2), may_alias));
  static constexpr int kRows = 3, kRun = 8;

  INLINE void widen(Vector& out, const uint16_t* source) {
    out = (Vector)(__builtin_convertvector(*reinterpret_cast<const Halves*>(source), Words) << 16);
  }
  // Move the exponent to float32's bias. Infinities and NaN go further, and a subnormal sheds an implied one.
  INLINE void widen(Vector& out, const Float16* source) {
    const Words bits = __builtin_convertvector(*reinterpret_cast<const Halves*>(source), Words);
    const Words size = (bits & 0x7fff) << 13, exponent = bits & 0x7c00;
    const Words normal = size + (112u << 23) + ((Words)(exponent == 0x7c00) & (112u << 23));
    const Words subnormal = (Words)((Vector)(size + (113u << 23)) - 0x1p-14f), is_small = (Words)(exponent == 0);
    out = (Vector)((subnormal & is_small) | (normal & ~is_small) | ((bits & 0x8000) << 16));
  }
};

#ifdef __x86_64__
#define DOTS_AVX2 [[maybe_unused]] static inline __attribute__((target("avx2,fma,f16c")))
#define DOTS_AVX512 [[maybe_unused]] static inline __attribute__((target("avx512f,fma")))

struct Avx2 {
  using Vector = Lanes;
  static constexpr int kRows = 3, kRun = 32;

  DOTS_AVX2 void widen(Vector& out, const uint16_t* source) {
    out = (Vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)source)), 16);
  }
  DOTS_AVX2 void widen(Vector& out, const Float16* source) { out = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)source)); }
};

struct Avx512 {
  typedef float Vector __attribute__((vector_size(64), aligned(4), may_alias));
  static constexpr int kRows = 4, kRun = 32;
  static constexpr __mmask16 kAll = 0xffff;  // GCC 12 warns of the forms without a mask

  DOTS_AVX512 void widen(Vector& out, const uint16_t* source) {
    out = (Vector)_mm512_maskz_slli_epi32(kAll, _mm512_maskz_cvtepu16_epi32(kAll, _mm256_loadu_si256((const __m256i*)source)), 16);
  }
  DOTS_AVX512 void widen(Vector& out, const Float16* source) {
    out = _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256((const __m256i*)source));
  }
};
#endif

#define DOTS_UNROLL _Pragma("GCC unroll 16")
#define DOTS_INLINE __attribute__((always_inline))

template <typename Set>
struct DotKernel {
  using Vector = typename Set::Vector;
  static constexpr int Width = sizeof(Vector) / sizeof(float), kRun = Set::kRun;

  template <typename Stored>
  INLINE void load(Vector& out, const Stored* source) {
    if constexpr (sizeof(Stored) == 4) out = *reinterpret_cast<const Vector*>(source);
    else Set::widen(out, source);
  }

  // A tile's rows of `right` lie `gap` apart, so that tile after tile reads a few long streams, as memory likes best.
  template <typename Stored, typename Tile>
  INLINE void add_stored(Tile& tile, const Dots& term, int64_t top, int64_t first, int64_t gap) {
    const Matrix& matrix = term.right;
    const Stored* right[Tile::kColumns];
    DOTS_UNROLL for (int j = 0; j < Tile::kColumns; ++j)
      right[j] = reinterpret_cast<const Stored*>(matrix.data) + std::min(first + j * gap, matrix.rows - 1) * matrix.stride;
    const int64_t whole = matrix.columns / kRun * kRun, ahead = matrix.stride == matrix.columns ? 512 : 4 * matrix.stride;
    for (int64_t k = 0; k < whole; k += kRun) {
      DOTS_UNROLL for (int j = 0; j < Tile::kColumns; ++j)
        DOTS_UNROLL for (int line = 0; line < kRun; line += 64 / sizeof(Stored)) __builtin_prefetch(right[j] + ahead + k + line);
      tile.add(term, top, k, right, k, kRun);
    }
    if (whole == matrix.columns) return;
    Stored tail[Tile::kColumns][kRun];
    DOTS_UNROLL for (int j = 0; j < Tile::kColumns; ++j) {
      pad<kRun>(tail[j], right[j] + whole, matrix.columns - whole);
      right[j] = tail[j];
    }
    tile.add(term, top, whole, right, 0, matrix.columns - whole);
  }

  template <typename Tile>
  INLINE void fill(Block out, const Dots* terms, int count, int64_t top, int64_t rows, int64_t first) {
    const int64_t columns = terms->right.rows, gap = parts_of(columns, Tile::kColumns);
    Tile tile = {};
#pragma GCC unroll 1
    for (const Dots* term = terms; term < terms + count; ++term) {
      if (term->right.itemsize == 4) add_stored<float>(tile, *term, top, first, gap);
      else if (term->is_half) add_stored<Float16>(tile, *term, top, first, gap);
      else add_stored<uint16_t>(tile, *term, top, first, gap);
    }
    tile.store(out.from(top, first), rows - top, columns - first, gap);
  }

  // Each tile adds `count` terms, from column `k` of the left side and from place `at` in its rows of the right.
  // In this one, a vector holds partial sums of one result.
  template <int Rows>
  struct Along {
    static constexpr int kColumns = kDotColumns;
    Vector sums[Rows][kColumns];

    template <typename Stored>
    DOTS_INLINE void add(const Dots& term, int64_t top, int64_t k, const Stored* const* right, int64_t at, int64_t count) {
      Block left = term.left.from(top, k);
      float tail[Rows * kRun];
      if (count < kRun) {
        for (int i = 0; i < Rows; ++i) pad<kRun>(tail + i * kRun, left[i], count);
        left = {tail, kRun};
      }
      DOTS_UNROLL for (int lane = 0; lane < kRun; lane += Width) {
        Vector rows[Rows], column;
        DOTS_UNROLL for (int i = 0; i < Rows; ++i) load(rows[i], left[i] + lane);
        DOTS_UNROLL for (int j = 0; j < kColumns; ++j) {
          load(column, right[j] + at + lane);
          DOTS_UNROLL for (int i = 0; i < Rows; ++i) sums[i][j] += rows[i] * column;
        }
      }
    }

    DOTS_INLINE void store(Block out, int64_t, int64_t columns, int64_t gap) const {
      DOTS_UNROLL for (int i = 0; i < Rows; ++i) {
        Lanes a[kColumns];
        DOTS_UNROLL for (int j = 0; j < kColumns; ++j) {
          const Vector sum = sums[i][j];
          a[j] = reinterpret_cast<const Lanes*>(&sum)[0];
          if constexpr (Width == 16) a[j] += reinterpret_cast<const Lanes*>(&sum)[1];
        }
        const Lanes b = MIX(a[0], a[1], 0, 8, 1, 9, 4, 12, 5, 13) + MIX(a[0], a[1], 2, 10, 3, 11, 6, 14, 7, 15);
        const Lanes c = MIX(a[2], a[3], 0, 8, 1, 9, 4, 12, 5, 13) + MIX(a[2], a[3], 2, 10, 3, 11, 6, 14, 7, 15);
        const Lanes d = MIX(b, c, 0, 1, 8, 9, 4, 5, 12, 13) + MIX(b, c, 2, 3, 10, 11, 6, 7, 14, 15);
        const Lanes totals = d + MIX(d, d, 4, 5, 6, 7, 0, 1, 2, 3);
        DOTS_UNROLL for (int j = 0; j < kColumns; ++j)
          if (j * gap < columns) out[i][j * gap] = totals[j];
      }
    }
  };

  // A vector holds one result of each row. Each weight is widened once, and then broadcast.
  template <int Vectors>
  struct Across {
    static constexpr int kColumns = 12 / Vectors;
    Vector sums[kColumns][Vectors];

    template <typename Stored>
    DOTS_INLINE void add(const Dots& term, int64_t top, int64_t k, const Stored* const* right, int64_t at, int64_t count) {
      alignas(64) float weights[kColumns][kRun];
      DOTS_UNROLL for (int j = 0; j < kColumns; ++j)
        DOTS_UNROLL for (int lane = 0; lane < kRun; lane += Width) load(*reinterpret_cast<Vector*>(weights[j] + lane), right[j] + at + lane);
      const float* left = term.transposed.from(k, top).data;
#pragma GCC unroll 2
      for (int64_t n = 0; n < count; ++n) {
        Vector rows[Vectors];
        DOTS_UNROLL for (int i = 0; i < Vectors; ++i) load(rows[i], left + n * kPanel + i * Width);
        DOTS_UNROLL for (int j = 0; j < kColumns; ++j)
          DOTS_UNROLL for (int i = 0; i < Vectors; ++i) sums[j][i] += rows[i] * weights[j][n];
      }
    }

    DOTS_INLINE void store(Block out, int64_t rows, int64_t columns, int64_t gap) const {
      float totals[kColumns][Vectors * Width];
      DOTS_UNROLL for (int j = 0; j < kColumns; ++j)
        DOTS_UNROLL for (int i = 0; i < Vectors; ++i) *reinterpret_cast<Vector*>(totals[j] + i * Width) = sums[j][i];
      scatter(out, {totals[0], Vectors * Width}, std::min<int64_t>(rows, Vectors * Width), columns, gap);
    }
  };

  template <int Rows>
  INLINE void strip(Block out, const Dots* terms, int count, int64_t top, int64_t rows, int64_t first) {
#pragma GCC unroll 1
    for (; top + Rows <= rows; top += Rows) fill<Along<Rows>>(out, terms, count, top, rows, first);
    if constexpr (Rows > 1)
      if (top < rows) strip<Rows - 1>(out, terms, count, top, rows, first);
  }

  template <int Vectors>
  INLINE void panel(Block out, const Dots* terms, int count, int64_t top, int64_t rows) {
    for (int64_t j = 0; j * Across<Vectors>::kColumns < terms->right.rows; ++j) fill<Across<Vectors>>(out, terms, count, top, rows, j);
  }

  template <bool IsTransposed>
  INLINE void run(Block out, const Dots* terms, int count, int64_t rows) {
    if constexpr (IsTransposed) {
      for (int64_t top = 0; top < rows; top += kPanel) {
        if (Width == kPanel || rows - top <= Width) panel<1>(out, terms, count, top, rows);
        else panel<kPanel / Width>(out, terms, count, top, rows);
      }
    } else {
      for (int64_t j = 0; j * kDotColumns < terms->right.rows; ++j) strip<Set::kRows>(out, terms, count, 0, rows, j);
    }
  }
};

template <bool IsTransposed>
static void dots_portable(Block out, const Dots* terms, int count, int64_t rows) {
  DotKernel<Portable>::run<IsTransposed>(out, terms, count, rows);
}

#ifdef __x86_64__
template <bool IsTransposed>
DOTS_AVX2 __attribute__((flatten)) void dots_avx2(Block out, const Dots* terms, int count, int64_t rows) {
  DotKernel<Avx2>::run<IsTransposed>(out, terms, count, rows);
}
template <bool IsTransposed>
DOTS_AVX512 __attribute__((flatten)) void dots_avx512(Block out, const Dots* terms, int count, int64_t rows) {
  DotKernel<Avx512>::run<IsTransposed>(out, terms, count, rows);
}
#endif

template <bool IsTransposed>
static auto fastest() {
#ifdef __x86_64__
  if (has_wide_vectors()) return dots_avx512<IsTransposed>;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return dots_avx2<IsTransposed>;
#endif
  return dots_portable<IsTransposed>;
}

}  // namespace dots

// out = the first `rows` rows of the sum of `count` terms, whose right sides have equally many rows.
// More than four rows are bound by arithmetic and not by memory, and go faster from each term's `transposed`.
template <bool IsTransposed = false>
static void sum_dots(Block out, const Dots* terms, int count, int64_t rows) {
  static const auto run = dots::fastest<IsTransposed>();
  run(out, terms, count, rows);
}
