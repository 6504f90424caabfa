// What the kernels that read rows of logits have in common.
#pragma once

#include "matrix.h"

constexpr int64_t kBlock = 1024;  // summed in float32; the blocks' sums add up in float64

// A `softcap` of zero means none.
struct Transform {
  float scale, softcap;

  // For a transformed logit z, the slope is scale (1 - (z inverse_cap)^2).
  float inverse_cap() const { return softcap == 0 ? 0 : 1 / softcap; }
};

INLINE void transform_block(float* out, const float* logits, int64_t count, Transform transform) {
  if (transform.softcap == 0) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = logits[i] * transform.scale;
    return;
  }
  const float inner = transform.scale / transform.softcap;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = transform.softcap * tanh_of(logits[i] * inner);
}
