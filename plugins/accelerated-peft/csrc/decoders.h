// The formats that store each output's weights together. A run is 32 weights, and a group is up to eight runs:
//
//     weight = scale * value - offset, with a scale and an offset for each run
//
// A decoder has `group(output, first)`, the address of the group that begins with run `first`; `scales(output, first,
// count)`; and `levels(group, run)` if its values are integers of at most kMostLevel, or else `values(group, run)`.

struct Scales {
  Lanes scales, offsets = {};
};

struct Decoder {
  static constexpr bool kHasLevels = false, kHasValues = true, kHasOffsets = false, kHasWholeGroups = false;
  int64_t stored_run(int64_t run) const { return run; }
};

// ggml's blocks. See ops/blocks.py.
template <int Type, int BlockRuns, int BlockBytes>
struct BlockDecoder : Blocks {
  static constexpr bool kHasValues = Type == F32 || Type == F16 || Type == BF16, kHasLevels = !kHasValues;
  static constexpr bool kHasOffsets = kHasLevels && Type != Q6_K && Type != Q8_0 && Type != MXFP4;
  static constexpr bool kStoresOffset = Type == Q4_1 || Type == Q5_1, kHasWholeGroups = BlockRuns == kGroup;
  static constexpr int kGroupBytes = kGroup / BlockRuns * BlockBytes;

  int64_t stored_run(int64_t run) const { return runs ? std::clamp<int64_t>(runs[run], 0, depth / kRun - 1) : run; }

  const uint8_t* group(int64_t output, int64_t first) const {
    return qweight + uint64_t(output * (uint64_t(depth) / kRun) + first) / BlockRuns * BlockBytes;
  }

  // The half at this place in the block of each run.
  INLINE Lanes halves(const uint8_t* place, int count) {
    if constexpr (BlockRuns > 1) return from_halves(Halves{} + read_as<uint16_t>(place));
    Halves values = {};
    UNROLLED for (int i = 0; i < kGroup; ++i) if (i < count) values[i] = read_as<uint16_t>(place + i * BlockBytes);
    return from_halves(values);
  }

  // Eight factors of six bits: four in `own`, and four in the halves of `rest` and the top bits of `own`.
  INLINE Lanes factors(uint32_t own, uint32_t rest) {
    return floats_of(widen((own & 0x3f3f3f3f) | uint64_t((rest & 0x0f0f0f0f) | (own >> 2 & 0x30303030)) << 32));
  }

  METHOD Scales scales(int64_t output, int64_t first, int count) const {
    const uint8_t* blocks = group(output, first);
    if constexpr (kHasValues) {
      return {Lanes{} + 1};
    } else if constexpr (Type == MXFP4) {  // half the stored scale, for levels that are twice the values
      Words bits = {};
      for (int i = 0; i < count; ++i) {
        const uint32_t power = blocks[i * BlockBytes];
        bits[i] = power < 2 ? 1 << (21 + power) : (power - 1) << 23;
      }
      return {Lanes(bits)};
    } else if constexpr (Type == Q6_K) {
      return {halves(blocks + 208, count)};
    } else if constexpr (Type == Q4_K || Type == Q5_K) {
      const uint32_t rest = read_as<uint32_t>(blocks + 12);
      const Lanes scales = halves(blocks, count) * factors(read_as<uint32_t>(blocks + 4), rest);
      return {Type == Q4_K ? scales * Lanes{1, 0.0625, 1, 0.0625, 1, 0.0625, 1, 0.0625} : scales,
              halves(blocks + 2, count) * factors(read_as<uint32_t>(blocks + 8), rest >> 4)};
    } else {
      const Lanes scales = halves(blocks, count);
      constexpr float kZero = Type == Q8_0 ? 0 : Type == Q5_0 ? 16 : 8;
      return {scales, kStoresOffset ? -halves(blocks + 2, count) : scales * kZero};
    }
  }

  // The low halves of 16 bytes, and then the high ones.
  INLINE Bytes nibbles(const uint8_t* bytes) { return Bytes(Words(twice(bytes)) >> Words{0, 0, 0, 0, 4, 4, 4, 4}) & 15; }

