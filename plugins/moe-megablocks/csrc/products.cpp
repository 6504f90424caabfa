// The parts of ops/products.py that BLAS does slowly or not at all.
#include "vector_math.h"

VECTORISED void add_columns(float* out, const float* part, const int32_t* targets, const float* scales, int64_t rows,
                            int64_t width, int64_t left, int64_t right) {
  for (int64_t row = 0; row < rows; ++row) {
    float* __restrict sums = out + targets[row] * width;
    const float scale = scales ? scales[row] : 1.0f;
#pragma omp simd
    for (int64_t i = left; i < right; ++i) sums[i] += scale * part[row * width + i];
  }
}

// out[targets[row]] += scales[row] part[row]. Threads take columns, because a target may repeat.
EXPORTED(void, add_rows, float* out, const float* part, const int32_t* targets, const float* scales, int64_t rows,
         int64_t width, int64_t threads) {
  const int64_t share = round_up((width + threads - 1) / threads, 16);
  for_each_row(round_up(width, share) / share, rows * share, threads, [=](int64_t index) {
    add_columns(out, part, targets, scales, rows, width, index * share, std::min(width, (index + 1) * share));
  });
}
