// Causal attention within documents. See ops/attention.py for the definition and the gradient.
// One task is one head of one document. It takes a few queries at a time, against only the keys that they can see.
#include "small_products.h"

namespace {

// Each matrix is [tokens, heads * width].
struct Problem {
  Matrix query, key, value;
  const int64_t *query_starts, *key_starts;
  int64_t heads, width, window;  // a window or softcap of zero means none
  float scale, softcap;
};

struct Task {
  int64_t head, width, first_query, first_key, queries, keys, block, window;
  Matrix query, key, value;

  Task(const Problem& p, int64_t index) {
    const int64_t document = index / p.heads;
    head = index % p.heads, width = p.width;
    first_query = p.query_starts[document], first_key = p.key_starts[document];
    queries = p.query_starts[document + 1] - first_query;
    keys = p.key_starts[document + 1] - first_key;
    block = keys > 384 ? 48 : 24;  // longer blocks reuse the keys more, but waste more above the diagonal
    window = p.window ? p.window : keys;
    const int64_t key_head = head / (p.query.columns / p.key.columns);
    query = at_queries(p.query);
    key = p.key.part(first_key, keys, key_head * width, width);
    value = p.value.part(first_key, keys, key_head * width, width);
  }

  // This task's part of a matrix that has all the heads.
  Matrix at_queries(const Matrix& all) const { return all.part(first_query, queries, head * width, width); }
  Matrix at_keys(const Matrix& all) const { return all.part(first_key, keys, head * width, width); }

