// What Python calls for each packed format: see ops/packed.py. All three functions follow from the format's decoder.
#include <iterator>
#include <type_traits>
#include <utility>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "dots.h"
#include "product.h"

#pragma GCC diagnostic ignored "-Wpsabi"  // vectors pass only between functions of one instruction set

#define METHOD inline __attribute__((always_inline))
#define APART __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 8")
#define ROLLED _Pragma("GCC unroll 1")

namespace {

constexpr int kRun = 32, kGroup = 8;
constexpr int kMostLevel = 4096, kMostInput = 16383;  // so that a run's 32 products fit in 32 bits

// ggml's numbers.
enum Type { F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14,
            BF16 = 30, MXFP4 = 39 };

// The layouts, with `width` outputs and `depth` inputs. Each is explained in its file of ops/.
struct Blocks {
  int64_t width, depth;
  const uint8_t* qweight;
  const int32_t* runs;
  int64_t type;
};

struct Codebook {
  int64_t width, depth;
  const uint8_t* qweight;
  const float* code;
  const void* absmax;
  const float *nested_code, *nested_absmax, *offset;
  int64_t block_size, nested_size;  // powers of two

  METHOD float scale_at(int64_t index) const {
    const int64_t block = index >> __builtin_ctzll(block_size);
    if (!nested_code) return static_cast<const float*>(absmax)[block];
    const float step = nested_code[static_cast<const uint8_t*>(absmax)[block]];
    // A fused multiply-add would round otherwise than bitsandbytes does.
    const volatile float scaled = step * nested_absmax[block >> __builtin_ctzll(nested_size)];
    return scaled + *offset;
  }
  METHOD float weight_at(int64_t index) const {
    return scale_at(index) * code[qweight[index / 2] >> (index % 2 ? 0 : 4) & 15];
  }
};

struct Fp8 {
  int64_t width, depth;
  const uint8_t* qweight;
  const float* tile_scales;
  int64_t tile_height, tile_width;
};

struct Gptq {
  int64_t width, depth;
  const uint32_t *qweight, *qzeros;
  const void* scales;
  const int32_t* g_idx;
  int64_t bits, group_size, field_shift, word_shift, scale_type, groups = parts_of(depth, group_size);

  METHOD int64_t group_of(int64_t k) const {
    return g_idx ? std::clamp<int64_t>(g_idx[k], 0, groups - 1) : uint32_t(k) / uint32_t(group_size);
  }
};

template <typename Layout>
struct Methods {
  void (*read)(const Layout& layer, Block out, int64_t top, int64_t height, int64_t left, int64_t width);
  void (*multiply)(Block out, const Layout& layer, const Matrix& x, int64_t left, int64_t count);
};

namespace portable {
#include "kernels.h"
}

#ifdef __x86_64__
#define WITH_AVX2
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,bmi,bmi2"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c,bmi,bmi2")
#endif
namespace avx2 {
#include "kernels.h"
}
#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

// As torch's own kernels, it obeys ATEN_CPU_CAPABILITY. Every CPU with AVX2 has F16C and BMI.
bool has_avx2() {
  const char* limit = std::getenv("ATEN_CPU_CAPABILITY");
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2") &&
         !(limit && !std::strcmp(limit, "default"));
}
#endif

template <typename Layout>
Methods<Layout> methods_of(const Layout& layer) {
#ifdef __x86_64__
  static const bool is_fast = has_avx2();
  if (is_fast) return avx2::methods_of(layer);
#endif
  return portable::methods_of(layer);
}

// `out` has the first rows of the weight, as it is stored.
template <typename Layout>
void dequantize(const Matrix& out, const Layout& layer, int64_t threads) {
  const int64_t height = std::is_same_v<Layout, Gptq> ? 128 : 8, width = std::is_same_v<Layout, Gptq> ? 512 : 2048;
  const int64_t across = parts_of(out.columns, width);
  const auto read = methods_of(layer).read;
  for_each_row(parts_of(out.rows, height) * across, height * std::min(width, out.columns), threads, [&](int64_t index) {
    Scratch scratch;
    const int64_t top = index / across * height, left = index % across * width;
    const Matrix part = out.part(top, height, left, width);
    const Block values = part.target(scratch);
    read(layer, values, top, part.rows, left, part.columns);
    part.write(values);
  });
}

