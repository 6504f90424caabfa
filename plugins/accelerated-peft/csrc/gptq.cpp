// See ops/gptq.py for the layout.
#include <vector>

#include "matrix.h"

namespace {

struct Layer {
  int64_t bits, group_size, groups, width;
  const uint32_t* qweight;
  const float* scales;
  const int32_t* g_idx;
  const float* zeros;  // unpacked, in the shape of `scales`
};

constexpr int64_t kSlab = 512;  // output columns at a time
constexpr int64_t kDepth = 8;   // inputs that are decoded before they are multiplied

template <int Bits>
INLINE void unpack_zeros_of(float* out, const uint32_t* words, int64_t width, uint32_t field_shift, uint32_t word_shift) {
  for (int64_t n = 0; n < width; ++n) {
    const uint64_t bit = n * Bits;
    uint32_t field = (words[bit / 32] + word_shift) >> bit % 32;
    if (32 % Bits && bit % 32 + Bits > 32) field |= words[bit / 32 + 1] << (32 - bit % 32);
    out[n] = static_cast<int32_t>((field + field_shift) & ((1 << Bits) - 1));
  }
}

std::vector<float> unpack_zeros(const uint32_t* qzeros, int64_t bits, int64_t groups, int64_t width,
                                int64_t field_shift, int64_t word_shift, int64_t threads) {
  std::vector<float> zeros(groups * width);
  const auto unpack = bits == 2 ? unpack_zeros_of<2> : bits == 3 ? unpack_zeros_of<3> : bits == 4 ? unpack_zeros_of<4> : unpack_zeros_of<8>;
  for_each_row(groups, width, threads, [&](int64_t group) {
    unpack(&zeros[group * width], qzeros + group * ((width * bits + 31) / 32), width, field_shift, word_shift);
  });
  return zeros;
}

// The weights from input k to `count` outputs.
INLINE void decode(float* __restrict out, const Layer& layer, int64_t k, int64_t left, int64_t count) {
  const int64_t group = layer.g_idx ? layer.g_idx[k] : static_cast<uint32_t>(k) / static_cast<uint32_t>(layer.group_size);
  const int64_t start = std::clamp<int64_t>(group, 0, layer.groups - 1) * layer.width + left;
  const float *scales = layer.scales + start, *zeros = layer.zeros + start;
  const uint32_t shift = k * layer.bits % 32, mask = (1u << layer.bits) - 1;
  const uint32_t* low = layer.qweight + k * layer.bits / 32 * layer.width + left;
  if (shift + layer.bits <= 32) {
#pragma omp simd
    for (int64_t n = 0; n < count; ++n) out[n] = (static_cast<int32_t>(low[n] >> shift & mask) - zeros[n]) * scales[n];
  } else {
    const uint32_t* high = low + layer.width;
#pragma omp simd
    for (int64_t n = 0; n < count; ++n)
      out[n] = (static_cast<int32_t>((low[n] >> shift | high[n] << (32 - shift)) & mask) - zeros[n]) * scales[n];
  }
}

VECTORISED void decode_row(float* out, const Layer& layer, int64_t k) { decode(out, layer, k, 0, layer.width); }

VECTORISED void multiply_slab(float* out, const float* x, int64_t stride, int64_t rows, int64_t depth,
                              const Layer& layer, int64_t left, int64_t count) {
  alignas(64) float tile[kDepth][kSlab] = {};
  for (int64_t row = 0; row < rows; ++row) std::fill_n(out + row * layer.width + left, count, 0.0f);
  for (int64_t top = 0; top < depth; top += kDepth) {
    const int64_t height = std::min(kDepth, depth - top);
    for (int64_t k = 0; k < height; ++k) decode(tile[k], layer, top + k, left, count);
    for (int64_t row = 0; row < rows; ++row) {
      float factors[kDepth] = {};
      std::copy_n(x + row * stride + top, height, factors);
      float* __restrict sums = out + row * layer.width + left;
#pragma omp simd
      for (int64_t n = 0; n < count; ++n) {
        float sum = 0;
#pragma GCC unroll 8
        for (int64_t k = 0; k < kDepth; ++k) sum += factors[k] * tile[k][n];
        sums[n] += sum;
      }
    }
  }
}

}  // namespace

EXPORTED(void, gptq_dequantize, const Matrix& out, int64_t width, int64_t depth, const uint32_t* qweight,
         const uint32_t* qzeros, const float* scales, const int32_t* g_idx, int64_t bits, int64_t group_size,
         int64_t field_shift, int64_t word_shift, int64_t threads) {
  const int64_t groups = parts_of(depth, group_size);
  const auto zeros = unpack_zeros(qzeros, bits, groups, width, field_shift, word_shift, threads);
  const Layer layer{bits, group_size, groups, width, qweight, scales, g_idx, zeros.data()};
  for_each_row(out.rows, width, threads, [&](int64_t k) {
    Scratch scratch;
    const Block values = out.row(k).target(scratch);
    decode_row(values.data, layer, k);
    out.row(k).write(values);
  });
}

EXPORTED(void, gptq_multiply, float* out, const float* x, int64_t stride, int64_t rows, int64_t width, int64_t depth,
         const uint32_t* qweight, const uint32_t* qzeros, const float* scales, const int32_t* g_idx, int64_t bits,
         int64_t group_size, int64_t field_shift, int64_t word_shift, int64_t threads) {
  const int64_t groups = parts_of(depth, group_size);
  const auto zeros = unpack_zeros(qzeros, bits, groups, width, field_shift, word_shift, threads);
  const Layer layer{bits, group_size, groups, width, qweight, scales, g_idx, zeros.data()};
  // Each thread gets the same number of slabs.
  const int64_t slabs = round_up(width, kSlab * threads) / kSlab;
  const int64_t slab = round_up(round_up(width, slabs) / slabs, 16);
  for_each_row(round_up(width, slab) / slab, depth * slab, threads, [&](int64_t part) {
    multiply_slab(out, x, stride, rows, depth, layer, part * slab, std::min(slab, width - part * slab));
  });
}
