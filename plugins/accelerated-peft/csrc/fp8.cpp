// See ops/fp8.py for the layout.
#include "by_output.h"

namespace {

struct Layer {
  int64_t depth, tile_height, tile_width;
  const uint8_t* qweight;
  const float* scales;
};

INLINE float from_e4m3(uint32_t byte) {
  const int32_t size = byte & 127;
  const float normal = from_bits(size == 127 ? 0x7fc00000 : (size << 20) + (120 << 23));
  return with_sign(size < 8 ? size * 0x1p-9f : normal, byte >> 7);
}

VECTORISED void decode_row(float* __restrict out, const Layer layer, int64_t row) {
  const uint8_t* __restrict bytes = layer.qweight + row * layer.depth;
  const float* scales = layer.scales + row / layer.tile_height * parts_of(layer.depth, layer.tile_width);
  for (int64_t start = 0; start < layer.depth; start += layer.tile_width) {
    const float scale = *scales++;
    for (int64_t k = start; k < std::min(start + layer.tile_width, layer.depth); k += 32) {
#pragma omp simd
      for (int i = 0; i < 32; ++i) out[k + i] = scale * from_e4m3(bytes[k + i]);
    }
  }
}

}  // namespace

EXPORTED(void, fp8_dequantize, const Matrix& out, int64_t width, int64_t depth, const uint8_t* qweight,
         const float* scales, int64_t tile_height, int64_t tile_width, int64_t threads) {
  const Layer layer{depth, tile_height, tile_width, qweight, scales};
  dequantize_rows(out, threads, [&](float* values, int64_t row) { decode_row(values, layer, row); });
}

EXPORTED(void, fp8_multiply, float* out, const float* x, int64_t stride, int64_t rows, int64_t width, int64_t depth,
         const uint8_t* qweight, const float* scales, int64_t tile_height, int64_t tile_width, int64_t threads) {
  const Layer layer{depth, tile_height, tile_width, qweight, scales};
  multiply_rows(out, x, stride, rows, width, depth, threads,
                [&](float* values, int64_t row) { decode_row(values, layer, row); });
}
