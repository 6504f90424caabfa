// out = x W^T for a few rows of x, straight from a decoder. Each function computes `count` outputs from `left` on.
//
// A run adds  scale * step * dot(values, x / step) - offset * sum(x).  For float32, `step` is 1. For bfloat16, x / step
// is rounded to 15 bits, six more than a run's largest input has, and the dot is taken in integers. An outlier would
// cost the rest of its run too many of those, so inputs that have one are multiplied as float32.

#ifdef WITH_AVX2

constexpr int kMostDotRows = 4;  // with more, tiles are faster
// The bits of bfloat16s. The least size has a step that is a normal float, and so is the inverse of that.
constexpr uint16_t kLeastSize = 16 << 7, kInfinity = 255 << 7;

// A thread's copy of x. `steps` and `totals` have a column for each run, and zeros to the end of the last group.
struct Inputs {
  Block values, steps, totals;
  int64_t rows, runs;

  Inputs(Scratch& scratch, Block values, int64_t rows, int64_t runs) : values(values), rows(rows), runs(runs) {
    steps = new_block(scratch, 2 * rows, runs), totals = steps.from(rows, 0);
    std::fill_n(steps.data, 2 * rows * steps.stride, 0.0f);
  }

  METHOD Inputs from(int64_t top) const {
    Inputs part = *this;
    part.values.data = values[top], part.steps.data = steps[top], part.totals.data = totals[top];
    return part;
  }
};

INLINE float total_of(Lanes values) {
  values += MIX(values, values, 4, 5, 6, 7, 0, 1, 2, 3);
  values += MIX(values, values, 2, 3, 0, 1, 6, 7, 4, 5);
  return values[0] + values[1];
}

struct ExactInputs : Inputs {
  static constexpr int kRunFloats = kRun;

  APART ExactInputs(Scratch& scratch, const Matrix& x) : Inputs(scratch, x.read(scratch), x.rows, x.columns / kRun) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t run = 0; run < runs; ++run) {
        const Lanes* parts = &lanes_at(values[row] + run * kRun);
        steps[row][run] = 1, totals[row][run] = total_of(parts[0] + parts[1] + parts[2] + parts[3]);
      }
    }
  }

  template <typename Format>
  INLINE Values decode(const Format& format, const uint8_t* group, int run) { return values_of(format, group, run); }

  INLINE Lanes dot(const Values& weights, const float* row, int64_t run) {
    const Lanes *x = reinterpret_cast<const Lanes*>(row) + 4 * run, *w = weights.parts;
    return w[0] * x[0] + w[1] * x[1] + w[2] * x[2] + w[3] * x[3];
  }
};

// The factors of a group's runs, for each row. Its offsets go straight into the sums.
template <int Rows, typename Format>
INLINE void scale_group(Block factors, Lanes (&sums)[Rows][2], const Format& format, const Inputs& x, int64_t output,
                        int64_t first, int count) {
  const Scales scales = format.scales(output, first, count);
  UNROLLED for (int i = 0; i < Rows; ++i) {
    lanes_at(factors[i] + first) = scales.scales * lanes_at(x.steps[i] + first);
    if (Format::kHasOffsets) sums[i][0] -= scales.offsets * lanes_at(x.totals[i] + first);
  }
}

template <typename Input, int Rows, typename Format>
INLINE void add_run(Lanes (&sums)[Rows][2], const Format& format, const uint8_t* group, Block x, Block factors, int run,
                    int which) {
  const auto weights = Input::decode(format, group, run);
  UNROLLED for (int i = 0; i < Rows; ++i) sums[i][which] += factors[i][run] * Input::dot(weights, x[i], run);
}

