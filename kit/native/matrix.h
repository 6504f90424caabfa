// Tensors as kit/native.py hands them over. Kernels compute in float32, and convert bfloat16 a block at a time.
#pragma once

#include <vector>

#include "vector_math.h"

// Memory of this thread that lasts as long as the object. It is kept for the next call, so it faults in only once.
class Scratch {
 public:
  Scratch() : pool_(pool()), first_(pool_.used) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { pool_.used = first_; }

  float* take(int64_t floats) {
    if (pool_.used == pool_.blocks.size()) pool_.blocks.emplace_back();
    std::vector<float>& block = pool_.blocks[pool_.used++];
    if (int64_t(block.size()) < floats + kLine) block = std::vector<float>(floats + kLine);
    return reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(block.data()), kLine * sizeof(float)));
  }

 private:
  struct Pool {
    std::vector<std::vector<float>> blocks;
    size_t used = 0;
  };
  static Pool& pool() {
    static thread_local Pool mine;
    return mine;
  }
  Pool& pool_;
  size_t first_;
};

// Rows of floats.
struct Block {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Block from(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
};

// Its rows are whole cache lines, and never a power of two apart, at which they would evict each other.
INLINE Block new_block(Scratch& scratch, int64_t rows, int64_t columns) {
  const int64_t stride = round_up(columns, kLine) | kLine;
  return {scratch.take(rows * stride), stride};
}

INLINE float as_float(float value) { return value; }

INLINE float as_float(uint16_t bfloat) {
  const uint32_t bits = uint32_t(bfloat) << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// To the nearest, and ties to even, as torch does.
INLINE uint16_t as_bfloat(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return ((bits + 0x7fff + (bits >> 16 & 1)) | -uint32_t(value != value)) >> 16;
}

template <typename Stored>
INLINE void load_as(float* out, const Stored* source, const uint8_t* keep, int64_t count, bool add) {
  // Four loops, so that none has a branch.
  if (keep && add) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = as_float(source[i]) + kept(out[i], keep[i]);
  } else if (keep) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = kept(as_float(source[i]), keep[i]);
  } else if (add) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] += as_float(source[i]);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = as_float(source[i]);
  }
}

// out = keep source, or with `add`, out = source + keep out. A null `keep` keeps everything.
VECTORISED void load_row(float* out, const char* source, int64_t itemsize, const char* keep,
                         int64_t count, bool add) {
  const auto* mask = reinterpret_cast<const uint8_t*>(keep);
  if (itemsize == 4) return load_as(out, reinterpret_cast<const float*>(source), mask, count, add);
  load_as(out, reinterpret_cast<const uint16_t*>(source), mask, count, add);
}

VECTORISED void store_row(char* out, int64_t itemsize, const float* source, int64_t count) {
  if (itemsize == 4) return void(std::memcpy(out, source, count * sizeof(float)));
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) reinterpret_cast<uint16_t*>(out)[i] = as_bfloat(source[i]);
}

// An `itemsize` of 4 is float32, 2 is bfloat16, and 1 is a boolean mask. None has null `data`, and so have its parts.
struct Matrix {
  char* data;
  int64_t rows, columns, stride, itemsize;

  char* at(int64_t row, int64_t column = 0) const { return data ? data + (row * stride + column) * itemsize : nullptr; }

  // Cut off at the edges.
  Matrix part(int64_t top, int64_t height, int64_t left = 0, int64_t width = INT64_MAX) const {
    return {at(top, left), std::min(height, rows - top), std::min(width, columns - left), stride, itemsize};
  }
  Matrix row(int64_t index) const { return part(index, 1); }

  // The values, with zeros where `keep` is false. They are copied only if they must be.
  Block read(Scratch& scratch, const Matrix& keep = {}) const {
    if (itemsize == 4 && !keep.data) return target(scratch);
    const Block copy = new_block(scratch, rows, columns);
    for (int64_t i = 0; i < rows; ++i) load_row(copy[i], at(i), itemsize, keep.at(i), columns, false);
    return copy;
  }

  // sums = this + keep sums
  void add_to(Block sums, const Matrix& keep = {}) const {
    for (int64_t i = 0; i < rows; ++i) load_row(sums[i], at(i), itemsize, keep.at(i), columns, true);
  }

  // Where to put the values that `write` then stores.
  Block target(Scratch& scratch) const {
    return itemsize == 4 ? Block{reinterpret_cast<float*>(data), stride} : new_block(scratch, rows, columns);
  }

  void write(Block values) const {
    if (reinterpret_cast<char*>(values.data) == data) return;
    for (int64_t i = 0; i < rows; ++i) store_row(at(i), itemsize, values[i], columns);
  }
};
