// MiniMax's indexer. Each head scores a block of tokens by its highest product with their keys, and
// keeps the best blocks, in order of position. A tie goes to the earlier.
#include <bit>
#include <numeric>

#include "ops/ops.h"
#include "ops/top_positions.h"

namespace kt {
namespace {

constexpr int kTaskRows = 128;           // Of queries, which share the packing of each segment.
constexpr size_t kWaveScores = 1 << 22;  // So that memory does not grow as batch times context.

class BlockIndexer {
 public:
  BlockIndexer(Machine& machine, TensorPtr query, std::shared_ptr<RowCache> cache,
               TensorPtr first_scores, const Selection& selection)
      : machine_(machine),
        query_(query),
        first_scores_(first_scores),
        cache_(cache),
        selection_(selection),
        format_(cache->shape.encoding, cache->first.dim, 0, 0),
        task_tokens_(std::max(1, kTaskRows / selection.heads)),
        memory_(machine.shared(kPartialsRegion)) {
    Carver counter;
    const Work sized(*this, counter);
    machine.reserve_scratch(Machine::kOwn, counter.used);
  }

  void run(const Batch& batch) {
    if (batch.tokens.empty()) return;
    stride_ = divide_up(std::ranges::max(batch.positions) + 1, selection_.block);
    const int rows = int(batch.tokens.size());
    const int wave = int(std::clamp<size_t>(kWaveScores / stride_ / selection_.heads, 1, rows));
    memory_.reserve(std::bit_ceil(size_t(wave) * selection_.heads * stride_) * sizeof(float));
    const size_t wanted = selection_.chosen->width;
    machine_.reserve_scratch(Machine::kKernel,
                             TopPositions::bytes(std::bit_ceil(stride_)) + wanted * sizeof(float));
    for (first_row_ = 0; first_row_ < rows; first_row_ += wave) {
      run_wave(batch, std::min(rows, first_row_ + wave));
    }
  }

 private:
  // Some tokens of one span, over some of its positions.
  struct Task {
    int row, tokens, first, end;
  };

  struct Work {
    Work(const BlockIndexer& owner, Carver& carver)
        : queries(owner.format_, owner.task_tokens_ * owner.selection_.heads, carver),
          pages(carver.take(kSegmentPages * owner.format_.bytes())),
          products(carver.take<float>(kMaxAttentionRows * kScoreStride)) {}

    Queries queries;
    uint8_t* pages;
    float* products;
  };

  // How many positions a token scores.
  int scored(int position) const {
    if (first_scores_) return position + 1;
    return selection_.whole(position) ? 0 : selection_.candidates(position) * selection_.block;
  }

  float* scores(int row, int head) const {
    return memory_.as<float>() + (size_t(row - first_row_) * selection_.heads + head) * stride_;
  }

  void run_wave(const Batch& batch, int end) {
    Pool& pool = machine_.pool;
    size_t segments = 0;
    for (int row = first_row_; row < end; ++row)
      segments += scored(batch.positions[row]) / kSegmentTokens;
    int reach = kSegmentTokens *
                int(std::clamp<size_t>(segments / task_tokens_ / (16 * pool.workers()), 1, 16));
    if (segments < size_t(pool.workers()) && !first_scores_)
      reach = std::max(selection_.block, kPageTokens);
    tasks_.clear();
    for (int row = first_row_, tokens; row < end; row += tokens) {
      const Span& span = batch.span_of(row);
      tokens = std::min({task_tokens_, end - row, span.start + span.count - batch.positions[row]});
      const int own = scored(batch.positions[row + tokens - 1]);
      for (int at = 0; at < own; at += reach)
        tasks_.push_back({row, tokens, at, std::min(own, at + reach)});
    }
    pool.run(int(tasks_.size()), [&](int i, int worker) { score(batch, tasks_[i], worker); });
    const int picks = (end - first_row_) * selection_.heads;
    run_parts(pool, picks, size_t(picks) * stride_, [&](int i, int worker) {
      const int row = first_row_ + i / selection_.heads;
      pick(row, batch.positions[row], i % selection_.heads, worker);
    });
  }

