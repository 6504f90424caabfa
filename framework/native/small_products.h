// Matrix products for operands so small or thin that BLAS spends longer arranging them than multiplying.
#pragma once

#include "vector_math.h"

constexpr int64_t kPanel = 16;  // columns that one tile keeps in registers

// A matrix with any strides.
struct Strided {
  const float* data;
  int64_t row, column;

  float operator()(int64_t i, int64_t j) const { return data[i * row + j * column]; }
  Strided from(int64_t i, int64_t j) const { return {data + i * row + j * column, row, column}; }
  Strided transposed() const { return {data, column, row}; }
};

// A matrix read as panels of kPanel adjacent columns. A row-major one has `panel` = kPanel.
struct Panels {
  const float* data;
  int64_t row, panel;

  Panels from(int64_t i, int64_t j) const { return {data + i * row + j / kPanel * panel, row, panel}; }
};

// Copies a matrix so that each panel is contiguous. The copy has zeros up to `padded_rows` and a whole last panel.
INLINE Panels pack(float* out, Strided source, int64_t rows, int64_t columns, int64_t padded_rows, float scale = 1) {
  for (int64_t start = 0; start < columns; start += kPanel) {
    float* panel = out + start * padded_rows;
    const int64_t count = std::min(kPanel, columns - start);
    std::fill(panel + (count < kPanel ? 0 : rows * kPanel), panel + padded_rows * kPanel, 0.0f);
    for (int64_t i = 0; i < rows; ++i) {
      if (source.column == 1 && count == kPanel)
        for (int64_t j = 0; j < kPanel; ++j) panel[i * kPanel + j] = scale * source.data[i * source.row + start + j];
      else
        for (int64_t j = 0; j < count; ++j) panel[i * kPanel + j] = scale * source(i, start + j);
    }
  }
  return {out, kPanel, padded_rows * kPanel};
}

template <int Rows>
INLINE void multiply_tile(float* out, int64_t stride, int64_t columns, Strided left, Panels right, int64_t depth, bool add) {
  Lanes low[Rows] = {}, high[Rows] = {};
  for (int64_t k = 0; k < depth; ++k) {
    const Lanes* row = reinterpret_cast<const Lanes*>(right.data + k * right.row);
    const Lanes first = row[0], second = row[1];
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const float factor = left(i, k);
      low[i] += factor * first;
      high[i] += factor * second;
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
    if (columns >= kPanel) {
      Lanes* target = reinterpret_cast<Lanes*>(out + i * stride);
      target[0] = add ? target[0] + low[i] : low[i];
      target[1] = add ? target[1] + high[i] : high[i];
    } else {
      const Lanes both[2] = {low[i], high[i]};
      for (int64_t j = 0; j < columns; ++j) out[i * stride + j] = both[j / 8][j % 8] + (add ? out[i * stride + j] : 0);
    }
  }
}

// out[rows, columns] = (or +=) left[rows, depth] right[depth, columns]. The last panel of `right` must be whole.
[[maybe_unused]] VECTORISED void multiply(float* out, int64_t stride, Strided left, Panels right, int64_t rows,
                                          int64_t columns, int64_t depth, bool add) {
  for (int64_t j = 0; j < columns; j += kPanel) {
    const Panels panel = right.from(0, j);
    int64_t i = 0;
    for (; i + 6 <= rows; i += 6)
      multiply_tile<6>(out + i * stride + j, stride, columns - j, left.from(i, 0), panel, depth, add);
    for (; i + 4 <= rows; i += 4)
      multiply_tile<4>(out + i * stride + j, stride, columns - j, left.from(i, 0), panel, depth, add);
    for (; i < rows; ++i) multiply_tile<1>(out + i * stride + j, stride, columns - j, left.from(i, 0), panel, depth, add);
  }
}
