// Rounds a block of an operand to int16, and lays it out for int16_tiles.h. See kernels/int16.py for the arithmetic.
#pragma once

#include <immintrin.h>

#include "int16_tiles.h"
#include "product.h"

// Wider CPUs pack with these instructions too, so that every CPU rounds alike.
#define AVX2 static inline __attribute__((target("avx2,fma")))

constexpr float kLargestNorm = 46300;
// A left and a right value must add up in 16 bits. Balancing moves the outliers to the left, so that side gets more.
constexpr float kLargestLeft = 24570, kLargestRight = 8190;

// An operand, as lines (left rows or right columns) of terms.
struct Operand {
  const Source& source;
  bool lines_are_rows;

  // The tile lies as it is stored. Zeros fill it up to 32 lines and 16 terms.
  Block read(float* room, int64_t line, int64_t lines, int64_t term, int64_t terms) const {
    struct {
      int64_t first, count, padded;
    } rows{line, lines, round_up(lines, kSourceStep)}, columns{term, terms, round_up(terms, 16)};
    if (!lines_are_rows) std::swap(rows, columns);
    const Block tile{room, columns.padded | kLine};
    source.read(source.context, tile, rows.first, rows.count, columns.first, columns.count);
    for (int64_t i = columns.count < columns.padded ? 0 : rows.count; i < rows.padded; ++i)
      std::fill(tile[i] + (i < rows.count ? columns.count : 0), tile[i] + columns.padded, 0.0f);
    return tile;
  }

  static int64_t room_for(int64_t lines, int64_t terms) {
    return (round_up(lines, kSourceStep) + kLine) * (round_up(terms, 16) + kLine);
  }
};

// The sizes of the values in each lane.
struct Sizes {
  __m256 squares;
  __m256i largest;  // as bits, which order NaN above infinity
};

AVX2 void include(Sizes& sizes, __m256 values) {
  sizes.squares = _mm256_fmadd_ps(values, values, sizes.squares);
  sizes.largest = _mm256_max_epi32(sizes.largest, _mm256_castps_si256(values) & _mm256_set1_epi32(INT32_MAX));
}

AVX2 Sizes merged(const Sizes& a, const Sizes& b) {
  return {a.squares + b.squares, _mm256_max_epi32(a.largest, b.largest)};
}

// What to multiply eight lines by before rounding. Their scales undo it, or are NaN for a line that isn't finite.
AVX2 __m256 choose_factors(float* scales, const Sizes& sizes, int64_t terms, float limit) {
  const __m256 largest = _mm256_castsi256_ps(sizes.largest);
  const __m256 by_norm = _mm256_min_ps(kLargestNorm / _mm256_sqrt_ps(sizes.squares), limit / largest);
  // Where the squares left float's range, the largest value bounds the norm.
  const float bound = std::min(limit, kLargestNorm / std::sqrt(float(terms)));
  const __m256 by_bound = _mm256_min_ps(bound / largest, _mm256_set1_ps(0x1p126f));
  const __m256 factors = ((largest > 1e-15f) & (largest < 1e15f)) ? by_norm : by_bound;
  _mm256_storeu_ps(scales, largest < INFINITY ? 1.0f / factors : _mm256_set1_ps(NAN));
  return factors;
}

