// ops/products.py's product, for experts with few rows each. BLAS runs those at half its usual rate: it waits for
// each weight to arrive from memory, and for its threads after each expert. Here the next block of the weight is
// fetched while this one multiplies, and threads meet once.
#include "small_products.h"

namespace {

// A right operand, `[depth, columns]`, that is stored so or transposed.
struct Operand {
  Matrix stored;
  bool is_transposed;

  Operand part(int64_t top, int64_t depth, int64_t left, int64_t columns) const {
    return {is_transposed ? stored.part(left, columns, top, depth) : stored.part(top, depth, left, columns), is_transposed};
  }
  int64_t depth() const { return is_transposed ? stored.columns : stored.rows; }
  int64_t columns() const { return is_transposed ? stored.rows : stored.columns; }

  // The same of another expert, which lies `distance` elements on.
  Operand after(int64_t distance) const {
    Operand other = *this;
    other.stored.data = stored.at(0, distance);
    return other;
  }

  Panels packed(Scratch& scratch) const {
    const Strided values = stored.read(scratch);
    return pack(scratch, is_transposed ? values.transposed() : values, depth(), columns());
  }
};

// Asks for a block's cache lines, a few at a time.
struct Prefetcher {
  Matrix block;
  int64_t row = 0, byte = 0;

  void fetch(int64_t lines) {
    for (; lines > 0 && row < block.rows && block.columns > 0; --lines) {
      __builtin_prefetch(block.at(row) + byte, 0, 2);
      if ((byte += kLine * sizeof(float)) >= block.columns * block.itemsize) byte = 0, ++row;
    }
  }
};

// out[rows, columns] += left[rows, depth] right[depth, columns]
void add_product(Block out, Block left, const Operand& right, int64_t rows) {
  // A block is long in the direction in which memory runs.
  const int64_t deep = right.is_transposed ? 256 : 64, wide = right.is_transposed ? 64 : 128, step = 64;
  const int64_t tiles = parts_of(rows, 6);
  for (int64_t top = 0; top < right.depth(); top += deep) {
    for (int64_t first = 0; first < right.columns(); first += wide) {
      const bool wraps = first + wide >= right.columns();
      Prefetcher ahead{right.part(wraps ? top + deep : top, deep, wraps ? 0 : first + wide, wide).stored};
      for (int64_t j = first; j < std::min(right.columns(), first + wide); j += step) {
        Scratch scratch;
        const Operand part = right.part(top, deep, j, step);
        const Panels packed = part.packed(scratch);
        for (int64_t tile = 0, i = 0; tile < tiles; ++tile) {
          ahead.fetch(deep * step / kLine / tiles + 1);
          // Even tiles, since one of a row or two would wait on its own sums.
          const int64_t count = (rows - i) / (tiles - tile);
          multiply(out.from(i, j), left.from(i, top), packed, count, part.columns(), part.depth(), true);
          i += count;
        }
      }
    }
  }
}

VECTORISED void add_scaled(float* __restrict out, const float* part, float scale, int64_t width) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) out[i] += scale * part[i];
}

}  // namespace

// `sources` names the row of x for each sorted row, and `targets` the row of `out` that it adds to. Either may be null.
// With `targets`, `out` is float32. `weight` and `factor` are the first expert's.
EXPORTED(void, grouped_product, const Matrix& out, const Matrix& x, const int32_t* sources, const int32_t* targets,
         const int32_t* offsets, int64_t experts, const Matrix& bias, const float* scales, const Matrix& low_rank,
         const Matrix& weight, int64_t weight_is_transposed, int64_t weight_step, const Matrix& factor,
         int64_t factor_is_transposed, int64_t factor_step, int64_t threads) {
  const Operand weights{weight, bool(weight_is_transposed)}, factors{factor, bool(factor_is_transposed)};
  const int64_t width = out.columns, depth = weights.depth();
  // Where rows add up, a thread keeps its columns through all the experts, so that sums repeat exactly.
  const int64_t groups = targets ? 1 : experts;
  const int64_t cuts = targets ? threads : std::min(threads, (4 * threads + experts - 1) / experts);
  const int64_t share = round_up((width + cuts - 1) / cuts, kPanel);
  const int64_t shares = round_up(width, share) / share;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < groups * shares; ++task) {
    const int64_t group = task / shares, left = task % shares * share, columns = std::min(share, width - left);
    for (int64_t expert = group; expert < (targets ? experts : group + 1); ++expert) {
      const int64_t first = offsets[expert], count = offsets[expert + 1] - first;
      if (count == 0) continue;
      Scratch scratch;
      const Block rows = new_block(scratch, count, depth), sums = new_block(scratch, count, columns);
      for (int64_t i = 0; i < count; ++i) {
        load_row(rows[i], x.at(sources ? sources[first + i] : first + i), x.itemsize, nullptr, depth, false);
        if (bias.data) load_row(sums[i], bias.at(expert, left), bias.itemsize, nullptr, columns, false);
        else std::fill_n(sums[i], columns, 0.0f);
      }
      add_product(sums, rows, weights.after(expert * weight_step).part(0, depth, left, columns), count);
      if (low_rank.data) {
        const Operand own = factors.after(expert * factor_step).part(0, low_rank.columns, left, columns);
        add_product(sums, low_rank.part(first, count).read(scratch), own, count);
      }
      if (!targets) out.part(first, count, left, columns).write(sums);
      for (int64_t i = 0; targets && i < count; ++i)
        add_scaled(reinterpret_cast<float*>(out.at(targets[first + i], left)), sums[i], scales ? scales[first + i] : 1.0f, columns);
    }
  }
}
