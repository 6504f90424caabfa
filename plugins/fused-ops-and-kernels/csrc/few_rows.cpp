// See ops/few_rows.py.
#include "dots.h"

constexpr int64_t kOutputs = 64;  // output columns that one task computes

namespace {

// All but `out` may be null. An `addend` of one row is a bias.
struct Layer {
  Matrix out, weight, addend, lora_a, lora_b, mask;
};

}  // namespace

static void fill_outputs(const Layer& layer, Block x, Block low_rank, int64_t left) {
  Scratch scratch;
  const Matrix out = layer.out.part(0, layer.out.rows, left, kOutputs);
  const Block sums = new_block(scratch, out.rows, kOutputs);
  Dots terms[2];
  int count = 0;
  if (layer.weight.data) terms[count++] = {x, layer.weight.part(left, kOutputs)};
  if (layer.lora_b.data) terms[count++] = {low_rank, layer.lora_b.part(left, kOutputs)};
  sum_dots(sums, terms, count, out.rows);
  if (layer.addend.data) {
    Matrix addend = layer.addend.part(0, out.rows, left, kOutputs);
    if (addend.rows == 1) addend.rows = out.rows, addend.stride = 0;
    addend.add_to(sums);
  }
  out.write(sums);
}

EXPORTED(void, few_rows, const Matrix& input, const Layer* layers, const float* scales, int64_t count,
         int64_t threads) {
  Scratch shared;
  const Block x = input.read(shared);
  std::vector<Block> low_ranks;
  int64_t weights = 0;
  for (int64_t i = 0; i < count; ++i) {
    low_ranks.push_back(new_block(shared, input.rows, layers[i].lora_a.rows));
    weights += layers[i].weight.rows * input.columns;
  }
#pragma omp parallel num_threads(threads) if (weights >= 1 << 15)
  {
#pragma omp for schedule(static, 1)
    for (int64_t index = 0; index < 2 * count; ++index) {  // half of an adapter's rank each
      const Layer& layer = layers[index / 2];
      const int64_t half = round_up(parts_of(layer.lora_a.rows, 2), kDotColumns), first = index % 2 * half;
      if (first >= layer.lora_a.rows) continue;
      Scratch scratch;
      const Dots term{layer.mask.data ? input.read(scratch, layer.mask) : x, layer.lora_a.part(first, half)};
      const Block low_rank = low_ranks[index / 2].from(0, first);
      sum_dots(low_rank, &term, 1, input.rows);
      for (int64_t i = 0; i < input.rows; ++i)
        for (int64_t j = 0; j < term.right.rows; ++j) low_rank[i][j] *= scales[index / 2];
    }
    for (int64_t i = 0; i < count; ++i) {
#pragma omp for schedule(static) nowait
      for (int64_t left = 0; left < layers[i].out.columns; left += kOutputs)
        fill_outputs(layers[i], x, low_ranks[i], left);
    }
  }
}
