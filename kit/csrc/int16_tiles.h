// The inner loop of the int16 product, for each instruction set. All give the same bits.
#pragma once

#include "small_products.h"

constexpr int64_t kMostTerms = 640;  // in a block, whose products are summed as integers
constexpr int64_t kRowPairs = kMostTerms / 2 + kLine;  // between packed rows, which then don't evict each other

typedef int32_t Pair __attribute__((may_alias));  // two adjacent terms, as int16
typedef int32_t Ints8 __attribute__((vector_size(32), may_alias));
typedef uint32_t Wrapping8 __attribute__((vector_size(32), may_alias));
typedef int32_t Ints16 __attribute__((vector_size(64), may_alias));
typedef float Floats16 __attribute__((vector_size(64), aligned(4), may_alias));

// A block of some lines of an operand. Left rows lie kRowPairs apart; right columns are panels of [pairs][kPanel].
struct Packed {
  Pair* pairs;
  float* scales;
  Pair* excesses;  // of each line: the sum of its even pairs times the odd ones after them. See Avx2.

  Packed from(int64_t line, int64_t stride) const { return {pairs + line * stride, scales + line, excesses + line}; }
};

// sums += Set::kRows rows of `left` times `columns` of `right`, which two vectors divide.
template <typename Set>
INLINE void multiply_strip(Block sums, const Packed& left, const Packed& right, int64_t columns, int64_t pairs) {
  using Ints = typename Set::Ints;
  using Floats = typename Set::Floats;
  constexpr int kWidth = sizeof(Ints) / sizeof(Pair);
  const int64_t second = kWidth < kPanel ? kWidth : pairs * kPanel;  // from the first vector
  for (int64_t j = 0; j < columns; j += 2 * kWidth) {
    Ints tile[Set::kRows][2] = {};
    const Pair* panel = right.pairs + j * pairs;
    for (const Pair *row = left.pairs, *end = row + pairs; row < end; row += 8, panel += 8 * kPanel) {
#pragma GCC unroll 8
      for (int k = 0; k < 8; k += Set::kPairs) {
        Ints vectors[2 * Set::kPairs];
#pragma GCC unroll 4
        for (int v = 0; v < 2 * Set::kPairs; ++v)
          vectors[v] = *reinterpret_cast<const Ints*>(panel + (k + v / 2) * kPanel + v % 2 * second);
#pragma GCC unroll 6
        for (int i = 0; i < Set::kRows; ++i) Set::step(tile[i], row + i * kRowPairs + k, vectors);
      }
    }
#pragma GCC unroll 12
    for (int index = 0; index < 2 * Set::kRows; ++index) {
      const int64_t i = index / 2, column = j + index % 2 * kWidth;
      Ints& total = tile[i][index % 2];
      if constexpr (Set::kPairs == 2) Set::correct(total, left.excesses[i], right.excesses + column);
      const Floats part = __builtin_convertvector(total, Floats) * *reinterpret_cast<Floats*>(right.scales + column);
      *reinterpret_cast<Floats*>(sums[i] + column) += part * left.scales[i];
    }
  }
}

// An instruction set's strip, and the rows that it takes.
struct Strip {
  void (*multiply)(Block sums, const Packed& left, const Packed& right, int64_t columns, int64_t pairs);
  int64_t rows;
};

// Each set's `step` adds kPairs pairs of a row, times two vectors of columns, to two sums. It is assembly since
// compilers reorder integer sums, and then run out of registers.
#define DEFINE_STRIP(Name, features)                                                                       \
  __attribute__((target(features), flatten))                                                               \
  static void strip(Block sums, const Packed& left, const Packed& right, int64_t columns, int64_t pairs) { \
    multiply_strip<Name>(sums, left, right, columns, pairs);                                               \
  }

// Winograd's inner product trades half the multiplications for additions, which more of a core's pipes can do:
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
// The last two terms belong to one line each, and packing sums them. Sums may wrap on the way to a result that fits.
struct Avx2 {
  using Ints = Ints8;
  using Floats = Lanes;
  static constexpr int kRows = 4, kPairs = 2;

  __attribute__((target("avx2,fma"))) static void step(Ints (&sums)[2], const Pair* row, const Ints (&right)[4]) {
    Ints a0, a1, t0, t1;
    asm("vpbroadcastd %[even], %[a0]\n vpbroadcastd %[odd], %[a1]\n"
        "vpaddw %[b1], %[a0], %[t0]\n vpaddw %[b0], %[a1], %[t1]\n vpaddw %[c1], %[a0], %[a0]\n vpaddw %[c0], %[a1], %[a1]\n"
        "vpmaddwd %[t0], %[t1], %[t0]\n vpmaddwd %[a0], %[a1], %[t1]\n"
        "vpaddd %[t0], %[sum0], %[sum0]\n vpaddd %[t1], %[sum1], %[sum1]"
        : [sum0] "+x"(sums[0]), [sum1] "+x"(sums[1]), [a0] "=&x"(a0), [a1] "=&x"(a1), [t0] "=&x"(t0), [t1] "=&x"(t1)
        : [even] "m"(row[0]), [odd] "m"(row[1]), [b0] "x"(right[0]), [c0] "x"(right[1]), [b1] "x"(right[2]),
          [c1] "x"(right[3]));
  }

  __attribute__((target("avx2,fma"))) static void correct(Ints& total, Pair of_row, const Pair* of_columns) {
    total = Ints(Wrapping8(total) - uint32_t(of_row) - *reinterpret_cast<const Wrapping8*>(of_columns));
  }

  DEFINE_STRIP(Avx2, "avx2,fma")
};

#define DEFINE_SET(Name, IntVector, FloatVector, features, registers, instructions)                                \
  struct Name {                                                                                                    \
    using Ints = IntVector;                                                                                        \
    using Floats = FloatVector;                                                                                    \
    static constexpr int kRows = 6, kPairs = 1;                                                                    \
    __attribute__((target(features))) static void step(Ints (&sums)[2], const Pair* row, const Ints (&right)[2]) { \
      Ints left, product;                                                                                          \
      asm("vpbroadcastd %[pair], %[left]\n" instructions                                                           \
          : [sum0] "+" registers(sums[0]), [sum1] "+" registers(sums[1]), [left] "=&" registers(left),             \
            [product] "=&" registers(product)                                                                      \
          : [pair] "m"(*row), [right0] registers(right[0]), [right1] registers(right[1]));                         \
    }                                                                                                              \
    DEFINE_STRIP(Name, features)                                                                                   \
  }
#define MULTIPLY_THEN_ADD                                                            \
  "vpmaddwd %[left], %[right0], %[product]\n vpmaddwd %[left], %[right1], %[left]\n" \
  "vpaddd %[product], %[sum0], %[sum0]\n vpaddd %[left], %[sum1], %[sum1]"
#define MULTIPLY_AND_ADD(encoding) \
  encoding "vpdpwssd %[left], %[right0], %[sum0]\n" encoding "vpdpwssd %[left], %[right1], %[sum1]"

#if __GNUC__ >= 11 || __clang_major__ >= 12
DEFINE_SET(Avx2Vnni, Ints8, Lanes, "avx2,fma", "x", MULTIPLY_AND_ADD("%{vex%} "));
#else
using Avx2Vnni = Avx2;  // the assemblers of older compilers don't know that encoding
#endif
DEFINE_SET(Avx512, Ints16, Floats16, "avx512f,avx512bw,fma", "v", MULTIPLY_THEN_ADD);
DEFINE_SET(Avx512Vnni, Ints16, Floats16, "avx512f,avx512vnni,fma", "v", MULTIPLY_AND_ADD(""));