// With the inputs of a run side by side in a vector. An output's scales come first, so that no run waits for its own.
template <int Rows, typename Format, typename Input>
APART void multiply_by_dots(Block out, const Format format, const Input x, int64_t top, int64_t left, int64_t count) {
  Scratch scratch;
  const Block factors = new_block(scratch, Rows, x.runs);
  const int64_t rest = Format::kHasWholeGroups ? 0 : x.runs % kGroup, whole = x.runs - rest;
  // Prefetches go beyond the next output, whose scales are all read at once.
  const int64_t ahead = x.runs * Format::kGroupBytes / kGroup + 3072;
  for (; top + Rows <= x.rows; top += Rows) {
    const Inputs rows = x.from(top);
    for (int64_t n = left; n < left + count; ++n) {
      Lanes sums[Rows][2] = {};
      for (int64_t first = 0; first < whole; first += kGroup) scale_group(factors, sums, format, rows, n, first, kGroup);
      if (rest) scale_group(factors, sums, format, rows, n, whole, rest);
      const uint8_t* group = format.group(n, 0);
      for (int64_t first = 0; first < whole; first += kGroup, group += Format::kGroupBytes) {
        const Block inputs = rows.values.from(0, first * Input::kRunFloats);
        UNROLLED for (int line = 0; line < Format::kGroupBytes; line += 64) __builtin_prefetch(group + ahead + line);
        UNROLLED for (int run = 0; run < kGroup; ++run)
          add_run<Input>(sums, format, group, inputs, factors.from(0, first), run, run % 2);
      }
      ROLLED for (int run = 0; run < rest; ++run) {
        __builtin_prefetch(group + ahead + run * Format::kGroupBytes / kGroup);
        const Block inputs = rows.values.from(0, whole * Input::kRunFloats);
        add_run<Input>(sums, format, group, inputs, factors.from(0, whole), run, 1);
      }
      UNROLLED for (int i = 0; i < Rows; ++i) out[top + i][n - left] = total_of(sums[i][0] + sums[i][1]);
    }
  }
  if constexpr (Rows > 1)
    if (top < x.rows) multiply_by_dots<Rows / 2>(out, format, x, top, left, count);
}