// out = x W^T + bias, for a few rows. Each thread takes one range of outputs, and prepares x for itself.
template <typename Layout>
void multiply_few(const Matrix& out, const Matrix& x, const Matrix& bias, const Layout& layer, int64_t threads) {
  const int64_t share = round_up(parts_of(layer.width, threads), kSourceStep);
  const auto multiply = methods_of(layer).multiply;
  for_each_row(parts_of(layer.width, share), share * layer.depth, threads, [&](int64_t index) {
    Scratch scratch;
    const Matrix part = out.part(0, out.rows, index * share, share);
    const Block sums = part.target(scratch);
    multiply(sums, layer, x, index * share, part.columns);
    if (bias.data) bias.part(0, out.rows, index * share, share).add_to(sums);
    part.write(sums);
  });
}

// out = x W + addend, or with `transposes`, x W^T + addend. The kit's int16 product decodes W as it packs its panels.
template <typename Layout>
void multiply_many(const Matrix& out, const Matrix& x, const Matrix& addend, bool transposes, Multiply* multiply,
                   const Layout& layer, int64_t threads) {
  const auto read = [&, method = methods_of(layer).read](auto... tile) { method(layer, tile...); };
  const Source weight = std::is_same_v<Layout, Gptq> ? source_of(read, layer.depth, layer.width).transposed()
                                                     : source_of(read, layer.width, layer.depth);
  multiply(out, source_of(x), weight.transposed(transposes), addend, 1, threads);
}

}  // namespace

// `layer` is made from the parameters that follow it, which are the fields of the format's class.
#define EXPORT_FORMAT(name, layer, ...)                                                                                \
  EXPORTED(void, name##_dequantize, const Matrix& out, int64_t width, int64_t depth, __VA_ARGS__, int64_t threads) {   \
    dequantize(out, layer, threads);                                                                                   \
  }                                                                                                                    \
  EXPORTED(void, name##_multiply, const Matrix& out, const Matrix& x, const Matrix& bias, int64_t width,               \
           int64_t depth, __VA_ARGS__, int64_t threads) {                                                              \
    multiply_few(out, x, bias, layer, threads);                                                                        \
  }                                                                                                                    \
  EXPORTED(void, name##_int16_product, const Matrix& out, const Matrix& x, const Matrix& addend, int64_t transposes,   \
           Multiply* multiply, int64_t width, int64_t depth, __VA_ARGS__, int64_t threads) {                           \
    multiply_many(out, x, addend, transposes, multiply, layer, threads);                                               \
  }

EXPORT_FORMAT(blocks, (Blocks{width, depth, qweight, runs, type}),
              const uint8_t* qweight, const int32_t* runs, int64_t type, int64_t block_weights, int64_t block_bytes)

EXPORT_FORMAT(codebook,
              (Codebook{width, depth, qweight, code, absmax, nested_code, nested_absmax, offset, block_size, nested_size}),
              const uint8_t* qweight, const float* code, const void* absmax, const float* nested_code,
              const float* nested_absmax, const float* offset, int64_t block_size, int64_t nested_size)

EXPORT_FORMAT(fp8, (Fp8{width, depth, qweight, scales, tile_height, tile_width}),
              const uint8_t* qweight, const float* scales, int64_t tile_height, int64_t tile_width)

EXPORT_FORMAT(gptq,
              (Gptq{width, depth, qweight, qzeros, scales, g_idx, bits, group_size, field_shift, word_shift, scale_type}),
              const uint32_t* qweight, const uint32_t* qzeros, const void* scales, const int32_t* g_idx, int64_t bits,
              int64_t group_size, int64_t field_shift, int64_t word_shift, int64_t scale_type)
