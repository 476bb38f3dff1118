// The operations. Each checks its shapes and appends its stages to a program; none computes yet.
#pragma once

#include "ops/kv_cache.h"
#include "ops/matrix.h"

namespace kt {

// rows.cpp
void embed(Program& program, const Matrix& table, float scale, TensorPtr out);
void rms_norm(Program& program, TensorPtr x, std::span<const float> weight, float eps,
              TensorPtr out);
void add_bias(Program& program, TensorPtr x, std::span<const float> bias, TensorPtr out);
void combine(Program& program, TensorPtr x, float a, TensorPtr y, float b, TensorPtr out);
// Writes each row's cosines and then its sines.
void rope_angles(Program& program, std::vector<float> frequencies, TensorPtr out);
void rope(Program& program, TensorPtr x, TensorPtr angles, int head_dim, TensorPtr out);
void keep_outputs(Program& program, TensorPtr x, TensorPtr out);

// routing.cpp. Experts are numbered in floats, so that there is one kind of tensor.
void top_k(Program& program, TensorPtr scores, TensorPtr chosen);
void softmax_chosen(Program& program, TensorPtr scores, TensorPtr chosen, TensorPtr weights);

// linear.cpp
void linear(Program& program, const std::string& name, TensorPtr x, std::vector<Matrix> matrices,
            std::vector<TensorPtr> outs);

// experts.cpp: the weighted sum of down(silu(gate x) * up x). With no `chosen`, one plain MLP.
void experts(Program& program, TensorPtr x, TensorPtr chosen, TensorPtr weights, const Matrix& gate,
             const Matrix& up, const Matrix& down, TensorPtr out);

// attention.cpp: stores k and v, and attends causally within each span's sequence.
void attention(Program& program, TensorPtr q, TensorPtr k, TensorPtr v,
               std::shared_ptr<KvCache> cache, float scale, TensorPtr out);

}  // namespace kt
