// See ops/gated_norm.py for the definition.
#include "matrix.h"

// Fills `sigmoids` and `inner`, the norm's input, and returns 1 / rms(inner).
INLINE float prepare(float* sigmoids, float* inner, const float* x, const float* gate, int64_t width, float eps,
                     bool gates_first) {
  float squares = 0;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) sigmoids[i] = sigmoid_of(gate[i]);
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < width; ++i) {
    inner[i] = x[i] * (gates_first ? gate[i] * sigmoids[i] : 1.0f);
    squares += inner[i] * inner[i];
  }
  return 1.0f / std::sqrt(squares / width + eps);
}

VECTORISED void forward_group(float* out, float* spare, const float* x, const float* gate, const float* weight,
                              int64_t width, float eps, bool gates_first) {
  const float scale = prepare(spare, out, x, gate, width, eps, gates_first);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) out[i] *= scale * weight[i] * (gates_first ? 1.0f : gate[i] * spare[i]);
}

VECTORISED void backward_group(float* grad_x, float* grad_gate, float* grad_weight, const float* grad, const float* x,
                               const float* gate, const float* weight, int64_t width, float eps, bool gates_first) {
  float *const sigmoids = grad_gate, *const inner = grad_x;  // each is read before its result is written
  const float scale = prepare(sigmoids, inner, x, gate, width, eps, gates_first);
  float along = 0;
#pragma omp simd reduction(+ : along)
  for (int64_t i = 0; i < width; ++i) {
    const float term = grad[i] * (gates_first ? 1.0f : gate[i] * sigmoids[i]) * inner[i] * scale;
    grad_weight[i] += term;
    along += term * weight[i];
  }
  along /= width;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float silu = gate[i] * sigmoids[i], slope = sigmoids[i] + silu * (1.0f - sigmoids[i]);
    const float normed = inner[i] * scale, weighted = grad[i] * weight[i];
    const float grad_inner = scale * (weighted * (gates_first ? 1.0f : silu) - normed * along);
    grad_x[i] = grad_inner * (gates_first ? silu : 1.0f);
    grad_gate[i] = slope * (gates_first ? grad_inner * x[i] : weighted * normed);
  }
}

EXPORTED(void, gated_norm_forward, const Matrix& out, const Matrix& x, const Matrix& gate, const float* weight,
         int64_t group, float eps, int64_t gates_first, int64_t threads) {
  for_each_row(x.rows, x.columns, threads, [&](int64_t i) {
    Scratch scratch;
    const Block values = out.row(i).target(scratch);
    const float *inputs = x.row(i).read(scratch).data, *gates = gate.row(i).read(scratch).data;
    float* spare = scratch.take(group);
    for (int64_t at = 0; at < x.columns; at += group)
      forward_group(values.data + at, spare, inputs + at, gates + at, weight + at, group, eps, gates_first);
    out.row(i).write(values);
  });
}

// Each part of the rows adds into its own row of `partial_sums`, so the result doesn't depend on the thread count.
EXPORTED(void, gated_norm_backward, const Matrix& grad_x, const Matrix& grad_gate, float* partial_sums,
         const Matrix& grad, const Matrix& x, const Matrix& gate, const float* weight, int64_t parts, int64_t group,
         float eps, int64_t gates_first, int64_t threads) {
  for_each_row(parts, x.rows * x.columns / parts, threads, [&](int64_t part) {
    Scratch outer;
    float* sums = partial_sums ? partial_sums + part * x.columns : outer.take(x.columns);
    std::fill_n(sums, x.columns, 0.0f);
    for (int64_t i = x.rows * part / parts; i < x.rows * (part + 1) / parts; ++i) {
      Scratch scratch;
      const Block first = grad_x.row(i).target(scratch), second = grad_gate.row(i).target(scratch);
      const float *inputs = x.row(i).read(scratch).data, *gates = gate.row(i).read(scratch).data;
      const float* upstream = grad.row(i).read(scratch).data;
      for (int64_t at = 0; at < x.columns; at += group)
        backward_group(first.data + at, second.data + at, sums + at, upstream + at, inputs + at, gates + at, weight + at,
                       group, eps, gates_first);
      grad_x.row(i).write(first);
      grad_gate.row(i).write(second);
    }
  });
}
