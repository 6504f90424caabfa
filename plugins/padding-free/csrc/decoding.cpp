// One new token's attention for each row of a rollout. See ops/decoding.py.
// One task is a few key heads for a few neighbouring rows, which read each run of prompt keys that they share together.
#include "dots.h"

namespace {

struct Problem {
  Matrix out, query, prompt_keys, prompt_values, own_keys, own_values;
  const int32_t *slots, *runs;
  const float* sinks;
  const int64_t* steps;
  int64_t depth, capacity, heads, key_heads, window;  // a window or softcap of zero means none
  float scale, softcap;

  const int32_t* run(int64_t row, int64_t level) const { return runs + (slots[row] * depth + level) * 2; }
  int64_t length(int64_t row) const {
    int64_t total = steps[row];
    for (int64_t level = 0; level < depth; ++level) total += run(row, level)[1];
    return total;
  }
};

// Keys that the task's rows from `top` on all have, at the same `place` in their scores.
struct Segment {
  int64_t top, rows, place;
  Matrix keys, values;
};

}  // namespace

static std::vector<Segment> find_segments(const Problem& p, int64_t first, int64_t rows, int64_t key_head, int64_t heads) {
  const int64_t width = p.prompt_keys.columns / p.key_heads, value_width = p.prompt_values.columns / p.key_heads;
  std::vector<Segment> found;
  std::vector<int64_t> places(rows), hidden(rows);
  for (int64_t i = 0; p.window && i < rows; ++i) hidden[i] = p.length(first + i) - p.window;
  const auto add = [&](int64_t top, int64_t end, const Matrix& keys, const Matrix& values, int64_t start, int64_t count) {
    const int64_t skip = std::clamp<int64_t>(*std::min_element(&hidden[top], &hidden[top] + end - top) - places[top], 0, count);
    if (skip < count)
      found.push_back({top, end - top, places[top] + skip, keys.part(start + skip, count - skip, key_head * width, heads * width),
                       values.part(start + skip, count - skip, key_head * value_width, heads * value_width)});
    for (int64_t i = top; i < end; ++i) places[i] += count;
  };
  for (int64_t level = 0; level < p.depth; ++level)
    for (int64_t top = 0, end; top < rows; top = end) {
      const int32_t* run = p.run(first + top, level);
      end = top + 1;
      while (end < rows && places[end] == places[top] && std::equal(run, run + 2, p.run(first + end, level))) ++end;
      add(top, end, p.prompt_keys, p.prompt_values, run[0], run[1]);
    }
  for (int64_t i = 0; i < rows; ++i) add(i, i + 1, p.own_keys, p.own_values, p.slots[first + i] * p.capacity, p.steps[first + i]);
  return found;
}

// Scores become probabilities. Those before `begin` are outside the window.
INLINE void softmax(float* row, int64_t begin, int64_t end, float sink, const Problem& p) {
  const float scale = p.scale, softcap = p.softcap;
  float peak = sink, total = 0;
  std::fill_n(row, begin, 0.0f);
  if (softcap != 0) {
#pragma omp simd
    for (int64_t j = begin; j < end; ++j) row[j] = softcap / scale * tanh_of(row[j] * (scale / softcap));
  }
#pragma omp simd reduction(max : peak)
  for (int64_t j = begin; j < end; ++j) peak = (row[j] *= scale) > peak ? row[j] : peak;
#pragma omp simd reduction(+ : total)
  for (int64_t j = begin; j < end; ++j) total += row[j] = exp_of(row[j] - peak);
  const float inverse = 1 / (total + std::exp(sink - peak));
#pragma omp simd
  for (int64_t j = begin; j < end; ++j) row[j] *= inverse;
}

// Calls `body(segment, start, head, part)` for some tokens at a time. The heads change fastest, as they do in memory.
template <typename Body>
INLINE void for_each_part(const std::vector<Segment>& segments, Matrix Segment::*side, int64_t heads, int64_t group, Body body) {
  for (const Segment& each : segments) {
    const Matrix& all = each.*side;
    // One query is bound by memory, which follows only a few streams. Several want fewer and longer calls.
    const int64_t width = all.columns / heads, tokens = each.rows * group == 1 ? 8 : 64;
    for (int64_t start = 0; start < all.rows; start += tokens)
      for (int64_t head = 0; head < heads; ++head) body(each, start, head, all.part(start, tokens, head * width, width));
  }
}