  void score(const Batch& batch, const Task& task, int worker) const {
    const Kernels& kernels = machine_.kernels;
    Carver carver = {machine_.scratch(Machine::kOwn, worker)};
    const Work work(*this, carver);
    const int heads = selection_.heads, block = selection_.block, queries = task.tokens * heads;
    for (int i = 0; i < queries; ++i) {
      work.queries.set(kernels, i, 0,
                       query_->row(task.row + i / heads) + i % heads * cache_->first.dim, 1);
    }
    for (int first = task.first; first < task.end; first += kSegmentTokens) {
      const int count = std::min(kSegmentTokens, task.end - first);
      SegmentPages pages = {};
      cache_->gather(
          format_, batch.span_of(task.row), count, task.end - first - count,
          [first](int i) { return first + i; }, work.pages, pages.pages);
      const Segment segment(kernels, format_, pages, {0, count});
      for (int done = 0, rows; done < queries; done += rows) {
        rows = std::min(kernels.attention_rows, queries - done);
        segment.score(work.queries, done, rows, work.products);
        for (int i = done; i < done + rows; ++i) {
          const int row = task.row + i / heads;
          const float* products = work.products + (i - done) * kScoreStride;
          for (int at = 0; at + block <= count; at += block) {
            scores(row, i % heads)[(first + at) / block] = kernels.maximum(products + at, block);
          }
          if (first_scores_ && !first) keep(row, batch.positions[row], i % heads, products);
        }
      }
    }
  }

  void keep(int row, int position, int head, const float* products) const {
    float* kept = first_scores_->row(row);
    if (!head) std::fill_n(kept, first_scores_->width, 0.0f);
    for (int at = 0; at < std::min(position + 1, first_scores_->width); ++at)
      kept[at] += products[at];
  }

  void pick(int row, int position, int head, int worker) const {
    const int count = selection_.candidates(position), kept = selection_.kept(position);
    uint8_t* room = machine_.scratch(Machine::kKernel, worker);
    float* best = reinterpret_cast<float*>(room + TopPositions::bytes(count));
    std::iota(best, best + kept, 0.0f);
    if (kept < count) {
      TopPositions top(count, kept, TopPositions::kLargestChunk, room);
      std::copy_n(scores(row, head), count, top.scores());
      for (int chunk = 0; chunk < top.chunks(); ++chunk) top.summarize(chunk);
      top.find_floor();
      for (int chunk = 0; chunk < top.chunks(); ++chunk) top.sift(chunk);
      top.pick(best);
    }
    for (int i = 0; i < kept; ++i)
      selection_.chosen->row(row)[i * selection_.heads + head] = best[i];
  }

  Machine& machine_;
  const TensorPtr query_, first_scores_;
  const std::shared_ptr<RowCache> cache_;
  const Selection selection_;
  const PageFormat format_;
  const int task_tokens_;
  Memory& memory_;

  int first_row_ = 0;
  unsigned stride_ = 0;  // Blocks in a row of scores.
  std::vector<Task> tasks_;
};

}  // namespace

void select_blocks(Program& program, TensorPtr query, TensorPtr key,
                   std::shared_ptr<RowCache> cache, TensorPtr first_scores, Selection selection) {
  require(cache && selection.chosen && selection.valid(), "an operand is missing");
  require(kSegmentTokens % selection.block == 0 && cache->shape.stride == 1 &&
              (!first_scores || first_scores->width <= kSegmentTokens),
          "not a possible block");
  program.expect(query, selection.heads * cache->first.dim, Extent::kTokens);
  program.expect(selection.chosen, selection.chosen->width / selection.heads * selection.heads,
                 Extent::kTokens);
  if (first_scores) program.expect(first_scores, first_scores->width, Extent::kTokens);
  store_rows(program, cache, key, nullptr);
  const auto op =
      std::make_shared<BlockIndexer>(program.machine(), query, cache, first_scores, selection);
  program.add("indexer", [op](const Batch& batch) { op->run(batch); });
}

}  // namespace kt
