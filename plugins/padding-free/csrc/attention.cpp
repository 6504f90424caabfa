// Causal attention within documents. See ops/attention.py for the definition and the gradient.
// One task is one head of a lane: documents that follow each other, and share a prefix with the one before. Their keys
// are a stack, of which a document replaces only the top. It takes a few queries at a time, against the keys they see.
#include "small_products.h"

namespace {

// Each matrix is [tokens, heads * width]. `sources` has the row of every document's every key.
struct Problem {
  Matrix query, key, value;
  const int64_t *query_starts, *key_starts;
  const int32_t* sources;
  int64_t heads, width, window;  // a window or softcap of zero means none
  float scale, softcap;

  int64_t keys(int64_t document) const { return key_starts[document + 1] - key_starts[document]; }
  int64_t queries(int64_t document) const { return query_starts[document + 1] - query_starts[document]; }

  // How many of its first keys the document before it has too.
  int64_t common(int64_t document) const {
    if (document == 0) return 0;
    const int32_t *before = sources + key_starts[document - 1], *own = sources + key_starts[document];
    const int64_t most = std::min(keys(document - 1), keys(document) - queries(document));
    return std::mismatch(own, own + most, before).first - own;
  }

  // The first document of each lane, and then their number. Lanes are short enough to keep the threads busy.
  std::vector<int64_t> lanes(int64_t documents, int64_t threads) const {
    int64_t total = 0, work = 0;
    for (int64_t d = 0; d < documents; ++d) total += queries(d) * keys(d);
    std::vector<int64_t> starts;
    for (int64_t d = 0; d < documents; work += queries(d) * keys(d), ++d)
      if (common(d) == 0 || work * parts_of(8 * threads, heads) >= total) starts.push_back(d), work = 0;
    starts.push_back(documents);
    return starts;
  }
};

struct Task {
  int64_t head, width, first_query, queries, keys, block, window, key_column;
  const int32_t* rows;

  Task(const Problem& p, int64_t document, int64_t head) : head(head), width(p.width) {
    first_query = p.query_starts[document], queries = p.queries(document), keys = p.keys(document);
    block = keys > 384 ? kMostQueries : kMostQueries / 2;  // longer blocks reuse the keys more, but waste more
    window = p.window ? p.window : keys;
    key_column = head / (p.query.columns / p.key.columns) * width;
    rows = p.sources + p.key_starts[document];
  }

  static constexpr int64_t kMostQueries = 48;

  // This task's part of a matrix that has all the heads.
  Matrix at_queries(const Matrix& all) const { return all.part(first_query, queries, head * width, width); }

  // The keys or values from `first` on.
  Strided read(Scratch& scratch, const Matrix& all, int64_t first) const {
    bool is_run = true;
    for (int64_t j = first + 1; j < keys; ++j) is_run &= rows[j] == rows[j - 1] + 1;
    if (is_run) return all.part(rows[first], keys - first, key_column, width).read(scratch);
    const Block copy = new_block(scratch, keys - first, width);
    for (int64_t j = first; j < keys; ++j) load_row(copy[j - first], all.at(rows[j], key_column), all.itemsize, nullptr, width, false);
    return copy;
  }

  // The queries are the document's last tokens; a shared prefix has keys only.
  int64_t end(int64_t row) const { return keys - queries + row + 1; }
  int64_t begin(int64_t row) const { return std::max<int64_t>(0, end(row) - window); }
};

// Room for one head of a lane's keys or values, packed with a row or with a column for each.
struct Stack {
  float* data;
  int64_t most, width;

  Stack(Scratch& scratch, const Problem& p, const int64_t* lane) : most(0), width(p.width) {
    for (int64_t d = lane[0]; d < lane[1]; ++d) most = std::max(most, p.keys(d));
    data = scratch.take(round_up(most, kPanel) * round_up(width, kPanel));
  }
  // `top` has the rows from `first`, a multiple of kPanel, to `end`.
  Panels as_rows(Strided top, int64_t first, int64_t end) const {
    pack(data + first * kPanel, top, end - first, width, most);
    return {data, kPanel, most * kPanel};
  }
  Panels as_columns(Strided top, int64_t first, int64_t end, float scale = 1) const {
    pack(data + first * width, top.transposed(), width, end - first, width, scale);
    return {data, kPanel, width * kPanel};
  }
};

// Gradients for rows that another lane writes.
struct Spill {
  std::vector<int32_t> rows;
  std::vector<float> values;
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

VECTORISED void forward_document(const Matrix& all_out, float* lse, const Problem& p, const Task& t,
                                 const Stack* stacks, int64_t kept) {
  Scratch scratch;
  const Panels keys_t = stacks[0].as_columns(t.read(scratch, p.key, kept), kept, t.keys, p.scale);
  const Panels values = stacks[1].as_rows(t.read(scratch, p.value, kept), kept, t.keys);
  const Block query = t.at_queries(p.query).read(scratch), out = t.at_queries(all_out).target(scratch);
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
      lse[(t.first_query + top + i) * p.heads + t.head] = peak + std::log(total);
    }
    multiply(out.from(top, 0), scores, values.from(first, 0), rows, p.width, seen, false);
  }
  t.at_queries(all_out).write(out);
}

