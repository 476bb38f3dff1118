// MLA's attention, absorbed: each head's query meets the cached latent itself, which is then also
// the value. A token attends to all earlier ones, or to those that an indexer selected.
//
// As in attention.cpp, a context is cut into fixed segments whose partial softmaxes merge in order,
// so the bits do not depend on the batch or the workers.
#include <bit>

#include "ops/floats.h"
#include "ops/ops.h"

namespace kt {
namespace {

constexpr int kSegmentTokens = 128;
constexpr int kMaxHeads = HeadQueries::kMaxHeads;
constexpr int kWeightStride = kSegmentTokens + 16;

// Some heads of one token, over some of its segments.
struct Tile {
  int row, head, heads, first_segment, end_segment;
  int parked;  // Where in the partials a tile of one segment leaves its result, or -1.
};

struct LatentInputs {
  TensorPtr query, q_rope, latent, k_rope;
  TensorPtr selected;
};

class LatentAttention {
 public:
  LatentAttention(Machine& machine, const LatentInputs& in, std::shared_ptr<RowCache> cache,
                  float scale, TensorPtr out)
      : machine_(machine),
        kernels_(machine.kernels),
        in_(in),
        out_(out),
        cache_(cache),
        scale_(scale),
        rank_(in.latent->width),
        rope_dim_(in.k_rope->width),
        heads_(out->width / rank_),
        dim_(int(round_up(rank_, kPanelOutputs))),
        partial_stride_(dim_ + 16),
        row_stride_(cache->padded_width + 16),
        partials_(machine.shared(kPartialsRegion)) {
    const size_t floats = HeadQueries::floats(cache->width) +
                          kSegmentTokens * (row_stride_ + kMaxHeads) +
                          kMaxHeads * (kWeightStride + 2 * partial_stride_);
    machine.reserve_scratch(Machine::kOwn, floats * sizeof(float));
  }

  void store(const Batch& batch, int row, int worker) const {
    float* joined = machine_.scratch<float>(Machine::kOwn, worker);
    float* end = std::copy_n(in_.k_rope->row(row), rope_dim_,
                             std::copy_n(in_.latent->row(row), rank_, joined));
    std::fill(end, joined + cache_->padded_width, 0.0f);
    cache_->store(kernels_, batch.span_of(row), batch.positions[row], joined);
  }

  void run(const Batch& batch) {
    plan(batch);
    machine_.pool.run(int(tiles_.size()),
                      [&](int i, int worker) { attend(batch, tiles_[i], worker); });
    machine_.pool.run(int(split_.size()), [&](int i, int) { merge_parked(split_[i]); });
  }

 private:
  int context(const Batch& batch, int row) const {
    const int all = batch.positions[row] + 1;
    return in_.selected ? std::min(all, in_.selected->width) : all;
  }

  int position(const Batch& batch, int row, int index) const {
    if (!in_.selected) return index;
    const float given = in_.selected->row(row)[index];
    return given >= 0 && given <= batch.positions[row] ? int(given) : 0;
  }

  Partial partial(float* first, int head) const { return {first + head * partial_stride_, dim_}; }
  float* parked_at(int index) const { return partials_.as<float>() + index * partial_stride_; }

  void plan(const Batch& batch) {
    tiles_.clear(), split_.clear();
    const int rows = int(batch.tokens.size()), workers = machine_.pool.workers();
    const auto segments = [&](int row) { return divide_up(context(batch, row), kSegmentTokens); };
    // With too few tokens to go round, as in decoding, deal out their segments, and then their
    // heads.
    const bool few = workers > 1 && rows * divide_up(heads_, kMaxHeads) < 4 * workers;
    int all_segments = 0, width = kMaxHeads, parked = 0;
    for (int row = 0; few && row < rows; ++row) all_segments += segments(row);
    while (few && width > kPanelOutputs && all_segments * divide_up(heads_, width) < workers)
      width /= 2;

    // By head first: each worker's run then has early and late tokens.
    for (int head = 0; head < heads_; head += width) {
      for (int row = 0; row < rows; ++row) {
        Tile tile = {row, head, std::min(width, heads_ - head), 0, segments(row), -1};
        if (!few || tile.end_segment == 1) {
          tiles_.push_back(tile);
          continue;
        }
        tile.parked = parked;
        split_.push_back(tile);
        for (int segment = 0; segment < tile.end_segment; ++segment, parked += tile.heads) {
          tiles_.push_back({row, head, tile.heads, segment, segment + 1, parked});
        }
      }
    }
    partials_.reserve(std::bit_ceil(size_t(parked)) * partial_stride_ * sizeof(float));
  }

