// See ops/blocks.py for the layout.
#include "by_output.h"

namespace {

enum Type { F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14,
            BF16 = 30, MXFP4 = 39 };

constexpr int kRun = 32;

struct Layer {
  int64_t type, weights, size;
  const uint8_t* qweight;
  const int32_t* runs;
};

typedef uint16_t Half __attribute__((aligned(1), may_alias));
typedef uint32_t Word __attribute__((aligned(1), may_alias));

// Subnormal scales are common, and go by way of an integer, since some CPUs crawl on subnormal floats.
INLINE float from_half(uint32_t half) {
  const int32_t size = half & 0x7fff;
  const float normal = from_bits((size << 13) + (size >= 0x7c00 ? 224 << 23 : 112 << 23));
  return with_sign(size < 0x400 ? size * 0x1p-24f : normal, half >> 15);
}

// Twice the value, so that it is whole.
INLINE float from_e2m1(int32_t code) {
  return with_sign(int32_t(0xc8643210u >> 4 * (code & 7) & 15), code >> 3);
}

INLINE float half_at(const uint8_t* bytes) { return from_half(*reinterpret_cast<const Half*>(bytes)); }

#define EACH(count) _Pragma("omp simd") for (int i = 0; i < count; ++i)

// Run number `run` of a block.
template <int Type>
INLINE void decode_run(float* __restrict out, const uint8_t* __restrict block, int run) {
  if constexpr (Type == F32) {
    std::memcpy(out, block, kRun * sizeof(float));
  } else if constexpr (Type == F16 || Type == BF16) {
    const Half* values = reinterpret_cast<const Half*>(block);
    EACH(kRun) out[i] = Type == F16 ? from_half(values[i]) : from_bits(uint32_t(values[i]) << 16);
  } else if constexpr (Type == Q8_0) {
    const float scale = half_at(block);
    EACH(kRun) out[i] = scale * int8_t(block[2 + i]);
  } else if constexpr (Type == MXFP4) {
    const float scale = from_bits(block[0] < 2 ? 1u << (21 + block[0]) : (block[0] - 1u) << 23);
    EACH(16) out[i] = scale * from_e2m1(block[1 + i] & 15), out[16 + i] = scale * from_e2m1(block[1 + i] >> 4);
  } else if constexpr (Type == Q6_K) {
    const uint8_t *low = block + run / 4 * 64 + run % 2 * 32, *high = block + 128 + run / 4 * 32;
    const int low_shift = run / 2 % 2 * 4, high_shift = run % 4 * 2;
    const float first = half_at(block + 208) * int8_t(block[192 + 2 * run]);
    const float second = half_at(block + 208) * int8_t(block[193 + 2 * run]);
    EACH(kRun) out[i] = (i < 16 ? first : second) * (((low[i] >> low_shift & 15) | (high[i] >> high_shift & 3) << 4) - 32);
  } else if constexpr (Type == Q4_K || Type == Q5_K) {
    const uint8_t *own = block + 4 + run % 4, *low = block + (Type == Q4_K ? 16 : 48) + run / 2 * 32;
    const float scale = half_at(block) * (run < 4 ? own[0] & 63 : (own[8] & 15) | own[0] >> 6 << 4);
    const float offset = half_at(block + 2) * (run < 4 ? own[4] & 63 : own[8] >> 4 | own[4] >> 6 << 4);
    const int shift = run % 2 * 4;
    EACH(kRun) out[i] = scale * ((low[i] >> shift & 15) | (Type == Q5_K ? (block[16 + i] >> run & 1) << 4 : 0)) - offset;
  } else {
    constexpr bool kHasOffset = Type == Q4_1 || Type == Q5_1, kHasFifth = Type == Q5_0 || Type == Q5_1;
    const uint8_t* low = block + 2 + 2 * kHasOffset + 4 * kHasFifth;
    const uint32_t fifth = kHasFifth ? *reinterpret_cast<const Word*>(low - 4) : 0;
    const float scale = half_at(block), offset = kHasOffset ? half_at(block + 2) : scale * (kHasFifth ? -16 : -8);
    EACH(16) {
      out[i] = scale * int32_t((low[i] & 15) | (fifth >> i & 1) << 4) + offset;
      out[16 + i] = scale * int32_t(low[i] >> 4 | (fifth >> 16 >> i & 1) << 4) + offset;
    }
  }
}

template <int Type>
INLINE void decode_row_of(float* out, const Layer& layer, int64_t row, int64_t depth) {
  const uint8_t* blocks = layer.qweight + row * (depth / layer.weights * layer.size);
  const int64_t shift = __builtin_ctzll(layer.weights / kRun), count = depth / kRun;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t run = layer.runs ? std::clamp<int64_t>(layer.runs[i], 0, count - 1) : i;
    decode_run<Type>(out + i * kRun, blocks + (run >> shift) * layer.size, run & ((1 << shift) - 1));
  }
}

VECTORISED void decode_row(float* out, const Layer layer, int64_t row, int64_t depth) {
#define CASE(type) case type: return decode_row_of<type>(out, layer, row, depth)
  switch (layer.type) {
    CASE(F32); CASE(F16); CASE(BF16); CASE(Q4_0); CASE(Q4_1); CASE(Q5_0); CASE(Q5_1); CASE(Q8_0);
    CASE(Q4_K); CASE(Q5_K); CASE(Q6_K); CASE(MXFP4);
  }
}

}  // namespace

EXPORTED(void, blocks_dequantize, const Matrix& out, int64_t width, int64_t depth, const uint8_t* qweight,
         const int32_t* runs, int64_t type, int64_t weights, int64_t size, int64_t threads) {
  const Layer layer{type, weights, size, qweight, runs};
  dequantize_rows(out, threads, [&](float* values, int64_t row) { decode_row(values, layer, row, depth); });
}

EXPORTED(void, blocks_multiply, float* out, const float* x, int64_t stride, int64_t rows, int64_t width, int64_t depth,
         const uint8_t* qweight, const int32_t* runs, int64_t type, int64_t weights, int64_t size, int64_t threads) {
  const Layer layer{type, weights, size, qweight, runs};
  multiply_rows(out, x, stride, rows, width, depth, threads,
                [&](float* values, int64_t row) { decode_row(values, layer, row, depth); });
}
