// See ops/rope.py for the definition and the gradient.
#include "vector_math.h"

VECTORISED void rotate_token(float* out, const float* x, int64_t head_stride, const float* cos, const float* sin,
                             int64_t heads, int64_t width, int64_t half, bool transposed) {
  const float* into_first = transposed ? sin + half : sin;
  const float* into_second = transposed ? sin : sin + half;
  const float sign = transposed ? -1.0f : 1.0f;
  for (int64_t head = 0; head < heads; ++head, x += head_stride, out += width) {
#pragma omp simd
    for (int64_t i = 0; i < half; ++i) {
      out[i] = x[i] * cos[i] - sign * x[half + i] * into_first[i];
      out[half + i] = x[half + i] * cos[half + i] + sign * x[i] * into_second[i];
    }
    std::copy(x + 2 * half, x + width, out + 2 * half);
  }
}

// `out` is [batch, tokens, heads, width]. An `angle_batch_stride` of zero shares one table among the batch.
EXPORT void rope(float* out, const float* x, int64_t batch_stride, int64_t head_stride, int64_t token_stride,
                 const float* cos, const float* sin, int64_t angle_batch_stride, int64_t batch, int64_t heads,
                 int64_t tokens, int64_t width, int64_t half, int64_t transposed, int64_t threads) {
  for_each_row(batch * tokens, heads * width, threads, [=](int64_t row) {
    const int64_t sample = row / tokens, token = row % tokens;
    const int64_t angles = sample * angle_batch_stride + token * 2 * half;
    rotate_token(out + row * heads * width, x + sample * batch_stride + token * token_stride, head_stride, cos + angles,
                 sin + angles, heads, width, half, transposed);
  });
}