// It adds to `key_sums` and `value_sums`, which have a row for each of the document's keys.
VECTORISED void backward_document(const Matrix& all_grad_query, Block key_sums, Block value_sums,
                                  const Matrix& all_upstream, const Matrix& all_out, const float* lse,
                                  const Problem& p, const Task& t, const Stack* stacks, int64_t kept) {
  Scratch scratch;
  const Strided key = t.read(scratch, p.key, kept);
  const Panels keys = stacks[0].as_rows(key, kept, t.keys), keys_t = stacks[1].as_columns(key, kept, t.keys, p.scale);
  const Panels values_t = stacks[2].as_columns(t.read(scratch, p.value, kept), kept, t.keys);
  const Block query = t.at_queries(p.query).read(scratch), grad_query = t.at_queries(all_grad_query).target(scratch);
  const Block upstream = t.at_queries(all_upstream).read(scratch), out = t.at_queries(all_out).read(scratch);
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
      const float shift = lse[(t.first_query + top + i) * p.heads + t.head], scale = p.scale;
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
  t.at_queries(all_grad_query).write(grad_query);
}

// Takes the sums of a document's keys from `first` on off the stack. The lane's own rows are [own, own_end).
VECTORISED void pop_sums(const Matrix* grads, const Block* sums, const Task& t, int64_t first, int64_t own, int64_t own_end,
                         Spill& spill) {
  for (int64_t j = first; j < t.keys; ++j) {
    const bool is_own = t.rows[j] >= own && t.rows[j] < own_end;
    if (!is_own) spill.rows.push_back(t.rows[j]);
    for (int part = 0; part < 2; ++part) {
      const float* sum = sums[part][j];
      if (is_own) load_as(reinterpret_cast<float*>(grads[part].at(t.rows[j], t.head * t.width)), sum, nullptr, t.width, true);
      else spill.values.insert(spill.values.end(), sum, sum + t.width);
    }
  }
}

static void backward_lane(const Matrix* grads, const Matrix& upstream, const Matrix& out, const float* lse,
                          const Problem& p, const int64_t* lane, int64_t head, Spill& spill) {
  Scratch scratch;
  const Stack stacks[] = {{scratch, p, lane}, {scratch, p, lane}, {scratch, p, lane}};
  const Block sums[] = {new_block(scratch, stacks->most, p.width), new_block(scratch, stacks->most, p.width)};
  // Shared keys lie in the rows of their queries. Otherwise each document has rows of its own.
  const int64_t* starts = p.key.rows == p.query.rows ? p.query_starts : p.key_starts;
  const int64_t own = starts[lane[0]], own_end = starts[lane[1]];
  for (int part = 1; part < 3; ++part)
    for (int64_t row = own; row < own_end; ++row)
      std::fill_n(reinterpret_cast<float*>(grads[part].at(row, head * p.width)), p.width, 0.0f);
  for (int64_t d = lane[0], common = 0; d < lane[1]; ++d) {
    const Task t(p, d, head);
    for (const Block& each : sums) std::fill_n(each[common], (t.keys - common) * each.stride, 0.0f);
    backward_document(grads[0], sums[0], sums[1], upstream, out, lse, p, t, stacks, common / kPanel * kPanel);
    common = d + 1 < lane[1] ? p.common(d + 1) : 0;
    pop_sums(grads + 1, sums, t, common, own, own_end, spill);
  }
}

// `inputs` are the query, the key and the value. `lse` is [tokens, heads].
EXPORTED(void, attention_forward, const Matrix& out, float* lse, const Matrix* inputs,
         const int64_t* query_starts, const int64_t* key_starts, const int32_t* sources, int64_t documents,
         int64_t heads, int64_t width, int64_t window, float scale, float softcap, int64_t threads) {
  const Problem p{inputs[0], inputs[1], inputs[2], query_starts, key_starts, sources, heads, width, window, scale, softcap};
  const std::vector<int64_t> lanes = p.lanes(documents, threads);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (size_t index = 0; index < (lanes.size() - 1) * heads; ++index) {
    const int64_t* lane = &lanes[index / heads];
    Scratch scratch;
    const Stack stacks[] = {{scratch, p, lane}, {scratch, p, lane}};
    for (int64_t d = lane[0]; d < lane[1]; ++d)
      forward_document(out, lse, p, Task(p, d, index % heads), stacks, d == lane[0] ? 0 : p.common(d) / kPanel * kPanel);
  }
}

// `grads` are those of the query, the key and the value. The last two are float32, and have a slot for every query
// head, so no two tasks write to one place.
EXPORTED(void, attention_backward, const Matrix* grads, const Matrix& upstream, const Matrix& out,
         const float* lse, const Matrix* inputs, const int64_t* query_starts, const int64_t* key_starts,
         const int32_t* sources, int64_t documents, int64_t heads, int64_t width, int64_t window, float scale,
         float softcap, int64_t threads) {
  const Problem p{inputs[0], inputs[1], inputs[2], query_starts, key_starts, sources, heads, width, window, scale, softcap};
  const std::vector<int64_t> lanes = p.lanes(documents, threads);
  std::vector<Spill> spills((lanes.size() - 1) * heads);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(dynamic)
    for (size_t index = 0; index < spills.size(); ++index)
      backward_lane(grads, upstream, out, lse, p, &lanes[index / heads], index % heads, spills[index]);
#pragma omp for schedule(static)
    for (int64_t head = 0; head < heads; ++head)
      for (size_t index = head; index < spills.size(); index += heads)
        for (size_t i = 0; i < 2 * spills[index].rows.size(); ++i) {
          float* target = reinterpret_cast<float*>(grads[1 + i % 2].at(spills[index].rows[i / 2], head * width));
          load_as(target, &spills[index].values[i * width], nullptr, width, true);
        }
  }
}
