// The vector kernels, built from the primitives that the including file has defined.
#pragma once

#include "kernels/codecs/all.h"
#include "kernels/vector/attention.h"
#include "kernels/vector/matmul_float.h"
#include "kernels/vector/matmul_groups.h"
#include "kernels/vector/matmul_int8.h"
#include "kernels/vector/matmul_runs.h"
#include "kernels/vector/measure.h"
#include "kernels/vector/rows.h"

namespace kt {
namespace {

template <class Codec>
void matmul(const Matmul& job) {
  if constexpr (Codec::kFormat.inputs == Format::kFloats) {
    run_blocks<FloatKernel<Codec>>(job, job.weights.inputs * FloatKernel<Codec>::kLineBytes);
  } else if constexpr (Codec::kFormat.inputs == Format::kGroupScales) {
    run_blocks<GroupKernel<Codec>>(job, job.weights.stride);
  } else if constexpr (Codec::kFormat.inputs == Format::kRunScales) {
    multiply_levels<Codec>(job);
  } else {
    if constexpr (requires { typename Codec::Direct; }) {
      using Direct = Codec::Direct;
      if (Direct::takes(job.input.rows)) return run_blocks<Direct>(job, job.weights.stride);
    }
    run_blocks<Int8Kernel>(as_int8<Codec>(job), job.weights.stride);
  }
}

}  // namespace
}  // namespace kt

#include "kernels/table.h"
