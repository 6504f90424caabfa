// Matrix products for operands so small or thin that BLAS spends longer arranging them than multiplying.
#pragma once

#include <cstdlib>

#include "matrix.h"

constexpr int64_t kPanel = 16;  // adjacent columns that are packed and multiplied together

// A matrix with any strides.
struct Strided {
  const float* data;
  int64_t row, column;

  Strided(const float* data, int64_t row, int64_t column) : data(data), row(row), column(column) {}
  Strided(Block block) : Strided(block.data, block.stride, 1) {}

  float operator()(int64_t i, int64_t j) const { return data[i * row + j * column]; }
  Strided from(int64_t i, int64_t j) const { return {data + i * row + j * column, row, column}; }
  Strided transposed() const { return {data, column, row}; }
};

// A matrix read as panels of kPanel adjacent columns. A row-major one has `panel` = kPanel.
struct Panels {
  const float* data;
  int64_t row, panel;

  Panels() = default;
  Panels(const float* data, int64_t row, int64_t panel) : data(data), row(row), panel(panel) {}
  Panels(Block block) : Panels(block.data, block.stride, kPanel) {}

  Panels from(int64_t i, int64_t j) const { return {data + i * row + j / kPanel * panel, row, panel}; }
};

// Starts to bring the matrix into the cache, for an access that the processor wouldn't foresee.
INLINE void prefetch(const Matrix& matrix) {
  for (int64_t i = 0; matrix.data && i < matrix.rows; ++i)
    for (int64_t j = 0; j < matrix.columns * matrix.itemsize; j += 64) __builtin_prefetch(matrix.at(i) + j);
}

#ifdef __clang__
#define MIX(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
typedef int32_t Picks __attribute__((vector_size(32)));
#define MIX(x, y, ...) __builtin_shuffle(x, y, Picks{__VA_ARGS__})
#endif

// Eight runs of eight floats become eight rows of a panel.
INLINE void transpose_square(float* out, const float* source, int64_t stride, float scale) {
  Lanes a[8], b[8];
  for (int i = 0; i < 8; ++i) a[i] = scale * *reinterpret_cast<const Lanes*>(source + i * stride);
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

// Copies a matrix into panels that have room for `depth` rows each, and fills the last panel up with zeros.
VECTORISED Panels pack(float* out, Strided source, int64_t rows, int64_t columns, int64_t depth,
                       float scale = 1) {
  for (int64_t start = 0; start < columns; start += kPanel) {
    float* panel = out + start * depth;
    const Strided part = source.from(0, start);
    const int64_t count = std::min(kPanel, columns - start);
    int64_t done = 0;
    if (count < kPanel) std::fill_n(panel, rows * kPanel, 0.0f);
    if (count % 8 == 0 && part.column == 1) {
      for (; done < rows; ++done)
        for (int64_t j = 0; j < count; j += 8)
          *reinterpret_cast<Lanes*>(panel + done * kPanel + j) = scale * *reinterpret_cast<const Lanes*>(part.from(done, j).data);
    } else if (count % 8 == 0 && part.row == 1) {
      done = rows / 8 * 8;
      for (int64_t j = 0; j < count; j += 8)
        for (int64_t i = 0; i < done; i += 8) transpose_square(panel + i * kPanel + j, part.from(i, j).data, part.column, scale);
    }
    for (int64_t i = done; i < rows; ++i)
      for (int64_t j = 0; j < count; ++j) panel[i * kPanel + j] = scale * part(i, j);
  }
  return {out, kPanel, depth * kPanel};
}

INLINE Panels pack(Scratch& scratch, Strided source, int64_t rows, int64_t columns, float scale = 1) {
  return pack(scratch.take(rows * round_up(columns, kPanel)), source, rows, columns, rows, scale);
}

// Sums `Rows` rows of `Count` panels in registers that hold `Width` floats. Only a lone panel may be short of columns.
template <int Width, int Rows, int Count>
INLINE void multiply_tile(Block out, Strided left, Panels right, int64_t columns, int64_t depth, bool add) {
  typedef float Vector __attribute__((vector_size(Width * sizeof(float)), aligned(4), may_alias));
  constexpr int kVectors = Count * kPanel / Width;
  Vector sums[Rows][kVectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
    Vector row[kVectors];
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j)
      row[j] = *reinterpret_cast<const Vector*>(right.from(k, j * Width).data + j * Width % kPanel);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const float factor = left(i, k);
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * row[j];
    }
  }
  const bool is_short = Count == 1 && columns < kPanel;
  float spare[Rows * kPanel];
  const Block to = is_short ? Block{spare, kPanel} : out;
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      Vector* target = reinterpret_cast<Vector*>(to[i] + j * Width);
      *target = add && !is_short ? *target + sums[i][j] : sums[i][j];
    }
  }
  for (int64_t i = 0; is_short && i < Rows; ++i)
    for (int64_t j = 0; j < columns; ++j) out[i][j] = to[i][j] + (add ? out[i][j] : 0);
}

