// Causal attention within documents. See ops/attention.py for the definition and the gradient.
// One task is one head of one document. It takes a few queries at a time, against only the keys that they can see.
#include <vector>

#include "small_products.h"

namespace {

// Every tensor is contiguous: [tokens, heads, width], or [tokens, heads] for `log_total`.
struct Problem {
  const float *query, *key, *value;
  const int64_t *query_starts, *key_starts;
  int64_t heads, key_heads, width, window;  // a window or softcap of zero means none
  float scale, softcap;
};

struct Task {
  int64_t queries, keys, padded_keys, block, stride, window;
  int64_t query_slot, key_slot;  // of the first token's head, in tensors that have all the heads
  Strided query, key, value;

  Task(const Problem& p, int64_t index) {
    const int64_t document = index / p.heads, head = index % p.heads;
    const int64_t first_query = p.query_starts[document], first_key = p.key_starts[document];
    queries = p.query_starts[document + 1] - first_query;
    keys = p.key_starts[document + 1] - first_key;
    padded_keys = round_up(keys, kPanel);
    block = keys > 384 ? 48 : 24;  // longer blocks reuse the keys more, but waste more above the diagonal
    stride = p.heads * p.width;
    window = p.window ? p.window : keys;
    query_slot = first_query * p.heads + head;
    key_slot = first_key * p.heads + head;
    const int64_t shared = (first_key * p.key_heads + head / (p.heads / p.key_heads)) * p.width;
    query = {p.query + query_slot * p.width, stride, 1};
    key = {p.key + shared, p.key_heads * p.width, 1};
    value = {p.value + shared, p.key_heads * p.width, 1};
  }

  // The queries are the document's last tokens; a shared prefix has keys only.
  int64_t end(int64_t row) const { return keys - queries + row + 1; }
  int64_t begin(int64_t row) const { return std::max<int64_t>(0, end(row) - window); }
};

// Hands out scratch memory that lasts until the thread's next task.
class Scratch {
 public:
  explicit Scratch(int64_t floats) {
    static thread_local std::vector<float> memory;
    if (int64_t(memory.size()) < floats + kPanel) memory.resize(floats + kPanel);
    next_ = reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(memory.data()), 64));
  }
  float* take(int64_t floats) { return (next_ += floats) - floats; }

 private:
  float* next_;
};

}  // namespace

// Soft-caps a row of `count` scores, and hides those outside [begin, end).
INLINE void cap_and_hide(float* scores, int64_t count, int64_t begin, int64_t end, float softcap) {
  if (softcap != 0) {
#pragma omp simd
    for (int64_t j = 0; j < count; ++j) scores[j] = softcap * tanh_of(scores[j] / softcap);
  }
  std::fill(scores, scores + begin, -INFINITY);
  std::fill(scores + end, scores + count, -INFINITY);
}

VECTORISED void forward_task(float* out, float* log_total, const Problem& p, int64_t index) {
  const Task t(p, index);
  const int64_t size = t.padded_keys * round_up(p.width, kPanel), pitch = t.padded_keys + kPanel;
  Scratch scratch(2 * size + t.block * pitch);
  const Panels keys_t = pack(scratch.take(size), t.key.transposed(), p.width, t.keys, p.width, p.scale);
  const Panels values = pack(scratch.take(size), t.value, t.keys, p.width, t.padded_keys);
  float* scores = scratch.take(t.block * pitch);
  for (int64_t top = 0; top < t.queries; top += t.block) {
    const int64_t rows = std::min(t.block, t.queries - top), first = t.begin(top) / kPanel * kPanel;
    const int64_t seen = t.end(top + rows - 1) - first, count = round_up(seen, kPanel);
    multiply(scores, pitch, t.query.from(top, 0), keys_t.from(0, first), rows, count, p.width, false);
    for (int64_t i = 0; i < rows; ++i) {
      float* row = scores + i * pitch;
      cap_and_hide(row, count, t.begin(top + i) - first, t.end(top + i) - first, p.softcap);
      float peak = -INFINITY, total = 0;
#pragma omp simd reduction(max : peak)
      for (int64_t j = 0; j < count; ++j) peak = row[j] > peak ? row[j] : peak;
#pragma omp simd reduction(+ : total)
      for (int64_t j = 0; j < count; ++j) total += row[j] = exp_of(row[j] - peak);
      const float inverse = 1 / total;
#pragma omp simd
      for (int64_t j = 0; j < count; ++j) row[j] *= inverse;
      log_total[t.query_slot + (top + i) * p.heads] = peak + std::log(total);
    }
    float* target = out + t.query_slot * p.width + top * t.stride;
    multiply(target, t.stride, {scores, pitch, 1}, values.from(first, 0), rows, p.width, seen, false);
  }
}

