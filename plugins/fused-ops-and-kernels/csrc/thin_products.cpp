// See ops/thin_products.py. BLAS runs these at half its usual rate, because it copies the wide operand first.
// Each takes `count` products, and an array with an entry for each.
#include "thin_products.h"

constexpr int64_t kRows = 24;  // of a wide operand at a time, which then stay in cache

EXPORT void shrink(const Matrix* thins, const Matrix* wides, const Matrix* keeps, const Matrix* factors,
                   const float* scales, int64_t count, int64_t is_b, int64_t threads) {
  const int64_t rank = thins->columns, padded = round_up(rank, kPanel);
  // Neighbours that read one input become one product.
  struct Run {
    int64_t first, count;
    Panels factors;
  };
  std::vector<Run> runs;
  Scratch shared;
  int64_t total_width = 0;
  for (int64_t first = 0, end; first < count; first = end) {
    const int64_t width = wides[first].columns;
    for (end = first + 1; end < count; ++end)
      if (wides[end].data != wides[first].data || wides[end].columns != width || keeps[end].data || keeps[first].data) break;
    float* packed = shared.take((end - first) * padded * width);
    for (int64_t i = first; i < end; ++i) {
      const Strided factor = factors[i].read(shared);
      pack(packed + (i - first) * padded * width, is_b ? factor : factor.transposed(), width, rank, width, scales[i]);
    }
    runs.push_back({first, end - first, {packed, kPanel, width * kPanel}});
    total_width += width;
  }
  for_each_row(parts_of(thins->rows, kRows), kRows * total_width, threads, [&](int64_t block) {
    for (const Run& run : runs) {
      Scratch scratch;
      const Matrix wide = wides[run.first].part(block * kRows, kRows), keep = keeps[run.first].part(block * kRows, kRows);
      const Block sums = new_block(scratch, kRows, run.count * padded);
      multiply(sums, wide.read(scratch, keep), run.factors, wide.rows, run.count * padded, wide.columns, false);
      for (int64_t i = 0; i < run.count; ++i) thins[run.first + i].part(block * kRows, kRows).write(sums.from(0, i * padded));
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
    bool is_ours = total.data == target.data && total.itemsize == sizeof(float);
    for (const Update& update : updates) {
      if (is_ours && !update.keep.data) {
        update.multiply_into(total.target(scratch), tile, target, true);
      } else {
        const Block sums = update.plus(total, tile, scratch);
        total = {reinterpret_cast<char*>(sums.data), target.rows, target.columns, sums.stride, sizeof(float)};
        is_ours = true;
      }
    }
    target.write(total.read(scratch));
  });
}

EXPORT void expand(const Matrix* outs, const Matrix* addends, const Matrix* thins, const Matrix* lora_bs, int64_t count,
                   int64_t threads) {
  for (int64_t i = 0; i < count; ++i) {
    Scratch shared;
    add_updates(outs[i], addends[i], {Update::with_b(shared, thins[i], lora_bs[i])}, threads);
  }
}

EXPORT void expand_sum(const Matrix& out, const Matrix& addend, const Matrix* thins, const Matrix* keeps,
                       const Matrix* lora_as, int64_t count, int64_t threads) {
  Scratch shared;
  std::vector<Update> updates;
  for (int64_t i = 0; i < count; ++i) updates.push_back(Update::with_a(shared, thins[i], lora_as[i], keeps[i]));
  add_updates(out, addend, updates, threads);
}

// `outs` are float32. Threads take columns of the wide operands, so that none shares a sum.
EXPORT void correlate(const Matrix* outs, const Matrix* wides, const Matrix* keeps, const Matrix* thins, int64_t count,
                      int64_t threads) {
  const int64_t rows = thins->rows, rank = thins->columns;
  Scratch shared;
  std::vector<Strided> lefts;
  int64_t total_width = 0;
  for (int64_t i = 0; i < count; ++i) {
    lefts.push_back(Strided(thins[i].read(shared)).transposed());
    total_width += wides[i].columns;
  }
  const int64_t most = std::clamp<int64_t>(total_width / (2 * threads), 64, 1024);
  struct Task {
    int64_t product, left, columns;
  };
  std::vector<Task> tasks;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t width = wides[i].columns, share = round_up(parts_of(width, parts_of(width, most)), 64);
    for (int64_t left = 0; left < width; left += share) tasks.push_back({i, left, std::min(share, width - left)});
  }
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (rows * total_width >= 1 << 15)
  for (size_t index = 0; index < tasks.size(); ++index) {
    const auto [product, left, columns] = tasks[index];
    Scratch scratch;
    const Block sums = new_block(scratch, rank, columns), out = outs[product].target(scratch);
    for (int64_t top = 0; top < rows; top += kRows) {
      Scratch inner;
      const Matrix wide = wides[product].part(top, kRows, left, columns);
      const Block values = wide.read(inner, keeps[product].part(top, kRows, left, columns));
      const Panels right = columns % kPanel ? pack(inner, values, wide.rows, columns) : Panels{values.data, values.stride, kPanel};
      multiply(sums, lefts[product].from(0, top), right, rank, columns, wide.rows, top > 0);
    }
    if (product % 2 == 0) {
      outs[product].part(0, rank, left, columns).write(sums);
    } else {
      for (int64_t j = 0; j < columns; ++j)
        for (int64_t i = 0; i < rank; ++i) out[left + j][i] = sums[i][j];
    }
  }
}