VECTORISED void attend(const Problem& p, int64_t first, int64_t rows, int64_t first_head, int64_t key_heads) {
  const int64_t group = p.heads / p.key_heads, width = p.query.columns, value_width = p.out.columns;
  const std::vector<Segment> segments = find_segments(p, first, rows, first_head, key_heads);
  int64_t longest = 0;
  for (int64_t i = 0; i < rows; ++i) longest = std::max(longest, p.length(first + i));
  Scratch scratch;
  const int64_t count = key_heads * rows * group;  // queries, in that order
  const Block queries = new_block(scratch, count, width), scores = new_block(scratch, count, longest);
  const Block sums = new_block(scratch, count, value_width);
  const auto row_of = [&](int64_t i) { return first + i / group % rows; };
  const auto head_of = [&](int64_t i) { return (first_head + i / (group * rows)) * group + i % group; };
  for (int64_t i = 0; i < count; ++i)
    load_row(queries[i], p.query.at(row_of(i) * p.heads + head_of(i)), p.query.itemsize, nullptr, width, false);
  for_each_part(segments, &Segment::keys, key_heads, group, [&](const Segment& each, int64_t start, int64_t head, const Matrix& keys) {
    const int64_t top = (head * rows + each.top) * group;
    const Dots term{queries.from(top, 0), keys};
    sum_dots(scores.from(top, each.place + start), &term, 1, each.rows * group);
  });
  for (int64_t i = 0; i < count; ++i) {
    const int64_t end = p.length(row_of(i)), begin = p.window ? std::max<int64_t>(0, end - p.window) : 0;
    softmax(scores[i], begin, end, p.sinks ? p.sinks[head_of(i)] : -INFINITY, p);
  }
  std::fill_n(sums.data, count * sums.stride, 0.0f);
  for_each_part(segments, &Segment::values, key_heads, group, [&](const Segment& each, int64_t start, int64_t head, const Matrix& part) {
    Scratch inner;
    const int64_t top = (head * rows + each.top) * group;
    const Block values = part.read(inner);
    const Panels right = value_width % kPanel ? pack(inner, values, part.rows, value_width) : Panels{values.data, values.stride, kPanel};
    multiply(sums.from(top, 0), scores.from(top, each.place + start), right, each.rows * group, value_width, part.rows, true);
  });
  for (int64_t i = 0; i < count; ++i) p.out.row(row_of(i) * p.heads + head_of(i)).write(sums.from(i, 0));
}

// `stored` and `fresh` are each the keys and the values.
EXPORTED(void, store_new_tokens, const Matrix* stored, const Matrix* fresh, const int64_t* places, int64_t threads) {
  for (int part = 0; part < 2; ++part)
    for (int64_t i = 0; i < fresh[part].rows; ++i)
      std::memcpy(stored[part].at(places[i]), fresh[part].at(i), stored[part].columns * stored[part].itemsize);
}

// `matrices` are the first six members of `Problem`. The output and the query have a row for each head.
EXPORTED(void, attend_new_tokens, const Matrix* matrices, const int32_t* slots, const int32_t* runs, const float* sinks,
         int64_t depth, int64_t capacity, const int64_t* steps, int64_t heads, int64_t key_heads, int64_t window, float scale,
         float softcap, int64_t threads) {
  const Matrix* m = matrices;
  const Problem p{m[0], m[1], m[2], m[3], m[4], m[5], slots, runs, sinks, steps, depth, capacity, heads, key_heads, window, scale, softcap};
  const int64_t rows = p.query.rows / heads;
  // Each thread should get two tasks. Rows that share keys are the last to be parted.
  const int64_t block = std::clamp<int64_t>(key_heads * parts_of(rows, 16) / (2 * threads), 1, 16), blocks = parts_of(key_heads, block);
  const int64_t chunk = std::min<int64_t>(16, parts_of(rows, parts_of(2 * threads, blocks))), chunks = parts_of(rows, chunk);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t index = 0; index < chunks * blocks; ++index) {
    const int64_t first = index / blocks * chunk, head = index % blocks * block;
    attend(p, first, std::min(chunk, rows - first), head, std::min(block, key_heads - head));
  }
}
