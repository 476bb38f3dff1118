#pragma once

#include <span>

#include "kernels/kernels.h"

namespace kt {

struct Sampling {
  float temperature;  // 0 is greedy.
  int top_k;          // 0 or less keeps every token.
  float top_p, min_p;
};

// Draws a token with `uniform` in [0, 1). Returns -1 if the logits hold NaN or +infinity, or
// nothing finite.
int sample(const Kernels& kernels, std::span<const float> logits, const Sampling& sampling,
           double uniform);

}  // namespace kt