  METHOD Levels levels(const uint8_t* group, int run) const {
    const uint8_t* block = group + run / BlockRuns * BlockBytes;
    if constexpr (Type == Q8_0) {
      return split_signed(bytes_at(block + 2));
    } else if constexpr (Type == MXFP4) {
      constexpr uint32_t kLow = 0x03020100, kHigh = 0x0c080604, kMinusLow = 0xfdfeff00, kMinusHigh = 0xf4f8fafc;
      const Words doubled{kLow, kHigh, kMinusLow, kMinusHigh, kLow, kHigh, kMinusLow, kMinusHigh};
      return split_signed(pick(Bytes(doubled), nibbles(block + 1)));
    } else if constexpr (Type == Q6_K) {  // each half of a run has a factor, and both it and the level go in high bytes
      const Bytes low = field(bytes_at(block + run / 4 * 64 + run % 2 * 32), run / 2 % 2 * 4, 4);
      const Bytes high = field(bytes_at(block + 128 + run / 4 * 32), run % 4 * 2, 2, 4);
      const Words places = Words{0, 0, 0, 0, 1, 1, 1, 1} + 2 * run;
      const Shorts factors = Shorts(pick(twice(block + 192), Bytes(places * 0x01000100 + 0x00800080)));
      const Levels raised = split_raised((low | high) - 32);
      return {high_products(raised.parts[0], factors), high_products(raised.parts[1], factors)};
    } else if constexpr (Type == Q4_K) {  // the levels of odd runs stay in the high halves, 16 times too large
      const Unsigned pairs = Unsigned(bytes_at(block + 16 + run / 2 * 32));
      const Unsigned mask = Unsigned{} + uint16_t(15 << run % 2 * 4);
      return {Shorts(pairs & mask), Shorts(pairs >> 8 & mask)};
    } else if constexpr (Type == Q5_K) {
      return split(field(bytes_at(block + 48 + run / 2 * 32), run % 2 * 4, 4) | field(bytes_at(block + 16), run, 1, 4));
    } else if constexpr (Type == Q5_0 || Type == Q5_1) {
      const Bytes word = Bytes(Words{} + read_as<uint32_t>(block + BlockBytes - 20));
      const Bytes spread = pick(word, Bytes(Words{0, 0, 1, 1, 2, 2, 3, 3} * 0x01010101));
      const Bytes bits = Bytes((Words{} + 0x08040201) << Words{0, 4, 0, 4, 0, 4, 0, 4});
      return split(nibbles(block + BlockBytes - 16) | (is_set(spread, bits) & 16));
    } else {
      return split(nibbles(block + BlockBytes - 16));
    }
  }

  METHOD Values values(const uint8_t* group, int run) const {
    Values out;
    UNROLLED for (int i = 0; i < 4; ++i) {
      const uint8_t* part = group + run * BlockBytes + i * BlockBytes / 4;
      const Halves halves = *reinterpret_cast<const Halves*>(part);
      out.parts[i] = Type == F32 ? Lanes(bytes_at(part)) : Type == F16 ? from_halves(halves) : Lanes(widen(halves) << 16);
    }
    return out;
  }
};

// bitsandbytes' 4 bits, if rows are whole runs. See ops/codebook.py.
struct CodebookDecoder : Codebook, Decoder {
  static constexpr int kGroupBytes = kGroup * kRun / 2;

  const uint8_t* group(int64_t output, int64_t first) const {
    return qweight + uint64_t(output * depth + first * kRun) / 2;
  }

  METHOD Scales scales(int64_t output, int64_t first, int count) const {
    const int64_t start = output * depth + first * kRun;
    if (count == kGroup && block_size >= 2 * kRun && start % (2 * kRun) == 0) {
      const float a = scale_at(start), b = scale_at(start + 2 * kRun);
      const float c = scale_at(start + 4 * kRun), d = scale_at(start + 6 * kRun);
      return {Lanes{a, a, b, b, c, c, d, d}};
    }
    Lanes scales = {};
    UNROLLED for (int i = 0; i < kGroup; ++i) if (i < count) scales[i] = scale_at(start + i * kRun);
    return {scales};
  }

  // Each byte has an even weight's code in its high half, and the next in its low half.
  METHOD Values values(const uint8_t* group, int run) const {
    Values out;
    UNROLLED for (int i = 0; i < 4; ++i) {
      const uint32_t word = read_as<uint32_t>(group + run * kRun / 2 + 4 * i);
      out.parts[i] = look_up(code, Ints(word >> Words{4, 0, 12, 8, 20, 16, 28, 24}));
    }
    return out;
  }
};

