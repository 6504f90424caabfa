// How a plugin's C++ reaches the kit's int16 product. Python passes it the `Multiply`: see kernels/int16.py.
#pragma once

#include "matrix.h"

constexpr int64_t kSourceStep = 32;  // a tile of a `Source` starts at a column that this divides, and a row that 16 does

// A matrix in any stored form. `read` writes a tile of it as floats, and may run in several threads at once.
struct Source {
  void (*read)(const void* context, Block out, int64_t top, int64_t height, int64_t left, int64_t width);
  const void* context;
  int64_t rows, columns;       // as it is stored and read
  bool is_transposed = false;  // whether the product takes its transpose

  Source transposed(bool flip = true) const { return {read, context, rows, columns, is_transposed != flip}; }
};

// `read(out, top, height, left, width)` must outlive the source.
template <typename Read>
Source source_of(const Read& read, int64_t rows, int64_t columns) {
  const auto call = [](const void* context, Block out, int64_t top, int64_t height, int64_t left, int64_t width) {
    (*static_cast<const Read*>(context))(out, top, height, left, width);
  };
  return {call, &read, rows, columns};
}

VECTORISED void read_dense(const void* context, Block out, int64_t top, int64_t height, int64_t left,
                           int64_t width) {
  const Matrix& matrix = *static_cast<const Matrix*>(context);
  for (int64_t i = 0; i < height; ++i) {
    const char* row = matrix.at(top + i, left);
    const char* later = matrix.at(std::min(top + i + 4, matrix.rows - 1), left);  // hardware doesn't foresee the jumps
    for (int64_t j = 0; j < width * matrix.itemsize; j += 64) __builtin_prefetch(later + j);
    if (matrix.itemsize == 4) load_as(out[i], reinterpret_cast<const float*>(row), nullptr, width, false);
    else load_as(out[i], reinterpret_cast<const uint16_t*>(row), nullptr, width, false);
  }
}

// The matrix must outlive the source.
INLINE Source source_of(const Matrix& matrix) { return {read_dense, &matrix, matrix.rows, matrix.columns}; }

// out = scale left right + addend. The addend may be null, one row, or as large as `out`, or `out` itself.
// The operands have at least one term. With one thread, it may be called inside a parallel region.
typedef void Multiply(const Matrix& out, const Source& left, const Source& right, const Matrix& addend, float scale,
                      int64_t threads);
