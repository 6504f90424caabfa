// Shared by the kernels that add LoRA's updates to a matrix.
#pragma once

#include "small_products.h"

// A part of a full-width matrix, small enough that a few such parts stay in the first-level cache.
struct Tile {
  static constexpr int64_t kRows = 6, kColumns = 512;
  int64_t top, left;

  Matrix of(const Matrix& matrix) const { return matrix.part(top, kRows, left, kColumns); }
};

template <typename Body>
static void for_each_tile(const Matrix& matrix, int64_t threads, Body body) {
  for_each_row(parts_of(matrix.rows, Tile::kRows), Tile::kRows * matrix.columns, threads, [&](int64_t index) {
    for (int64_t left = 0; left < matrix.columns; left += Tile::kColumns) {
      Scratch scratch;
      body(Tile{index * Tile::kRows, left}, scratch);
    }
  });
}

// `read`, for a matrix whose rows are too short to convert one by one.
INLINE Block read_thin(Scratch& scratch, const Matrix& thin) {
  if (thin.stride != thin.columns) return thin.read(scratch);
  return {Matrix{thin.data, 1, thin.rows * thin.columns, 0, thin.itemsize}.read(scratch).data, thin.columns};
}

// mask * (low_rank @ factor), where the factor is A or B^T
struct Update {
  Block low_rank;
  Panels factor;
  int64_t rank;
  Matrix mask;

  static Update with_a(Scratch& scratch, const Matrix& low_rank, const Matrix& lora_a, const Matrix& mask) {
    const Panels factor = pack(scratch, lora_a.read(scratch), lora_a.rows, lora_a.columns);
    return {read_thin(scratch, low_rank), factor, low_rank.columns, mask};
  }

  static Update with_b(Scratch& scratch, const Matrix& low_rank, const Matrix& lora_b) {
    const Panels factor = pack(scratch, Strided(read_thin(scratch, lora_b)).transposed(), lora_b.columns, lora_b.rows);
    return {read_thin(scratch, low_rank), factor, low_rank.columns, {}};
  }

  // Without the mask. `shape` is that tile of the full-width matrix.
  void multiply_into(Block out, Tile tile, const Matrix& shape, bool add) const {
    multiply(out, low_rank.from(tile.top, 0), factor.from(0, tile.left), shape.rows, shape.columns, rank, add);
  }

  // `base` is that tile of the full-width matrix.
  Block plus(const Matrix& base, Tile tile, Scratch& scratch) const {
    const Block sums = new_block(scratch, base.rows, base.columns);
    prefetch(base);
    multiply_into(sums, tile, base, false);
    base.add_to(sums, tile.of(mask));
    return sums;
  }
};
