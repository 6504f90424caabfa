// See ops/gated.py for the definition and the gradient, and ops/lora_mlp.py for the kernels that add LoRA's updates.
#include "lora_products.h"

// Both activations are x * sigmoid(x * (linear + cubic * x^2)).
struct Activation {
  float linear, cubic;
};

// The sigmoid is 1 / (1 + odds). This is a loop of its own, since a processor overlaps short iterations better.
INLINE void odds_against(float* odds, const float* gate, int64_t width, Activation act) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) odds[i] = exp_of(gate[i] * (-act.linear - act.cubic * gate[i] * gate[i]));
}

VECTORISED void forward_row(float* out, const float* gate, const float* up, int64_t width, Activation act) {
  odds_against(out, gate, width, act);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) out[i] = gate[i] / (1.0f + out[i]) * up[i];
}

VECTORISED void backward_row(float* grad_gate, float* grad_up, float* hidden, const float* grad, const float* gate,
                             const float* up, int64_t width, Activation act) {
  odds_against(hidden, gate, width, act);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float x = gate[i], upstream = grad[i], other = up[i], sigmoid = 1.0f / (1.0f + hidden[i]);
    const float slope = sigmoid + x * sigmoid * (1.0f - sigmoid) * (act.linear + 3.0f * act.cubic * x * x);
    grad_gate[i] = upstream * other * slope;
    grad_up[i] = upstream * (x * sigmoid);
    hidden[i] = x * sigmoid * other;
  }
}

static void forward_tile(const Matrix& out, Block gate, Block up, Activation act, Scratch& scratch) {
  const Block values = out.target(scratch);
  for (int64_t i = 0; i < out.rows; ++i) forward_row(values[i], gate[i], up[i], out.columns, act);
  out.write(values);
}

// `hidden` may be null.
static void backward_tile(const Matrix& grad_gate, const Matrix& grad_up, const Matrix& hidden, Block grad, Block gate,
                          Block up, Activation act, Scratch& scratch) {
  const Block first = grad_gate.target(scratch), second = grad_up.target(scratch);
  const Block third = hidden.data ? hidden.target(scratch) : Block{scratch.take(grad_up.columns), 0};
  for (int64_t i = 0; i < grad_up.rows; ++i)
    backward_row(first[i], second[i], third[i], grad[i], gate[i], up[i], grad_up.columns, act);
  grad_gate.write(first), grad_up.write(second);
  if (hidden.data) hidden.write(third);
}

EXPORTED(void, gated_forward, const Matrix& out, const Matrix& gate, const Matrix& up, float linear, float cubic,
         int64_t threads) {
  for_each_row(out.rows, out.columns, threads, [&](int64_t i) {
    Scratch scratch;
    forward_tile(out.row(i), gate.row(i).read(scratch), up.row(i).read(scratch), {linear, cubic}, scratch);
  });
}

EXPORTED(void, gated_backward, const Matrix& grad_gate, const Matrix& grad_up, const Matrix& grad, const Matrix& gate,
         const Matrix& up, float linear, float cubic, int64_t threads) {
  for_each_row(grad.rows, grad.columns, threads, [&](int64_t i) {
    Scratch scratch;
    backward_tile(grad_gate.row(i), grad_up.row(i), {}, grad.row(i).read(scratch), gate.row(i).read(scratch),
                  up.row(i).read(scratch), {linear, cubic}, scratch);
  });
}

// `bases`, `low_ranks` and `lora_bs` hold the gate's, then up's.
EXPORTED(void, lora_gated_forward, const Matrix& out, const Matrix* bases, const Matrix* low_ranks,
         const Matrix* lora_bs, float linear, float cubic, int64_t threads) {
  Scratch shared;
  const Update gate = Update::with_b(shared, low_ranks[0], lora_bs[0]);
  const Update up = Update::with_b(shared, low_ranks[1], lora_bs[1]);
  for_each_tile(out, threads, [&](Tile tile, Scratch& scratch) {
    forward_tile(tile.of(out), gate.plus(tile.of(bases[0]), tile, scratch), up.plus(tile.of(bases[1]), tile, scratch),
                 {linear, cubic}, scratch);
  });
}

// The gate's gradient replaces `grad`.
EXPORTED(void, lora_gated_backward, const Matrix& grad, const Matrix& grad_up, const Matrix& hidden,
         const Matrix& grad_low_rank, const Matrix& mask, const Matrix& lora_a, const Matrix* bases,
         const Matrix* low_ranks, const Matrix* lora_bs, float linear, float cubic, int64_t threads) {
  Scratch shared;
  const Update gate = Update::with_b(shared, low_ranks[0], lora_bs[0]);
  const Update up = Update::with_b(shared, low_ranks[1], lora_bs[1]);
  const Update down = Update::with_a(shared, grad_low_rank, lora_a, mask);
  for_each_tile(grad, threads, [&](Tile tile, Scratch& scratch) {
    backward_tile(tile.of(grad), tile.of(grad_up), tile.of(hidden), down.plus(tile.of(grad), tile, scratch),
                  gate.plus(tile.of(bases[0]), tile, scratch), up.plus(tile.of(bases[1]), tile, scratch),
                  {linear, cubic}, scratch);
  });
}
