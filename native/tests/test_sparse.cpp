// Sinks, pooling, selection by blocks, n-grams, streams and KDA, however their work is cut.
#include "ops/ops.h"
#include "tests/harness.h"

namespace kt {
namespace {

constexpr int kTokens = 150, kDim = 20, kHeads = 4, kWide = kHeads * kDim;

struct Bench {
  Bench(const Kernels& kernels, std::vector<Affinity> affinities, Encoding encoding, int capacity)
      : machine(std::make_shared<Machine>(kernels, std::move(affinities))),
        program(machine, capacity),
        encoding(encoding) {}

  TensorPtr rows(int width) const {
    return std::make_shared<Tensor>(program.capacity(), width, Extent::kTokens);
  }
  // Each position has its own run of the values.
  TensorPtr given(int width, const std::vector<float>& values) {
    const auto x = rows(width);
    program.add_rows("given", Extent::kTokens, [=, &values](const Batch& batch, int row, int) {
      std::copy_n(&values[batch.positions[row] * 7 + width % 50], width, x->row(row));
    });
    return x;
  }
  std::shared_ptr<RowCache> cache(RowShape shape) const {
    return std::make_shared<RowCache>(machine, 3, 0, shape);
  }

  std::vector<float> run(const std::vector<int>& chunks, const std::vector<TensorPtr>& outs) {
    std::vector<float> results;
    for (int start = 0; int count : chunks) {
      std::vector<int32_t> tokens;
      for (int i = start; i < start + count; ++i) tokens.push_back(i * i % 7);
      program.run(Batch(tokens, {{start, count, 0, {{2, 0, 1}}}}));
      for (int i = 0; i < count; ++i) {
        for (const auto& out : outs)
          results.insert(results.end(), out->row(i), out->row(i) + out->width);
      }
      start += count;
    }
    return results;
  }

  const std::shared_ptr<Machine> machine;
  Program program;
  const Encoding encoding;
};

// With all scores at 0 and all values at 1, n tokens give n / (n + exp(sink)).
void test_sinks(const Kernels& kernels, Encoding encoding) {
  Bench bench(kernels, workers(1, 1), encoding, 9);
  const std::vector<float> zeros(256), ones(256, 1), sinks = {-100, -1, 2, 100};
  const auto out = bench.rows(kWide);
  attention(bench.program, bench.given(kWide, zeros), bench.given(2 * kDim, ones),
            bench.given(2 * kDim, ones),
            std::make_shared<KvCache>(bench.machine, 3, 0, 2, kDim, encoding), 1, true, 0, sinks,
            out);
  const auto found = bench.run({9}, {out});
  for (size_t i = 0; i < found.size(); ++i) {
    const double n = double(i / kWide + 1),
                 expected = n / (n + std::exp(double(sinks[i % kWide / kDim])));
    CHECK(std::abs(found[i] - expected) < (encoding == kF16 ? 1e-6 : 0.02));
  }
}

struct Layers {
  const std::vector<float> values = random_floats(2048), sinks = random_floats(kHeads);
  const std::vector<float> bias = random_floats(3 * 2 * kDim),
                           rates = std::vector<float>(kHeads, -0.3f);
  const std::vector<float> dt_bias = random_floats(kWide);
  const TestWeights table{kInt8, 2, 64};