template <int Width, int Rows, int Count>
INLINE void multiply_panels(Block out, Strided left, Panels right, int64_t rows, int64_t columns, int64_t depth, bool add) {
  int64_t i = 0;
  for (; i + Rows <= rows; i += Rows)
    multiply_tile<Width, Rows, Count>(out.from(i, 0), left.from(i, 0), right, columns, depth, add);
  if constexpr (Rows > 1)
    if (i < rows) multiply_panels<Width, Rows - 1, Count>(out.from(i, 0), left.from(i, 0), right, rows - i, columns, depth, add);
}

VECTORISED void multiply_narrow(Block out, Strided left, Panels right, int64_t rows, int64_t columns,
                                int64_t depth, bool add) {
  for (int64_t j = 0; j < columns; j += kPanel)
    multiply_panels<8, 6, 1>(out.from(0, j), left, right.from(0, j), rows, columns - j, depth, add);
}

#ifdef __x86_64__
// AVX-512 has four times the room in its registers, so its tiles differ in shape as well as in width.
static __attribute__((target("avx512f,fma"))) void multiply_wide(
    Block out, Strided left, Panels right, int64_t rows, int64_t columns, int64_t depth, bool add) {
  for (int64_t j = 0, count; j < columns; j += count * kPanel) {
    const int64_t whole = (columns - j) / kPanel;
    count = whole == 5 ? 3 : std::clamp<int64_t>(whole, 1, 4);
    const Block to = out.from(0, j);
    const Panels from = right.from(0, j);
    switch (count) {
      case 4: multiply_panels<16, 6, 4>(to, left, from, rows, columns - j, depth, add); break;
      case 3: multiply_panels<16, 8, 3>(to, left, from, rows, columns - j, depth, add); break;
      case 2: multiply_panels<16, 8, 2>(to, left, from, rows, columns - j, depth, add); break;
      default: multiply_panels<16, 8, 1>(to, left, from, rows, columns - j, depth, add);
    }
  }
}

// torch's own variable turns AVX-512 off here too.
INLINE bool has_wide_vectors() {
  const char* limit = std::getenv("ATEN_CPU_CAPABILITY");
  return __builtin_cpu_supports("avx512f") && (!limit || !std::strcmp(limit, "avx512"));
}

// AMD's bfloat16 instruction does twice the work of a float32 one, with nothing to widen. Intel's does no more.
INLINE bool has_fast_bfloat16() { return has_wide_vectors() && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }
#endif

// out[rows, columns] = (or +=) left[rows, depth] right[depth, columns]. The last panel of `right` must be whole.
INLINE void multiply(Block out, Strided left, Panels right, int64_t rows, int64_t columns, int64_t depth, bool add) {
#ifdef __x86_64__
  static const bool is_wide = has_wide_vectors();
  if (is_wide) return multiply_wide(out, left, right, rows, columns, depth, add);
#endif
  multiply_narrow(out, left, right, rows, columns, depth, add);
}
