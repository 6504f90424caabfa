// See ops/codebook.py for the layout.
#include "by_output.h"

namespace {

struct Layer {
  int64_t block_size, nested_size;  // powers of two
  const uint8_t* qweight;
  const float* code;
  const void* absmax;
  const float *nested_code, *nested_absmax, *offset;

  float scale(int64_t block) const {
    if (!nested_code) return static_cast<const float*>(absmax)[block];
    const float step = nested_code[static_cast<const uint8_t*>(absmax)[block]];
    return step * nested_absmax[block >> __builtin_ctzll(nested_size)] + *offset;
  }
};

constexpr int64_t kChunk = 4096;  // the largest block

INLINE float look_up(const Layer& layer, int64_t index) {
  return layer.code[layer.qweight[index / 2] >> (index % 2 ? 0 : 4) & 15];
}

// Eight weights from a multiple of eight.
INLINE void decode_eight(float* out, const Layer& layer, int64_t start, float scale) {
#if defined(__x86_64__) && !defined(__clang__)
  typedef uint32_t Indices __attribute__((vector_size(32)));
  uint32_t word;
  std::memcpy(&word, layer.qweight + start / 2, sizeof word);
  const Lanes* code = reinterpret_cast<const Lanes*>(layer.code);
  // A shuffle reads only the low four bits of each index.
  *reinterpret_cast<Lanes*>(out) = scale * __builtin_shuffle(code[0], code[1], word >> Indices{4, 0, 12, 8, 20, 16, 28, 24});
#else
  for (int i = 0; i < 4; ++i) {
    const uint8_t pair = layer.qweight[start / 2 + i];
    out[2 * i] = scale * layer.code[pair >> 4];
    out[2 * i + 1] = scale * layer.code[pair & 15];
  }
#endif
}

// `start` is the first weight of a block.
VECTORISED void decode(float* __restrict out, const Layer layer, int64_t start, int64_t count) {
  int64_t block = start >> __builtin_ctzll(layer.block_size);
  for (int64_t i = 0; i < count; ++block) {
    const float scale = layer.scale(block);
    const int64_t end = std::min(i + layer.block_size, count);
    for (; i + 8 <= end; i += 8) decode_eight(out + i, layer, start + i, scale);
    for (; i < end; ++i) out[i] = scale * look_up(layer, start + i);
  }
}

}  // namespace

// Blocks may cross the rows of `out`, which lie end to end.
EXPORTED(void, codebook_dequantize, const Matrix& out, int64_t width, int64_t depth, const uint8_t* qweight,
         const float* code, const void* absmax, const float* nested_code, const float* nested_absmax,
         const float* offset, int64_t block_size, int64_t nested_size, int64_t threads) {
  const Layer layer{block_size, nested_size, qweight, code, absmax, nested_code, nested_absmax, offset};
  const Matrix flat{out.data, 1, out.rows * depth, out.rows * depth, out.itemsize};
  for_each_row(parts_of(flat.columns, kChunk), kChunk, threads, [&](int64_t chunk) {
    Scratch scratch;
    const Matrix part = flat.part(0, 1, chunk * kChunk, kChunk);
    const Block values = part.target(scratch);
    decode(values.data, layer, chunk * kChunk, part.columns);
    part.write(values);
  });
}

// `depth` is a whole number of blocks.
EXPORTED(void, codebook_multiply, float* out, const float* x, int64_t stride, int64_t rows, int64_t width,
         int64_t depth, const uint8_t* qweight, const float* code, const void* absmax, const float* nested_code,
         const float* nested_absmax, const float* offset, int64_t block_size, int64_t nested_size, int64_t threads) {
  const Layer layer{block_size, nested_size, qweight, code, absmax, nested_code, nested_absmax, offset};
  multiply_rows(out, x, stride, rows, width, depth, threads,
                [&](float* values, int64_t row) { decode(values, layer, row * depth, depth); });
}
