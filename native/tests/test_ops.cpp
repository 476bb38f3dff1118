// A small layer on many topologies and cuts of its batch, which must all give the same bits. The
// Python tests check the values; these give the sanitizers every path that splits work.
#include <numeric>

#include "ops/ops.h"
#include "tests/harness.h"

namespace kt {
namespace {

constexpr int kWidth = 72, kHeadDim = 24, kExperts = 5, kExpertWidth = 100, kTokens = 300;

struct Layer {
  TestWeights table{kInt4, 2, 128}, q{kExact, 5, 128}, k{kBf16, 2, kWidth}, v{kInt4, 2, 128};
  TestWeights router{kF32, 1, kWidth}, down{kInt4, kExperts * 5, 128};
  TestWeights gate{kInt8, kExperts * 7, 128}, up{kExact, kExperts * 7, 128};
  std::vector<float> gain = random_floats(kWidth);
  int window = 0;

  Layer() {
    for (int i = 0; i < kExperts * kWidth; ++i) up.order.push_back((5 * i + i / kWidth) % kWidth);
  }

  std::vector<float> run(const Kernels& kernels, std::vector<Affinity> affinities,
                         Encoding kv_encoding, const std::vector<int>& chunks) const {
    const int capacity = *std::max_element(chunks.begin(), chunks.end());
    const auto machine = std::make_shared<Machine>(kernels, std::move(affinities));
    Program program(machine, capacity);
    const auto rows = [&](int width, Extent extent = Extent::kTokens) {
      return std::make_shared<Tensor>(capacity, width, extent);
    };
    const auto x = rows(kWidth), queries = rows(kWidth), keys = rows(kHeadDim),
               values = rows(kHeadDim), angles = rows(kHeadDim), mixed = rows(kWidth),
               scores = rows(kExperts), chosen = rows(2), weights = rows(2), sum = rows(kWidth),
               out = rows(kWidth, Extent::kOutputs);
    embed(program, table.matrix(1, 30, kWidth), 2, x);
    rms_norm(program, x, gain, 1e-6f, int(gain.size()), x);
    linear(
        program, "qkv", x,
        {q.matrix(1, kWidth, kWidth), k.matrix(1, kHeadDim, kWidth), v.matrix(1, kHeadDim, kWidth)},
        false, {queries, keys, values});
    rope_angles(program, std::vector<float>(kHeadDim / 2, 0.1f), 1, 0, {}, nullptr, angles);
    for (const auto& rotated : {queries, keys})
      rope(program, rotated, angles, kHeadDim, false, rotated);
    attention(program, queries, keys, values,
              std::make_shared<KvCache>(machine, 5, 0, 1, kHeadDim, kv_encoding), 1, true, window,
              {}, mixed);
    add_bias(program, mixed, gain, mixed);
    linear(program, "router", mixed, {router.matrix(1, kExperts, kWidth)}, false, {scores});
    top_k(program, scores, 1, 1, chosen);
    weigh_chosen(program, scores, chosen, true, false, 1, {}, weights);
    const auto stack = [&](TensorPtr picks, TensorPtr shares, TensorPtr to) -> Gated {
      return {mixed,
              gate.matrix(kExperts, kExpertWidth, kWidth),
              up.matrix(kExperts, kExpertWidth, kWidth),
              down.matrix(kExperts, kWidth, kExpertWidth),
              {},
              picks,
              shares,
              to};
    };
    experts(program, {stack(chosen, weights, sum), stack(nullptr, nullptr, queries)});
    combine(program, sum, 1, queries, 1, sum);
    combine(program, sum, 1, x, 0.5f, sum);
    keep_outputs(program, sum, out);

    std::vector<float> results;
    int start = 0;
    for (int count : chunks) {
      std::vector<int32_t> tokens;
      for (int i = start; i < start + count; ++i) tokens.push_back(i * i % 29);
      program.run(Batch(tokens, {{start, count, count, {{3, 0, 4, 1, 2}}}}));
      for (int i = 0; i < count; ++i)
        results.insert(results.end(), out->row(i), out->row(i) + kWidth);
      start += count;
    }
    CHECK(start == kTokens);
    return results;
  }
};

// Sparse latent attention, or DeltaNet, on given inputs, beside a second sequence.
struct Mixers {
  static constexpr int kHeads = 70, kRank = 20, kRope = 4, kNope = 9, kSelected = 140;
  static constexpr int kKeyDim = 12, kValueDim = 70, kMixed = 2 * kKeyDim + 8 * kValueDim;
  TestWeights absorb{kInt8, kHeads * 2, 64}, release{kInt8, kHeads, 64};
  std::vector<float> values = random_floats(4096), conv_weight = random_floats(3 * kMixed);
  std::vector<float> negative_a = std::vector<float>(8, -0.1f);

