// See ops/lora_products.py. BLAS runs these at half its usual rate, because it copies the large operand first.
// Each takes `count` products, and an array with an entry for each.
#include "lora_products.h"

constexpr int64_t kRows = 24;  // rows of an input that are taken at once, so that they stay in cache

EXPORTED(void, lora_a_forward, const Matrix* low_ranks, const Matrix* inputs, const Matrix* dropout_masks,
         const Matrix* factors, const float* scales, int64_t count, int64_t is_b, int64_t threads) {
  const int64_t rank = low_ranks->columns, padded = round_up(rank, kPanel);
  // Consecutive adapters that read the same input become one product.
  struct Run {
    int64_t first, count;
    Panels factors;
  };
  std::vector<Run> runs;
  Scratch shared;
  int64_t total_width = 0;
  for (int64_t first = 0, end; first < count; first = end) {
    const int64_t width = inputs[first].columns;
    for (end = first + 1; end < count; ++end)
      if (inputs[end].data != inputs[first].data || inputs[end].columns != width || dropout_masks[end].data ||
          dropout_masks[first].data)
        break;
    float* packed = shared.take((end - first) * padded * width);
    for (int64_t i = first; i < end; ++i) {
      const Strided factor = factors[i].read(shared);
      pack(packed + (i - first) * padded * width, is_b ? factor : factor.transposed(), width, rank, width, scales[i]);
    }
    runs.push_back({first, end - first, {packed, kPanel, width * kPanel}});
    total_width += width;
  }
  for_each_row(parts_of(low_ranks->rows, kRows), kRows * total_width, threads, [&](int64_t block) {
    for (const Run& run : runs) {
      Scratch scratch;
      const Matrix input = inputs[run.first].part(block * kRows, kRows);
      const Matrix mask = dropout_masks[run.first].part(block * kRows, kRows);
      const Block sums = new_block(scratch, kRows, run.count * padded);
      multiply(sums, input.read(scratch, mask), run.factors, input.rows, run.count * padded, input.columns, false);
      for (int64_t i = 0; i < run.count; ++i)
        low_ranks[run.first + i].part(block * kRows, kRows).write(sums.from(0, i * padded));
    }
  });
}

// out = addend + the updates. A null `addend` is zero.
static void add_updates(const Matrix& out, const Matrix& addend, const std::vector<Update>& updates, int64_t threads) {
  for_each_tile(out, threads, [&](Tile tile, Scratch& scratch) {
    const Matrix target = tile.of(out);
    Matrix total = tile.of(addend);
    if (!total.data) {
      const Block zeros = new_block(scratch, 1, target.columns);
      std::fill_n(zeros.data, target.columns, 0.0f);
      total = {reinterpret_cast<char*>(zeros.data), target.rows, target.columns, 0, sizeof(float)};
    }
    bool is_writable = total.data == target.data && total.itemsize == sizeof(float);
    for (const Update& update : updates) {
      if (is_writable && !update.mask.data) {
        update.multiply_into(total.target(scratch), tile, target, true);
      } else {
        const Block sums = update.plus(total, tile, scratch);
        total = {reinterpret_cast<char*>(sums.data), target.rows, target.columns, sums.stride, sizeof(float)};
        is_writable = true;
      }
    }
    target.write(total.read(scratch));
  });
}

EXPORTED(void, lora_b_forward, const Matrix* outs, const Matrix* addends, const Matrix* low_ranks,
         const Matrix* lora_bs, int64_t count, int64_t threads) {
  for (int64_t i = 0; i < count; ++i) {
    Scratch shared;
    add_updates(outs[i], addends[i], {Update::with_b(shared, low_ranks[i], lora_bs[i])}, threads);
  }
}

EXPORTED(void, lora_input_grad, const Matrix& out, const Matrix& addend, const Matrix* low_ranks,
         const Matrix* dropout_masks, const Matrix* lora_as, int64_t count, int64_t threads) {
  Scratch shared;
  std::vector<Update> updates;
  for (int64_t i = 0; i < count; ++i)
    updates.push_back(Update::with_a(shared, low_ranks[i], lora_as[i], dropout_masks[i]));
  add_updates(out, addend, updates, threads);
}

// `outs` are float32. Each thread takes its own columns of the inputs, so no two add to the same sum.
EXPORTED(void, lora_weight_grad, const Matrix* outs, const Matrix* inputs, const Matrix* dropout_masks,
         const Matrix* low_ranks, int64_t count, int64_t threads) {
  const int64_t rows = low_ranks->rows, rank = low_ranks->columns;
  Scratch shared;
  std::vector<Strided> lefts;
  int64_t total_width = 0;
  for (int64_t i = 0; i < count; ++i) {
    lefts.push_back(Strided(read_thin(shared, low_ranks[i])).transposed());
    total_width += inputs[i].columns;
  }
  const int64_t most = std::clamp<int64_t>(total_width / (2 * threads), 64, 512), depth = 2 * kRows;
  struct Task {
    int64_t product, left, columns;
  };
  std::vector<Task> tasks;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t width = inputs[i].columns, share = round_up(parts_of(width, parts_of(width, most)), 64);
    for (int64_t left = 0; left < width; left += share) tasks.push_back({i, left, std::min(share, width - left)});
  }
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (rows * total_width >= 1 << 15)
  for (size_t index = 0; index < tasks.size(); ++index) {
    const auto [product, left, columns] = tasks[index];
    Scratch scratch;
    const Block sums = new_block(scratch, rank, columns), out = outs[product].target(scratch);
    for (int64_t top = 0; top < rows; top += depth) {
      Scratch inner;
      const Matrix input = inputs[product].part(top, depth, left, columns);
      const Block values = input.read(inner, dropout_masks[product].part(top, depth, left, columns));
      const Panels right = columns % kPanel ? pack(inner, values, input.rows, columns) : Panels(values);
      multiply(sums, lefts[product].from(0, top), right, rank, columns, input.rows, top > 0);
    }
    if (product % 2 == 0) {
      outs[product].part(0, rank, left, columns).write(sums);
    } else {
      for (int64_t j = 0; j < columns; ++j)
        for (int64_t i = 0; i < rank; ++i) out[left + j][i] = sums[i][j];
    }
  }
}
