// See ops/rope.py for the definition and the gradient.
#include "matrix.h"

VECTORISED void rotate_token(Block outs, Block xs, const float* cos, const float* sin, int64_t heads, int64_t width,
                             int64_t half, bool transposed) {
  const float* into_first = transposed ? sin + half : sin;
  const float* into_second = transposed ? sin : sin + half;
  const float sign = transposed ? -1.0f : 1.0f;
  for (int64_t head = 0; head < heads; ++head) {
    float* out = outs[head];
    const float* x = xs[head];
#pragma omp simd
    for (int64_t i = 0; i < half; ++i) {
      out[i] = x[i] * cos[i] - sign * x[half + i] * into_first[i];
      out[half + i] = x[half + i] * cos[half + i] + sign * x[i] * into_second[i];
    }
    std::copy(x + 2 * half, x + width, out + 2 * half);
  }
}

// `out` is [batch * tokens * heads, width], and `first` is the first token's [heads, width].
// `cos` and `sin` have a row for each token, of one sample or of them all.
EXPORTED(void, rope, const Matrix& out, const Matrix& first, int64_t batch_stride, int64_t token_stride,
         const Matrix& cos, const Matrix& sin, int64_t tokens, int64_t transposed, int64_t threads) {
  const int64_t heads = first.rows, width = first.columns;
  for_each_row(out.rows / heads, heads * width, threads, [&](int64_t row) {
    Scratch scratch;
    Matrix x = first;
    x.data = first.at(0, row / tokens * batch_stride + row % tokens * token_stride);
    Matrix target = out.part(row * heads, heads);
    const bool is_one_row = x.stride == width;  // which is converted faster than many short ones
    if (is_one_row) x.rows = target.rows = 1, x.columns = target.columns = heads * width;
    Block values = target.target(scratch), inputs = x.read(scratch);
    if (is_one_row) values.stride = inputs.stride = width;
    rotate_token(values, inputs, cos.row(row % cos.rows).read(scratch).data,
                 sin.row(row % sin.rows).read(scratch).data, heads, width, cos.columns / 2, transposed);
    target.write(values);
  });
}
