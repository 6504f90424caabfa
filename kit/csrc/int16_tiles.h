// The inner loop of the int16 product, for each instruction set. All give the same bits.
#pragma once

#include "small_products.h"

constexpr int kTileRows = 6;
constexpr int64_t kMostTerms = 640;  // in a block, whose products are summed as integers
constexpr int64_t kRowPairs = kMostTerms / 2 + kLine;  // between packed rows, which then don't evict each other

typedef int32_t Pair __attribute__((may_alias));  // two adjacent terms, as int16
typedef int32_t Ints8 __attribute__((vector_size(32), may_alias));
typedef int32_t Ints16 __attribute__((vector_size(64), may_alias));
typedef float Floats16 __attribute__((vector_size(64), aligned(4), may_alias));

// A block of some lines of an operand. Left rows lie kRowPairs apart; right columns are panels of [pairs][kPanel].
struct Packed {
  Pair* pairs;
  float* scales;
};

// sums += kTileRows rows of `left` times `columns` of `right`, which two vectors divide.
template <typename Set>
INLINE void multiply_strip(Block sums, Packed left, Packed right, int64_t columns, int64_t pairs) {
  using Ints = typename Set::Ints;
  using Floats = typename Set::Floats;
  constexpr int kWidth = sizeof(Ints) / sizeof(Pair);
  const int64_t second = kWidth < kPanel ? kWidth : pairs * kPanel;  // from the first vector
  for (int64_t j = 0; j < columns; j += 2 * kWidth) {
    Ints tile[kTileRows][2] = {};
    const Pair* panel = right.pairs + j * pairs;
    for (const Pair *row = left.pairs, *end = row + pairs; row < end; row += 4, panel += 4 * kPanel) {
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) {
        const Pair* at = panel + k * kPanel;
        const Ints vectors[2] = {*reinterpret_cast<const Ints*>(at), *reinterpret_cast<const Ints*>(at + second)};
#pragma GCC unroll 6
        for (int i = 0; i < kTileRows; ++i) Set::step(tile[i], row[i * kRowPairs + k], vectors);
      }
    }
#pragma GCC unroll 12
    for (int index = 0; index < 2 * kTileRows; ++index) {
      const int64_t i = index / 2, column = j + index % 2 * kWidth;
      const Floats scales = *reinterpret_cast<Floats*>(right.scales + column);
      const Floats part = __builtin_convertvector(tile[i][index % 2], Floats) * scales;
      *reinterpret_cast<Floats*>(sums[i] + column) += part * left.scales[i];
    }
  }
}

typedef void Strip(Block sums, Packed left, Packed right, int64_t columns, int64_t pairs);

// `step` adds one pair of a row, times two vectors of columns, to two sums. It is assembly since compilers reorder
// integer sums, and then run out of registers.
#define DEFINE_SET(Name, IntVector, FloatVector, features, registers, instructions)                                 \
  struct Name {                                                                                                     \
    using Ints = IntVector;                                                                                         \
    using Floats = FloatVector;                                                                                     \
    __attribute__((target(features))) static void step(Ints (&sums)[2], const Pair& pair, const Ints (&right)[2]) { \
      Ints left, product;                                                                                           \
      asm("vpbroadcastd %[pair], %[left]\n" instructions                                                            \
          : [sum0] "+" registers(sums[0]), [sum1] "+" registers(sums[1]), [left] "=&" registers(left),              \
            [product] "=&" registers(product)                                                                       \
          : [pair] "m"(pair), [right0] registers(right[0]), [right1] registers(right[1]));                          \
    }                                                                                                               \
    __attribute__((target(features), flatten))                                                                      \
    static void strip(Block sums, Packed left, Packed right, int64_t columns, int64_t pairs) {                      \
      multiply_strip<Name>(sums, left, right, columns, pairs);                                                      \
    }                                                                                                               \
  }
#define MULTIPLY_THEN_ADD                                                            \
  "vpmaddwd %[left], %[right0], %[product]\n vpmaddwd %[left], %[right1], %[left]\n" \
  "vpaddd %[product], %[sum0], %[sum0]\n vpaddd %[left], %[sum1], %[sum1]"
#define MULTIPLY_AND_ADD(encoding) \
  encoding "vpdpwssd %[left], %[right0], %[sum0]\n" encoding "vpdpwssd %[left], %[right1], %[sum1]"

DEFINE_SET(Avx2, Ints8, Lanes, "avx2,fma", "x", MULTIPLY_THEN_ADD);
#if __GNUC__ >= 11 || __clang_major__ >= 12
DEFINE_SET(Avx2Vnni, Ints8, Lanes, "avx2,fma", "x", MULTIPLY_AND_ADD("%{vex%} "));
#else
using Avx2Vnni = Avx2;  // the assemblers of older compilers don't know that encoding
#endif
DEFINE_SET(Avx512, Ints16, Floats16, "avx512f,avx512bw,fma", "v", MULTIPLY_THEN_ADD);
DEFINE_SET(Avx512Vnni, Ints16, Floats16, "avx512f,avx512vnni,fma", "v", MULTIPLY_AND_ADD(""));