  std::vector<float> run(const Kernels& kernels, std::vector<Affinity> affinities,
                         Encoding encoding, bool recurrent, const std::vector<int>& chunks) const {
    const int capacity = *std::max_element(chunks.begin(), chunks.end()) + 1;
    const auto machine = std::make_shared<Machine>(kernels, std::move(affinities));
    Program program(machine, capacity);
    const auto rows = [&](int width) {
      return std::make_shared<Tensor>(capacity, width, Extent::kTokens);
    };
    const auto given = [&](int width) {
      const auto x = rows(width);
      program.add_rows("given", Extent::kTokens, [=, this](const Batch& batch, int row, int) {
        std::copy_n(&values[batch.positions[row] * 7 + width % 50], width, x->row(row));
      });
      return x;
    };
    const auto out = rows(recurrent ? 8 * kValueDim : kHeads * kNope);
    if (recurrent) {
      const auto mixed = rows(kMixed);
      const auto part = [&](int width) -> Convolution {
        return {given(width), Floats(conv_weight).first(3 * width),
                std::make_shared<SlotStates>(machine, 2, 2 * width, 1)};
      };
      conv_silu(program, {part(2 * kKeyDim), part(8 * kValueDim)}, mixed);
      delta_rule(
          program, mixed, given(8), given(8), negative_a, negative_a, 0, kKeyDim,
          std::make_shared<SlotStates>(machine, 2, delta_state_floats(8, kKeyDim, kValueDim), 8),
          out);
    } else {
      const auto selected = rows(kSelected);
      select_tokens(program, given(kHeads * 3), given(3), given(kHeads),
                    std::make_shared<RowCache>(machine, 4, 0, RowShape{encoding, 3, 0}), rows(16),
                    selected);
      latent_attention(
          program, given(kHeads * kNope), given(kHeads * kRope), given(kRank), given(kRope),
          {selected}, absorb.matrix(kHeads, kRank, kNope), release.matrix(kHeads, kNope, kRank),
          std::make_shared<RowCache>(machine, 4, 0, RowShape{encoding, kRank, kRope}), 1, out);
    }

    std::vector<float> results;
    int start = 0;
    for (int count : chunks) {
      program.run(Batch(std::vector<int32_t>(count + 1),
                        {{0, 1, 0, {{1}}, 0}, {start, count, 0, {{3, 0, 2}}, 1}}));
      for (int i = 1; i <= count; ++i)
        results.insert(results.end(), out->row(i), out->row(i) + out->width);
      start += count;
    }
    return results;
  }
};

void test_mixers(const Kernels& kernels, bool all_topologies) {
  const Mixers mixers;
  const std::vector<int> chunks = {1, 2, 127, 1, 18, 1};
  const auto many = all_topologies ? workers(8, 50) : workers(3, 7);
  const Encoding encoding = all_topologies ? kInt8 : kF16;
  const auto attended = mixers.run(kernels, workers(1, 1), encoding, false, {150});
  for (float value : attended) CHECK(std::isfinite(value));
  CHECK(mixers.run(kernels, many, encoding, false, chunks) == attended);

  const auto chunked = mixers.run(kernels, workers(1, 1), encoding, true, chunks);
  CHECK(mixers.run(kernels, many, encoding, true, chunks) == chunked);
  // Outputs are below 1, and a state forgets an error within tens of tokens.
  const auto stepped =
      mixers.run(kScalarKernels, workers(1, 1), encoding, true, std::vector<int>(150, 1));
  for (size_t i = 0; i < stepped.size(); ++i)
    CHECK(std::abs(chunked[i] - stepped[i]) < 100 * kEpsilon);
}

// A span that is long enough is expanded, whichever workers take which heads and segments.
void test_expanded(const Kernels& kernels, Encoding encoding) {
  constexpr int kHeads = 2, kRank = 20, kDim = 9;
  const TestWeights keys(encoding == kInt8 ? kInt4 : kBf16, 2 * kHeads,
                         encoding == kInt8 ? 64 : kDim);
  const TestWeights values(kInt8, kHeads, 64);
  const std::vector<float> inputs = random_floats(kTokens + 200);
  const auto run = [&](std::vector<Affinity> affinities) {
    const auto machine = std::make_shared<Machine>(kernels, std::move(affinities));
    Program program(machine, kTokens + 1);
    const auto given = [&](int width) {
      const auto x = std::make_shared<Tensor>(kTokens + 1, width, Extent::kTokens);
      for (int row = 0; row <= kTokens; ++row)
        std::copy_n(&inputs[row + width], width, x->row(row));
      return x;
    };
    const auto out = given(kHeads * kDim);
    latent_attention(program, given(kHeads * kDim), given(kHeads * 4), given(kRank), given(4), {},
                     keys.matrix(kHeads, kRank, kDim), values.matrix(kHeads, kDim, kRank),
                     std::make_shared<RowCache>(machine, 6, 0, RowShape{encoding, kRank, 4}), 1,
                     out);
    program.run(Batch(std::vector<int32_t>(kTokens + 1),
                      {{0, kTokens, 0, {{3, 0, 4, 1, 2}}}, {0, 1, 0, {{5}}}}));
    return std::vector<float>(out->row(0), out->row(kTokens + 1));
  };
  const auto expected = run(workers(1, 1));
  for (float value : expected) CHECK(std::isfinite(value));
  CHECK(run(workers(3, 7)) == expected);
}

// Many workers share a wide row's columns, up to the first step that needs all of them.
void test_columns(const Kernels& kernels, int head_dim) {
  const int width = 37 * head_dim;
  const auto inputs = random_floats(2 * width), weights = random_floats(width);
  const auto run = [&](std::vector<Affinity> affinities) {
    Program program(std::make_shared<Machine>(kernels, std::move(affinities)), 2);
    const auto rows = [](int n) { return std::make_shared<Tensor>(2, n, Extent::kTokens); };
    const auto x = rows(width), gate = rows(width), angles = rows(16);
    for (int row = 0; row < 2; ++row) {
      std::copy_n(&inputs[row * width], width, x->row(row));
      std::copy_n(&inputs[row], 16, angles->row(row));
    }
    add_bias(program, x, weights, x);
    apply(program, x, Function::kSigmoid, gate);
    times(program, x, gate, x);
    rms_norm(program, x, std::span(weights).first(head_dim), 1e-6f, head_dim, x);
    rope(program, x, angles, head_dim, false, gate);
    combine(program, x, 2, gate, 3, x);
    rms_norm(program, x, weights, 1e-6f, width, x);
    times(program, x, x, x);
    program.run(Batch({0, 0}, {{0, 2, 0, {}}}));
    return std::vector<float>(x->row(0), x->row(1) + width);
  };
  CHECK(run(workers(2, 8)) == run(workers(1, 1)));
}

}  // namespace

void test_ops(const Kernels& kernels, bool all_topologies) {
  for (int head_dim : {64, 96}) test_columns(kernels, head_dim);
  test_expanded(kernels, all_topologies ? kF16 : kInt8);
  test_mixers(kernels, all_topologies);
  Layer layer;
  for (auto [kv, window] : {std::pair{kF16, 0}, {kInt8, 0}, {kInt8, 37}}) {
    layer.window = window;
    const auto expected = layer.run(kernels, workers(1, 1), kv, {kTokens});
    for (float value : expected) CHECK(std::isfinite(value) && value != 0);
    const std::vector<int> chunks = {1, 63, 2, 189, 1, 1, 42, 1};
    CHECK(layer.run(kernels, workers(3, 7), kv, chunks) == expected);
    if (!all_topologies) continue;
    for (auto [nodes, threads] : {std::pair{1, 2}, {2, 4}, {8, 8}, {8, 50}}) {
      CHECK(layer.run(kernels, workers(nodes, threads), kv, {kTokens}) == expected);
      CHECK(layer.run(kernels, workers(nodes, threads), kv, chunks) == expected);
    }
  }
}

// No thread touches memory for two nodes, and every byte is copied.
static void test_placement(Pool& pool) {
  std::mutex mutex;
  std::map<std::thread::id, int> node_of;
  for (int job = 0; job < 20; ++job) {
    if (job == 10) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    pool.run_on_nodes([&](int node, int, int) {
      const std::lock_guard lock(mutex);
      CHECK(node_of.emplace(std::this_thread::get_id(), node).first->second == node);
    });
  }
  const auto source = random_floats(600'001);
  const size_t bytes = source.size() * sizeof(float);
  for (Slicing slicing : {kInterleaved, Slicing{1000, 7}}) {
    Memory copy;
    copy.reserve(bytes);
    first_touch(pool, copy.as(), 0, bytes, slicing,
                reinterpret_cast<const uint8_t*>(source.data()));
    CHECK(std::equal(source.begin(), source.end(), copy.as<float>()));
  }
}

void test_pool() {
  for (auto [nodes, threads] : {std::pair{1, 1}, {1, 2}, {2, 3}, {3, 16}, {8, 40}}) {
    Pool pool(workers(nodes, threads));
    for (int job = 0; job < 400; ++job) {
      if (job % 100 == 99) std::this_thread::sleep_for(std::chrono::milliseconds(10));  // To sleep.
      std::vector<int> starts = {0};
      for (int w = 0; w < threads; ++w) starts.push_back(starts.back() + random_int(0, 4));
      std::vector<int> runs(starts.back()), by_worker(threads);
      pool.run(starts, [&](int task, int worker) {
        ++runs[task], ++by_worker[worker];
        // Apart from the caller, a worker takes only its own node's tasks.
        const int node = worker * nodes / threads;
        CHECK(worker == 0 || (task >= starts[pool.first_worker(node)] &&
                              task < starts[pool.first_worker(node + 1)]));
      });
      CHECK(runs == std::vector<int>(starts.back(), 1));
      CHECK(std::accumulate(by_worker.begin(), by_worker.end(), 0) == starts.back());
    }
    test_placement(pool);
  }
}

}  // namespace kt