AVX2 void transpose_pairs(Pair* out, int64_t out_stride, const Pair* source, int64_t stride) {
  Ints8 a[8], b[8];
  for (int i = 0; i < 8; ++i) a[i] = *reinterpret_cast<const Ints8*>(source + i * stride);
  for (int i = 0; i < 8; i += 2) {
    b[i] = MIX(a[i], a[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    b[i + 1] = MIX(a[i], a[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  for (int i = 0; i < 4; ++i) {
    const int from = i / 2 * 4 + i % 2;
    a[2 * i] = MIX(b[from], b[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    a[2 * i + 1] = MIX(b[from], b[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
  for (int i = 0; i < 4; ++i) {
    *reinterpret_cast<Ints8*>(out + i * out_stride) = MIX(a[i], a[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    *reinterpret_cast<Ints8*>(out + (i + 4) * out_stride) = MIX(a[i], a[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

// Eight rows of `tile` become packed rows. Each term is first multiplied by its weight.
AVX2 void round_rows(const Packed& out, Block tile, const float* weights, int64_t terms, float limit) {
  alignas(32) float squares[8][8], largest[8][8], factors[8];
  for (int i = 0; i < 8; i += 4) {
    Sizes sizes[4] = {};
    for (int64_t k = 0; k < terms; k += 8)
      for (int j = 0; j < 4; ++j) include(sizes[j], _mm256_load_ps(tile[i + j] + k) * _mm256_load_ps(weights + k));
    for (int j = 0; j < 4; ++j) {
      _mm256_store_ps(squares[i + j], sizes[j].squares);
      _mm256_store_ps(largest[i + j], _mm256_castsi256_ps(sizes[j].largest));
    }
  }
  for (auto* square : {squares, largest})
    transpose_pairs(reinterpret_cast<Pair*>(square), 8, reinterpret_cast<Pair*>(square), 8);
  Sizes lines{};
  for (int i = 0; i < 8; ++i)
    lines = merged(lines, {_mm256_load_ps(squares[i]), _mm256_castps_si256(_mm256_load_ps(largest[i]))});
  _mm256_store_ps(factors, choose_factors(out.scales, lines, terms, limit));
  for (int i = 0; i < 8; ++i) {
    const float *row = tile[i], factor = factors[i];
    Wrapping8 excess{};
    for (int64_t k = 0; k < terms; k += 16) {
      const __m256i low = _mm256_cvtps_epi32(_mm256_load_ps(row + k) * _mm256_load_ps(weights + k) * factor);
      const __m256i high = _mm256_cvtps_epi32(_mm256_load_ps(row + k + 8) * _mm256_load_ps(weights + k + 8) * factor);
      const __m256i ordered = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xd8);
      _mm256_store_si256(reinterpret_cast<__m256i*>(out.pairs + i * kRowPairs + k / 2), ordered);
      excess += Wrapping8(_mm256_madd_epi16(ordered, _mm256_srli_epi64(ordered, 32)));
    }
    out.excesses[i] = excess[0] + excess[2] + excess[4] + excess[6];
  }
}

// kPanel columns of `tile` become a panel.
AVX2 void round_columns(const Packed& out, Block tile, const float* weights, int64_t terms, float limit) {
  Sizes sizes[2][2] = {};
  for (int64_t k = 0; k < terms; k += 2)
    for (int i = 0; i < 2; ++i)
      for (int j = 0; j < 2; ++j) include(sizes[j][i], _mm256_load_ps(tile[k + i] + 8 * j) * weights[k + i]);
  __m256 factors[2];
  for (int j = 0; j < 2; ++j)
    factors[j] = choose_factors(out.scales + 8 * j, merged(sizes[j][0], sizes[j][1]), terms, limit);
  Wrapping8 excesses[2] = {};
  for (int64_t k = 0; k < terms; k += 4) {
    for (int j = 0; j < 2; ++j) {
      __m256i values[4], pairs[2];
      for (int i = 0; i < 4; ++i)
        values[i] = _mm256_cvtps_epi32(_mm256_load_ps(tile[k + i] + 8 * j) * weights[k + i] * factors[j]);
      for (int i = 0; i < 2; ++i) {
        pairs[i] = _mm256_blend_epi16(values[2 * i], _mm256_slli_epi32(values[2 * i + 1], 16), 0xaa);
        _mm256_store_si256(reinterpret_cast<__m256i*>(out.pairs + (k / 2 + i) * kPanel + 8 * j), pairs[i]);
      }
      excesses[j] += Wrapping8(_mm256_madd_epi16(pairs[0], pairs[1]));
    }
  }
  std::memcpy(out.excesses, excesses, sizeof excesses);
}

// Packs a block of some lines, as panels or as rows. Zeros fill them up to a multiple of 32 lines.
AVX2 void pack_lines(const Packed& out, bool as_panels, const Operand& operand, const float* weights,
                     int64_t line, int64_t lines, int64_t term, int64_t terms) {
  Scratch scratch;
  const int64_t padded = round_up(terms, 16), pairs = padded / 2;
  const int64_t step = operand.lines_are_rows ? kSourceStep : lines;  // stored rows are read in long runs
  const float limit = as_panels ? kLargestRight : kLargestLeft;
  float* room = scratch.take(Operand::room_for(step, terms));
  alignas(64) Pair other[kPanel * kRowPairs];  // kPanel lines in the layout that isn't wanted
  for (int64_t first = 0; first < lines; first += step) {
    const int64_t count = std::min(step, lines - first);
    const Block tile = operand.read(room, line + first, count, term, terms);
    for (int64_t i = 0; i < round_up(count, kSourceStep); i += kPanel) {
      Packed rows = out.from(first + i, as_panels ? pairs : kRowPairs), panel = rows;
      (as_panels ? rows : panel).pairs = other;
      if (!operand.lines_are_rows) round_columns(panel, tile.from(0, i), weights, padded, limit);
      for (int j = 0; j < kPanel; j += 8) {
        if (operand.lines_are_rows) round_rows(rows.from(j, kRowPairs), tile.from(i + j, 0), weights, padded, limit);
        if (operand.lines_are_rows != as_panels) continue;
        for (int64_t k = 0; k < pairs; k += 8) {
          Pair *in_rows = rows.pairs + j * kRowPairs + k, *in_panel = panel.pairs + k * kPanel + j;
          if (as_panels) transpose_pairs(in_panel, kPanel, in_rows, kRowPairs);
          else transpose_pairs(in_rows, kRowPairs, in_panel, kPanel);
        }
      }
    }
  }
}

// The mean size of each term over the first lines.
AVX2 void measure_terms(float* means, const Operand& operand, int64_t lines, int64_t term, int64_t terms) {
  Scratch scratch;
  const int64_t step = 2 * kSourceStep;
  float* room = scratch.take(Operand::room_for(step, terms));
  std::fill_n(means, terms, 0.0f);
  for (int64_t line = 0; line < lines; line += step) {
    const int64_t count = std::min(step, lines - line);
    const Block tile = operand.read(room, line, count, term, terms);
    if (operand.lines_are_rows) {
      for (int64_t i = 0; i < count; ++i)
        for (int64_t k = 0; k < terms; ++k) means[k] += std::fabs(tile[i][k]);
      continue;
    }
    for (int64_t k = 0; k < terms; ++k) {
      __m256 sums{};
      for (int64_t i = 0; i < count; i += 8)
        sums += _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_load_ps(tile[k] + i));
      means[k] += (sums[0] + sums[1]) + (sums[2] + sums[3]) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
    }
  }
  for (int64_t k = 0; k < terms; ++k) means[k] /= lines;
}
