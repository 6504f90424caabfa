// GPTQ stores each input's weights together, so here the outputs lie side by side in a vector. See ops/gptq.py.

// The scales and zero points of a range of outputs, as floats. Each group's are unpacked when they are first needed.
class Grids {
 public:
  Grids(Scratch& scratch, const Gptq& layer, int64_t left, int64_t count)
      : layer_(layer), left_(left), count_(count), held_(layer.g_idx ? layer.groups : 1, -1),
        unpacked_(new_block(scratch, 2 * held_.size(), count)) {}

  // A row of scales, and one of zero points. Without `g_idx`, they last until another group's are asked for.
  METHOD Block operator[](int64_t group) {
    const int64_t slot = layer_.g_idx ? group : 0;
    const Block grid = unpacked_.from(2 * slot, 0);
    if (std::exchange(held_[slot], group) != group) unpack(grid, group);
    return grid;
  }

 private:
  APART void unpack(Block out, int64_t group) const {
    const Gptq layer = layer_;
    const int64_t itemsize = layer.scale_type == F32 ? 4 : 2;
    const char* scales = static_cast<const char*>(layer.scales) + (group * layer.width + left_) * itemsize;
    if (layer.scale_type != F16) load_row(out[0], scales, itemsize, nullptr, count_, false);
    const int64_t words = parts_of(layer.width * layer.bits, 32);
    const uint32_t* zeros = layer.qzeros + group * words;
    for (int64_t n = 0; n < count_; n += 8) {
      if (layer.scale_type == F16) {
        Halves halves = {};
        if (n + 8 <= count_) halves = *reinterpret_cast<const Halves*>(scales + 2 * n);
        else std::memcpy(&halves, scales + 2 * n, 2 * (count_ - n));
        lanes_at(out[0] + n) = from_halves(halves);
      }
      // Eight fields begin on a byte, within two words. Only those of 8 bits fill more than 32.
      const uint64_t bit = (left_ + n) * layer.bits, next = std::min<int64_t>(bit / 32 + 1, words - 1);
      const uint32_t low = zeros[bit / 32] + layer.word_shift, high = zeros[next] + layer.word_shift;
      const uint64_t both = (low | uint64_t(high) << 32) >> bit % 32;
      const Words shifts = Words{0, 1, 2, 3, 4, 5, 6, 7} * uint32_t(layer.bits);
      const Words fields = layer.bits == 8 ? Words(widen(both)) : uint32_t(both) >> shifts;
      lanes_at(out[1] + n) = floats_of(Ints((fields + uint32_t(layer.field_shift)) & ((1u << layer.bits) - 1)));
    }
  }

  const Gptq& layer_;
  int64_t left_, count_;
  std::vector<int64_t> held_;
  Block unpacked_;
};

// The weights from input k to `count` outputs.
INLINE void decode_input(float* __restrict out, const Gptq& layer, Grids& grids, int64_t k, int64_t left, int64_t count) {
  const uint32_t shift = k * layer.bits % 32, mask = (1u << layer.bits) - 1;
  const uint32_t *low = layer.qweight + k * layer.bits / 32 * layer.width + left, *high = low + layer.width;
  const Block grid = grids[layer.group_of(k)];
  const float *scales = grid[0], *zeros = grid[1];
  // Each of a word's inputs fetches a share of a later row of words.
  for (int64_t n = shift * count / 32; n < (shift + layer.bits) * count / 32; n += kLine)
    __builtin_prefetch(low + 4 * layer.width + n);
  if (shift + layer.bits <= 32) {
#pragma omp simd
    for (int64_t n = 0; n < count; ++n) out[n] = (int32_t(low[n] >> shift & mask) - zeros[n]) * scales[n];
  } else {
#pragma omp simd
    for (int64_t n = 0; n < count; ++n)
      out[n] = (int32_t((low[n] >> shift | high[n] << (32 - shift)) & mask) - zeros[n]) * scales[n];
  }
}

APART void read_tile(const Gptq& layer, Block out, int64_t top, int64_t height, int64_t left, int64_t width) {
  Scratch scratch;
  Grids grids(scratch, layer, left, width);
  for (int64_t k = 0; k < height; ++k) decode_input(out[k], layer, grids, top + k, left, width);
}

// Adds one row's product, with inputs of any groups. Fields stay at their places in a word, and x is scaled to match.
template <int Bits>
APART void add_row(float* out, const Gptq& layer, Grids& grids, const float* x, int64_t left, int64_t count) {
  constexpr uint32_t kFields = 32 / Bits, kMask = (1 << Bits) - 1;
  std::vector<float> totals(layer.groups);
  for (int64_t k = 0; k < layer.depth; ++k) totals[layer.group_of(k)] += x[k];
  for (int64_t k = 0; k < layer.depth; k += kFields) {
    const uint32_t* words = layer.qweight + k / kFields * layer.width + left;
    const float* scales[kFields];
    float factors[kFields];
    UNROLLED for (uint32_t j = 0; j < kFields; ++j) {
      scales[j] = grids[layer.group_of(k + j)][0];
      factors[j] = x[k + j] / (j + 1 < kFields ? 1 << Bits * j : 1);
    }
    for (int64_t n = 0; n < count; n += 8) {
      __builtin_prefetch(words + 4 * layer.width + n);
      const Words word = Words(bytes_at(words + n));
      Lanes sums[2] = {lanes_at(out + n)};
      UNROLLED for (uint32_t j = 0; j < kFields; ++j) {
        const Words levels = j + 1 < kFields ? word & kMask << Bits * j : word >> Bits * j;
        sums[j % 2] += floats_of(Ints(levels)) * Lanes(bytes_at(scales[j] + n)) * factors[j];
      }
      lanes_at(out + n) = sums[0] + sums[1];
    }
    if (uint32_t(k + kFields) % uint32_t(layer.group_size) && k + kFields < layer.depth) continue;
    // The zero points come off a group at a time, so that the sums stay small, and so exact.
    const int64_t group = k / layer.group_size;
    const Block grid = grids[group];
    for (int64_t n = 0; n < count; n += 8)
      lanes_at(out + n) -= lanes_at(grid[0] + n) * lanes_at(grid[1] + n) * totals[group];
  }
}

