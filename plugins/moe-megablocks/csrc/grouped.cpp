// ops/products.py's product, for experts with few rows each. BLAS runs those at half its usual rate: it waits for
// each weight to arrive from memory, and for its threads after each expert. Here the next block of the weight is
// fetched while this one multiplies, and threads meet once.
#include <vector>

#include "small_products.h"

namespace {

constexpr int64_t kDepth = 256;  // of a weight at a time, at most
constexpr int64_t kLine = 16;    // floats in a cache line

// `[experts, outputs, inputs]`, with any strides.
struct Weights {
  const float* data;
  int64_t expert, output, input;

  Strided right_operand(int64_t index, int64_t column) const { return {data + index * expert + column * output, input, output}; }
};

// Asks for a block's cache lines, a few at a time.
struct Prefetcher {
  const float* run;
  int64_t stride, runs, length, at = 0;

  Prefetcher(Strided block, int64_t rows, int64_t columns) : run(block.data) {
    const bool by_row = block.column == 1;
    stride = by_row ? block.row : block.column, runs = by_row ? rows : columns, length = by_row ? columns : rows;
  }

  __attribute__((always_inline)) void fetch(int64_t lines) {
    for (; lines > 0 && runs > 0; --lines) {
      __builtin_prefetch(run + at, 0, 2);
      if ((at += kLine) >= length) at = 0, run += stride, --runs;
    }
  }
};

#ifdef __clang__
#define MIX(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
typedef int32_t Picks __attribute__((vector_size(32)));
#define MIX(x, y, ...) __builtin_shuffle(x, y, Picks{__VA_ARGS__})
#endif

// Eight runs of eight floats become eight rows of a panel.
INLINE void transpose_square(float* out, const float* source, int64_t stride) {
  Lanes a[8], b[8];
  for (int i = 0; i < 8; ++i) a[i] = *reinterpret_cast<const Lanes*>(source + i * stride);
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
    *reinterpret_cast<Lanes*>(out + i * kPanel) = MIX(a[i], a[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    *reinterpret_cast<Lanes*>(out + (i + 4) * kPanel) = MIX(a[i], a[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

// `pack` for one panel, with a fast path for a transposed source.
INLINE Panels pack_panel(float* out, Strided source, int64_t depth, int64_t columns) {
  if (source.row != 1 || columns < kPanel || depth % 8) return pack(out, source, depth, columns, depth);
  for (int64_t j = 0; j < kPanel; j += 8)
    for (int64_t k = 0; k < depth; k += 8) transpose_square(out + k * kPanel + j, source.from(k, j).data, source.column);
  return {out, kPanel, 0};
}

// out[rows, columns] += left[rows, depth] right[depth, columns]
VECTORISED void add_product(float* out, int64_t stride, const float* left, int64_t left_stride, Strided right,
                            int64_t rows, int64_t columns, int64_t depth) {
  alignas(64) float panel[kDepth * kPanel];
  // A block is long in the direction in which memory runs.
  const int64_t block_depth = right.row == 1 ? kDepth : 64, block_columns = right.row == 1 ? 64 : 128;
  const int64_t tiles = (rows + 5) / 6;
  for (int64_t top = 0; top < depth; top += block_depth) {
    const int64_t deep = std::min(block_depth, depth - top);
    for (int64_t first = 0; first < columns; first += block_columns) {
      const bool wraps = first + block_columns >= columns;
      const int64_t next_top = wraps ? top + deep : top, next_first = wraps ? 0 : first + block_columns;
      Prefetcher ahead(right.from(next_top, next_first), std::min(block_depth, depth - next_top), std::min(block_columns, columns - next_first));
      for (int64_t j = first; j < std::min(columns, first + block_columns); j += kPanel) {
        const int64_t wide = std::min(kPanel, columns - j);
        const Panels packed = pack_panel(panel, right.from(top, j), deep, wide);
        for (int64_t tile = 0, i = 0; tile < tiles; ++tile) {
          ahead.fetch(block_depth / tiles + 1);
          // Even tiles, since one of a row or two would wait on its own sums.
          const int64_t count = (rows - i) / (tiles - tile);
          const Strided from{left + i * left_stride + top, left_stride, 1};
          float* to = out + i * stride + j;
          switch (count) {
            case 6: multiply_tile<6>(to, stride, wide, from, packed, deep, true); break;
            case 5: multiply_tile<5>(to, stride, wide, from, packed, deep, true); break;
            case 4: multiply_tile<4>(to, stride, wide, from, packed, deep, true); break;
            case 3: multiply_tile<3>(to, stride, wide, from, packed, deep, true); break;
            case 2: multiply_tile<2>(to, stride, wide, from, packed, deep, true); break;
            default: multiply_tile<1>(to, stride, wide, from, packed, deep, true);
          }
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
EXPORT void grouped_product(float* out, const float* x, int64_t x_stride, const int32_t* sources, const int32_t* targets,
                            const int32_t* offsets, int64_t experts, int64_t width, const float* bias, const float* scales,
                            const float* thin, const float* weight, int64_t weight_expert, int64_t weight_output,
                            int64_t weight_input, int64_t depth, const float* wide, int64_t wide_expert,
                            int64_t wide_output, int64_t wide_input, int64_t rank, int64_t threads) {
  const Weights weights{weight, weight_expert, weight_output, weight_input};
  const Weights factors{wide, wide_expert, wide_output, wide_input};
  // Where rows add up, a thread keeps its columns through all the experts, so that sums repeat exactly.
  const int64_t groups = targets ? 1 : experts;
  const int64_t cuts = targets ? threads : std::min(threads, (4 * threads + experts - 1) / experts);
  const int64_t share = round_up((width + cuts - 1) / cuts, kPanel);
  const int64_t shares = round_up(width, share) / share;
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> rows, sums;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < groups * shares; ++task) {
      const int64_t group = task / shares, left = task % shares * share, columns = std::min(share, width - left);
      for (int64_t expert = group; expert < (targets ? experts : group + 1); ++expert) {
        const int64_t first = offsets[expert], count = offsets[expert + 1] - first;
        if (count == 0) continue;
        // Rows that lie a power of two apart would evict each other from the cache.
        const int64_t row_stride = depth + kLine, sum_stride = columns + kLine;
        rows.resize(count * row_stride), sums.assign(count * sum_stride, 0.0f);
        for (int64_t i = 0; i < count; ++i) {
          std::copy_n(x + (sources ? sources[first + i] : first + i) * x_stride, depth, &rows[i * row_stride]);
          if (bias) std::copy_n(bias + expert * width + left, columns, &sums[i * sum_stride]);
        }
        add_product(sums.data(), sum_stride, rows.data(), row_stride, weights.right_operand(expert, left), count, columns, depth);
        if (thin) add_product(sums.data(), sum_stride, thin + first * rank, rank, factors.right_operand(expert, left), count, columns, rank);
        for (int64_t i = 0; i < count; ++i) {
          const float* sum = &sums[i * sum_stride];
          if (targets) add_scaled(out + targets[first + i] * width + left, sum, scales ? scales[first + i] : 1.0f, columns);
          else std::copy_n(sum, columns, out + (first + i) * width + left);
        }
      }
    }
  }
}
