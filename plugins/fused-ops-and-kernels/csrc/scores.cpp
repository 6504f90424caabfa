// See ops/scores.py for the definitions and the gradient.
#include "logits.h"

namespace {

struct Scores {
  float log_prob, entropy, mean_logit, log_sum_sq, log_total, miss;
  bool is_top1;
};

}  // namespace

INLINE float largest(const float* values, int64_t count) {
  float found = -INFINITY;
#pragma omp simd reduction(max : found)
  for (int64_t i = 0; i < count; ++i) found = values[i] > found ? values[i] : found;
  return found;
}

VECTORISED Scores score_row(const float* logits, int64_t label, int64_t vocab, Transform transform) {
  float z[kBlock];
  const int64_t label_block = label / kBlock * kBlock;
  transform_block(z, logits + label_block, std::min(kBlock, vocab - label_block), transform);
  const float target = z[label - label_block];
  float peak = std::max(target, -1e30f);
  // Sums of e^(z - peak), of its product with z - peak, and of its square, without the label's own term.
  double rest = 0, moment = 0, squares = 0, z_sum = 0;
  bool is_top1 = true;
  for (int64_t start = 0; start < vocab; start += kBlock) {
    const int64_t count = std::min(kBlock, vocab - start);
    transform_block(z, logits + start, count, transform);
    float block_sum = 0;
#pragma omp simd reduction(+ : block_sum)
    for (int64_t i = 0; i < count; ++i) block_sum += z[i];
    z_sum += block_sum;
    if (start == label_block) z[label - start] = -INFINITY;
    const int64_t split = std::clamp<int64_t>(label - start, 0, count);
    const float before = largest(z, split), after = largest(z + split, count - split);
    is_top1 &= before < target && after <= target;  // as argmax does, give a tie to the earlier token
    if (const float higher = std::max(before, after); higher > peak) {
      const double shift = double(peak) - higher, shrink = std::exp(shift);
      moment = (moment + rest * shift) * shrink;
      rest *= shrink;
      squares *= shrink * shrink;
      peak = higher;
    }
    float block_rest = 0, block_moment = 0, block_squares = 0;
#pragma omp simd reduction(+ : block_rest, block_moment, block_squares)
    for (int64_t i = 0; i < count; ++i) {
      const float gap = z[i] - peak, mass = exp_of(gap);
      block_rest += mass;
      block_moment += mass * (gap < -1e30f ? 0.0f : gap);
      const float large = gap < -40.0f ? 0.0f : mass;  // a smaller one's square would be subnormal
      block_squares += large * large;
    }
    rest += block_rest;
    moment += block_moment;
    squares += block_squares;
  }
  const double gap = double(target) - peak, own = std::exp(gap), total = rest + own, log_sum = std::log(total);
  const double entropy = log_sum - (moment + (own > 0 ? own * gap : 0)) / total;
  const double log_sum_sq = std::log(squares + own * own) - 2 * log_sum;
  return {float(gap - log_sum), float(entropy), float(z_sum / vocab), float(log_sum_sq),
          float(peak + log_sum), float(rest / total), is_top1};
}

VECTORISED void gradient_row(float* out, const float* logits, int64_t label, float log_total, float miss, float weight,
                             int64_t vocab, Transform transform) {
  const float inverse_cap = transform.inverse_cap();
  weight *= transform.scale;
  float z[kBlock];
  for (int64_t start = 0; start < vocab; start += kBlock) {
    const int64_t count = std::min(kBlock, vocab - start);
    transform_block(z, logits + start, count, transform);
    const int own = label >= start && label < start + count ? label - start : -1;
#pragma omp simd
    for (int i = 0; i < int(count); ++i) {
      const float squashed = inverse_cap == 0 ? 0.0f : z[i] * inverse_cap;
      const float probability = exp_of(z[i] - log_total);
      out[start + i] = weight * (i == own ? miss : -probability) * (1.0f - squashed * squashed);
    }
  }
}

EXPORTED(void, score, float* log_probs, float* entropy, bool* is_top1, float* mean_logits, float* log_sum_sq_probs,
         float* log_total, float* miss, const Matrix& logits, const int64_t* labels, float scale, float softcap,
         int64_t threads) {
  for_each_row(logits.rows, logits.columns, threads, [&](int64_t row) {
    Scratch scratch;
    Scores found{};
    if (labels[row] >= 0) found = score_row(logits.row(row).read(scratch).data, labels[row], logits.columns, {scale, softcap});
    log_probs[row] = found.log_prob;
    entropy[row] = found.entropy;
    is_top1[row] = found.is_top1;
    mean_logits[row] = found.mean_logit;
    log_sum_sq_probs[row] = found.log_sum_sq;
    log_total[row] = found.log_total;
    miss[row] = found.miss;
  });
}

// `out` may be `logits` itself.
EXPORTED(void, score_gradient, const Matrix& out, const Matrix& logits, const int64_t* labels, const float* log_total,
         const float* miss, const float* weights, float scale, float softcap, int64_t threads) {
  for_each_row(logits.rows, logits.columns, threads, [&](int64_t row) {
    Scratch scratch;
    const Block values = out.row(row).target(scratch);
    if (labels[row] < 0)
      std::fill_n(values.data, out.columns, 0.0f);
    else
      gradient_row(values.data, logits.row(row).read(scratch).data, labels[row], log_total[row], miss[row], weights[row],
                   logits.columns, {scale, softcap});
    out.row(row).write(values);
  });
}
