#pragma once

#include <span>

#include "kernels/kernels.h"
#include "quantize/gptq.h"

namespace kt {

struct Int4Matrix {
  int8_t* codes;      // [rows][inputs], -8..7
  int8_t* subscales;  // [rows][inputs / 32], -15..16
  float* scales;      // [rows]
};

// Rounds finite weights [rows][inputs] one input after another, each making up for the errors
// before it (GPTQ). Every group tries several sub-scales, feedback included, and keeps the best.
void round_int4(const Kernels& kernels, const float* weights, int rows, int inputs,
                const ErrorModel& model, const Int4Matrix& out);

// Codes in lowest..highest, with a scale for each `inputs`, a multiple of 32.
struct Grid {
  int lowest, highest, inputs;
  bool half_scales;                   // Whether each must be exact in f16, and in bf16.
  std::span<const float> peak_codes;  // The scales to try, as the code of the group's peak.
};

// The same search, for codes [rows][inputs] with scales [rows][inputs / grid.inputs].
void round_groups(const Kernels& kernels, const float* weights, int rows, int inputs,
                  const ErrorModel& model, const Grid& grid, int8_t* codes, float* scales);

}  // namespace kt
