// Branch-free float32 maths that the compiler can vectorise, and the loop that spreads rows over threads.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

// Begins a function that Python calls: `EXPORTED(void, scale, float* x, float factor, int64_t threads) { ... }`.
// Its parameter list is exported too, as text, and the kit's native.py converts the arguments by it.
#define EXPORTED(result, name, ...)                                                                \
  extern "C" __attribute__((visibility("default"))) const char name##_parameters[] = #__VA_ARGS__; \
  extern "C" __attribute__((visibility("default"))) result name(__VA_ARGS__)

#define INLINE static inline __attribute__((always_inline))

// One copy of the function for each vector width; the loader picks. Elsewhere (aarch64) the baseline has vectors.
// The loader reads no variable, so a benchmark that holds a newer CPU to AVX2 builds with -DAVX2_ONLY.
#ifdef AVX2_ONLY
#define VECTORISED static __attribute__((target_clones("arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define VECTORISED static __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__) && (!defined(__clang__) || __clang_major__ >= 14)
#define VECTORISED static __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED static
#endif

typedef float Lanes __attribute__((vector_size(32), aligned(4), may_alias));

constexpr int64_t kLine = 16;  // floats in a cache line

INLINE int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }
INLINE int64_t parts_of(int64_t value, int64_t size) { return (value + size - 1) / size; }

// `keep ? value : 0` for a `keep` of 0 or 1, in a form that every compiler vectorises.
INLINE float kept(float value, uint8_t keep) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  bits &= -uint32_t(keep);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <typename Body>
static void for_each_row(int64_t rows, int64_t width, int64_t threads, Body body) {
  [[maybe_unused]] const bool worth_threads = rows * width >= 1 << 15;
#pragma omp parallel for schedule(static) num_threads(threads) if (worth_threads)
  for (int64_t row = 0; row < rows; ++row) body(row);
}

// e^x = 2^n e^r, with |r| <= ln(2)/2 and e^r from a minimax polynomial, within 1e-7. Its terms are summed in pairs,
// since the length of the chain limits the speed. Below 1e-30 the result is zero, and above 1e30 infinite, which keeps
// subnormal numbers, on which some CPUs crawl, out of the matrix products that follow.
INLINE float exp_of(float x) {
  constexpr float kRounder = 12582912.0f + 127;  // 1.5 * 2^23 leaves the nearest integer in the low bits; 127 biases it
  const float shifted = x * 1.44269504f + kRounder;
  const float r = x - (shifted - kRounder) * 0.693147181f, square = r * r;
  const float tail = (0.499991477f + r * 0.166676372f) + square * (0.0418980978f + r * 0.00829028338f);
  uint32_t bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits <<= 23;
  float power;
  std::memcpy(&power, &bits, sizeof power);
  const float result = x > 69.0f ? INFINITY : ((1.0f + r * 0.999999702f) + square * tail) * power;
  return x < -69.0f ? 0.0f : result;
}

INLINE float sigmoid_of(float x) {
  const float small = exp_of(-std::fabs(x));
  return (x < 0.0f ? small : 1.0f) / (1.0f + small);
}

INLINE float tanh_of(float x) {
  // Near zero the exponential form cancels, so the series takes over.
  const float square = x * x;
  const float series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835))));
  const float small = exp_of(-2.0f * std::fabs(x));
  return square < 0.0625f ? series : std::copysign((1.0f - small) / (1.0f + small), x);
}
