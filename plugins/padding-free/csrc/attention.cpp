// Attention within documents. See ops/attention.py for the definition and the gradient.
// One task is one key head of a lane: documents that follow each other, and share a prefix with the one before. Their
// keys are a stack, of which a document replaces only the top. It takes a block of queries, of all the heads that share
// the key head, against a tile of keys at a time. Scores have a row for each key and a column for each query, so only
// the queries need packing, and the softmax never sums across a vector.
#include <limits>

#include "rounded_products.h"

namespace {

constexpr int64_t kQueries = 48, kKeys = 96;  // the most in a block, and in a tile

// As native.py packs them. A window or softcap of zero means none.
struct Settings {
  int64_t documents, heads, width, window, is_causal;
  int64_t parts;  // tasks that take turns at the blocks of one lane and key head
  uint64_t seed;
  float scale, softcap, dropout;
};

// The query, key and value are [tokens, heads * width], and the bias is float32 [heads * queries, keys].
// `sources` has the row of every document's every key.
struct Problem : Settings {
  Matrix query, key, value, bias;
  const int64_t *query_starts, *key_starts;
  const int32_t* sources;

  int64_t key_heads() const { return key.columns / width; }
  int64_t group() const { return heads / key_heads(); }
  int64_t value_width() const { return value.columns / key_heads(); }
  int64_t keys(int64_t document) const { return key_starts[document + 1] - key_starts[document]; }
  int64_t queries(int64_t document) const { return query_starts[document + 1] - query_starts[document]; }
  const int32_t* key_rows(int64_t document) const { return sources + key_starts[document]; }
  int64_t tasks_per_lane() const { return key_heads() * parts; }

  template <typename... Arguments>
  void multiply(Arguments... arguments) const { multiply_as(query.itemsize, arguments...); }

  int64_t most_keys(int64_t first, int64_t end) const {
    int64_t most = 0;
    for (int64_t d = first; d < end; ++d) most = std::max(most, keys(d));
    return most;
  }

  // Longer blocks reuse the keys more, but compute more scores that the mask hides.
  int64_t block(int64_t document) const {
    return is_causal && !bias.data && group() == 1 && keys(document) <= 384 ? 2 * kPanel : kQueries;
  }

  // How many of its first keys the document before it has too.
  int64_t common(int64_t document) const {
    if (document == 0) return 0;
    const int32_t* own = key_rows(document);
    const int64_t most = std::clamp<int64_t>(keys(document) - queries(document), 0, keys(document - 1));
    return std::mismatch(own, own + most, key_rows(document - 1)).first - own;
  }

  // The first document of each lane, and then their number. Lanes are short enough to keep the threads busy.
  std::vector<int64_t> lanes(int64_t threads) const {
    int64_t total = 0, work = 0;
    for (int64_t d = 0; d < documents; ++d) total += queries(d) * keys(d);
    std::vector<int64_t> starts;
    for (int64_t d = 0; d < documents; work += queries(d) * keys(d), ++d)
      if (common(d) == 0 || work * parts_of(8 * threads, tasks_per_lane()) >= total) starts.push_back(d), work = 0;
    starts.push_back(documents);
    return starts;
  }
};

// Copies one head of each of `count` rows, with zeros up to a whole panel. Row i's head is `heads[i * head_step]`.
VECTORISED void gather(Block out, const Matrix& all, const int32_t* rows, const int64_t* heads, int64_t head_step,
                       int64_t count, int64_t width) {
  constexpr int64_t kAhead = 8;
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) prefetch(all.part(rows[i + kAhead], 1, heads[(i + kAhead) * head_step] * width, width));
    const char* source = all.at(rows[i], heads[i * head_step] * width);
    if (all.itemsize == 4) load_as(out[i], reinterpret_cast<const float*>(source), nullptr, width, false);
    else load_as(out[i], reinterpret_cast<const uint16_t*>(source), nullptr, width, false);
    std::fill(out[i] + width, out[i] + round_up(width, kPanel), 0.0f);
  }
}

struct Task {
  const Problem& p;
  int64_t part, key_head, first, end, most_keys;  // its documents are [first, end)
  Scratch scratch;
  Block keys = new_block(scratch, most_keys, p.width), values = new_block(scratch, most_keys, p.value_width());

