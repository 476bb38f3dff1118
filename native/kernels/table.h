// Gathers the kernels that the including file has defined, scalar or vector.
#pragma once

namespace kt {
namespace {

constexpr auto kMatmuls = per_encoding([]<Encoding e> { return &matmul<Codec<e>>; });

consteval Kernels make_kernels(const char* name) {
  return {name,
          kAttentionRows,
          kMatmuls,
          rotate,
          quantize,
          quantize_groups,
          quantize_runs,
          group_offsets,
          to_f16,
          from_f16,
          delta_step,
          quantize_query,
          multiply_bytes<true>,
          weigh_shares,
          multiply_bytes<false>,
          absorb,
          add_relus,
          rms_norm,
          swiglu,
          glu,
          sigmoid,
          softplus,
          dot,
          relu_dot,
          combine,
          multiply,
          rope,
          maximum,
          exp_sum,
          read_streams,
          int8_peak};
}

}  // namespace
}  // namespace kt
