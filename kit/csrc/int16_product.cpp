// Block-scaled int16 products: the blocking and the threads. See kernels/int16.py for the arithmetic.
//
// The threads first pack the left operand together. Each task then takes some columns of the right operand, packs a
// block of them into its core's L2 cache, and runs strips of left rows past that.
#ifdef __x86_64__

#include <numeric>

#include "int16_packing.h"

namespace {

constexpr int64_t kRowStep = 96;          // whole strips, and whole steps of a source
constexpr int64_t kMostColumns = 128;     // in a task
constexpr int64_t kMostRows = 2112;       // in a pass
constexpr int64_t kMostDepth = 8192;      // in a pass
constexpr int64_t kMostBytes = 16 << 20;  // of a pass's packed rows and partial results
constexpr int64_t kMeasuredTerms = 128;   // at a time

// The size of the fewest equal parts that are at most `most`, as a multiple of `step`.
int64_t even_part(int64_t total, int64_t most, int64_t step) {
  return round_up(parts_of(total, parts_of(total, most)), step);
}

VECTORISED bool is_finite(Block values, int64_t rows, int64_t columns) {
  int32_t largest = 0;
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t j = 0; j < columns; ++j)
      largest = std::max(largest, reinterpret_cast<const Pair*>(values[i])[j] & INT32_MAX);
  return largest < 0x7f800000;
}

Packed with_lines(float* pairs, Scratch& scratch, int64_t lines) {
  return {reinterpret_cast<Pair*>(pairs), scratch.take(lines), reinterpret_cast<Pair*>(scratch.take(lines))};
}

// Some rows of the result, summed over some of the terms. `out` and `addend` hold just those rows.
struct Pass {
  Strip strip;
  Operand left, right;
  float scale;
  Matrix out, addend;
  int64_t top, first_term, depth;

  int64_t block_terms = even_part(depth, kMostTerms, kSourceStep), blocks = parts_of(depth, block_terms);
  int64_t padded_rows = round_up(out.rows, kRowStep);
  float *means = nullptr, *left_weights = nullptr, *right_weights = nullptr;
  Packed rows{};

  // `room` is for the packed rows.
  void run(float* room, int64_t threads) {
    Scratch scratch;
    const int64_t padded_depth = round_up(depth, kLine);
    rows = with_lines(room, scratch, blocks * padded_rows);
    means = scratch.take(3 * padded_depth);
    left_weights = means + padded_depth, right_weights = left_weights + padded_depth;
    std::fill_n(left_weights, 2 * padded_depth, 0.0f);
    // The threads share the columns evenly. Rows are split only if there are too few, since each part packs them again.
    const int64_t column_parts = round_up(parts_of(out.columns, kMostColumns), threads);
    const int64_t width = round_up(parts_of(out.columns, column_parts), kSourceStep);
    const int64_t height = round_up(parts_of(out.rows, parts_of(threads, parts_of(out.columns, width))), kRowStep);
#pragma omp parallel num_threads(threads)
    {
      balance();
#pragma omp for collapse(2) schedule(static)
      for (int64_t block = 0; block < blocks; ++block)
        for (int64_t row = 0; row < padded_rows; row += kSourceStep) pack_rows(block, row);
#pragma omp for collapse(2) schedule(dynamic) nowait
      for (int64_t row = 0; row < out.rows; row += height)
        for (int64_t column = 0; column < out.columns; column += width)
          run_task(row, std::min(height, out.rows - row), column, std::min(width, out.columns - column));
    }
  }

  // A few columns show the size of each term. Where one looks unusual, all columns must confirm it.
  void balance() const {
    const int64_t sample = std::min(kSourceStep, out.columns);
#pragma omp for schedule(static)
    for (int64_t k = 0; k < depth; k += kMeasuredTerms)
      measure_terms(means + k, right, sample, first_term + k, std::min(kMeasuredTerms, depth - k));
    const float usual = std::reduce(means, means + depth) / depth;
#pragma omp for schedule(dynamic)
    for (int64_t k = 0; k < depth; k += kMeasuredTerms) {
      const int64_t terms = std::min(kMeasuredTerms, depth - k);
      if (std::all_of(means + k, means + k + terms, [&](float mean) { return mean > usual / 16 && mean < usual * 16; }))
        std::copy_n(means + k, terms, left_weights + k);
      else measure_terms(left_weights + k, right, out.columns, first_term + k, terms);
      for (int64_t i = k; i < k + terms; ++i) {
        left_weights[i] = std::isfinite(left_weights[i]) ? std::clamp(left_weights[i], 1e-30f, 1e30f) : 1;
        right_weights[i] = 1 / left_weights[i];
      }
    }
  }

  int64_t terms_in(int64_t block) const { return std::min(block_terms, depth - block * block_terms); }

  Packed rows_at(int64_t block, int64_t row) const { return rows.from(block * padded_rows + row, kRowPairs); }

  // Rows past the last are left as they are: a strip computes them, and nothing reads the result.
  void pack_rows(int64_t block, int64_t row) const {
    const int64_t term = block * block_terms, count = std::min(kSourceStep, out.rows - row);
    const Packed packed = rows_at(block, row);
    if (count <= 0) return void(std::fill_n(packed.scales, kSourceStep, 0.0f));
    pack_lines(packed, false, left, left_weights + term, top + row, count, first_term + term, terms_in(block));
    for (int64_t i = 0; i < count; ++i) packed.scales[i] *= scale;
  }

