// See ops/scan.py for the definition and the gradient. A thread takes one head through one tree of chunks.
#include <memory>

#include "small_products.h"

constexpr int64_t kChunk = 32;
constexpr int32_t kNothing = -1, kPrevious = -2;

struct Run {
  int32_t start, length, source, target;
};

struct Problem {
  const Matrix* vectors;  // query, key and value
  const float *g, *beta;
  float *initial, *ends;
  const Run* runs;
  int64_t initial_count, heads, key_heads;
  bool is_delta;

  int64_t key_width() const { return vectors[1].columns / key_heads; }
  int64_t value_width() const { return vectors[2].columns / heads; }
  Block state_in(float* states, int64_t slot, int64_t head) const {
    return {states + (slot * heads + head) * key_width() * value_width(), value_width()};
  }
  Block slot(int64_t index, int64_t head) const {
    return index < initial_count ? state_in(initial, index, head) : state_in(ends, index - initial_count, head);
  }
};

// out = factor source, or with `add`, out += factor source. `factors` has one for each row, or is null.
VECTORISED void scale_rows(Block out, Block source, int64_t rows, int64_t columns, const float* factors, float factor,
                           bool add = false) {
  for (int64_t i = 0; i < rows; ++i) {
    float *to = out[i], by = factors ? factors[i] * factor : factor;
    const float* from = source[i];
    if (add) {
#pragma omp simd
      for (int64_t j = 0; j < columns; ++j) to[j] += by * from[j];
    } else {
#pragma omp simd
      for (int64_t j = 0; j < columns; ++j) to[j] = by * from[j];
    }
  }
}

VECTORISED float dot(const float* left, const float* right, int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += left[i] * right[i];
  return sum;
}

// rows = (1 + N)^-1 rows, or with `is_transposed` (1 + N)^-T rows, where N = beta gram.
VECTORISED void solve(Block rows, Block gram, const float* beta, int64_t count, int64_t width, bool is_transposed) {
  for (int64_t step = 1; step < count; ++step) {
    const int64_t i = is_transposed ? count - 1 - step : step;
    for (int64_t j = is_transposed ? i + 1 : 0; j < (is_transposed ? count : i); ++j) {
      const float factor = is_transposed ? beta[j] * gram[j][i] : beta[i] * gram[i][j], *from = rows[j];
      float* to = rows[i];
#pragma omp simd
      for (int64_t c = 0; c < width; ++c) to[c] -= factor * from[c];
    }
  }
}

// Each sum is taken by itself, since a difference of running sums would cancel after a strong decay.
VECTORISED void fill_decay(Block decay, const float* g, int64_t count) {
  float sums[kChunk] = {};
  for (int32_t i = 0; i < count; ++i) {
    float* row = decay[i];
#pragma omp simd
    for (int32_t j = 0; j < kChunk; ++j) {
      sums[j] += j < i ? g[i] : 0.0f;
      row[j] = kept(exp_of(sums[j]), j <= i);
    }
  }
}

VECTORISED void times_decay(Block values, Block decay, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
#pragma omp simd
    for (int64_t j = 0; j < count; ++j) values[i][j] *= decay[i][j];
  }
}

INLINE Panels panels_of(Block block) { return {block.data, block.stride, kPanel}; }  // only for a `new_block`
INLINE Strided transposed(Block block) { return Strided(block).transposed(); }

// out = (or +=) left right^T
static void multiply_rows(Block out, Block left, Block right, int64_t rows, int64_t columns, int64_t depth, bool add) {
  Scratch scratch;
  multiply(out, left, pack(scratch, transposed(right), depth, columns), rows, columns, depth, add);
}

// One head's part of a run, and all that depends on no state.
struct Chunk {
  const Problem& problem;
  const Run run;
  const int64_t head, n, keys, values;
  Scratch scratch;
  Block q, k, v, decay, scores, gram;
  float beta[kChunk], growth[kChunk];

  Chunk(const Problem& problem, int64_t index, int64_t head, bool has_queries)
      : problem(problem), run(problem.runs[index]), head(head), n(run.length), keys(problem.key_width()),
        values(problem.value_width()) {
    const int64_t key_head = head / (problem.heads / problem.key_heads);
    k = load(problem.vectors[1], key_head, keys), v = load(problem.vectors[2], head, values);
    float g[kChunk], sum = 0;
    for (int64_t i = 0; i < n; ++i) {
      g[i] = problem.g[place(i)], beta[i] = problem.beta[place(i)];
      growth[i] = exp_of(sum += g[i]);
    }
    fill_decay(decay = block(kChunk), g, n);
    if (!has_queries && !problem.is_delta) return;
    const Panels columns = pack(scratch, transposed(k), keys, n);
    if (has_queries) {
      q = load(problem.vectors[0], key_head, keys);
      multiply(scores = block(kChunk), q, columns, n, n, keys, false), times_decay(scores, decay, n);
    }
    if (problem.is_delta) multiply(gram = block(kChunk), k, columns, n, n, keys, false), times_decay(gram, decay, n);
  }