  Task(const Problem& p, const std::vector<int64_t>& lanes, int64_t index)
      : p(p), part(index % p.parts), key_head(index / p.parts % p.key_heads()), first(lanes[index / p.tasks_per_lane()]),
        end(lanes[index / p.tasks_per_lane() + 1]), most_keys(p.most_keys(first, end)) {}

  // How many keys stay on the stack for this document.
  int64_t kept(int64_t document) const { return first < document && document < end ? p.common(document) : 0; }
};

// Each bit of the result depends on each of `x`.
INLINE uint32_t hash(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// A block of a document's queries, from `top` on, in the order of their tokens and then of their heads.
struct Queries {
  int64_t count, padded;
  int64_t head[kQueries], bias_row[kQueries];
  int32_t token[kQueries];
  int32_t begin[kQueries] = {}, end[kQueries] = {};  // the keys that each sees
  uint32_t stream[kQueries] = {};                    // of dropout's random numbers

  Queries(const Problem& p, int64_t document, int64_t key_head, int64_t top) {
    const int64_t group = p.group(), keys = p.keys(document), queries = p.queries(document);
    count = std::min(p.block(document), queries * group - top), padded = round_up(count, kPanel);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = (top + i) / group;
      token[i] = p.query_starts[document] + place, head[i] = key_head * group + (top + i) % group;
      bias_row[i] = p.bias.rows / p.heads * head[i] + place;
      // The queries are the document's last tokens; a shared prefix has keys only.
      end[i] = p.is_causal ? keys - queries + place + 1 : keys;
      begin[i] = p.window ? std::max<int64_t>(0, end[i] - p.window) : 0;
      stream[i] = hash(hash(token[i] * p.heads + head[i]) + p.seed);
    }
  }

  // Their rows of a matrix that has all the heads, and then zeros.
  Block read(Scratch& scratch, const Matrix& all, int64_t width) const {
    const Block rows = new_block(scratch, padded, width);
    gather(rows, all, token, head, 1, count, width);
    std::fill(rows[count], rows[padded], 0.0f);
    return rows;
  }

  // Rows that `read` gave, as the columns of a right operand.
  Panels as_columns(Scratch& scratch, Block rows, int64_t width, float scale = 1) const {
    return pack(scratch, Strided(rows).transposed(), width, padded, scale);
  }

  void write(const Matrix& all, Block rows, int64_t width) const {
    for (int64_t i = 0; i < count; ++i) store_row(all.at(token[i], head[i] * width), all.itemsize, rows[i], width);
  }
};

// Gradients for rows that another lane writes: each row's key, then its value.
struct Spill {
  std::vector<int32_t> rows;
  std::vector<float> values;
};

}  // namespace

INLINE void scale_row(float* row, float factor, int64_t width) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) row[i] *= factor;
}

// The scores of `count` keys from `first` on. Those that the mask hides are minus infinity.
INLINE void score_tile(Block scores, const Problem& p, const Queries& q, Block keys, Panels query_t, int64_t first,
                       int64_t count) {
  p.multiply(scores, keys.from(first, 0), query_t, count, q.padded, p.width, false, p.scale);
  for (int64_t i = 0; p.bias.data && i < q.count; ++i) {
    const float* bias = reinterpret_cast<const float*>(p.bias.at(q.bias_row[i], first));
    for (int64_t j = 0; j < count; ++j) scores[j][i] += bias[j];
  }
  const float softcap = p.softcap;
  for (int32_t key = first; key < first + count; ++key) {
    float* row = scores[key - first];
    if (softcap != 0) {
#pragma omp simd
      for (int64_t i = 0; i < q.padded; ++i) row[i] = softcap * tanh_of(row[i] / softcap);
    }
    if (key >= q.begin[q.count - 1] && key < q.end[0]) continue;
#pragma omp simd
    for (int64_t i = 0; i < q.padded; ++i) row[i] = ((key >= q.begin[i]) & (key < q.end[i])) ? row[i] : -INFINITY;
  }
}

