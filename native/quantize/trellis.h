#pragma once

#include <span>

#include "kernels/kernels.h"
#include "quantize/gptq.h"

namespace kt {

struct TrellisMatrix {
  uint8_t* indices;  // [rows][inputs], into the levels. Each run is a path of the trellis.
  float* scales;     // [rows]
};

// Rounds finite weights [rows][inputs], in whole panels, to the ascending `levels` of a trellis
// code (formats/SPEC.md). Each run of four inputs makes up for the errors before it (block GPTQ).
void round_trellis(const Kernels& kernels, const float* weights, int rows, int inputs,
                   const ErrorModel& model, std::span<const int8_t> levels,
                   const TrellisMatrix& out);

}  // namespace kt
