// See ops/thin_products.py. BLAS runs these two at half its usual rate, because it copies the wide operand first.
#include <vector>

#include "small_products.h"

constexpr int64_t kRows = 24;  // of the wide operand at a time, which then stay in cache

// thin[rows, rank] = scale wide[rows, width] weight[rank, width]^T
EXPORT void shrink(float* thin, const float* wide, int64_t stride, const float* weight, int64_t rank_stride,
                   int64_t width_stride, int64_t rows, int64_t width, int64_t rank, float scale, int64_t threads) {
  std::vector<float> packed(width * round_up(rank, kPanel));
  const Panels weights = pack(packed.data(), {weight, width_stride, rank_stride}, width, rank, width, scale);
  for_each_row(round_up(rows, kRows) / kRows, kRows * width, threads, [=](int64_t block) {
    const int64_t top = block * kRows;
    multiply(thin + top * rank, rank, {wide + top * stride, stride, 1}, weights, std::min(kRows, rows - top), rank, width, false);
  });
}

// out[width, rank] = wide[rows, width]^T thin[rows, rank]. Threads take columns, so that none shares a sum.
EXPORT void correlate(float* out, const float* wide, int64_t stride, const float* thin, int64_t rows, int64_t width,
                      int64_t rank, int64_t threads) {
  std::vector<float> packed(rows * round_up(rank, kPanel));
  const Panels thins = pack(packed.data(), {thin, rank, 1}, rows, rank, rows);
  const int64_t share = round_up((width + threads - 1) / threads, 48);
  for_each_row(round_up(width, share) / share, rows * share, threads, [=](int64_t part) {
    const int64_t left = part * share;
    for (int64_t top = 0; top < rows; top += kRows)
      multiply(out + left * rank, rank, {wide + top * stride + left, 1, stride}, thins.from(top, 0),
               std::min(share, width - left), rank, std::min(kRows, rows - top), top > 0);
  });
}
