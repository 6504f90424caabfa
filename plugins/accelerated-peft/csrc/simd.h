// The vector operations that the decoders need and compilers don't find by themselves: for AVX2, and as plain loops.

typedef uint8_t Bytes __attribute__((vector_size(32), aligned(1), may_alias));
typedef int16_t Shorts __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint16_t Unsigned __attribute__((vector_size(32), aligned(1), may_alias));
typedef int32_t Ints __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint16_t Halves __attribute__((vector_size(16), aligned(1), may_alias));

// A run as integers: its even weights, and then its odd ones.
struct Levels {
  Shorts parts[2];
};

// A run as floats, in order.
struct Values {
  Lanes parts[4];
};

template <typename Value>
INLINE Value read_as(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

INLINE Bytes bytes_at(const void* address) { return *static_cast<const Bytes*>(address); }
INLINE Lanes& lanes_at(float* address) { return *reinterpret_cast<Lanes*>(address); }
INLINE Lanes floats_of(Ints values) { return __builtin_convertvector(values, Lanes); }

// The `bits` bits of each byte that begin at bit `from`, moved to bit `to`.
INLINE Bytes field(Bytes bytes, int from, int bits, int to = 0) {
  return Bytes(from > to ? Words(bytes) >> (from - to) : Words(bytes) << (to - from)) & uint8_t(((1 << bits) - 1) << to);
}

#ifdef WITH_AVX2

INLINE Bytes twice(const void* address) {
  return Bytes(_mm256_broadcastsi128_si256(__m128i(*static_cast<const Halves*>(address))));
}
INLINE Bytes pick(Bytes table, Bytes indices) { return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices))); }
INLINE Ints widen(Halves values) { return Ints(_mm256_cvtepi16_epi32(__m128i(values))); }
INLINE Ints widen(uint64_t bytes) { return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes))); }
INLINE Halves half_of(Shorts values, int which) {
  return Halves(which ? _mm256_extracti128_si256(__m256i(values), 1) : _mm256_castsi256_si128(__m256i(values)));
}
INLINE Levels interleave(Bytes low, Bytes high) {
  return {Shorts(_mm256_unpacklo_epi8(__m256i(low), __m256i(high))),
          Shorts(_mm256_unpackhi_epi8(__m256i(low), __m256i(high)))};
}
INLINE Shorts interleave(Shorts even, Shorts odd, int which) {
  return Shorts(which ? _mm256_unpackhi_epi16(__m256i(even), __m256i(odd))
                      : _mm256_unpacklo_epi16(__m256i(even), __m256i(odd)));
}
INLINE Bytes is_set(Bytes bytes, Bytes bits) { return Bytes((bytes & bits) == bits); }
INLINE Shorts high_products(Shorts a, Shorts b) { return Shorts(_mm256_mulhi_epi16(__m256i(a), __m256i(b))); }
INLINE Lanes from_halves(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
INLINE Lanes look_up(const float* table, Ints indices) {
  const auto low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), __m256i(indices));
  const auto high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), __m256i(indices));
  return _mm256_blendv_ps(low, high, __m256(indices << 28));
}

#else

// A vector whose lane i is `value`.
#define EACH_LANE(Vector, value)                                                  \
  std::remove_reference_t<decltype(Vector{}[0])> lanes[sizeof(Vector) / sizeof(Vector{}[0])]; \
  for (size_t i = 0; i < std::size(lanes); ++i) lanes[i] = value;                 \
  return read_as<Vector>(lanes)

INLINE Bytes twice(const void* address) { EACH_LANE(Bytes, static_cast<const uint8_t*>(address)[i % 16]); }
INLINE Bytes pick(Bytes table, Bytes indices) {
  EACH_LANE(Bytes, indices[i] & 128 ? 0 : table[i / 16 * 16 + indices[i] % 16]);
}
INLINE Ints widen(Halves values) { EACH_LANE(Ints, int16_t(values[i])); }
INLINE Ints widen(uint64_t bytes) { EACH_LANE(Ints, bytes >> 8 * i & 255); }
INLINE Halves half_of(Shorts values, int which) { EACH_LANE(Halves, values[8 * which + i]); }
INLINE Shorts interleave(Shorts even, Shorts odd, int which) {
  EACH_LANE(Shorts, (i % 2 ? odd : even)[(i & 8) + 4 * which + i % 8 / 2]);
}
INLINE Bytes is_set(Bytes bytes, Bytes bits) { EACH_LANE(Bytes, bytes[i] & bits[i] ? 255 : 0); }
INLINE Shorts high_products(Shorts a, Shorts b) { EACH_LANE(Shorts, a[i] * b[i] >> 16); }
INLINE Lanes look_up(const float* table, Ints indices) { EACH_LANE(Lanes, table[indices[i] & 15]); }

// Subnormal scales are common, and go by way of an integer, since some CPUs crawl on subnormal floats.
INLINE float from_half(uint32_t half) {
  const int32_t size = half & 0x7fff, bits = (size << 13) + (size >= 0x7c00 ? 224 << 23 : 112 << 23);
  const float value = size < 0x400 ? size * 0x1p-24f : read_as<float>(&bits);
  return half >> 15 ? -value : value;
}
INLINE Lanes from_halves(Halves halves) { EACH_LANE(Lanes, from_half(halves[i])); }

#endif

INLINE Levels split(Bytes bytes) { return {Shorts(bytes) & 255, Shorts(Unsigned(bytes) >> 8)}; }
INLINE Levels split_signed(Bytes bytes) { return {Shorts(Unsigned(bytes) << 8) >> 8, Shorts(bytes) >> 8}; }
INLINE Levels split_raised(Bytes bytes) { return {Shorts(Unsigned(bytes) << 8), Shorts(bytes) & ~255}; }  // times 256

// Eight of a run's levels, in order.
INLINE Halves part_of(const Levels& levels, int part) {
  return half_of(interleave(levels.parts[0], levels.parts[1], part % 2), part / 2);
}
