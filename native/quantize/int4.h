#pragma once

#include "kernels/kernels.h"

namespace kt {

// With e = weight - rounded, a row's loss is the sum over inputs k of
//   importance[k] * (e[k] + sum over j < k of feedback[k][j] * e[j])^2,
// which is e H e^T for the Hessian that was factored so. Null pointers mean plain squared error.
struct ErrorModel {
  const float* feedback;    // [inputs][inputs]; only the part below the diagonal is read.
  const float* importance;  // [inputs]
};

struct Int4Matrix {
  int8_t* codes;      // [rows][inputs], -8..7
  int8_t* subscales;  // [rows][inputs / 32], -15..16
  float* scales;      // [rows]
};

// Rounds finite weights [rows][inputs] one input after another, each making up for the errors
// before it (GPTQ). Every group tries several sub-scales, feedback included, and keeps the best.
void round_int4(const Kernels& kernels, const float* weights, int rows, int inputs,
                const ErrorModel& model, const Int4Matrix& out);

}  // namespace kt