VECTORISED void backward_task(float* grad_query, float* grad_key, float* grad_value, const float* grad, const float* out,
                              const float* log_total, const Problem& p, int64_t index) {
  const Task t(p, index);
  const int64_t width = round_up(p.width, kPanel), size = t.padded_keys * width, pitch = t.padded_keys + kPanel;
  Scratch scratch(5 * size + 2 * t.block * (pitch + width));
  const Panels keys_t = pack(scratch.take(size), t.key.transposed(), p.width, t.keys, p.width, p.scale);
  const Panels values_t = pack(scratch.take(size), t.value.transposed(), p.width, t.keys, p.width);
  const Panels keys = pack(scratch.take(size), t.key, t.keys, p.width, t.padded_keys);
  float *key_sums = scratch.take(size), *value_sums = scratch.take(size);
  std::fill_n(key_sums, 2 * size, 0.0f);
  float *scores = scratch.take(t.block * pitch), *slopes = scratch.take(t.block * pitch);
  float *query_block = scratch.take(t.block * width), *grad_block = scratch.take(t.block * width);
  const float inverse_cap = p.softcap == 0 ? 0 : 1 / p.softcap;

  for (int64_t top = 0; top < t.queries; top += t.block) {
    const int64_t rows = std::min(t.block, t.queries - top), first = t.begin(top) / kPanel * kPanel;
    const int64_t seen = t.end(top + rows - 1) - first, count = round_up(seen, kPanel);
    const int64_t offset = t.query_slot * p.width + top * t.stride;
    const Strided query = t.query.from(top, 0), upstream{grad + offset, t.stride, 1};
    multiply(scores, pitch, query, keys_t.from(0, first), rows, count, p.width, false);
    multiply(slopes, pitch, upstream, values_t.from(0, first), rows, count, p.width, false);
    for (int64_t i = 0; i < rows; ++i) {
      float *row = scores + i * pitch, *slope = slopes + i * pitch, along = 0;
      cap_and_hide(row, count, t.begin(top + i) - first, t.end(top + i) - first, p.softcap);
#pragma omp simd reduction(+ : along)
      for (int64_t j = 0; j < p.width; ++j) along += grad[offset + i * t.stride + j] * out[offset + i * t.stride + j];
      const float shift = log_total[t.query_slot + (top + i) * p.heads], scale = p.scale;
#pragma omp simd
      for (int64_t j = 0; j < count; ++j) {
        const float squashed = row[j] < -1e30f ? 0.0f : row[j] * inverse_cap;
        row[j] = exp_of(row[j] - shift);
        slope[j] = row[j] * (slope[j] - along) * (1 - squashed * squashed) * scale;
      }
    }
    multiply(grad_query + offset, t.stride, {slopes, pitch, 1}, keys.from(first, 0), rows, p.width, seen, false);
    const Panels queries = pack(query_block, query, rows, p.width, rows);
    const Panels upstreams = pack(grad_block, upstream, rows, p.width, rows);
    multiply(key_sums + first * width, width, {slopes, 1, pitch}, queries, count, width, rows, true);
    multiply(value_sums + first * width, width, {scores, 1, pitch}, upstreams, count, width, rows, true);
  }
  for (int64_t j = 0; j < t.keys; ++j) {
    std::copy_n(key_sums + j * width, p.width, grad_key + t.key_slot * p.width + j * t.stride);
    std::copy_n(value_sums + j * width, p.width, grad_value + t.key_slot * p.width + j * t.stride);
  }
}

EXPORT void attention_forward(float* out, float* log_total, const float* query, const float* key, const float* value,
                              const int64_t* query_starts, const int64_t* key_starts, int64_t documents, int64_t heads,
                              int64_t key_heads, int64_t width, int64_t window, float scale, float softcap,
                              int64_t threads) {
  const Problem problem{query, key, value, query_starts, key_starts, heads, key_heads, width, window, scale, softcap};
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t index = 0; index < documents * heads; ++index) forward_task(out, log_total, problem, index);
}

// `grad_key` and `grad_value` have a slot for every query head, so no two tasks write to one place.
EXPORT void attention_backward(float* grad_query, float* grad_key, float* grad_value, const float* grad, const float* out,
                               const float* log_total, const float* query, const float* key, const float* value,
                               const int64_t* query_starts, const int64_t* key_starts, int64_t documents, int64_t heads,
                               int64_t key_heads, int64_t width, int64_t window, float scale, float softcap,
                               int64_t threads) {
  const Problem problem{query, key, value, query_starts, key_starts, heads, key_heads, width, window, scale, softcap};
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t index = 0; index < documents * heads; ++index)
    backward_task(grad_query, grad_key, grad_value, grad, out, log_total, problem, index);
}
