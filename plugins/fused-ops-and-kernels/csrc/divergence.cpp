// See ops/divergence.py for the definition and the gradient.
#include "logits.h"

// log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)).
INLINE float log1p_of(float x) {
  const float t = x / (2 + x), square = t * t;
  float series = 1.0f / 15;
  for (int odd = 13; odd > 0; odd -= 2) series = series * square + 1.0f / odd;
  return 2 * t * series;
}

// Returns the sum of a block's terms. Each `pull` is the student's probability times the slope with respect to it, and
// `masses` are those probabilities.
INLINE float add_terms(float* pulls, float* masses, const float* student, const float* teacher, int64_t count,
                       float student_total, float teacher_total, float beta) {
  float sum = 0;
  if (beta == 0 || beta == 1) {
    const bool is_reverse = beta == 1;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; ++i) {
      const float log_s = student[i] - student_total, log_t = teacher[i] - teacher_total;
      const float s = exp_of(log_s), t = exp_of(log_t), gap = log_s - log_t;
      sum += is_reverse ? s * gap : -t * gap;
      pulls[i] = is_reverse ? s * gap : s - t;
      masses[i] = s;
    }
    return sum;
  }
  const float student_share = std::log1p(-beta), teacher_share = std::log(beta);
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) {
    const float log_s = student[i] - student_total, log_t = teacher[i] - teacher_total, gap = log_s - log_t;
    const float lead = gap + (student_share - teacher_share);
    const float over_mixture = (lead < 0 ? lead : 0.0f) - student_share - log1p_of(exp_of(-std::fabs(lead)));
    masses[i] = exp_of(log_s);
    pulls[i] = (1 - beta) * masses[i] * over_mixture;
    sum += pulls[i] + beta * exp_of(log_t) * (over_mixture - gap);
  }
  return sum;
}

// With a `weight`, the student's logits become their gradient.
VECTORISED float divergence_row(float* student, const float* teacher, int64_t vocab, const float* log_totals,
                                const float* weight, float beta, Transform first, Transform second) {
  Scratch scratch;
  float *pulls = scratch.take(vocab), *masses = scratch.take(vocab), z[kBlock], other[kBlock];
  double total = 0, all_pulls = 0;
  for (int64_t start = 0; start < vocab; start += kBlock) {
    const int64_t count = std::min(kBlock, vocab - start);
    transform_block(z, student + start, count, first);
    transform_block(other, teacher + start, count, second);
    total += add_terms(pulls + start, masses + start, z, other, count, log_totals[0], log_totals[1], beta);
    float block_pulls = 0;
#pragma omp simd reduction(+ : block_pulls)
    for (int64_t i = 0; i < count; ++i) block_pulls += pulls[start + i];
    all_pulls += block_pulls;
  }
  for (int64_t start = 0; weight && start < vocab; start += kBlock) {
    const int64_t count = std::min(kBlock, vocab - start);
    const float factor = *weight * first.scale, inverse_cap = first.inverse_cap(), mean = all_pulls;
    transform_block(z, student + start, count, first);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const float squashed = z[i] * inverse_cap;
      student[start + i] = factor * (pulls[start + i] - masses[start + i] * mean) * (1 - squashed * squashed);
    }
  }
  return total;
}

// The logits are float32. `log_totals` is [rows, 2], and `weights` may be null.
EXPORTED(void, divergence, float* out, const Matrix& student, const Matrix& teacher, const float* log_totals,
         const float* weights, float beta, float scale, float softcap, float teacher_scale, float teacher_softcap,
         int64_t threads) {
  for_each_row(student.rows, student.columns, threads, [&](int64_t row) {
    out[row] = divergence_row(reinterpret_cast<float*>(student.at(row)), reinterpret_cast<float*>(teacher.at(row)),
                              student.columns, log_totals + 2 * row, weights ? weights + row : nullptr, beta,
                              {scale, softcap}, {teacher_scale, teacher_softcap});
  });
}