  void run_task(int64_t row, int64_t height, int64_t column, int64_t width) const {
    Scratch scratch;
    const int64_t columns = round_up(width, kSourceStep);
    const Packed panels = with_lines(scratch.take(columns * block_terms / 2), scratch, columns);
    const Block sums{scratch.take((blocks > 1 ? round_up(height, strip.rows) : strip.rows) * columns), columns};
    Block exact{};
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t term = block * block_terms, terms = terms_in(block);
      const bool is_last = block == blocks - 1;
      pack_lines(panels, true, right, right_weights + term, column, width, first_term + term, terms);
      for (int64_t i = 0; i < height; i += strip.rows) {
        const Block part = sums.from(blocks > 1 ? i : 0, 0);
        const Matrix target = out.part(row + i, std::min(strip.rows, height - i), column, width);
        if (is_last) prefetch(target);
        if (block == 0) std::fill_n(part.data, strip.rows * columns, 0.0f);
        strip.multiply(part, rows_at(block, row + i), panels, columns, round_up(terms, 16) / 2);
        if (!is_last) continue;
        if (!is_finite(part, target.rows, width)) {
          if (!exact.data) exact = multiply_floats(scratch, row, height, column, width);
          for (int64_t r = 0; r < target.rows; ++r)
            for (int64_t j = 0; j < width; ++j)
              if (!std::isfinite(part[r][j])) part[r][j] = scale * exact[i + r][j];
        }
        if (addend.data) addend.part(row + i, target.rows, column, width).add_to(part);
        target.write(part);
      }
    }
  }

  // Integers can't say whether a sum is infinite or NaN, so a task that meets either is repeated in float32.
  Block multiply_floats(Scratch& owner, int64_t row, int64_t height, int64_t column, int64_t width) const {
    const Block result = new_block(owner, height, width);
    for (int64_t block = 0; block < blocks; ++block) {
      Scratch scratch;
      const int64_t term = first_term + block * block_terms, terms = terms_in(block);
      float* room = scratch.take(Operand::room_for(std::max(width, kRowStep), terms));
      const auto lines = [&](const Operand& operand, int64_t line, int64_t count) {
        const Strided tile = operand.read(room, line, count, term, terms);
        return operand.lines_are_rows ? tile : tile.transposed();
      };
      const Panels panels = pack(scratch, lines(right, column, width).transposed(), terms, width);
      for (int64_t i = 0; i < height; i += kRowStep) {
        const int64_t count = std::min(kRowStep, height - i);
        multiply(result.from(i, 0), lines(left, top + row + i, count), panels, count, width, terms, block > 0);
      }
    }
    return result;
  }
};

void multiply_with(Strip strip, const Matrix& out, const Source& left, const Source& right, Matrix addend, float scale,
                   int64_t threads) {
  if (!out.rows || !out.columns) return;
  if (addend.rows == 1) addend.rows = out.rows, addend.stride = 0;
  const int64_t depth = left.is_transposed ? left.rows : left.columns;
  if (std::max<int64_t>(out.rows, 32) * out.columns * depth < 1 << 20) threads = 1;
  const bool is_deep = depth > kMostDepth;  // then passes take some terms each, and hand on a partial result
  const int64_t span = is_deep ? even_part(depth, 4 * kMostTerms, kMostTerms) : depth;
  const int64_t row_pairs = parts_of(span, kMostTerms) * kRowPairs;
  const int64_t row_bytes = (row_pairs + is_deep * out.columns) * sizeof(float);
  const int64_t most_rows = std::clamp(kMostBytes / row_bytes / kRowStep * kRowStep, kRowStep, kMostRows);
  const int64_t height = even_part(out.rows, most_rows, kRowStep);
  Scratch scratch;
  float* room = scratch.take(height * row_bytes / sizeof(float));  // in one piece, since each keeps its largest size
  for (int64_t top = 0; top < out.rows; top += height) {
    const Matrix result = out.part(top, height);
    const Matrix partial{reinterpret_cast<char*>(room + height * row_pairs), result.rows, out.columns, out.columns, sizeof(float)};
    for (int64_t term = 0; term < depth; term += span) {
      const Matrix target = term + span < depth ? partial : result, before = term ? partial : addend.part(top, height);
      const Operand rows{left, !left.is_transposed}, columns{right, right.is_transposed};
      Pass{strip, rows, columns, scale, target, before, top, term, std::min(span, depth - term)}.run(room, threads);
    }
  }
}

}  // namespace

#define EXPORT_MULTIPLY(name, Set)                                                                             \
  EXPORTED(void, name, const Matrix& out, const Source& left, const Source& right, const Matrix& addend,       \
           float scale, int64_t threads) {                                                                     \
    multiply_with({Set::strip, Set::kRows}, out, left, right, addend, scale, threads);                                       \
  }

EXPORT_MULTIPLY(int16_avx2, Avx2)
EXPORT_MULTIPLY(int16_avx2_vnni, Avx2Vnni)
EXPORT_MULTIPLY(int16_avx512, Avx512)
EXPORT_MULTIPLY(int16_avx512_vnni, Avx512Vnni)

EXPORTED(void, dense_product, Multiply* multiply, const Matrix& out, const Matrix& left, int64_t transposes_left,
         const Matrix& right, int64_t transposes_right, const Matrix& addend, float scale, int64_t threads) {
  const Source a = source_of(left).transposed(transposes_left), b = source_of(right).transposed(transposes_right);
  multiply(out, a, b, addend, scale, threads);
}

#endif