  int64_t place(int64_t i) const { return (run.start + i) * problem.heads + head; }
  Block block(int64_t width) { return new_block(scratch, kChunk, width); }
  Matrix part_of(const Matrix& all, int64_t at, int64_t width) const { return all.part(run.start, n, at * width, width); }
  const float* fade() const { return decay[n - 1]; }

  Block load(const Matrix& all, int64_t at, int64_t width) {
    const Matrix part = part_of(all, at, width);
    const Block copy = block(width);
    for (int64_t i = 0; i < n; ++i) load_row(copy[i], part.at(i), part.itemsize, nullptr, width, false);
    return copy;
  }

  void begin(Block state) const {
    if (run.source == kNothing) std::fill_n(state.data, keys * state.stride, 0.0f);
    if (run.source >= 0) scale_rows(state, problem.slot(run.source, head), keys, values, nullptr, 1);
  }

  void find_updates(Block u, Block state) const {
    if (!problem.is_delta) return scale_rows(u, v, n, values, beta, 1);
    multiply(u, k, panels_of(state), n, values, keys, false);
    scale_rows(u, u, n, values, growth, -1), scale_rows(u, v, n, values, nullptr, 1, true);
    scale_rows(u, u, n, values, beta, 1), solve(u, gram, beta, n, values, false);
  }

  void advance(Block state, Block u) {
    const Block faded = block(values);
    scale_rows(faded, u, n, values, fade(), 1), scale_rows(state, state, keys, values, nullptr, growth[n - 1]);
    multiply(state, transposed(k), panels_of(faded), keys, values, n, true);
    if (run.target >= 0) scale_rows(problem.slot(run.target, head), state, keys, values, nullptr, 1);
  }
};

static void forward_chunk(Chunk& c, const Matrix& outs, Block state) {
  const Block u = c.block(c.values), out = c.block(c.values);
  c.begin(state), c.find_updates(u, state);
  multiply(out, c.q, panels_of(state), c.n, c.values, c.keys, false), scale_rows(out, out, c.n, c.values, c.growth, 1);
  multiply(out, c.scores, panels_of(u), c.n, c.values, c.n, true);
  c.part_of(outs, c.head, c.values).write(out), c.advance(state, u);
}

// `grads` are those of the query, the key, the value and the output. `grad_state` goes from the chunk's end to its start.
static void backward_chunk(Chunk& c, const Matrix* grads, float* grad_g, float* grad_beta, Block grad_state, Block state,
                           Block u) {
  const int64_t n = c.n, keys = c.keys, values = c.values;
  const Block grad = c.load(grads[3], c.head, values), grad_r = c.block(values), scaled = c.block(values);
  const Block grad_q = c.block(keys), grad_k = c.block(keys), pairs = c.block(kChunk);
  multiply(grad_r, c.k, panels_of(grad_state), n, values, keys, false), scale_rows(grad_r, grad_r, n, values, c.fade(), 1);
  multiply(grad_r, transposed(c.scores), panels_of(grad), n, values, n, true);
  if (c.problem.is_delta) solve(grad_r, c.gram, c.beta, n, values, true);

  // The gradient of a sum of g is added to `from` at its last token, and subtracted at the token before its first.
  double from[kChunk] = {};
  float betas[kChunk];
  for (int64_t i = 0; i < keys; ++i) from[n - 1] += c.growth[n - 1] * dot(state[i], grad_state[i], values);
  const Panels state_rows = pack(c.scratch, transposed(state), values, keys), u_rows = pack(c.scratch, transposed(u), values, n);
  multiply(grad_q, grad, state_rows, n, keys, values, false), scale_rows(grad_q, grad_q, n, keys, c.growth, 1);
  multiply_rows(grad_k, u, grad_state, n, keys, values, false), scale_rows(grad_k, grad_k, n, keys, c.fade(), 1);
  multiply(pairs, grad, u_rows, n, n, values, false);
  for (int64_t i = 0; i < n; ++i) {
    const float fading = i < n - 1 ? dot(grad_k[i], c.k[i], keys) : 0;
    from[i] += double(dot(grad_q[i], c.q[i], keys)) - fading, from[n - 1] += fading;
    for (int64_t j = 0; j < i; ++j) from[i] += pairs[i][j] * c.scores[i][j], from[j] -= pairs[i][j] * c.scores[i][j];
    betas[i] = dot(grad_r[i], c.v[i], values);
  }
  times_decay(pairs, c.decay, n);
  multiply(grad_q, pairs, panels_of(c.k), n, keys, n, true), multiply(grad_k, transposed(pairs), panels_of(c.q), n, keys, n, true);

  scale_rows(grad_state, grad_state, keys, values, nullptr, c.growth[n - 1]), scale_rows(scaled, grad, n, values, c.growth, 1);
  multiply(grad_state, transposed(c.q), panels_of(scaled), keys, values, n, true);
  if (c.problem.is_delta) {
    const Block reads = c.block(keys), both = c.block(kChunk);
    scale_rows(scaled, grad_r, n, values, c.growth, -1), multiply(reads, scaled, state_rows, n, keys, values, false);
    multiply(pairs, grad_r, u_rows, n, n, values, false);
    for (int64_t i = 0; i < n; ++i) {
      const float read = dot(reads[i], c.k[i], keys);
      betas[i] += read, from[i] += c.beta[i] * read, both[i][i] = 0;
      for (int64_t j = 0; j < i; ++j) {
        const float term = -pairs[i][j] * c.gram[i][j];
        betas[i] += term, from[i] += c.beta[i] * term, from[j] -= c.beta[i] * term;
        both[i][j] = both[j][i] = -c.beta[i] * pairs[i][j] * c.decay[i][j];
      }
    }
    scale_rows(grad_k, reads, n, keys, c.beta, 1, true), multiply(grad_k, both, panels_of(c.k), n, keys, n, true);
    scale_rows(scaled, scaled, n, values, c.beta, 1);
    multiply(grad_state, transposed(c.k), panels_of(scaled), keys, values, n, true);
  }

  scale_rows(grad_r, grad_r, n, values, c.beta, 1);
  c.part_of(grads[0], c.head, keys).write(grad_q), c.part_of(grads[1], c.head, keys).write(grad_k);
  c.part_of(grads[2], c.head, values).write(grad_r);
  double sum = 0;
  for (int64_t i = n - 1; i >= 0; --i) grad_g[c.place(i)] = sum += from[i], grad_beta[c.place(i)] = betas[i];
}

