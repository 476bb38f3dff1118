#pragma once

#include <span>

#include "ops/machine.h"

namespace kt {

struct Sampling {
  float temperature;  // 0 is greedy.
  int top_k;          // 0 or less keeps every token.
  float top_p, min_p;
};

// Draws a token with `uniform` in [0, 1). Returns -1 if the logits hold NaN or +infinity, or
// nothing finite.
int sample(Machine& machine, std::span<const float> logits, const Sampling& sampling,
           double uniform);

}  // namespace kt