#ifdef WITH_AVX2

// Adds a run of 4-bit weights. A word's fields j and j + 4 are a pair of levels as they lie, and x is ordered to match.
template <int Rows>
APART void add_run(Block out, const Gptq& layer, Block grid, const RoundedInputs x, int64_t top, int64_t run,
                   int64_t left, int64_t count) {
  const int64_t width = layer.width;
  const uint32_t* words = layer.qweight + run * 4 * width + left;
  for (; top + Rows <= x.rows; top += Rows) {
    for (int64_t n = 0; n < count; n += 8) {
      Ints dots[Rows] = {};
      UNROLLED for (int word = 0; word < 4; ++word) {
        if (top == 0) __builtin_prefetch(words + (word + 8) * width + n);
        const Words fields = Words(bytes_at(words + word * width + n));
        UNROLLED for (int j = 0; j < 4; ++j) {
          const Shorts pair = Shorts(fields >> 4 * j & 0x000f000f);
          const int64_t place = run * kRun / 2 + j % 2 * 8 + word * 2 + j / 2;
          UNROLLED for (int i = 0; i < Rows; ++i) add_pairs(dots[i], pair, pair_at(x.values[top + i] + place));
        }
      }
      const Lanes scales = lanes_at(grid[0] + n), zeros = lanes_at(grid[1] + n);
      UNROLLED for (int i = 0; i < Rows; ++i)
        lanes_at(out[top + i] + n) +=
            scales * (floats_of(dots[i]) * x.steps[top + i][run] - zeros * x.totals[top + i][run]);
    }
  }
  if constexpr (Rows > 1)
    if (top < x.rows) add_run<Rows / 2>(out, layer, grid, x, top, run, left, count);
}

// False if x has an outlier.
bool multiply_rounded(Block out, const Gptq& layer, const Matrix& x, int64_t left, int64_t count) {
  Scratch shared;
  const RoundedInputs rounded(shared, x);
  if (rounded.has_outlier) return false;
  const Bytes order = Bytes(Words{0, 1, 4, 5, 0, 1, 4, 5} * 0x02020202 + 0x05040100);
  for (int64_t row = 0; row < x.rows; ++row)
    for (int64_t run = 0; run < rounded.runs; ++run)
      for (int i = 0; i < 2; ++i)
        rounded.levels(row, run).parts[i] = Shorts(pick(Bytes(rounded.levels(row, run).parts[i]), order));
  const int64_t slab = x.rows > 4 ? 256 : 1024;  // so that its sums stay in the first cache
  for (int64_t n = 0; n < count; n += slab) {
    Scratch scratch;
    const int64_t width = std::min(slab, count - n);
    Grids grids(scratch, layer, left + n, width);
    for (int64_t run = 0; run < rounded.runs; ++run)
      add_run<8>(out.from(0, n), layer, grids[layer.group_of(run * kRun)], rounded, 0, run, left + n, width);
  }
  return true;
}

#endif

void multiply_few(Block out, const Gptq& layer, const Matrix& x, int64_t left, int64_t count) {
  constexpr int64_t kSlab = 256;
  const bool has_whole_runs = layer.group_size % kRun == 0 && layer.depth % kRun == 0 && count % 8 == 0;
  for (int64_t row = 0; row < x.rows; ++row) std::fill_n(out[row], count, 0.0f);
#ifdef WITH_AVX2
  const bool has_levels = layer.bits == 4 && has_whole_runs && !layer.g_idx;
  if (x.itemsize == 2 && has_levels && multiply_rounded(out, layer, x, left, count)) return;
#endif
  Scratch shared;
  const Block rows = x.read(shared), tile = new_block(shared, kRun, kSlab);
  for (int64_t n = 0; n < count; n += kSlab) {
    Scratch scratch;
    const int64_t width = std::min(kSlab, count - n);
    Grids grids(scratch, layer, left + n, width);
    if (x.rows <= 3 && layer.bits >= 4 && has_whole_runs) {
      const auto add = layer.bits == 4 ? add_row<4> : add_row<8>;
      for (int64_t row = 0; row < x.rows; ++row) add(out[row] + n, layer, grids, rows[row], left + n, width);
      continue;
    }
    if (width % kPanel) std::fill_n(tile.data, kRun * tile.stride, 0.0f);  // `multiply` reads whole panels
    for (int64_t top = 0; top < layer.depth; top += kRun) {
      const int64_t height = std::min<int64_t>(kRun, layer.depth - top);
      for (int64_t k = 0; k < height; ++k) decode_input(tile[k], layer, grids, top + k, left + n, width);
      multiply(out.from(0, n), rows.from(0, top), {tile.data, tile.stride, kPanel}, x.rows, width, height, true);
    }
  }
}