INLINE Ints pair_sums(Shorts a, Shorts b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

// VNNI does this in one instruction. The empty statement keeps the compiler from regrouping sums, which spills them.
template <bool HasVnni = false>
INLINE void add_pairs(Ints& sums, Shorts a, Shorts b) {
  Ints total = HasVnni ? sums : sums + pair_sums(a, b);
  if constexpr (HasVnni) asm("vpdpwssd %2, %1, %0" : "+x"(total) : "x"(a), "x"(b));
  else asm("" : "+x"(total));
  sums = total;
}

INLINE Shorts pair_at(const void* address) {
  return Shorts(_mm256_castps_si256(_mm256_broadcast_ss(static_cast<const float*>(address))));
}

// Its `values` hold `Levels`, in half the room.
struct RoundedInputs : Inputs {
  static constexpr int kRunFloats = kRun / 2;
  bool has_outlier = false;  // a run over 128 times as large as its row's geometric mean, or not finite

  APART RoundedInputs(Scratch& scratch, const Matrix& x)
      : Inputs(scratch, new_block(scratch, x.rows, x.columns / 2), x.rows, x.columns / kRun) {
    for (int64_t row = 0; row < rows; ++row) {
      int64_t most = 0, total_size = 0, nonzero = 0;  // a size's bits are nearly its logarithm
      for (int64_t run = 0; run < runs; ++run) {
        const Halves* stored = reinterpret_cast<const Halves*>(x.at(row, run * kRun));
        // The sizes of bfloat16s are in the order of their bits, so the least complement marks the largest.
        const __m128i least = _mm_min_epu16(_mm_min_epu16(__m128i(~stored[0] | 0x8000), __m128i(~stored[1] | 0x8000)),
                                            _mm_min_epu16(__m128i(~stored[2] | 0x8000), __m128i(~stored[3] | 0x8000)));
        const uint16_t largest = ~_mm_cvtsi128_si32(_mm_minpos_epu16(least));
        most = std::max<int64_t>(most, largest), total_size += largest, nonzero += largest > 0;
        const float step = as_float(std::max(largest, kLeastSize)) / kMostInput, factor = 1 / step;
        Ints parts[2][2], total = {};  // the even and the odd inputs of each half
        UNROLLED for (int i = 0; i < 2; ++i) {
          const Words pairs = Words(bytes_at(stored + 2 * i));
          parts[0][i] = Ints(_mm256_cvtps_epi32(factor * Lanes(pairs << 16)));
          parts[1][i] = Ints(_mm256_cvtps_epi32(factor * Lanes(pairs & 0xffff0000)));
          total += parts[0][i] + parts[1][i];
        }
        UNROLLED for (int i = 0; i < 2; ++i) {
          const __m256i narrowed = _mm256_packs_epi32(__m256i(parts[i][0]), __m256i(parts[i][1]));
          levels(row, run).parts[i] = Shorts(_mm256_permute4x64_epi64(narrowed, 0xd8));
        }
        steps[row][run] = step, totals[row][run] = step * total_of(floats_of(total));
      }
      has_outlier |= most >= kInfinity || (most - (7 << 7)) * nonzero > total_size;
    }
  }

  METHOD Levels& levels(int64_t row, int64_t run) const { return reinterpret_cast<Levels*>(values[row])[run]; }

  template <typename Format>
  INLINE Levels decode(const Format& format, const uint8_t* group, int run) { return format.levels(group, run); }

  INLINE Lanes dot(const Levels& weights, const float* row, int64_t run) {
    const Levels& x = reinterpret_cast<const Levels*>(row)[run];
    return floats_of(pair_sums(weights.parts[0], x.parts[0]) + pair_sums(weights.parts[1], x.parts[1]));
  }
};

constexpr int kTileOutputs = 4;

// A run of 16 rows, with the rows side by side.
struct Panel {
  int32_t pairs[kRun / 2][kPanel];
  float steps[kPanel], totals[kPanel];
};

// A decoded group of a few outputs.
struct Tile {
  Levels levels[kGroup][kTileOutputs];
  Scales scales[kTileOutputs];
};

// sums [kTileOutputs, 16 rows] += the first `count` runs of the tile, times the first 8 * Vectors rows
template <int Vectors, bool HasVnni>
APART void add_tile(float* sums, const Tile& tile, const Panel* panels, int count, bool has_offsets) {
  for (int run = 0; run < count; ++run) {
    const Panel& panel = panels[run];
    Ints dots[kTileOutputs][Vectors] = {};
    _Pragma("GCC unroll 16") for (int pair = 0; pair < kRun / 2; ++pair) {
      Shorts x[Vectors];
      UNROLLED for (int j = 0; j < Vectors; ++j) x[j] = Shorts(bytes_at(panel.pairs[pair] + 8 * j));
      UNROLLED for (int n = 0; n < kTileOutputs; ++n) {
        const Shorts weights = pair_at(reinterpret_cast<const int32_t*>(&tile.levels[run][n]) + pair);
        UNROLLED for (int j = 0; j < Vectors; ++j) add_pairs<HasVnni>(dots[n][j], weights, x[j]);
      }
    }
    UNROLLED for (int n = 0; n < kTileOutputs; ++n) {
      UNROLLED for (int j = 0; j < Vectors; ++j) {
        Lanes& sum = lanes_at(sums + n * kPanel + 8 * j);
        sum += floats_of(dots[n][j]) * Lanes(bytes_at(panel.steps + 8 * j)) * tile.scales[n].scales[run];
        if (has_offsets) sum -= Lanes(bytes_at(panel.totals + 8 * j)) * tile.scales[n].offsets[run];
      }
    }
  }
}

typedef void DecodeTile(const void* decoder, Tile& tile, int64_t output, int64_t last, int64_t first, int count);

template <typename Format>
void decode_tile(const void* decoder, Tile& tile, int64_t output, int64_t last, int64_t first, int count) {
  const Format format = *static_cast<const Format*>(decoder);
  ROLLED for (int n = 0; n < kTileOutputs; ++n, output += output < last) {
    const uint8_t *group = format.group(output, first), *later = format.group(output + 2 * kTileOutputs, first);
    UNROLLED for (int line = 0; line < Format::kGroupBytes; line += 64) __builtin_prefetch(later + line);
    tile.scales[n] = format.scales(output, first, count);
    UNROLLED for (int run = 0; run < kGroup; ++run) {
      if (!Format::kHasWholeGroups && run == count) break;
      const Levels levels = format.levels(group, run);
      tile.levels[run][n].parts[0] = levels.parts[0], tile.levels[run][n].parts[1] = levels.parts[1];
    }
  }
}

// With the rows side by side in a vector, so that decoding and scaling are paid once for 16 of them.
APART void multiply_by_tiles(Block out, DecodeTile* decode, const void* decoder, bool has_offsets,
                             const RoundedInputs& x, int64_t left, int64_t count) {
  Scratch scratch;
  const int64_t strips = parts_of(x.rows, kPanel);
  Panel* panels = reinterpret_cast<Panel*>(scratch.take(strips * x.runs * sizeof(Panel) / sizeof(float)));
  for (int64_t run = 0; run < x.runs; ++run) {
    for (int64_t i = 0; i < round_up(x.rows, 8); ++i) {
      Panel& panel = panels[i / kPanel * x.runs + run];
      const int64_t row = std::min(i, x.rows - 1), lane = i % kPanel;
      for (int pair = 0; pair < kRun / 2; ++pair)
        panel.pairs[pair][lane] = read_as<int32_t>(x.values[row] + run * kRun / 2 + pair);
      panel.steps[lane] = x.steps[row][run], panel.totals[lane] = x.totals[row][run];
    }
  }
  static const bool has_vnni =
      has_wide_vectors() && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl");
  const auto add_8 = has_vnni ? add_tile<1, true> : add_tile<1, false>;
  const auto add_16 = has_vnni ? add_tile<2, true> : add_tile<2, false>;
  alignas(64) Tile tile;
  const Block sums = new_block(scratch, strips, kTileOutputs * kPanel);
  for (int64_t start = 0; start < count; start += kTileOutputs) {
    std::fill_n(sums.data, strips * sums.stride, 0.0f);
    for (int64_t first = 0; first < x.runs; first += kGroup) {
      const int runs = std::min<int64_t>(kGroup, x.runs - first);
      decode(decoder, tile, left + start, left + count - 1, first, runs);
      for (int64_t strip = 0; strip < strips; ++strip) {
        const auto add = x.rows - strip * kPanel > 8 ? add_16 : add_8;
        add(sums[strip], tile, panels + strip * x.runs + first, runs, has_offsets);
      }
    }
    for (uint64_t row = 0; row < uint64_t(x.rows); ++row) {
      const float* column = sums[row / kPanel] + row % kPanel;
      UNROLLED for (int n = 0; n < kTileOutputs; ++n) if (start + n < count) out[row][start + n] = column[n * kPanel];
    }
  }
}

// False if x has an outlier.
template <typename Format>
bool multiply_rounded(Block out, const Format& format, const Matrix& x, int64_t left, int64_t count) {
  Scratch scratch;
  const RoundedInputs rounded(scratch, x);
  if (rounded.has_outlier) return false;
  if (x.rows > kMostDotRows)
    multiply_by_tiles(out, decode_tile<Format>, &format, Format::kHasOffsets, rounded, left, count);
  else
    multiply_by_dots<2>(out, format, rounded, 0, left, count);
  return true;
}

#endif

// The left side of `sum_dots`, which takes more than four rows side by side.
INLINE Dots dots_with(Scratch& scratch, const Matrix& x) {
  const Block rows = x.read(scratch);
  return {rows, {}, false, x.rows > 4 ? pack(scratch, Strided(rows).transposed(), x.columns, x.rows) : Panels{}};
}

void multiply_dense(Block out, Dots term, const Matrix& weight, bool is_half, int64_t rows) {
  term.right = weight, term.is_half = is_half;
  (term.transposed.data ? sum_dots<true> : sum_dots<false>)(out, &term, 1, rows);
}

// For more rows of floats, a few outputs at a time are decoded into the cache.
template <typename Format>
void multiply_decoded(Block out, const Format& format, const Matrix& x, int64_t left, int64_t count) {
  const int64_t outputs = x.rows > 4 ? 12 : kDotColumns;  // that fill its tiles
  Scratch scratch;
  const Dots term = dots_with(scratch, x);
  const Block decoded = new_block(scratch, outputs, format.depth);
  for (int64_t n = 0; n < count; n += outputs) {
    const int64_t height = std::min(outputs, count - n);
    const Matrix tile{reinterpret_cast<char*>(decoded.data), height, format.depth, decoded.stride, 4};
    read_tile(format, decoded, left + n, height, 0, format.depth);
    multiply_dense(out.from(0, n), term, tile, false, x.rows);
  }
}

template <typename Format>
void multiply_few(Block out, const Format& format, const Matrix& x, int64_t left, int64_t count) {
#ifdef WITH_AVX2
  if constexpr (Format::kHasLevels)
    if (x.itemsize == 2 && multiply_rounded(out, format, x, left, count)) return;
  Scratch scratch;
  if (x.rows <= 2) return multiply_by_dots<1>(out, format, ExactInputs(scratch, x), 0, left, count);
#endif
  multiply_decoded(out, format, x, left, count);
}
