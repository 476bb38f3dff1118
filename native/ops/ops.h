// The operations. Each checks its shapes and appends its stages to a program; none computes yet.
#pragma once

#include "ops/kv_cache.h"
#include "ops/matrix.h"
#include "ops/row_cache.h"

namespace kt {

using Floats = std::span<const float>;

// rows.cpp
// The row of a negative token is left as it is.
void embed(Program& program, const Matrix& table, float scale, TensorPtr out);
// Normalizes each run of the weight's length.
void rms_norm(Program& program, TensorPtr x, Floats weight, float eps, TensorPtr out);
void centre(Program& program, TensorPtr x, TensorPtr out);  // Subtracts each row's mean.
void sigmoid(Program& program, TensorPtr x, TensorPtr out);
void gelu(Program& program, TensorPtr x, TensorPtr out);
void concat(Program& program, TensorPtr x, TensorPtr y, TensorPtr out);
void times(Program& program, TensorPtr x, TensorPtr y, TensorPtr out);  // y may be one column.
void add_bias(Program& program, TensorPtr x, Floats bias, TensorPtr out);
void combine(Program& program, TensorPtr x, float a, TensorPtr y, float b, TensorPtr out);
// Writes each row's cosines and then its sines. With `coordinates`, frequency i follows column
// axes[i] of those, and not the position.
void rope_angles(Program& program, std::vector<float> frequencies, float scale,
                 std::vector<int> axes, TensorPtr coordinates, TensorPtr out);
void rope(Program& program, TensorPtr x, TensorPtr angles, int head_dim, TensorPtr out);
// Sets faults[row], if it is still 0, to `number` where x is not finite. An error in a stage
// since the last watch will name `place`.
void watch(Program& program, TensorPtr x, const std::string& place, int number, TensorPtr faults);
void keep_outputs(Program& program, TensorPtr x, TensorPtr out);

// routing.cpp. Experts are numbered in floats, so that there is one kind of tensor.
void top_k(Program& program, TensorPtr scores, int groups, int kept_groups, TensorPtr chosen);
// The chosen values, or their share of the softmax of all; if `normalize`, to a sum of 1; times
// scale.
void weigh_chosen(Program& program, TensorPtr values, TensorPtr chosen, bool softmax,
                  bool normalize, float scale, TensorPtr weights);

// linear.cpp
void linear(Program& program, const std::string& name, TensorPtr x, std::vector<Matrix> matrices,
            std::vector<TensorPtr> outs);

// experts.cpp: each `out` is the weighted sum of down(activation(gate x) * up x). With no `chosen`,
// it is one plain MLP. A choice of -1 adds nothing: that expert runs on another device.
enum class Activation { kSilu, kGelu };
struct Gated {
  Matrix gate, up, down;
  Activation activation;
  TensorPtr chosen, weights, out;
};
void experts(Program& program, TensorPtr x, const std::vector<Gated>& stacks);

// attention.cpp: stores k and v, and attends within each span's sequence: up to the token if
// `causal`, and otherwise to the end of the span. With a `window`, a token sees only so many, and
// no earlier page is read.
void attention(Program& program, TensorPtr q, TensorPtr k, TensorPtr v,
               std::shared_ptr<KvCache> cache, float scale, bool causal, int window, TensorPtr out);

// latent_attention.cpp: stores latent and k_rope, and attends. For each head, `keys` takes a query
// into the latent's space and `values` takes a latent out. `selected` is from select_tokens, or
// null for all.
void latent_attention(Program& program, TensorPtr q, TensorPtr q_rope, TensorPtr latent,
                      TensorPtr k_rope, TensorPtr selected, const Matrix& keys,
                      const Matrix& values, std::shared_ptr<RowCache> cache, float scale,
                      TensorPtr out);

// indexer.cpp: stores the key, and writes the positions that each token attends to, as many as
// fit. `first_scores`, if given, gets the scores of the first positions, for checking.
void select_tokens(Program& program, TensorPtr query, TensorPtr key, TensorPtr weights,
                   std::shared_ptr<RowCache> cache, TensorPtr first_scores, TensorPtr selected);

// recurrent.cpp
class SlotStates : public Cache {
 public:
  // A slot is `heads` equal parts, which the nodes share as they share the work.
  SlotStates(std::shared_ptr<Machine> machine, int slots, size_t floats, int heads);
  float* of(int slot) const { return reinterpret_cast<float*>(data() + bytes_through(slot - 1)); }

  const size_t floats;  // In each.

 private:
  std::vector<std::span<uint8_t>> parts(int slot) const override;
  size_t bytes_through(int slot) const final {
    return (slot + 1) * round_up(floats, 16) * sizeof(float);
  }
};
// Gives the SiLU of each channel's causal convolution with weight[kernel size][channels].
void conv_silu(Program& program, TensorPtr x, Floats weight, std::shared_ptr<SlotStates> states,
               TensorPtr out);
size_t delta_state_floats(int heads, int key_dim, int value_dim);
// A decay is exp(negative_a * softplus(dt + dt_bias)), and `beta` is taken through a sigmoid.
// Each row of `qkv` has queries, keys and values.
void delta_rule(Program& program, TensorPtr qkv, TensorPtr dt, TensorPtr beta, Floats negative_a,
                Floats dt_bias, int key_dim, std::shared_ptr<SlotStates> states, TensorPtr out);

}  // namespace kt
