// What the kernels that add LoRA's updates have in common.
#pragma once

#include "small_products.h"

// A part of the wide matrices that is small enough for a few of them to stay in the first-level cache.
struct Tile {
  static constexpr int64_t kRows = 6, kColumns = 512;
  int64_t top, left;

  Matrix of(const Matrix& wide) const { return wide.part(top, kRows, left, kColumns); }
};

template <typename Body>
static void for_each_tile(const Matrix& wide, int64_t threads, Body body) {
  for_each_row(parts_of(wide.rows, Tile::kRows), Tile::kRows * wide.columns, threads, [&](int64_t index) {
    for (int64_t left = 0; left < wide.columns; left += Tile::kColumns) {
      Scratch scratch;
      body(Tile{index * Tile::kRows, left}, scratch);
    }
  });
}

// keep (thin factor)
struct Update {
  Block thin;
  Panels factor;
  int64_t rank;
  Matrix keep;

  static Update with_a(Scratch& scratch, const Matrix& thin, const Matrix& lora_a, const Matrix& keep) {
    return {thin.read(scratch), pack(scratch, lora_a.read(scratch), lora_a.rows, lora_a.columns), thin.columns, keep};
  }

  static Update with_b(Scratch& scratch, const Matrix& thin, const Matrix& lora_b) {
    const Panels factor = pack(scratch, Strided(lora_b.read(scratch)).transposed(), lora_b.columns, lora_b.rows);
    return {thin.read(scratch), factor, thin.columns, {}};
  }

  // Without the mask. `shape` is that tile of a wide matrix.
  void multiply_into(Block out, Tile tile, const Matrix& shape, bool add) const {
    multiply(out, thin.from(tile.top, 0), factor.from(0, tile.left), shape.rows, shape.columns, rank, add);
  }

  // `base` is that tile of a wide matrix.
  Block plus(const Matrix& base, Tile tile, Scratch& scratch) const {
    const Block sums = new_block(scratch, base.rows, base.columns);
    multiply_into(sums, tile, base, false);
    base.add_to(sums, tile.of(keep));
    return sums;
  }
};
