// See kernels/few_rows.py.
#include "dots.h"

constexpr int64_t kMostOutputs = 480;  // that one task computes
constexpr int64_t kTile = 12;          // outputs that fill any of the kernel's tiles

namespace {

// All but `out` may be null. An `addend` of one row is a bias.
struct Layer {
  Matrix out, weight, addend, lora_a, lora_b, mask;
};

}  // namespace

static Dots left_side(Scratch& scratch, Block left, int64_t rows, int64_t depth) {
  return {left, {}, false, rows > 4 ? pack(scratch, Strided(left).transposed(), depth, rows) : Panels{}};
}

static void fill_outputs(const Layer& layer, const Dots& x, const Dots& low_rank, bool is_half, int64_t left, int64_t width) {
  Scratch scratch;
  const Matrix out = layer.out.part(0, layer.out.rows, left, width);
  const Block sums = out.target(scratch);
  Dots terms[2];
  int count = 0;
  if (layer.weight.data) terms[count++] = {x.left, layer.weight.part(left, width), is_half, x.transposed};
  if (layer.lora_b.data) terms[count++] = {low_rank.left, layer.lora_b.part(left, width), false, low_rank.transposed};
  (x.transposed.data ? sum_dots<true> : sum_dots<false>)(sums, terms, count, out.rows);
  if (layer.addend.data) {
    Matrix addend = layer.addend.part(0, out.rows, left, width);
    if (addend.rows == 1) addend.rows = out.rows, addend.stride = 0;
    addend.add_to(sums);
  }
  out.write(sums);
}

// With `is_half`, the 16-bit `weight`s are float16.
EXPORTED(void, few_rows, const Matrix& input, const Layer* layers, const float* scales, int64_t count, int64_t is_half,
         int64_t spare_threads, int64_t threads) {
  Scratch shared;
  const Dots x = left_side(shared, input.read(shared), input.rows, input.columns);
  std::vector<Block> low_ranks;
  int64_t weights = 0, ranks = 0;
  for (int64_t i = 0; i < count; ++i) {
    low_ranks.push_back(new_block(shared, input.rows, layers[i].lora_a.rows));
    weights += layers[i].weight.rows * input.columns, ranks += layers[i].lora_a.rows;
  }
  threads = weights < 1 << 15 ? 1 : std::max<int64_t>(1, threads - spare_threads);
#pragma omp parallel num_threads(threads)
  {
    if (ranks) {
#pragma omp for schedule(static, 1)
      for (int64_t index = 0; index < 2 * count; ++index) {  // half of an adapter's rank each
        const Layer& layer = layers[index / 2];
        const int64_t half = round_up(parts_of(layer.lora_a.rows, 2), kDotColumns), first = index % 2 * half;
        if (first >= layer.lora_a.rows) continue;
        Scratch scratch;
        const Dots term{layer.mask.data ? input.read(scratch, layer.mask) : x.left, layer.lora_a.part(first, half)};
        const Block low_rank = low_ranks[index / 2].from(0, first);
        sum_dots(low_rank, &term, 1, input.rows);
        for (int64_t i = 0; i < input.rows; ++i)
          for (int64_t j = 0; j < term.right.rows; ++j) low_rank[i][j] *= scales[index / 2];
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      Scratch scratch;
      const Dots low_rank = left_side(scratch, low_ranks[i], input.rows, layers[i].lora_a.rows);
      const int64_t outputs = layers[i].out.columns, tasks = round_up(parts_of(outputs, kMostOutputs), threads);
      const int64_t width = round_up(parts_of(outputs, tasks), kTile);
#pragma omp for schedule(static) nowait
      for (int64_t left = 0; left < outputs; left += width) fill_outputs(layers[i], x, low_rank, is_half, left, width);
    }
  }
}