EXPORTED(void, scan_forward, const Matrix& out, float* ends, const Matrix* vectors, const float* g, const float* beta,
         float* initial, const Run* runs, const int32_t* trees, int64_t tree_count, int64_t initial_count,
         int64_t heads, int64_t key_heads, int64_t is_delta, int64_t threads) {
  const Problem problem{vectors, g, beta, initial, ends, runs, initial_count, heads, key_heads, is_delta != 0};
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < tree_count * heads; ++task) {
    Scratch scratch;
    const Block state = new_block(scratch, problem.key_width(), problem.value_width());
    for (int64_t index = trees[task / heads]; index < trees[task / heads + 1]; ++index) {
      Chunk chunk(problem, index, task % heads, true);
      forward_chunk(chunk, out, state);
    }
  }
}

// `grad_states` has every slot, and arrives with the gradients of the ends. `ends` is scratch memory.
EXPORTED(void, scan_backward, const Matrix* grads, float* grad_g, float* grad_beta, float* grad_states, float* ends,
         const Matrix* vectors, const float* g, const float* beta, float* initial, const Run* runs,
         const int32_t* trees, int64_t tree_count, int64_t initial_count, int64_t heads, int64_t key_heads,
         int64_t is_delta, int64_t threads) {
  const Problem problem{vectors, g, beta, initial, ends, runs, initial_count, heads, key_heads, is_delta != 0};
  const int64_t keys = problem.key_width(), values = problem.value_width();
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < tree_count * heads; ++task) {
    const int64_t head = task % heads, first = trees[task / heads], count = trees[task / heads + 1] - first;
    Scratch scratch;
    const Block state = new_block(scratch, keys, values);
    // Each chunk's first state and its updates. Scratch memory would stay as large as the longest row has made it.
    const std::unique_ptr<float[]> memory(new float[count * (keys + kChunk) * state.stride + kLine]());
    const Block kept{reinterpret_cast<float*>(round_up(intptr_t(memory.get()), kLine * sizeof(float))), state.stride};
    for (int64_t i = 0; i < count; ++i) {
      Chunk chunk(problem, first + i, head, false);
      const Block start = kept.from(i * (keys + kChunk), 0), u = start.from(keys, 0);
      chunk.begin(state), scale_rows(start, state, keys, values, nullptr, 1);
      chunk.find_updates(u, state), chunk.advance(state, u);
    }
    for (int64_t i = count - 1; i >= 0; --i) {
      Chunk chunk(problem, first + i, head, true);
      const Block start = kept.from(i * (keys + kChunk), 0);
      const auto [_, length, source, target] = chunk.run;
      if (i == count - 1 || runs[first + i + 1].source != kPrevious) std::fill_n(state.data, keys * state.stride, 0.0f);
      if (target >= 0) scale_rows(state, problem.state_in(grad_states, target, head), keys, values, nullptr, 1, true);
      backward_chunk(chunk, grads, grad_g, grad_beta, state, start, start.from(keys, 0));
      if (source >= 0) scale_rows(problem.state_in(grad_states, source, head), state, keys, values, nullptr, 1, true);
    }
  }
}