  std::vector<float> run(const Kernels& kernels, std::vector<Affinity> affinities,
                         Encoding encoding, const std::vector<int>& chunks) const {
    Bench bench(kernels, std::move(affinities), encoding, std::ranges::max(chunks));
    Program& program = bench.program;
    const auto given = [&](int width) { return bench.given(width, values); };
    const auto q = given(kWide), pooled = bench.rows(kDim), groups = bench.rows(9),
               blocks = bench.rows(2 * 3);
    const std::vector outs = {bench.rows(kWide), bench.rows(kWide), bench.rows(kWide),
                              bench.rows(4 * 9), bench.rows(kWide)};

    pool(program, given(2 * kDim), given(2 * kDim), bias, 3,
         bench.cache({kF16, 2 * kDim, 2 * kDim}), pooled);
    select_tokens(program, q, pooled, nullptr, bench.cache({encoding, kDim, 0, 1, 3}), nullptr,
                  groups);
    pooled_attention(program, q, given(kDim), bench.cache({encoding, kDim, 0}), 37, pooled,
                     bench.cache({encoding, kDim, 0, 1, 3}), groups, 1, sinks, outs[0]);

    const Selection selection = {blocks, 16, 17, 2};
    select_blocks(program, given(2 * kDim), given(kDim), bench.cache({encoding, kDim, 0}), nullptr,
                  selection);
    sparse_attention(program, q, given(2 * kDim), given(2 * kDim), selection,
                     bench.cache({encoding, kDim, kDim, 2}), 1, outs[1]);

    const size_t floats = delta_state_floats(kHeads, kDim, kDim);
    delta_rule(program, given(3 * kWide), q, given(kHeads), rates, dt_bias, -5, kDim,
               std::make_shared<SlotStates>(bench.machine, 1, floats, kHeads), outs[2]);
    embed_ngrams(program, table.matrix(1, 30, 9), {11, 101, 1001}, {5, 7, 7, 11}, 4,
                 std::make_shared<SlotStates>(bench.machine, 1, 2, 1), outs[3]);

    const auto read = bench.rows(kHeads), write = bench.rows(kHeads * (kHeads + 1));
    hyper_shares(program, given(kHeads * (kHeads + 2)), 3, 1e-6f, read, write);
    mix_streams(program, {q, pooled}, write, kDim, outs[4]);
    return bench.run(chunks, outs);
  }
};

// Many workers share the columns of wide streams, between steps that take whole rows. With a
// `spoiler` in the last column, the first watch must be the one that reports it.
std::vector<float> wide_streams(const Kernels& kernels, std::vector<Affinity> affinities,
                                const std::vector<float>& values, float spoiler = 0) {
  constexpr int kWidth = 2100;
  Bench bench(kernels, std::move(affinities), kF16, 1);
  Program& program = bench.program;
  const auto x = bench.rows(2 * kWidth), update = bench.rows(kWidth), shares = bench.rows(6);
  const auto mixed = bench.rows(2 * kWidth), mean = bench.rows(kWidth), faults = bench.rows(1);
  for (const auto& each : {x, update, shares})
    std::copy_n(values.begin(), each->width, each->row(0));
  x->row(0)[2 * kWidth - 1] += spoiler;
  combine(program, update, 2, update, 1, update);
  combine(program, shares, 1, shares, 1, shares);
  watch(program, x, "first", 1, faults);
  mix_streams(program, {x, update}, shares, kWidth, mixed);
  watch(program, mixed, "second", 2, faults);
  rms_norm(program, mixed, {}, 1e-6f, kWidth, mixed);
  times(program, mixed, x, mixed);
  mix_streams(program, {mixed}, nullptr, kWidth, mean);
  return bench.run({1}, {mean, faults});
}

}  // namespace

void test_sparse(const Kernels& kernels, bool all_topologies) {
  const Layers layers;
  const auto many = all_topologies ? workers(8, 50) : workers(3, 7);
  for (Encoding encoding : {kF16, kInt8}) {
    test_sinks(kernels, encoding);
    const auto expected = layers.run(kernels, workers(1, 1), encoding, {kTokens});
    for (float value : expected) CHECK(std::isfinite(value));
    CHECK(layers.run(kernels, many, encoding, {1, 2, 61, 1, 67, 17, 1}) == expected);
  }
  const auto values = random_floats(4200);
  CHECK(wide_streams(kernels, many, values) == wide_streams(kernels, workers(1, 1), values));
  CHECK(wide_streams(kernels, many, values, NAN).back() == 1);
}

}  // namespace kt
