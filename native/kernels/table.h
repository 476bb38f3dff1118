// Gathers the kernels that the including file has defined, scalar or vector.
#pragma once

namespace kt {
namespace {

constexpr auto kMatmuls = per_encoding([]<Encoding e> { return &matmul<Codec<e>>; });

consteval Kernels make_kernels(const char* name, decltype(kMatmuls) matmuls = kMatmuls,
                               int64_t (*peak)(int) = int8_peak) {
  return {name,     matmuls,    rotate,   quantize, quantize_groups, group_offsets, to_f16,
          from_f16, delta_step, rms_norm, swiglu,   sigmoid,         relu_dot,      combine,
          multiply, rope,       maximum,  exp_sum,  read_streams,    peak};
}

}  // namespace
}  // namespace kt