// Dropout on such a tile. Its mask depends only on the seed, the query and the key, so backward draws it again.
INLINE void drop(Block tile, const Problem& p, const Queries& q, int64_t first, int64_t count) {
  if (p.dropout == 0) return;
  const int32_t bound = std::lround(p.dropout * (1 << 24));
  const float gain = p.dropout < 1 ? 1 / (1 - p.dropout) : 0;
  for (int64_t j = 0; j < count; ++j) {
    const uint32_t key = hash(first + j + (p.seed >> 32));
    float* row = tile[j];
#pragma omp simd
    for (int64_t i = 0; i < q.padded; ++i) row[i] = int32_t(hash(q.stream[i] ^ key) >> 8) < bound ? 0.0f : row[i] * gain;
  }
}

VECTORISED void forward_block(const Matrix& all_out, float* lse, const float* sinks, const Problem& p, const Task& t,
                              const Queries& q) {
  Scratch scratch;
  const int64_t value_width = p.value_width(), begin = q.begin[0], end = q.end[q.count - 1];
  const Panels query_t = q.as_columns(scratch, q.read(scratch, p.query, p.width), p.width, p.scale);
  const Block scores = new_block(scratch, kKeys, q.padded), out = new_block(scratch, q.count, value_width);
  // Each query's largest score so far, and its sum of e^(score - peak).
  float peak[kQueries], total[kQueries], shrink[kQueries];
  std::fill_n(peak, kQueries, std::numeric_limits<float>::lowest());
  std::fill_n(total, kQueries, sinks ? 1.0f : 0.0f);
  for (int64_t i = 0; sinks && i < q.count; ++i) peak[i] = std::max(sinks[q.head[i]], peak[i]);

  for (int64_t first = begin; first < end; first += kKeys) {
    const int64_t count = std::min(kKeys, end - first);
    score_tile(scores, p, q, t.keys, query_t, first, count);
    for (int64_t left = 0; left < q.padded; left += kPanel) {
      float higher[kPanel], sums[kPanel] = {};
      std::copy_n(peak + left, kPanel, higher);
      for (int64_t j = 0; j < count; ++j) {
        const float* row = scores[j] + left;
#pragma omp simd
        for (int i = 0; i < kPanel; ++i) higher[i] = higher[i] > row[i] ? higher[i] : row[i];
      }
      for (int64_t j = 0; j < count; ++j) {
        float* row = scores[j] + left;
#pragma omp simd
        for (int i = 0; i < kPanel; ++i) sums[i] += row[i] = exp_of(row[i] - higher[i]);
      }
#pragma omp simd
      for (int i = 0; i < kPanel; ++i) {
        shrink[left + i] = exp_of(peak[left + i] - higher[i]);
        peak[left + i] = higher[i], total[left + i] = total[left + i] * shrink[left + i] + sums[i];
      }
    }
    for (int64_t i = 0; first > begin && i < q.count; ++i)
      if (shrink[i] != 1) scale_row(out[i], shrink[i], value_width);
    drop(scores, p, q, first, count);
    multiply(out, Strided(scores).transposed(), t.values.from(first, 0), q.count, value_width, count, first > begin);
  }
  for (int64_t i = 0; i < q.count; ++i) {
    scale_row(out[i], 1 / total[i], value_width);
    lse[q.head[i] * p.query.rows + q.token[i]] = peak[i] + std::log(total[i]);
  }
  q.write(all_out, out, value_width);
}

