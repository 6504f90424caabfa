// See ops/convolution.py for the definition. `filters` has a row for each tap, and then the bias.
#include "matrix.h"

constexpr int64_t kChannels = 512;  // channels that are taken at once

VECTORISED void add_product(float* out, const float* left, const float* right, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] += left[i] * right[i];
}

VECTORISED void activate(float* sums, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) sums[i] *= sigmoid_of(sums[i]);
}

VECTORISED void activate_backward(float* sums, const float* grad, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float sigmoid = sigmoid_of(sums[i]);
    sums[i] = grad[i] * sigmoid * (1.0f + sums[i] * (1.0f - sigmoid));
  }
}

// `x` and `filters` begin at the first channel that is wanted, and `taps` are those of one token.
static void convolve(float* sums, const Matrix& x, Block filters, const int32_t* taps, int64_t width) {
  std::copy_n(filters[width], x.columns, sums);
  for (int64_t j = 0; j < width; ++j) {
    Scratch scratch;
    if (taps[j] >= 0) add_product(sums, x.row(taps[j]).read(scratch).data, filters[j], x.columns);
  }
}

EXPORTED(void, convolution_forward, const Matrix& out, const Matrix& x, float* filters, const int32_t* taps,
         int64_t width, int64_t has_silu, int64_t threads) {
  for_each_row(out.rows, out.columns, threads, [&](int64_t t) {
    Scratch scratch;
    const Block sums = out.row(t).target(scratch);
    convolve(sums.data, x, {filters, x.columns}, taps + t * width, width);
    if (has_silu) activate(sums.data, x.columns);
    out.row(t).write(sums);
  });
}

// A thread takes all the tokens of some channels, since branches add to the rows of their prefix.
EXPORTED(void, convolution_backward, float* grad_x, float* grad_filters, const Matrix& grad, const Matrix& x,
         float* filters, const int32_t* taps, int64_t width, int64_t has_silu, int64_t threads) {
  for_each_row(parts_of(x.columns, kChannels), grad.rows * kChannels, threads, [&](int64_t part) {
    const int64_t first = part * kChannels;
    const Matrix inputs = x.part(0, x.rows, first, kChannels);
    const Block own{filters + first, x.columns};
    for (int64_t t = 0; t < grad.rows; ++t) {
      Scratch scratch;
      const float* upstream = grad.part(t, 1, first, kChannels).read(scratch).data;
      if (has_silu) {
        float* sums = scratch.take(kChannels);
        convolve(sums, inputs, own, taps + t * width, width);
        activate_backward(sums, upstream, inputs.columns);
        upstream = sums;
      }
      for (int64_t j = 0; j < width; ++j) {
        const int64_t row = taps[t * width + j];
        if (row < 0) continue;
        add_product(grad_x + row * x.columns + first, upstream, own[j], inputs.columns);
        if (grad_filters)
          add_product(grad_filters + j * x.columns + first, upstream, inputs.row(row).read(scratch).data, inputs.columns);
      }
      if (grad_filters)
        for (int64_t i = 0; i < inputs.columns; ++i) grad_filters[width * x.columns + first + i] += upstream[i];
    }
  });
}
