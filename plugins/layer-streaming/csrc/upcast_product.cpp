// x W^T for a few float32 rows x and a 16-bit W, which is upcast in registers and never written out.
#include "vector_math.h"

typedef uint16_t Halves __attribute__((vector_size(16), aligned(2), may_alias));
typedef uint32_t Words __attribute__((vector_size(32), aligned(4), may_alias));
constexpr int64_t kLanes = 8, kOutputs = 4;

template <bool kIsBfloat16>
INLINE void upcast(Lanes& out, const uint16_t* stored) {
  const Words bits = __builtin_convertvector(*(const Halves*)stored, Words);
  if (kIsBfloat16) {
    out = (Lanes)(bits << 16);
    return;
  }
  // Move the exponent to float32's bias. Infinities and NaN go further, and a subnormal sheds an implied one.
  const Words size = (bits & 0x7fff) << 13, exponent = bits & 0x7c00;
  const Words normal = size + (112u << 23) + ((Words)(exponent == 0x7c00) & (112u << 23));
  const Words subnormal = (Words)((Lanes)(size + (113u << 23)) - 0x1p-14f), is_small = (Words)(exponent == 0);
  out = (Lanes)((subnormal & is_small) | (normal & ~is_small) | ((bits & 0x8000) << 16));
}

template <bool kIsBfloat16, int kRows, int kColumns>
INLINE void accumulate(Lanes (&sums)[kRows][kColumns], const float* x, int64_t x_stride, const uint16_t* w, int64_t w_stride) {
  for (int column = 0; column < kColumns; ++column) {
    Lanes weights;
    upcast<kIsBfloat16>(weights, w + column * w_stride);
    for (int row = 0; row < kRows; ++row) sums[row][column] += *(const Lanes*)(x + row * x_stride) * weights;
  }
}

template <bool kIsBfloat16, int kRows, int kColumns>
INLINE void micro_tile(float* out, int64_t out_stride, const float* x, int64_t x_stride, const uint16_t* w, int64_t depth) {
  Lanes sums[kRows][kColumns] = {};
  const int64_t whole = depth / kLanes * kLanes;
  for (int64_t k = 0; k < whole; k += kLanes) accumulate<kIsBfloat16>(sums, x + k, x_stride, w + k, depth);
  if (whole < depth) {
    float x_tail[kRows][kLanes] = {};
    uint16_t w_tail[kColumns][kLanes] = {};
    for (int64_t k = whole; k < depth; ++k) {
      for (int row = 0; row < kRows; ++row) x_tail[row][k - whole] = x[row * x_stride + k];
      for (int column = 0; column < kColumns; ++column) w_tail[column][k - whole] = w[column * depth + k];
    }
    accumulate<kIsBfloat16>(sums, x_tail[0], kLanes, w_tail[0], kLanes);
  }
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < kColumns; ++column) {
      const Lanes sum = sums[row][column];
      out[row * out_stride + column] = ((sum[0] + sum[1]) + (sum[2] + sum[3])) + ((sum[4] + sum[5]) + (sum[6] + sum[7]));
    }
  }
}

template <bool kIsBfloat16>
INLINE void strip(float* out, int64_t out_stride, const float* x, int64_t x_stride, int64_t rows, const uint16_t* w,
                  int64_t columns, int64_t depth) {
  for (int64_t row = 0; row < rows;) {
    float* to = out + row * out_stride;
    const float* from = x + row * x_stride;
    if (columns < kOutputs) {
      for (int64_t at = 0; at < columns; ++at) micro_tile<kIsBfloat16, 1, 1>(to + at, out_stride, from, x_stride, w + at * depth, depth);
      row += 1;
    } else if (rows - row >= 4) {
      for (int64_t at = 0; at < kOutputs; at += 2) micro_tile<kIsBfloat16, 4, 2>(to + at, out_stride, from, x_stride, w + at * depth, depth);
      row += 4;
    } else {
      micro_tile<kIsBfloat16, 1, kOutputs>(to, out_stride, from, x_stride, w, depth);
      row += 1;
    }
  }
}

VECTORISED void any_strip(bool is_bfloat16, float* out, int64_t out_stride, const float* x, int64_t x_stride, int64_t rows,
                          const uint16_t* w, int64_t columns, int64_t depth) {
  if (is_bfloat16) return strip<true>(out, out_stride, x, x_stride, rows, w, columns, depth);
  strip<false>(out, out_stride, x, x_stride, rows, w, columns, depth);
}

// `reserved` threads are left to whatever reads the next weights.
EXPORTED(void, upcast_product, float* out, int64_t out_stride, const float* x, int64_t x_stride, int64_t rows,
         const uint16_t* w, int64_t width, int64_t depth, int64_t is_bfloat16, int64_t reserved, int64_t threads) {
  for_each_row(round_up(width, kOutputs) / kOutputs, kOutputs * depth, std::max<int64_t>(1, threads - reserved), [=](int64_t at) {
    const int64_t first = at * kOutputs;
    any_strip(is_bfloat16, out + first, out_stride, x, x_stride, rows, w + first * depth, std::min(kOutputs, width - first), depth);
  });
}
