// All that depends on the instruction set. packed.cpp includes it once for each, so it has no guard.
#include "simd.h"
#include "decoders.h"
#include "few_rows.h"
#include "gptq.h"

template <typename Format, typename Layout>
void read_as_format(const Layout& layer, Block out, int64_t top, int64_t height, int64_t left, int64_t width) {
  read_tile(Format{layer}, out, top, height, left, width);
}

template <typename Format, typename Layout>
void multiply_as_format(Block out, const Layout& layer, const Matrix& x, int64_t left, int64_t count) {
  multiply_few(out, Format{layer}, x, left, count);
}

template <typename Format, typename Layout>
constexpr Methods<Layout> kMethods{read_as_format<Format, Layout>, multiply_as_format<Format, Layout>};

Methods<Gptq> methods_of(const Gptq&) { return kMethods<Gptq, Gptq>; }
Methods<Fp8> methods_of(const Fp8&) { return kMethods<Fp8Decoder, Fp8>; }

// The weight's runs stay as they are stored, and the inputs move instead.
template <typename Format>
void multiply_blocks(Block out, const Blocks& layer, const Matrix& x, int64_t left, int64_t count) {
  Scratch scratch;
  Format format{layer};
  Matrix moved = x;
  if (layer.runs) {
    moved.data = reinterpret_cast<char*>(scratch.take(x.rows * x.columns)), moved.stride = x.columns;
    for (int64_t row = 0; row < x.rows; ++row)
      for (int64_t k = 0; k < x.columns; k += kRun)
        std::memcpy(moved.at(row, format.stored_run(k / kRun) * kRun), x.at(row, k), kRun * x.itemsize);
    format.runs = nullptr;
  }
  if constexpr (Format::kHasLevels) {
    multiply_few(out, format, moved, left, count);
  } else {
    const Matrix weight{(char*)format.group(left, 0), count, layer.depth, layer.depth, layer.type == F32 ? 4 : 2};
    multiply_dense(out, dots_with(scratch, moved), weight, layer.type == F16, x.rows);
  }
}

Methods<Blocks> methods_of(const Blocks& layer) {
#define CASE(type, runs, bytes) \
  case type: return {read_as_format<BlockDecoder<type, runs, bytes>>, multiply_blocks<BlockDecoder<type, runs, bytes>>}
  switch (Type(layer.type)) {
    CASE(F32, 1, 128); CASE(F16, 1, 64); CASE(BF16, 1, 64); CASE(Q4_0, 1, 18); CASE(Q4_1, 1, 20); CASE(Q5_0, 1, 22);
    CASE(Q5_1, 1, 24); CASE(Q8_0, 1, 34); CASE(Q4_K, 8, 144); CASE(Q5_K, 8, 176); CASE(Q6_K, 8, 210); CASE(MXFP4, 1, 17);
  }
  return {};
}

// Where rows aren't whole runs, the weight is read as one long row, and the ends of a tile's rows one by one.
void read_ragged(const Codebook& layer, Block out, int64_t top, int64_t height, int64_t left, int64_t width) {
  CodebookDecoder flat{layer};
  flat.depth = layer.width * layer.depth;
  for (int64_t i = 0; i < height; ++i) {
    const int64_t start = (top + i) * layer.depth + left;
    const int64_t head = std::min(round_up(start, kRun) - start, width), body = (width - head) / kRun * kRun;
    read_tile(flat, out.from(i, head), 0, 1, start + head, body);
    for (int64_t k = 0; k < head; ++k) out[i][k] = layer.weight_at(start + k);
    for (int64_t k = head + body; k < width; ++k) out[i][k] = layer.weight_at(start + k);
  }
}

void multiply_codebook(Block out, const Codebook& layer, const Matrix& x, int64_t left, int64_t count) {
  const CodebookDecoder exact{layer};
#ifdef WITH_AVX2
  float largest = 0, total = 0;
  for (int i = 0; i < 16; ++i) largest = std::max(largest, std::fabs(layer.code[i])), total += layer.code[i];
  if (x.itemsize == 2 && std::isnormal(kMostLevel / largest) && std::isfinite(total) &&
      multiply_rounded(out, RoundedCodebookDecoder(exact, largest), x, left, count))
    return;
#endif
  multiply_few(out, exact, x, left, count);
}

Methods<Codebook> methods_of(const Codebook& layer) {
  return {layer.depth % kRun ? read_ragged : read_as_format<CodebookDecoder, Codebook>, multiply_codebook};
}
