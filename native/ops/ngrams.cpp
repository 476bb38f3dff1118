// Looks up hashed n-grams in a table that may lie on disk. A sequence's slot has its latest tokens.
#include <numeric>

#include "ops/ops.h"

namespace kt {

void embed_ngrams(Program& program, const Matrix& table, std::vector<uint64_t> multipliers,
                  std::vector<int> sizes, int end_token, std::shared_ptr<SlotStates> states,
                  TensorPtr out) {
  const int past = int(multipliers.size()) - 1, heads = int(sizes.size());
  require(states && past > 0 && states->floats == size_t(past) && heads > 0 && heads % past == 0 &&
              std::ranges::min(sizes) > 0 &&
              std::accumulate(sizes.begin(), sizes.end(), int64_t(0)) <= table.outputs,
          "the n-grams do not fit their table");
  program.expect(out, heads * table.inputs, Extent::kTokens);
  std::vector<int> starts(heads);
  std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), 0);
  Machine& machine = program.machine();
  machine.reserve_scratch(Machine::kOwn, table.padded_inputs * sizeof(float));

  program.use_slots(states);
  program.add("n-grams", [=, &machine](const Batch& batch) {
    // Counts from the span's first token.
    const auto token = [&](const Span& span, int t) {
      if (t >= 0) return batch.tokens[batch.first_rows[&span - batch.spans.data()] + t];
      return span.start == 0 ? end_token : int(states->of(span.slot)[past + t]);
    };
    // A task for each row of the table, so that the disk has many requests at once.
    machine.pool.run(int(batch.tokens.size()) * heads, [&](int i, int worker) {
      const int row = i / heads, head = i % heads;
      const Span& span = batch.span_of(row);
      uint64_t hash = 0;
      for (int age = 0, ended = 0; age <= 1 + head / (heads / past); ++age) {
        const int own = ended ? end_token : token(span, batch.positions[row] - span.start - age);
        hash ^= own * multipliers[age];
        ended = age && own == end_token;
      }
      float* stored = machine.scratch<float>(Machine::kOwn, worker);
      table.read_row(starts[head] + int(hash % sizes[head]), stored);
      if (table.rotation)
        machine.kernels.rotate(stored, table.padded_inputs, table.rotation, stored);
      std::copy_n(stored, table.inputs, out->row(row) + head * table.inputs);
    });
    for (const Span& span : batch.spans) {
      // The sequence's own slot last, since the others read it.
      for (int i = int(span.draft_slots.size()), end = span.count; i >= 0; --i, --end) {
        float* to = states->of(i ? span.draft_slots[i - 1] : span.slot);
        for (int t = 0; t < past; ++t) to[t] = float(token(span, end - past + t));
      }
    }
  });
}

}  // namespace kt
