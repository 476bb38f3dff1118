// MLA: stores each token's latent, and gives each span to the form that is faster for it.
#include "ops/latent.h"
#include "ops/ops.h"

namespace kt {

void latent_attention(Program& program, TensorPtr q, TensorPtr q_rope, TensorPtr latent,
                      TensorPtr k_rope, Selection selection, const Matrix& keys,
                      const Matrix& values, std::shared_ptr<RowCache> cache, float scale,
                      TensorPtr out) {
  require(cache && selection.valid() && cache->shape.stride == 1, "an operand is missing");
  const LatentOperands in = {q, q_rope, selection, keys, values, cache, scale, out};
  require(
      values.experts == in.heads() && values.inputs == in.rank() && cache->first.dim == in.rank(),
      "the matrices of MLA do not fit its cache");
  program.expect(q, in.heads() * in.nope_dim(), Extent::kTokens);
  if (in.rope_dim()) program.expect(q_rope, in.heads() * in.rope_dim(), Extent::kTokens);
  program.expect(out, in.heads() * in.value_dim(), Extent::kTokens);
  if (const auto& chosen = selection.chosen) program.expect(chosen, chosen->width, Extent::kTokens);
  Machine& machine = program.machine();

  store_rows(program, cache, latent, k_rope);
  const auto absorbed = std::make_shared<AbsorbedAttention>(machine, in);
  const auto expanded = std::make_shared<ExpandedAttention>(machine, in);
  program.add("attention", [=, least = ExpandedAttention::least_tokens(in)](const Batch& batch) {
    int row = 0;
    const auto absorb_until = [&](int end) {
      for (int waves = divide_up(end - row, AbsorbedAttention::kMaxRows); waves > 0; --waves) {
        const int rows = divide_up(end - row, waves);
        absorbed->run(batch, std::exchange(row, row + rows), rows);
      }
    };
    for (int span = 0; span < int(batch.spans.size()); ++span) {
      if (batch.spans[span].count < least) continue;
      absorb_until(batch.first_rows[span]);
      expanded->run(batch, span);
      row += batch.spans[span].count;
    }
    absorb_until(int(batch.tokens.size()));
  });
}

}  // namespace kt