  void attend(const Batch& batch, const Tile& tile, int worker) const {
    float* room = machine_.scratch<float>(Machine::kOwn, worker);
    float* totals = room + HeadQueries::floats(cache_->width);
    float* partials = totals + kMaxHeads * partial_stride_;
    float* work = partials + kMaxHeads * partial_stride_;
    const HeadQueries queries(room, cache_->width, tile.heads);
    for (int h = 0; h < tile.heads; ++h) {
      const size_t head = tile.head + h;
      queries.set(h, 0, rank_, in_.query->row(tile.row) + head * rank_, scale_);
      queries.set(h, rank_, rope_dim_, in_.q_rope->row(tile.row) + head * rope_dim_, scale_);
    }
    if (tile.parked >= 0) {
      return segment(batch, tile, tile.first_segment, queries, work, parked_at(tile.parked));
    }
    segment(batch, tile, 0, queries, work, totals);
    for (int index = 1; index < tile.end_segment; ++index) {
      segment(batch, tile, index, queries, work, partials);
      merge(tile, partials, totals);
    }
    write(tile, totals);
  }

  void segment(const Batch& batch, const Tile& tile, int index, const HeadQueries& queries,
               float* rows, float* partials) const {
    constexpr int kAhead = 4;
    float* scores = rows + kSegmentTokens * row_stride_;
    float* weights = scores + kSegmentTokens * kMaxHeads;
    const Span& span = batch.span_of(tile.row);
    const int first = index * kSegmentTokens;
    const int count = std::min(kSegmentTokens, context(batch, tile.row) - first);
    for (int i = 0; i < count; ++i) {
      if (i + kAhead < count) cache_->prefetch(span, position(batch, tile.row, first + i + kAhead));
      cache_->load(kernels_, span, position(batch, tile.row, first + i), rows + i * row_stride_);
    }
    queries.multiply(kernels_, rows, row_stride_, count, scores);
    for (int h = 0; h < tile.heads; ++h) {
      float* own = weights + h * kWeightStride;
      for (int i = 0; i < count; ++i) own[i] = scores[i * kMaxHeads + h];
      partial(partials, h).weigh(kernels_, own, count);
    }
    multiply_floats(kernels_, float_rows(weights, kWeightStride, tile.heads), count, rows,
                    row_stride_, dim_, partials, partial_stride_, false);
  }

  void merge(const Tile& tile, float* partials, float* totals) const {
    for (int h = 0; h < tile.heads; ++h) partial(totals, h).absorb(kernels_, partial(partials, h));
  }

  void write(const Tile& tile, float* totals) const {
    for (int h = 0; h < tile.heads; ++h) {
      partial(totals, h).write(kernels_, rank_,
                               out_->row(tile.row) + size_t(tile.head + h) * rank_);
    }
  }

  void merge_parked(const Tile& tile) const {
    for (int index = 1; index < tile.end_segment; ++index) {
      merge(tile, parked_at(tile.parked + index * tile.heads), parked_at(tile.parked));
    }
    write(tile, parked_at(tile.parked));
  }

  Machine& machine_;
  const Kernels& kernels_;
  const LatentInputs in_;
  const TensorPtr out_;
  const std::shared_ptr<RowCache> cache_;
  const float scale_;
  const int rank_, rope_dim_, heads_, dim_;
  const size_t partial_stride_, row_stride_;
  Memory& partials_;
  std::vector<Tile> tiles_, split_;
};

}  // namespace

void latent_attention(Program& program, TensorPtr query, TensorPtr q_rope, TensorPtr latent,
                      TensorPtr k_rope, TensorPtr selected, std::shared_ptr<RowCache> cache,
                      float scale, TensorPtr out) {
  const LatentInputs in = {query, q_rope, latent, k_rope, selected};
  require(in.latent && in.k_rope && out && cache, "an operand is missing");
  const int rank = in.latent->width, heads = out->width / rank;
  for (const auto& tensor : {in.query, out}) program.expect(tensor, heads * rank, Extent::kTokens);
  program.expect(in.latent, rank, Extent::kTokens);
  program.expect(in.k_rope, cache->width - rank, Extent::kTokens);
  program.expect(in.q_rope, heads * in.k_rope->width, Extent::kTokens);
  if (in.selected) program.expect(in.selected, in.selected->width, Extent::kTokens);
  const auto op = std::make_shared<LatentAttention>(program.machine(), in, cache, scale, out);

  program.expect_pages(cache->pages, cache->table);
  program.add_rows("store", Extent::kTokens, [op](const Batch& batch, int row, int worker) {
    op->store(batch, row, worker);
  });
  program.add("attention", [op](const Batch& batch) { op->run(batch); });
}

}  // namespace kt