// It adds to `sums`, the gradients of the keys and values on the stack, and to that of the bias.
VECTORISED void backward_block(const Matrix* grads, const Block* sums, const Matrix& all_upstream, const Matrix& all_out,
                               const float* lse, const Problem& p, const Task& t, const Queries& q) {
  Scratch scratch;
  const int64_t value_width = p.value_width(), begin = q.begin[0], end = q.end[q.count - 1];
  const Block query = q.read(scratch, p.query, p.width), grad_query = new_block(scratch, q.count, p.width);
  const Block upstream = q.read(scratch, all_upstream, value_width), out = q.read(scratch, all_out, value_width);
  const Panels query_t = q.as_columns(scratch, query, p.width, p.scale);
  const Panels upstream_t = q.as_columns(scratch, upstream, value_width);
  const Block scores = new_block(scratch, kKeys, q.padded), slopes = new_block(scratch, kKeys, q.padded);
  const float inverse_cap = p.softcap == 0 ? 0 : 1 / p.softcap;
  float shift[kQueries] = {}, along[kQueries] = {};  // each query's log-sum-exp, and its rowsum(dO O)
  for (int64_t i = 0; i < q.count; ++i) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t j = 0; j < value_width; ++j) sum += upstream[i][j] * out[i][j];
    along[i] = sum, shift[i] = lse[q.head[i] * p.query.rows + q.token[i]];
    scale_row(query[i], p.scale, p.width);
  }

  for (int64_t first = begin; first < end; first += kKeys) {
    const int64_t count = std::min(kKeys, end - first);
    score_tile(scores, p, q, t.keys, query_t, first, count);
    p.multiply(slopes, t.values.from(first, 0), upstream_t, count, q.padded, value_width, false);
    drop(slopes, p, q, first, count);
    for (int64_t left = 0; left < q.padded; left += kPanel) {
      for (int64_t j = 0; j < count; ++j) {
        float *row = scores[j] + left, *slope = slopes[j] + left;
#pragma omp simd
        for (int i = 0; i < kPanel; ++i) {
          const float squashed = row[i] < -1e30f ? 0.0f : row[i] * inverse_cap;
          row[i] = exp_of(row[i] - shift[left + i]);
          slope[i] = row[i] * (slope[i] - along[left + i]) * (1 - squashed * squashed);
        }
      }
    }
    drop(scores, p, q, first, count);
    for (int64_t i = 0; grads[3].data && i < q.count; ++i) {
      float* grad_bias = reinterpret_cast<float*>(grads[3].at(q.bias_row[i], first));
      for (int64_t j = 0; j < count; ++j) grad_bias[j] += slopes[j][i];
    }
    p.multiply(sums[1].from(first, 0), scores, upstream, count, round_up(value_width, kPanel), q.count, true);
    p.multiply(sums[0].from(first, 0), slopes, query, count, round_up(p.width, kPanel), q.count, true, p.scale);
    // Not rounded: a large part that all keys have in common must cancel.
    multiply(grad_query, Strided(slopes).transposed(), t.keys.from(first, 0), q.count, p.width, count, first > begin);
  }
  for (int64_t i = 0; i < q.count; ++i) scale_row(grad_query[i], p.scale, p.width);
  q.write(grads[0], grad_query, p.width);
}

// Puts this document's keys and values on the stack, and calls `body` on each of the task's blocks of its queries.
template <typename Body>
static void for_each_block(const Problem& p, const Task& t, int64_t document, Body body) {
  const int64_t block = p.block(document), rows = p.queries(document) * p.group();
  const int64_t kept = t.kept(document), fresh = p.keys(document) - kept;
  gather(t.keys.from(kept, 0), p.key, p.key_rows(document) + kept, &t.key_head, 0, fresh, p.width);
  gather(t.values.from(kept, 0), p.value, p.key_rows(document) + kept, &t.key_head, 0, fresh, p.value_width());
  for (int64_t top = t.part * block; top < rows; top += p.parts * block) body(Queries(p, document, t.key_head, top));
}

// Where a task's gradient of a key, or with `is_value` of a value, goes.
static float* slot(const Matrix* grads, const Problem& p, int64_t index, int64_t row, bool is_value) {
  const Matrix& all = grads[1 + is_value];
  const int64_t width = is_value ? p.value_width() : p.width;
  return reinterpret_cast<float*>(all.at(index % p.parts * p.key.rows + row, index / p.parts % p.key_heads() * width));
}

