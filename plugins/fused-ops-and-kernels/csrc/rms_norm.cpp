// See ops/rms_norm.py for the definition and the gradient.
#include "vector_math.h"

INLINE float inverse_rms(const float* x, int64_t width, float eps) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < width; ++i) squares += x[i] * x[i];
  return 1.0f / std::sqrt(squares / width + eps);
}

VECTORISED void forward_row(float* out, const float* x, const float* weight, int64_t width, float eps, float offset) {
  const float scale = inverse_rms(x, width, eps);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] * scale * (offset + weight[i]);
}

VECTORISED void backward_row(float* grad_x, float* grad_weight, const float* grad, const float* x, const float* weight,
                             int64_t width, float eps, float offset) {
  const float scale = inverse_rms(x, width, eps);
  float along = 0;
#pragma omp simd reduction(+ : along)
  for (int64_t i = 0; i < width; ++i) along += grad[i] * (offset + weight[i]) * x[i];
  along *= scale / width;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) grad_x[i] = scale * (grad[i] * (offset + weight[i]) - x[i] * scale * along);
  if (!grad_weight) return;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) grad_weight[i] += grad[i] * x[i] * scale;
}

EXPORT void rms_norm_forward(float* out, const float* x, int64_t x_stride, const float* weight, int64_t rows,
                             int64_t width, float eps, float offset, int64_t threads) {
  for_each_row(rows, width, threads,
               [=](int64_t row) { forward_row(out + row * width, x + row * x_stride, weight, width, eps, offset); });
}

// Each group of rows adds into its own row of `partial_sums`, so the result doesn't depend on the thread count.
EXPORT void rms_norm_backward(float* grad_x, float* partial_sums, const float* grad, int64_t grad_stride,
                              const float* x, int64_t x_stride, const float* weight, int64_t rows, int64_t width,
                              int64_t groups, float eps, float offset, int64_t threads) {
  for_each_row(groups, rows * width / groups, threads, [=](int64_t group) {
    float* sums = partial_sums ? partial_sums + group * width : nullptr;
    for (int64_t row = rows * group / groups; row < rows * (group + 1) / groups; ++row)
      backward_row(grad_x + row * width, sums, grad + row * grad_stride, x + row * x_stride, weight, width, eps, offset);
  });
}
