// See ops/rms_norm.py for the definition and the gradient.
#include "matrix.h"

// In several vectors of sums, since with one, each addition waits for the last.
INLINE float dot(const float* x, const float* y, int64_t width) {
  const Lanes *xs = reinterpret_cast<const Lanes*>(x), *ys = reinterpret_cast<const Lanes*>(y);
  Lanes sums[4] = {};
  for (int64_t i = 0; i < width / 32 * 4; i += 4)
    for (int j = 0; j < 4; ++j) sums[j] += xs[i + j] * ys[i + j];
  const Lanes sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = ((sum[0] + sum[4]) + (sum[2] + sum[6])) + ((sum[1] + sum[5]) + (sum[3] + sum[7]));
  for (int64_t i = width / 32 * 32; i < width; ++i) total += x[i] * y[i];
  return total;
}

INLINE float inverse_rms(const float* x, int64_t width, float eps) { return 1.0f / std::sqrt(dot(x, x, width) / width + eps); }

VECTORISED void forward_row(float* out, const float* x, const float* weight, int64_t width, float eps, float offset) {
  const float scale = inverse_rms(x, width, eps);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] * scale * (offset + weight[i]);
}

VECTORISED void backward_row(float* grad_x, float* grad_weight, const float* grad, const float* x, const float* weight,
                             int64_t width, float eps, float offset) {
  const float scale = inverse_rms(x, width, eps);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) grad_x[i] = grad[i] * (offset + weight[i]);
  const float along = dot(grad_x, x, width) * scale / width;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) grad_x[i] = scale * (grad_x[i] - x[i] * scale * along);
  if (!grad_weight) return;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) grad_weight[i] += grad[i] * x[i] * scale;
}

EXPORTED(void, rms_norm_forward, const Matrix& out, const Matrix& x, const Matrix& weight, float eps, float offset,
         int64_t threads) {
  Scratch shared;
  const float* weights = weight.read(shared).data;
  for_each_row(x.rows, x.columns, threads, [&](int64_t i) {
    Scratch scratch;
    const Block values = out.row(i).target(scratch);
    forward_row(values.data, x.row(i).read(scratch).data, weights, x.columns, eps, offset);
    out.row(i).write(values);
  });
}

// Each group of rows adds into its own row of `partial_sums`, so the result doesn't depend on the thread count.
EXPORTED(void, rms_norm_backward, const Matrix& grad_x, float* partial_sums, const Matrix& grad, const Matrix& x,
         const Matrix& weight, int64_t groups, float eps, float offset, int64_t threads) {
  Scratch shared;
  const float* weights = weight.read(shared).data;
  for_each_row(groups, x.rows * x.columns / groups, threads, [&](int64_t group) {
    float* sums = partial_sums ? partial_sums + group * x.columns : nullptr;
    for (int64_t i = x.rows * group / groups; i < x.rows * (group + 1) / groups; ++i) {
      Scratch scratch;
      const Block values = grad_x.row(i).target(scratch);
      backward_row(values.data, sums, grad.row(i).read(scratch).data, x.row(i).read(scratch).data, weights, x.columns,
                   eps, offset);
      grad_x.row(i).write(values);
    }
  });
}
