// See ops/gate.py for the definition.
#include "matrix.h"

namespace {

struct Gate {
  float linear, cubic, limit, shift;

  // Written so that a NaN passes through.
  float capped(float x) const { return x > limit ? limit : x; }
  float clamped(float x) const { return x < -limit ? -limit : capped(x); }
};

// With Step 2, gate and up alternate. With Step 1, each is half of the row.
template <int Step>
INLINE void forward_of(float* __restrict out, const float* gate_up, int64_t width, Gate form) {
  const int64_t apart = Step == 2 ? 1 : width;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float g = form.capped(gate_up[Step * i]), u = form.clamped(gate_up[Step * i + apart]) + form.shift;
    out[i] = g * sigmoid_of(g * (form.linear + form.cubic * g * g)) * u;
  }
}

template <int Step>
INLINE float backward_of(float* __restrict out, float* __restrict grad_gate_up, const float* grad, const float* gate_up,
                         float scale, int64_t width, Gate form) {
  const int64_t apart = Step == 2 ? 1 : width;
  float grad_scale = 0;
#pragma omp simd reduction(+ : grad_scale)
  for (int64_t i = 0; i < width; ++i) {
    const float gate = gate_up[Step * i], up = gate_up[Step * i + apart];
    const float g = form.capped(gate), u = form.clamped(up) + form.shift;
    const float open = sigmoid_of(g * (form.linear + form.cubic * g * g));
    const float slope = open + g * open * (1.0f - open) * (form.linear + 3.0f * form.cubic * g * g);
    out[i] = scale * g * open * u;
    grad_scale += grad[i] * g * open * u;
    grad_gate_up[Step * i] = gate > form.limit ? 0.0f : scale * grad[i] * slope * u;
    grad_gate_up[Step * i + apart] = std::fabs(up) > form.limit ? 0.0f : scale * grad[i] * g * open;
  }
  return grad_scale;
}

VECTORISED void forward_row(float* out, const float* gate_up, int64_t width, Gate form, bool interleaved) {
  interleaved ? forward_of<2>(out, gate_up, width, form) : forward_of<1>(out, gate_up, width, form);
}

VECTORISED float backward_row(float* out, float* grad_gate_up, const float* grad, const float* gate_up, float scale,
                              int64_t width, Gate form, bool interleaved) {
  return interleaved ? backward_of<2>(out, grad_gate_up, grad, gate_up, scale, width, form)
                     : backward_of<1>(out, grad_gate_up, grad, gate_up, scale, width, form);
}

}  // namespace

EXPORTED(void, gate_forward, const Matrix& out, const Matrix& gate_up, float linear, float cubic, float limit,
         float shift, int64_t interleaved, int64_t threads) {
  for_each_row(out.rows, out.columns, threads, [&](int64_t i) {
    Scratch scratch;
    const Block values = out.row(i).target(scratch);
    forward_row(values.data, gate_up.row(i).read(scratch).data, out.columns, {linear, cubic, limit, shift}, interleaved);
    out.row(i).write(values);
  });
}

EXPORTED(void, gate_backward, const Matrix& out, const Matrix& grad_gate_up, float* grad_scales, const Matrix& grad,
         const Matrix& gate_up, const float* scales, float linear, float cubic, float limit, float shift,
         int64_t interleaved, int64_t threads) {
  for_each_row(out.rows, out.columns, threads, [&](int64_t i) {
    Scratch scratch;
    const Block values = out.row(i).target(scratch), grads = grad_gate_up.row(i).target(scratch);
    grad_scales[i] = backward_row(values.data, grads.data, grad.row(i).read(scratch).data,
                                  gate_up.row(i).read(scratch).data, scales[i], out.columns,
                                  {linear, cubic, limit, shift}, interleaved);
    out.row(i).write(values), grad_gate_up.row(i).write(grads);
  });
}
