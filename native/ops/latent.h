// MLA's attention, in two forms that are equal but for rounding.
#pragma once

#include "ops/attender.h"
#include "ops/matrix.h"
#include "ops/row_cache.h"
#include "ops/selection.h"

namespace kt {

struct LatentOperands {
  TensorPtr q, q_rope;
  Selection selection;
  Matrix keys, values;  // For each head: from a query to the latent's space, and out of it.
  std::shared_ptr<RowCache> cache;
  float scale;
  TensorPtr out;

  int heads() const { return keys.experts; }
  int rank() const { return keys.outputs; }
  int nope_dim() const { return keys.inputs; }
  int rope_dim() const { return cache->second.dim; }
  int value_dim() const { return values.outputs; }
};

// Each head's query goes into the latent's space, and meets the cached latent itself, which is then
// also the value. A token attends to all earlier ones, or to those that an indexer selected.
class AbsorbedAttention : Attender {
 public:
  static constexpr int kMaxRows = 256;  // Their queries take 64 MB at DeepSeek's sizes.

  AbsorbedAttention(Machine& machine, const LatentOperands& operands);
  void run(const Batch& batch, int first_row, int rows);

 private:
  // Each matrix of the stack takes its own run of each row of x, and gives its own run of `out`.
  void multiply_by_head(const Matrix& matrix, const PreparedRows& prepared, const float* x,
                        size_t x_stride, float* out, size_t out_stride, int rows);
  const float* query(const QueryGroup& group, int row, int part) const override;
  void fetch(const QueryGroup& group, int first, Visible tokens, int following, SegmentPages& pages,
             uint8_t* room, int worker) const override;
  float* output(const QueryGroup& group, int row) const override;

  const LatentOperands in_;
  const PreparedRows queries_, means_;
  Memory& latents_;  // For each row and head: its query, and later its mean of the latents.
  const size_t stride_;

  const Batch* batch_ = nullptr;
  int first_row_ = 0;
  std::vector<QueryGroup> groups_;
  std::vector<int> starts_;
};

// Each cached latent becomes a key and a value for each head, a segment at a time. Each query then
// takes under a third of the arithmetic, which pays for the expansion in a long enough span.
class ExpandedAttention : Attender {
 public:
  // The shortest span that is faster so. It depends on the model alone.
  static int least_tokens(const LatentOperands& operands);

  ExpandedAttention(Machine& machine, const LatentOperands& operands);
  void run(const Batch& batch, int span);

 private:
  Matrix transposed_keys();
  const float* query(const QueryGroup& group, int row, int part) const override;
  void fetch(const QueryGroup& group, int first, Visible tokens, int following, SegmentPages& pages,
             uint8_t* room, int worker) const override;
  float* output(const QueryGroup& group, int row) const override;

  const LatentOperands in_;

  const Span* span_ = nullptr;
  const Matrix* expanders_ = nullptr;  // For keys, and for values.
  const PreparedRows* latents_ = nullptr;
  std::vector<QueryGroup> groups_;
};

}  // namespace kt