  // The queries are the document's last tokens; a shared prefix has keys only.
  int64_t end(int64_t row) const { return keys - queries + row + 1; }
  int64_t begin(int64_t row) const { return std::max<int64_t>(0, end(row) - window); }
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

VECTORISED void forward_task(const Matrix& all_out, float* log_total, const Problem& p, int64_t index) {
  const Task t(p, index);
  Scratch scratch;
  const Panels keys_t = pack(scratch, Strided(t.key.read(scratch)).transposed(), p.width, t.keys, p.scale);
  const Panels values = pack(scratch, t.value.read(scratch), t.keys, p.width);
  const Block query = t.query.read(scratch), out = t.at_queries(all_out).target(scratch);
  const Block scores = new_block(scratch, t.block, t.keys);
  for (int64_t top = 0; top < t.queries; top += t.block) {
    const int64_t rows = std::min(t.block, t.queries - top), first = t.begin(top) / kPanel * kPanel;
    const int64_t seen = t.end(top + rows - 1) - first, count = round_up(seen, kPanel);
    multiply(scores, query.from(top, 0), keys_t.from(0, first), rows, count, p.width, false);
    for (int64_t i = 0; i < rows; ++i) {
      float* row = scores[i];
      cap_and_hide(row, count, t.begin(top + i) - first, t.end(top + i) - first, p.softcap);
      float peak = -INFINITY, total = 0;
#pragma omp simd reduction(max : peak)
      for (int64_t j = 0; j < count; ++j) peak = row[j] > peak ? row[j] : peak;
#pragma omp simd reduction(+ : total)
      for (int64_t j = 0; j < count; ++j) total += row[j] = exp_of(row[j] - peak);
      const float inverse = 1 / total;
#pragma omp simd
      for (int64_t j = 0; j < count; ++j) row[j] *= inverse;
      log_total[(t.first_query + top + i) * p.heads + t.head] = peak + std::log(total);
    }
    multiply(out.from(top, 0), scores, values.from(first, 0), rows, p.width, seen, false);
  }
  t.at_queries(all_out).write(out);
}

// `grads` are those of the query, the key and the value.
VECTORISED void backward_task(const Matrix* grads, const Matrix& all_upstream, const Matrix& all_out,
                              const float* log_total, const Problem& p, int64_t index) {
  const Task t(p, index);
  Scratch scratch;
  const Strided key = t.key.read(scratch), value = t.value.read(scratch);
  const Panels keys = pack(scratch, key, t.keys, p.width), keys_t = pack(scratch, key.transposed(), p.width, t.keys, p.scale);
  const Panels values_t = pack(scratch, value.transposed(), p.width, t.keys);
  const Block query = t.query.read(scratch), grad_query = t.at_queries(grads[0]).target(scratch);
  const Block upstream = t.at_queries(all_upstream).read(scratch), out = t.at_queries(all_out).read(scratch);
  const Block key_sums = new_block(scratch, 2 * t.keys, p.width), value_sums = key_sums.from(t.keys, 0);
  std::fill_n(key_sums.data, 2 * t.keys * key_sums.stride, 0.0f);
  const Block scores = new_block(scratch, 2 * t.block, t.keys), slopes = scores.from(t.block, 0);
  const int64_t width = round_up(p.width, kPanel);
  float* packed = scratch.take(t.block * width);
  const float inverse_cap = p.softcap == 0 ? 0 : 1 / p.softcap;

  for (int64_t top = 0; top < t.queries; top += t.block) {
    const int64_t rows = std::min(t.block, t.queries - top), first = t.begin(top) / kPanel * kPanel;
    const int64_t seen = t.end(top + rows - 1) - first, count = round_up(seen, kPanel);
    multiply(scores, query.from(top, 0), keys_t.from(0, first), rows, count, p.width, false);
    multiply(slopes, upstream.from(top, 0), values_t.from(0, first), rows, count, p.width, false);
    for (int64_t i = 0; i < rows; ++i) {
      float *row = scores[i], *slope = slopes[i], along = 0;
      const float *arrived = upstream[top + i], *result = out[top + i];
      cap_and_hide(row, count, t.begin(top + i) - first, t.end(top + i) - first, p.softcap);
#pragma omp simd reduction(+ : along)
      for (int64_t j = 0; j < p.width; ++j) along += arrived[j] * result[j];
      const float shift = log_total[(t.first_query + top + i) * p.heads + t.head], scale = p.scale;
#pragma omp simd
      for (int64_t j = 0; j < count; ++j) {
        const float squashed = row[j] < -1e30f ? 0.0f : row[j] * inverse_cap;
        row[j] = exp_of(row[j] - shift);
        slope[j] = row[j] * (slope[j] - along) * (1 - squashed * squashed) * scale;
      }
    }
    multiply(grad_query.from(top, 0), slopes, keys.from(first, 0), rows, p.width, seen, false);
    const Panels queries = pack(packed, query.from(top, 0), rows, p.width, rows);
    multiply(key_sums.from(first, 0), Strided(slopes).transposed(), queries, seen, width, rows, true);
    const Panels upstreams = pack(packed, upstream.from(top, 0), rows, p.width, rows);
    multiply(value_sums.from(first, 0), Strided(scores).transposed(), upstreams, seen, width, rows, true);
  }
  t.at_queries(grads[0]).write(grad_query);
  t.at_keys(grads[1]).write(key_sums);
  t.at_keys(grads[2]).write(value_sums);
}

// `inputs` are the query, the key and the value. `log_total` is [tokens, heads].
EXPORT void attention_forward(const Matrix& out, float* log_total, const Matrix* inputs, const int64_t* query_starts,
                              const int64_t* key_starts, int64_t documents, int64_t heads, int64_t width, int64_t window,
                              float scale, float softcap, int64_t threads) {
  const Problem problem{inputs[0], inputs[1], inputs[2], query_starts, key_starts, heads, width, window, scale, softcap};
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t index = 0; index < documents * heads; ++index) forward_task(out, log_total, problem, index);
}

// The key's and the value's gradients have a slot for every query head, so no two tasks write to one place.
EXPORT void attention_backward(const Matrix* grads, const Matrix& upstream, const Matrix& out, const float* log_total,
                               const Matrix* inputs, const int64_t* query_starts, const int64_t* key_starts,
                               int64_t documents, int64_t heads, int64_t width, int64_t window, float scale,
                               float softcap, int64_t threads) {
  const Problem problem{inputs[0], inputs[1], inputs[2], query_starts, key_starts, heads, width, window, scale, softcap};
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t index = 0; index < documents * heads; ++index) backward_task(grads, upstream, out, log_total, problem, index);
}