static void backward_lane(const Matrix* grads, const Matrix& upstream, const Matrix& out, const float* lse,
                          const Problem& p, const std::vector<int64_t>& lanes, int64_t index, Spill& spill) {
  Task t(p, lanes, index);
  const int64_t widths[] = {p.width, p.value_width()};
  const Block sums[] = {new_block(t.scratch, t.most_keys, widths[0]), new_block(t.scratch, t.most_keys, widths[1])};
  // Shared keys lie in the rows of their queries. Otherwise each document has rows of its own.
  const int64_t* starts = p.key.rows < p.key_starts[p.documents] ? p.query_starts : p.key_starts;
  const int64_t own = starts[t.first], own_end = starts[t.end];
  const Block targets[] = {{slot(grads, p, index, 0, false), grads[1].stride}, {slot(grads, p, index, 0, true), grads[2].stride}};
  for (int64_t row = own; row < own_end; ++row)
    for (int i = 0; i < 2; ++i) std::fill_n(targets[i][row], widths[i], 0.0f);
  for (int64_t d = t.first; d < t.end; ++d) {
    for (const Block& each : sums) std::fill(each[t.kept(d)], each[p.keys(d)], 0.0f);
    for_each_block(p, t, d, [&](const Queries& q) { backward_block(grads, sums, upstream, out, lse, p, t, q); });
    for (int64_t j = t.kept(d + 1); j < p.keys(d); ++j) {  // these keys leave the stack
      const int64_t row = p.key_rows(d)[j];
      const bool is_own = row >= own && row < own_end;
      if (!is_own) spill.rows.push_back(row);
      for (int i = 0; i < 2; ++i) {
        if (is_own) load_row(targets[i][row], reinterpret_cast<char*>(sums[i][j]), sizeof(float), nullptr, widths[i], true);
        else spill.values.insert(spill.values.end(), sums[i][j], sums[i][j] + widths[i]);
      }
    }
  }
}

// `inputs` are the query, the key, the value and the bias. `lse` is [heads, tokens].
EXPORTED(void, attention_forward, const Matrix& out, float* lse, const float* sinks, const Matrix* inputs,
         const int64_t* query_starts, const int64_t* key_starts, const int32_t* sources, const Settings* settings,
         int64_t threads) {
  const Problem p{*settings, inputs[0], inputs[1], inputs[2], inputs[3], query_starts, key_starts, sources};
  const std::vector<int64_t> lanes = p.lanes(threads);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (size_t index = 0; index < (lanes.size() - 1) * p.tasks_per_lane(); ++index) {
    Task t(p, lanes, index);
    for (int64_t d = t.first; d < t.end; ++d)
      for_each_block(p, t, d, [&](const Queries& q) { forward_block(out, lse, sinks, p, t, q); });
  }
}

// `grads` are those of the inputs. The key's and the value's are float32, and have all their rows once for each part,
// so no two tasks write to one place; the first part ends with their sum. The bias's is float32 or null, and is added to.
EXPORTED(void, attention_backward, const Matrix* grads, const Matrix& upstream, const Matrix& out,
         const float* lse, const Matrix* inputs, const int64_t* query_starts, const int64_t* key_starts,
         const int32_t* sources, const Settings* settings, int64_t threads) {
  const Problem p{*settings, inputs[0], inputs[1], inputs[2], inputs[3], query_starts, key_starts, sources};
  // All documents add to the same rows of the bias, so they must take turns.
  const std::vector<int64_t> lanes = grads[3].data ? std::vector<int64_t>{0, p.documents} : p.lanes(threads);
  const size_t per_lane = p.tasks_per_lane();
  std::vector<Spill> spills((lanes.size() - 1) * per_lane);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(dynamic)
    for (size_t index = 0; index < spills.size(); ++index)
      backward_lane(grads, upstream, out, lse, p, lanes, index, spills[index]);
#pragma omp for schedule(static)
    for (size_t first = 0; first < per_lane; ++first)
      for (size_t index = first; index < spills.size(); index += per_lane) {
        const float* values = spills[index].values.data();
        for (const int32_t row : spills[index].rows)
          for (const bool is_value : {false, true}) {
            const int64_t width = is_value ? p.value_width() : p.width;
            load_as(slot(grads, p, index, row, is_value), values, nullptr, width, true);
            values += width;
          }
      }
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < p.key.rows; ++row)
      for (const Matrix& all : {grads[1], grads[2]})
        for (int64_t part = 1; part < p.parts; ++part) all.row(part * p.key.rows + row).add_to({reinterpret_cast<float*>(all.at(row)), 0});
  }
}