#ifdef WITH_AVX2

// The same, with its 16 values rounded to levels. That is four bits finer than bfloat16 rounds the largest.
struct RoundedCodebookDecoder : CodebookDecoder {
  float step;
  Bytes low, high;  // of each level

  RoundedCodebookDecoder(const CodebookDecoder& exact, float largest)
      : CodebookDecoder(exact), step(largest / kMostLevel) {
    for (int i = 0; i < 16; ++i) {
      const int level = std::lrint(code[i] / step);
      low[i] = low[16 + i] = level, high[i] = high[16 + i] = level >> 8;
    }
  }

  METHOD Scales scales(int64_t output, int64_t first, int count) const {
    return {CodebookDecoder::scales(output, first, count).scales * step};
  }

  METHOD Levels levels(const uint8_t* group, int run) const {
    const Bytes pairs = twice(group + run * kRun / 2);
    const Words doubled = Words(_mm256_shuffle_pd(__m256d(pairs), __m256d(pairs), 12));  // each half of the run, twice
    const Bytes codes = Bytes(doubled >> Words{4, 4, 0, 0, 4, 4, 0, 0}) & 15;
    return interleave(pick(low, codes), pick(high, codes));
  }
};

#endif

// See ops/fp8.py.
struct Fp8Decoder : Fp8, Decoder {
  static constexpr int kGroupBytes = kGroup * kRun;

  const uint8_t* group(int64_t output, int64_t first) const { return qweight + output * depth + first * kRun; }

  METHOD Scales scales(int64_t output, int64_t first, int count) const {
    const uint32_t runs = tile_width / kRun, tiles = uint32_t(depth + tile_width - 1) / uint32_t(tile_width);
    const float* scale = tile_scales + uint32_t(output) / uint32_t(tile_height) * int64_t(tiles) + uint32_t(first) / runs;
    uint32_t place = uint32_t(first) % runs;
    Lanes scales = {};
    UNROLLED for (int i = 0; i < kGroup; ++i) {
      if (i < count) scales[i] = *scale;
      if (++place == runs) place = 0, ++scale;
    }
    return {scales};
  }

  // Its bits make a half that is 256 times too small. Only a NaN's carry into the top bit of the exponent.
  METHOD Values values(const uint8_t* group, int run) const {
    const Levels raised = split_raised(bytes_at(group + run * kRun));
    Levels halves;
    UNROLLED for (int i = 0; i < 2; ++i) {
      const Shorts bits = raised.parts[i] >> 1 & ~0x4000;
      halves.parts[i] = bits | ((bits + 0x80) & 0x4000);
    }
    Values out;
    UNROLLED for (int i = 0; i < 4; ++i) out.parts[i] = 256 * from_halves(part_of(halves, i));
    return out;
  }
};

template <typename Format>
INLINE Values values_of(const Format& format, const uint8_t* group, int run) {
  if constexpr (Format::kHasValues) {
    return format.values(group, run);
  } else {
    const Levels levels = format.levels(group, run);
    Values out;
    UNROLLED for (int i = 0; i < 4; ++i) out.parts[i] = floats_of(widen(part_of(levels, i)));
    return out;
  }
}

// A `Source`'s read. The tile is whole runs.
template <typename Format>
APART void read_tile(const Format format, Block out, int64_t top, int64_t height, int64_t left, int64_t width) {
  for (int64_t i = 0; i < height; ++i) {
    Scales scales = {};
    for (int64_t k = 0, first = -1; k < width; k += kRun) {
      const uint64_t run = format.stored_run((left + k) / kRun), place = run % kGroup;
      if (first != int64_t(run - place)) {
        first = run - place;
        scales = format.scales(top + i, first, std::min<int64_t>(kGroup, format.depth / kRun - first));
      }
      __builtin_prefetch(format.group(top + i + 4, first) + place * Format::kGroupBytes / kGroup);
      const Values values = values_of(format, format.group(top + i, first), place);
      const float scale = scales.scales[place], offset = Format::kHasOffsets ? scales.offsets[place] : 0;
      UNROLLED for (int j = 0; j < 4; ++j) lanes_at(out[i] + k + 8 * j) = scale * values.parts[j] - offset;
    }
  }
}
