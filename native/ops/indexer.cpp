// DeepSeek's indexer. A token scores each row of the cache by the sum over heads of
// weight * relu(query . key), and keeps the best, in order of position. A tie goes to the earlier.
#include <bit>

#include "ops/floats.h"
#include "ops/ops.h"
#include "ops/top_positions.h"

namespace kt {
namespace {

constexpr int kTaskTokens = 8;           // They share the packing of each segment's keys.
constexpr size_t kWaveScores = 1 << 22;  // So that memory does not grow as batch times context.

struct IndexerInputs {
  TensorPtr query, weights;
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
        format_(cache->shape.encoding, cache->first.dim, 0, 0),
        heads_(in.query->width / cache->first.dim),
        ones_(heads_, 1.0f),
        memory_(machine.shared(kPartialsRegion)) {
    Carver counter;
    const Work sized(*this, counter);
    machine.reserve_scratch(Machine::kOwn, counter.used);
  }

  void run(const Batch& batch) {
    const int rows = int(batch.tokens.size());
    for (int first = 0, end = 0; first < rows; first = end) {
      size_t bytes = 0;
      for (size_t scores = 0; end < rows && scores < kWaveScores; ++end) {
        scores += scored(batch, end), bytes += TopPositions::bytes(scored(batch, end));
      }
      memory_.reserve(std::bit_ceil(bytes + 1));
      run_wave(batch, first, end);
    }
  }

 private:
  // Some tokens of one span, over some chunks of its positions.
  struct Task {
    int row, tokens, first_chunk, end_chunk;
  };

  struct Work {
    Work(const Indexer& owner, Carver& carver)
        : queries(owner.format_, kTaskTokens * owner.heads_, carver),
          pages(carver.take(kSegmentPages * owner.format_.bytes())),
          products(carver.take<float>(kMaxAttentionRows * kScoreStride)) {}

    Queries queries;
    uint8_t* pages;
    float* products;
  };

  int scored(const Batch& batch, int row) const {
    const int context = cache_->rows_through(batch.positions[row]);
    return context > selected_->width || first_scores_ ? context : 0;
  }

  void run_wave(const Batch& batch, int first, int end) {
    Pool& pool = machine_.pool;
    tops_.clear(), tasks_.clear(), first_row_ = first;
    uint8_t* room = memory_.as();
    int chunks = 0;
    size_t scores = 0;
    for (int row = first; row < end; ++row) scores += scored(batch, row);
    chunk_ = scores < size_t(4 * kSegmentTokens) * pool.workers() ? kPageTokens : kSegmentTokens;
    for (int row = first; row < end; room += TopPositions::bytes(scored(batch, row++))) {
      chunks += tops_.emplace_back(scored(batch, row), selected_->width, chunk_, room).chunks();
    }
    const int tallest = std::clamp(chunks / (8 * pool.workers()), 1, kTaskTokens);
    const int longest = std::clamp(chunks / tallest / (16 * pool.workers()), 1, 16);
    for (int row = first, tokens; row < end; row += tokens) {
      const Span& span = batch.span_of(row);
      tokens = std::min({tallest, end - row, span.start + span.count - batch.positions[row]});
      const int own = top(row + tokens - 1).chunks();
      for (int at = 0; at < own; at += longest) {
        tasks_.push_back({row, tokens, at, std::min(own, at + longest)});
      }
    }
    pool.run(int(tasks_.size()), [&](int i, int worker) { score(batch, tasks_[i], worker); });

    for (int row = first; first_scores_ && row < end; ++row) {
      float* kept = first_scores_->row(row);
      const int count = std::min(scored(batch, row), first_scores_->width);
      std::fill(std::copy_n(top(row).scores(), count, kept), kept + first_scores_->width, 0.0f);
    }
    pool.run(end - first, [&](int i, int) { tops_[i].find_floor(); });
    run_parts(pool, int(tasks_.size()), scores, [&](int i, int) {
      const Task& task = tasks_[i];
      for (int row = task.row; row < task.row + task.tokens; ++row) {
        for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) top(row).sift(chunk);
      }
    });
    pool.run(end - first, [&](int i, int) {
      float* out = selected_->row(first + i);
      const int context = cache_->rows_through(batch.positions[first + i]);
      context <= selected_->width ? std::iota(out, out + context, 0.0f) : tops_[i].pick(out);
    });
  }

  const TopPositions& top(int row) const { return tops_[row - first_row_]; }

  void score(const Batch& batch, const Task& task, int worker) const {
    const Kernels& kernels = machine_.kernels;
    Carver carver = {machine_.scratch(Machine::kOwn, worker)};
    const Work work(*this, carver);
    for (int i = 0; i < task.tokens * heads_; ++i) {
      const float* query = in_.query->row(task.row + i / heads_) + i % heads_ * cache_->first.dim;
      work.queries.set(kernels, i, 0, query, 1);
    }
    const int end = std::min(task.end_chunk * chunk_, scored(batch, task.row + task.tokens - 1));
    for (int first = task.first_chunk * chunk_; first < end; first += kSegmentTokens) {
      const int count = std::min(kSegmentTokens, end - first);
      SegmentPages pages = {};
      cache_->gather(
          format_, batch.span_of(task.row), count, end - first - count,
          [&](int i) { return cache_->position_of(first + i); }, work.pages, pages.pages);
      const Segment segment(kernels, format_, pages, {0, count});
      for (int token = 0; token < task.tokens; ++token) {
        const int row = task.row + token, seen = std::min(count, scored(batch, row) - first);
        if (seen <= 0) continue;
        const float* weights = in_.weights ? in_.weights->row(row) : ones_.data();
        float* out = top(row).scores() + first;
        std::fill_n(out, round_up(seen, kPageTokens), 0.0f);
        for (int head = 0, heads; head < heads_; head += heads) {
          heads = std::min(kernels.attention_rows, heads_ - head);
          segment.score(work.queries, token * heads_ + head, heads, work.products);
          kernels.add_relus(work.products, kScoreStride, weights + head, heads,
                            int(round_up(seen, kPageTokens)), out);
        }
      }
    }
    for (int row = task.row; row < task.row + task.tokens; ++row) {
      for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) top(row).summarize(chunk);
    }
  }

  Machine& machine_;
  const IndexerInputs in_;
  const std::shared_ptr<RowCache> cache_;
  const TensorPtr selected_, first_scores_;
  const PageFormat format_;
  const int heads_;
  const std::vector<float> ones_;
  Memory& memory_;

  int first_row_ = 0, chunk_ = 0;
  std::vector<TopPositions> tops_;  // Of each row in the wave.
  std::vector<Task> tasks_;
};

}  // namespace

void select_tokens(Program& program, TensorPtr query, TensorPtr key, TensorPtr weights,
                   std::shared_ptr<RowCache> cache, TensorPtr first_scores, TensorPtr selected) {
  const IndexerInputs in = {query, weights};
  require(query && selected && cache, "an operand is missing");
  const int heads = weights ? weights->width : query->width / cache->first.dim;
  program.expect(query, heads * cache->first.dim, Extent::kTokens);
  for (const auto& tensor : {in.weights, selected, first_scores}) {
    if (tensor) program.expect(tensor, tensor->width, Extent::kTokens);
  }
  const auto op = std::make_shared<Indexer>(program.machine(), in, cache, selected, first_scores);

  store_rows(program, cache, key, nullptr);
  program.add_check([](const Batch& batch) {
    for (int32_t position : batch.positions)
      require(position < 1 << 24, "a position is past a float's integers");
  });
  program.add("indexer", [op](const Batch& batch) { op->run(batch); });
}

}  // namespace kt
