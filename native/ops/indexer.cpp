// DeepSeek's indexer. A token scores each earlier one by the sum over heads of
// weight * relu(query . key), and keeps the best, in order of position. A tie goes to the earlier.
#include <bit>

#include "ops/floats.h"
#include "ops/ops.h"

namespace kt {
namespace {

constexpr int kBlockTokens = 48;  // Their keys and scores fit in L1.
constexpr int kTaskTokens = 16 * kBlockTokens;
constexpr size_t kWaveScores = 1 << 20;  // So that memory does not grow as batch times context.
constexpr int kMaxHeads = HeadQueries::kMaxHeads;

struct IndexerInputs {
  TensorPtr query, key, weights;
};

class Indexer {
 public:
  Indexer(Machine& machine, const IndexerInputs& in, std::shared_ptr<RowCache> cache,
          TensorPtr selected, TensorPtr first_scores)
      : machine_(machine),
        in_(in),
        cache_(cache),
        selected_(selected),
        first_scores_(first_scores),
        scores_(machine.shared(kPartialsRegion)) {
    const size_t floats =
        HeadQueries::floats(cache->width) + kBlockTokens * (cache->padded_width + kMaxHeads);
    machine.reserve_scratch(Machine::kOwn, floats * sizeof(float));
  }

  void store(const Batch& batch, int row, int worker) const {
    float* key = machine_.scratch<float>(Machine::kOwn, worker);
    std::fill(std::copy_n(in_.key->row(row), cache_->width, key), key + cache_->padded_width, 0.0f);
    cache_->store(machine_.kernels, batch.span_of(row), batch.positions[row], key);
  }

  void run(const Batch& batch) {
    const int rows = int(batch.tokens.size());
    for (int first = 0, end = 0; first < rows; first = end) {
      starts_.assign(1, 0), tasks_.clear();
      for (; end < rows && (starts_.back() < kWaveScores || end - first < machine_.pool.workers());
           ++end) {
        const int context = batch.positions[end] + 1;
        const int scored = context > selected_->width || first_scores_ ? context : 0;
        for (int at = 0; at < scored; at += kTaskTokens) tasks_.push_back({end, at});
        starts_.push_back(starts_.back() + 2 * scored);  // The scores, and room to rank them.
      }
      scores_.reserve(std::bit_ceil(starts_.back()) * sizeof(float));
      const auto scores = [&](int row) { return scores_.as<float>() + starts_[row - first]; };
      machine_.pool.run(int(tasks_.size()), [&](int i, int worker) {
        score(batch, tasks_[i].first, tasks_[i].second, scores(tasks_[i].first), worker);
      });
      machine_.pool.run(end - first,
                        [&](int i, int) { select(batch, first + i, scores(first + i)); });
    }
  }

 private:
  void score(const Batch& batch, int row, int first, float* out, int worker) const {
    const Kernels& kernels = machine_.kernels;
    const int width = cache_->width, end = std::min(first + kTaskTokens, batch.positions[row] + 1);
    float* room = machine_.scratch<float>(Machine::kOwn, worker);
    float* keys = room + HeadQueries::floats(width);
    float* products = keys + kBlockTokens * cache_->padded_width;
    const Span& span = batch.span_of(row);
    std::fill(out + first, out + end, 0.0f);
    for (int head = 0; head < in_.weights->width; head += kMaxHeads) {
      const int heads = std::min(kMaxHeads, in_.weights->width - head);
      const HeadQueries queries(room, width, heads);
      for (int h = 0; h < heads; ++h)
        queries.set(h, 0, width, in_.query->row(row) + (head + h) * width, 1);
      for (int at = first; at < end; at += kBlockTokens) {
        const int count = std::min(kBlockTokens, end - at);
        for (int i = 0; i < count; ++i) {
          if (at + i + kBlockTokens < end) cache_->prefetch(span, at + i + kBlockTokens);
          cache_->load(kernels, span, at + i, keys + i * cache_->padded_width);
        }
        queries.multiply(kernels, keys, cache_->padded_width, count, products);
        for (int i = 0; i < count; ++i) {
          out[at + i] +=
              kernels.relu_dot(products + i * kMaxHeads, in_.weights->row(row) + head, heads);
        }
      }
    }
  }

  void select(const Batch& batch, int row, float* scores) const {
    const int context = batch.positions[row] + 1, wanted = selected_->width;
    float* out = selected_->row(row);
    if (first_scores_) {
      float* kept = first_scores_->row(row);
      std::fill(std::copy_n(scores, std::min(context, first_scores_->width), kept),
                kept + first_scores_->width, 0.0f);
    }
    if (context <= wanted) return std::iota(out, out + context, 0.0f);

    // NaN has no rank. As the largest it is selected, and what caused it shows in the attention.
    float* ranked = scores + context;
    for (int i = 0; i < context; ++i)
      ranked[i] = scores[i] = std::isnan(scores[i]) ? INFINITY : scores[i];
    std::nth_element(ranked, ranked + wanted - 1, ranked + context, std::greater());
    const float lowest = ranked[wanted - 1];
    int ties = int(std::count(ranked, ranked + wanted, lowest));
    for (int i = 0; i < context; ++i) {
      if (scores[i] > lowest || (scores[i] == lowest && ties-- > 0)) *out++ = float(i);
    }
  }

  Machine& machine_;
  const IndexerInputs in_;
  const std::shared_ptr<RowCache> cache_;
  const TensorPtr selected_, first_scores_;
  Memory& scores_;
  std::vector<size_t> starts_;
  std::vector<std::pair<int, int>> tasks_;  // A row, and the first position to score.
};

}  // namespace

void select_tokens(Program& program, TensorPtr query, TensorPtr key, TensorPtr weights,
                   std::shared_ptr<RowCache> cache, TensorPtr first_scores, TensorPtr selected) {
  const IndexerInputs in = {query, key, weights};
  require(in.weights && selected && cache, "an operand is missing");
  program.expect(in.key, cache->width, Extent::kTokens);
  program.expect(in.query, in.weights->width * cache->width, Extent::kTokens);
  for (const auto& tensor : {in.weights, selected, first_scores}) {
    if (tensor) program.expect(tensor, tensor->width, Extent::kTokens);
  }
  const auto op = std::make_shared<Indexer>(program.machine(), in, cache, selected, first_scores);

  program.expect_pages(cache->pages, cache->table);
  program.add_check([](const Batch& batch) {
    for (int32_t position : batch.positions)
      require(position < 1 << 24, "a position is past a float's integers");
  });
  program.add_rows("store", Extent::kTokens, [op](const Batch& batch, int row, int worker) {
    op->store(batch, row, worker);
  });
  program.add("indexer", [op](const Batch& batch) { op->run(batch); });
}

}  // namespace kt
