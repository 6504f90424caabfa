// See ops/gated.py for the definition and the gradient.
#include "vector_math.h"

// Both activations are x * sigmoid(x * (linear + cubic * x^2)).
struct Activation {
  float linear, cubic;
};

VECTORISED void forward_row(float* out, const float* gate, const float* up, int64_t width, Activation act) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float x = gate[i];
    out[i] = x * sigmoid_of(x * (act.linear + act.cubic * x * x)) * up[i];
  }
}

VECTORISED void backward_row(float* grad_gate, float* grad_up, const float* grad, const float* gate, const float* up,
                             int64_t width, Activation act) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float x = gate[i];
    const float open = sigmoid_of(x * (act.linear + act.cubic * x * x));
    const float slope = open + x * open * (1.0f - open) * (act.linear + 3.0f * act.cubic * x * x);
    grad_gate[i] = grad[i] * up[i] * slope;
    grad_up[i] = grad[i] * x * open;
  }
}

EXPORT void gated_forward(float* out, const float* gate, int64_t gate_stride, const float* up, int64_t up_stride,
                          int64_t rows, int64_t width, float linear, float cubic, int64_t threads) {
  for_each_row(rows, width, threads, [=](int64_t row) {
    forward_row(out + row * width, gate + row * gate_stride, up + row * up_stride, width, {linear, cubic});
  });
}

EXPORT void gated_backward(float* grad_gate, float* grad_up, const float* grad, int64_t grad_stride, const float* gate,
                           int64_t gate_stride, const float* up, int64_t up_stride, int64_t rows, int64_t width,
                           float linear, float cubic, int64_t threads) {
  for_each_row(rows, width, threads, [=](int64_t row) {
    backward_row(grad_gate + row * width, grad_up + row * width, grad + row * grad_stride, gate + row * gate_stride,
                 up + row * up_stride, width, {linear, cubic});
  });
}
