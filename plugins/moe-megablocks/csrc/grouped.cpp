// ops/products.py's products, for experts with few rows each. BLAS runs those at half its usual rate: it waits for
// each weight to arrive from memory, and for its threads after each expert. Here the next block of the weight is
// fetched while this one multiplies, and threads meet once. Given the int16 product, it serves any number of rows.
#include "dots.h"
#include "product.h"

namespace {

constexpr int64_t kManyRows = 24;   // fewer don't pay for packing the weight
constexpr int64_t kMostRank = 64;   // a side up to this long doesn't pay for converting the other operand
// The size of one task, so that threads share a busy expert, and each keeps little scratch.
constexpr int64_t kMostRows = 512, kMostColumns = 2048;

// Sorted rows of one expert.
struct Piece {
  int64_t expert, first, count;
};

std::vector<Piece> cut_into_pieces(const int32_t* offsets, int64_t experts) {
  std::vector<Piece> pieces;
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (int64_t first = offsets[expert], end = offsets[expert + 1]; first < end; first += pieces.back().count)
      pieces.push_back({expert, first, (end - first) / parts_of(end - first, kMostRows)});
  }
  return pieces;
}

// Reads a tile of the rows of x that `sources` names, or of x itself, from row `first` and `first_column` on.
struct Gather {
  const Matrix& x;
  const int32_t* sources;
  int64_t first, first_column = 0;

  void operator()(Block out, int64_t top, int64_t height, int64_t left, int64_t width) const {
    for (int64_t i = 0, row = first + top; i < height; ++i, ++row)
      load_row(out[i], x.at(sources ? sources[row] : row, first_column + left), x.itemsize, nullptr, width, false);
  }
};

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

// out = scale a^T b over `count` rows of each, in float32.
void correlate(const Matrix& out, const Gather& a, const Gather& b, int64_t count, float scale) {
  constexpr int64_t step = 64;
  Scratch scratch;
  const Block sums = out.target(scratch), left = new_block(scratch, step, out.rows), right = new_block(scratch, step, out.columns);
  for (int64_t top = 0; top < count; top += step) {
    Scratch inner;
    const int64_t depth = std::min(step, count - top);
    a(left, top, depth, 0, out.rows), b(right, top, depth, 0, out.columns);
    multiply(sums, Strided(left).transposed(), pack(inner, right, depth, out.columns, scale), out.rows, out.columns, depth, top > 0);
  }
  out.write(sums);
}

VECTORISED void add_scaled(float* __restrict out, const float* part, float scale, int64_t width) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) out[i] += scale * part[i];
}

}  // namespace

// `sources` names the row of x for each sorted row, and `targets` the row of `out` that it adds to. Either may be null.
// With `targets`, `out` is float32. `weight` and `factor` are the first expert's. `int16` may be null.
EXPORTED(void, grouped_product, const Matrix& out, const Matrix& x, const int32_t* sources, const int32_t* targets,
         const int32_t* offsets, int64_t experts, const Matrix& bias, const float* scales, const Matrix& low_rank,
         const Matrix& weight, int64_t weight_is_transposed, int64_t weight_step, const Matrix& factor,
         int64_t factor_is_transposed, int64_t factor_step, Multiply* int16, int64_t threads) {
  const Operand weights{weight, bool(weight_is_transposed)}, factors{factor, bool(factor_is_transposed)};
  const int64_t width = out.columns, depth = weights.depth();
  const std::vector<Piece> pieces = cut_into_pieces(offsets, experts);
  if (pieces.empty()) return;
  // Where rows add up, a thread keeps its columns through all the pieces, so that sums repeat exactly.
  const int64_t groups = targets ? 1 : pieces.size(), size = pieces.size() / groups;
  const int64_t least_cuts = std::min(threads, parts_of(4 * threads, groups));
  const int64_t cuts = round_up(parts_of(width, kMostColumns), least_cuts);
  const int64_t share = round_up(parts_of(width, cuts), kPanel), shares = parts_of(width, share);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < groups * shares; ++task) {
    const int64_t group = task / shares, left = task % shares * share, columns = std::min(share, width - left);
    for (int64_t index = group; index < group + size; ++index) {
      const auto [expert, first, count] = pieces[index];
      const Gather gather{x, sources, first};
      const Operand own = weights.after(expert * weight_step).part(0, depth, left, columns);
      Scratch scratch;
      const Block sums = new_block(scratch, count, columns);
      if (int16 && count >= kManyRows && width > kMostRank) {
        const Matrix target{reinterpret_cast<char*>(sums.data), count, columns, sums.stride, sizeof(float)};
        const Source right = source_of(own.stored).transposed(own.is_transposed);
        int16(target, source_of(gather, count, depth), right, {}, 1, 1);
      } else {
        const Block rows = new_block(scratch, count, depth);
        gather(rows, 0, count, 0, depth);
        if (own.is_transposed && count < kManyRows) {
          const Dots dots{rows, own.stored};
          sum_dots(sums, &dots, 1, count);
        } else {
          std::fill_n(sums.data, count * sums.stride, 0.0f);
          add_product(sums, rows, own, count);
        }
      }
      for (int64_t i = 0; bias.data && i < count; ++i) bias.part(expert, 1, left, columns).add_to(sums.from(i, 0));
      if (low_rank.data) {
        const Operand own_factor = factors.after(expert * factor_step).part(0, low_rank.columns, left, columns);
        add_product(sums, low_rank.part(first, count).read(scratch), own_factor, count);
      }
      if (!targets) out.part(first, count, left, columns).write(sums);
      for (int64_t i = 0; targets && i < count; ++i)
        add_scaled(reinterpret_cast<float*>(out.at(targets[first + i], left)), sums[i], scales ? scales[first + i] : 1.0f, columns);
    }
  }
}

// out[e] = scale a^T b over expert e's rows, which are gathered as above. `out` is the first expert's.
EXPORTED(void, grouped_weight_grad, const Matrix& out, int64_t out_step, const Matrix& a, const int32_t* a_sources,
         const Matrix& b, const int32_t* b_sources, const int32_t* offsets, int64_t experts, float scale,
         Multiply* int16, int64_t threads) {
  const bool is_tall = out.rows > out.columns, is_low_rank = std::min(out.rows, out.columns) <= kMostRank;
  const int64_t length = std::max(out.rows, out.columns), total = std::max(1, offsets[experts] - offsets[0]);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < experts * threads; ++task) {
    const int64_t expert = task / threads, first = offsets[expert], count = offsets[expert + 1] - first;
    // A busy expert is cut along its longer side.
    const int64_t cuts = std::clamp<int64_t>(2 * threads * count / total, 1, threads);
    const int64_t share = round_up(parts_of(length, cuts), kPanel), start = task % threads * share;
    if (start >= length) continue;
    Matrix part = is_tall ? out.part(start, share) : out.part(0, out.rows, start, share);
    part.data = part.at(0, expert * out_step);
    const Gather left{a, a_sources, first, is_tall ? start : 0}, right{b, b_sources, first, is_tall ? 0 : start};
    if (count == 0) {
      for (int64_t i = 0; i < part.rows; ++i) std::memset(part.at(i), 0, part.columns * part.itemsize);
    } else if (int16 && !is_low_rank) {
      int16(part, source_of(left, count, part.rows).transposed(), source_of(right, count, part.columns), {}, scale, 1);
    } else {
      correlate(part, left, right, count, scale);
    }
  }
}
