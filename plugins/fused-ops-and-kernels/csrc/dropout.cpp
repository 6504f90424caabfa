// torch's CPU generator, MT19937, a whole block at a time. torch takes one number at a time, several times slower.
#include "vector_math.h"

namespace {

constexpr int kWords = 624, kLag = 397;

// The first fields of `Generator.get_state()`. `left - 1` words are still unused.
struct State {
  uint64_t seed;
  int32_t left, is_seeded;
  uint64_t next, words[kWords];
};

INLINE uint32_t twist(uint32_t word, uint32_t following) {
  return ((word & 0x80000000) | (following & 0x7fffffff)) >> 1 ^ (-(following & 1) & 0x9908b0df);
}

INLINE void advance(uint32_t* words) {
  constexpr int kSpan = kWords - kLag;  // so far apart, words don't depend on each other
#pragma omp simd safelen(64)
  for (int i = 0; i < kSpan; ++i) words[i] = words[i + kLag] ^ twist(words[i], words[i + 1]);
#pragma omp simd safelen(64)
  for (int i = kSpan; i < kWords - 1; ++i) words[i] = words[i - kSpan] ^ twist(words[i], words[i + 1]);
  words[kWords - 1] = words[kLag - 1] ^ twist(words[kWords - 1], words[0]);
}

INLINE uint32_t temper(uint32_t word) {
  word ^= word >> 11;
  word ^= word << 7 & 0x9d2c5680;
  word ^= word << 15 & 0xefc60000;
  return word ^ word >> 18;
}

INLINE int32_t high_part(uint32_t word) { return temper(word) & 0x1fffff; }

// Two words make a 53-bit number.
INLINE uint8_t is_below(uint32_t first, uint32_t second, int64_t bound) {
  return (int64_t(high_part(first)) << 32 | temper(second)) < bound;
}

VECTORISED void fill(uint8_t* __restrict keep, int64_t count, int64_t bound, State& state) {
  alignas(64) uint32_t words[kWords];
  std::copy_n(state.words, kWords, words);
  int64_t used = kWords + 1 - state.left;
  const int32_t top = bound >> 32;
  while (count) {
    if (used == kWords) advance(words), used = 0;
    if (used == kWords - 1) {  // a pair that spans two blocks
      const uint32_t first = words[used];
      advance(words);
      *keep++ = is_below(first, words[0], bound);
      used = 1, --count;
    }
    const int64_t pairs = std::min(count, (kWords - used) / 2);
    const uint32_t* pair = words + used;
    int32_t has_tie = 0;  // only then does a second word matter
#pragma omp simd reduction(| : has_tie)
    for (int64_t i = 0; i < pairs; ++i) {
      const int32_t high = high_part(pair[2 * i]);
      keep[i] = high < top, has_tie |= high == top;
    }
    for (int64_t i = 0; has_tie && i < pairs; ++i) keep[i] = is_below(pair[2 * i], pair[2 * i + 1], bound);
    keep += pairs, count -= pairs, used += 2 * pairs;
  }
  std::copy_n(words, kWords, state.words);
  state.next = used, state.left = kWords + 1 - used;
}

}  // namespace

// Each element of `keep` is true with probability `bound / 2^53`.
EXPORTED(void, bernoulli, uint8_t* keep, int64_t count, int64_t bound, State* state, int64_t) {
  fill(keep, count, bound, *state);
}
