// Attention over the paged cache, in memory that does not grow with the context.
//
// The context is cut into segments at absolute positions. Each gives a partial softmax from
// nothing, and a row's partials merge in order. So the result is the same to the bit however the
// rows are tiled or chunked, and whether one worker or many compute the segments.
#include <bit>
#include <numeric>

#include "ops/floats.h"
#include "ops/ops.h"

namespace kt {
namespace {

constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int kScoreStride = kSegmentTokens + 16;
constexpr int kTileRows = 24;  // Their scores fit in L1.

// Some tokens of one span, with the query heads that share one KV head.
struct Tile {
  const Span* span;
  int head, row, position, tokens;
  int first_segment, end_segment;
  int parked;  // Where in the partials a tile of one segment leaves its result, or -1.
};

class Attention {
 public:
  Attention(Machine& machine, TensorPtr q, TensorPtr k, TensorPtr v, std::shared_ptr<KvCache> cache,
            float scale, bool causal, int window, TensorPtr out)
      : machine_(machine),
        kernels_(machine.kernels),
        q_(q),
        k_(k),
        v_(v),
        out_(out),
        cache_(cache),
        scale_(scale),
        causal_(causal),
        window_(window),
        dim_(cache->padded_dim),
        group_(q->width / cache->head_dim / cache->heads),
        tile_tokens_(std::max(1, kTileRows / group_)),
        partial_stride_(dim_ + 16),
        partials_(machine.shared(kPartialsRegion)),
        same_row_(tile_tokens_ * group_) {
    std::iota(same_row_.begin(), same_row_.end(), 0);
    machine.reserve_scratch(
        Machine::kOwn,
        same_row_.size() * (dim_ + kScoreStride + 2 * partial_stride_) * sizeof(float));
  }

  void run(const Batch& batch) {
    plan(batch);
    // Where one tile has all of a head's new tokens, it stores them, into lines that it then reads.
    const bool own_stores = tiles_.size() == cache_->heads * batch.spans.size() && split_.empty();
    for_rows(machine_.pool, own_stores ? 0 : int(batch.tokens.size()), [&](int row, int worker) {
      for (int head = 0; head < cache_->heads; ++head) {
        store(row, batch.span_of(row), batch.positions[row], head, worker);
      }
    });
    machine_.pool.run(int(tiles_.size()), [this, own_stores](int i, int worker) {
      const Tile& tile = tiles_[i];
      for (int at = 0; own_stores && at < tile.tokens; ++at) {
        store(tile.row + at, *tile.span, tile.position + at, tile.head, worker);
      }
      attend(tile, worker);
    });
    machine_.pool.run(int(split_.size()), [&](int i, int) { merge_parked(split_[i]); });
  }

 private:
  Partial partial(float* first, int row) const { return {first + row * partial_stride_, dim_}; }
  int rows(const Tile& tile) const { return tile.tokens * group_; }
  int visible(const Tile& tile, int row) const {
    return causal_ ? tile.position + row / group_ + 1 : tile.span->start + tile.span->count;
  }
  int oldest(const Tile& tile, int row) const {
    return window_ ? std::max(0, visible(tile, row) - window_) : 0;
  }
  size_t column(const Tile& tile, int row) const {
    return size_t(tile.head * group_ + row % group_) * cache_->head_dim;
  }

  void store(int row, const Span& span, int position, int head, int worker) const {
    const int at = head * cache_->head_dim;
    cache_->store(kernels_, span.page(cache_->table, position), position % kPageTokens, head,
                  k_->row(row) + at, v_->row(row) + at,
                  machine_.scratch<float>(Machine::kOwn, worker));
  }

  void plan(const Batch& batch) {
    tiles_.clear(), split_.clear();
    // By head first: each worker's run then has early and late tokens, and keeps its keys in cache.
    for (int head = 0; head < cache_->heads; ++head) {
      int row = 0;
      for (const Span& span : batch.spans) {
        for (int at = 0; at < span.count; at += tile_tokens_) {
          const int tokens = std::min(tile_tokens_, span.count - at);
          const int segments =
              divide_up(span.start + (causal_ ? at + tokens : span.count), kSegmentTokens);
          Tile tile = {&span, head, row + at, span.start + at, tokens, 0, segments, -1};
          tile.first_segment = oldest(tile, 0) / kSegmentTokens;
          tiles_.push_back(tile);
        }
        row += span.count;
      }
    }
    const int workers = machine_.pool.workers();
    if (workers == 1 || int(tiles_.size()) >= 4 * workers) return;

    // Too few tiles to go round, as in decoding: deal out their segments.
    split_.swap(tiles_);
    int parked = 0;
    for (Tile& tile : split_) {
      if (tile.end_segment == tile.first_segment + 1) {
        tiles_.push_back(tile);
        continue;
      }
      tile.parked = parked;
      for (int segment = tile.first_segment; segment < tile.end_segment;
           ++segment, parked += rows(tile)) {
        Tile& part = tiles_.emplace_back(tile);
        part.first_segment = segment, part.end_segment = segment + 1, part.parked = parked;
      }
    }
    std::erase_if(split_, [](const Tile& tile) { return tile.parked < 0; });
    partials_.reserve(std::bit_ceil(size_t(parked)) * partial_stride_ * sizeof(float));
  }

  void attend(const Tile& tile, int worker) const {
    float* queries = machine_.scratch<float>(Machine::kOwn, worker);
    float* scores = queries + rows(tile) * dim_;
    float* totals = scores + rows(tile) * kScoreStride;
    float* partials = totals + rows(tile) * partial_stride_;
    for (int row = 0; row < rows(tile); ++row) {
      cache_->align(kernels_, q_->row(tile.row + row / group_) + column(tile, row), scale_,
                    queries + row * dim_);
    }
    if (tile.parked >= 0) {
      return segment(tile, tile.first_segment, queries, scores, parked_at(tile.parked));
    }
    segment(tile, tile.first_segment, queries, scores, totals);
    for (int index = tile.first_segment + 1; index < tile.end_segment; ++index) {
      segment(tile, index, queries, scores, partials);
      merge(tile, index, partials, totals);
    }
    write(tile, totals);
  }

  void segment(const Tile& tile, int index, const float* queries, float* scores,
               float* partials) const {
    const int first = index * kSegmentTokens, context = visible(tile, rows(tile) - 1);
    const int length = std::min(kSegmentTokens, context - first);
    const int pages = divide_up(length, kPageTokens);
    const int first_page = std::max(0, oldest(tile, 0) - first) / kPageTokens;
    const int32_t* page = &tile.span->tables[cache_->table][index * kSegmentPages];
    const auto matmul = kernels_.matmul[cache_->encoding];
    const auto tokens = [&](int p) { return std::min(kPageTokens, length - p * kPageTokens); };
    const auto keys = [&](int p) { return cache_->keys(page[p], tile.head, tokens(p)); };
    const auto values = [&](int p, int panel) {
      return cache_->values(page[p], tile.head, tokens(p), panel);
    };

    for (int p = first_page; p < pages; ++p) {
      const Panels upcoming = p + 1 < pages ? keys(p + 1) : values(first_page, 0);
      matmul({keys(p),
              float_rows(queries, dim_, rows(tile)),
              {scores + p * kPageTokens, kScoreStride, nullptr},
              {upcoming.data, nullptr},
              nullptr});
    }
    for (int row = 0; row < rows(tile); ++row) {
      float* score = scores + row * kScoreStride;
      const int seen = std::clamp(visible(tile, row) - first, 0, length);
      const int begin = std::clamp(oldest(tile, row) - first, 0, seen);
      partial(partials, row).weigh(kernels_, score + begin, seen - begin);
      for (int p = first_page; cache_->encoding == kByte && p * kPageTokens < seen; ++p) {
        float* part = score + p * kPageTokens;
        kernels_.multiply(part, cache_->value_scales(page[p], tile.head), tokens(p), part);
      }
      std::fill(score, score + begin, 0.0f);
      std::fill(score + seen, score + length, 0.0f);
    }
    const int panels = dim_ / kPanelOutputs;
    for (int p = first_page; p < pages; ++p) {
      const Panels upcoming =
          p + 1 < pages
              ? values(p + 1, 0)
              : cache_->keys(page[first + length < context ? pages : first_page], tile.head, 1);
      for (int panel = 0; panel < panels; panel += kMaxPanels) {
        matmul({values(p, panel),
                float_rows(scores + p * kPageTokens, kScoreStride, rows(tile)),
                {partials + panel * kPanelOutputs, partial_stride_,
                 p > first_page ? same_row_.data() : nullptr},
                {upcoming.data + panel * kPageTokens * upcoming.stride, nullptr},
                nullptr});
      }
    }
  }

  void merge(const Tile& tile, int index, float* partials, float* totals) const {
    for (int row = 0; row < rows(tile); ++row) {
      if (oldest(tile, row) >= index * kSegmentTokens) {  // Its window starts here or later.
        std::copy_n(partial(partials, row).values, partial_stride_, partial(totals, row).values);
      } else if (visible(tile, row) > index * kSegmentTokens) {
        partial(totals, row).absorb(kernels_, partial(partials, row));
      }
    }
  }

  void write(const Tile& tile, float* totals) const {
    for (int row = 0; row < rows(tile); ++row) {
      partial(totals, row)
          .write(kernels_, cache_->head_dim,
                 out_->row(tile.row + row / group_) + column(tile, row));
    }
  }

  float* parked_at(int row) const { return partials_.as<float>() + row * partial_stride_; }

  void merge_parked(const Tile& tile) const {
    float* totals = parked_at(tile.parked);
    for (int index = tile.first_segment + 1; index < tile.end_segment; ++index) {
      merge(tile, index, parked_at(tile.parked + (index - tile.first_segment) * rows(tile)),
            totals);
    }
    write(tile, totals);
  }

  Machine& machine_;
  const Kernels& kernels_;
  const TensorPtr q_, k_, v_, out_;
  const std::shared_ptr<KvCache> cache_;
  const float scale_;
  const bool causal_;
  const int window_, dim_, group_, tile_tokens_;
  const size_t partial_stride_;
  Memory& partials_;
  std::vector<int32_t> same_row_;
  std::vector<Tile> tiles_, split_;
};

}  // namespace

void attention(Program& program, TensorPtr q, TensorPtr k, TensorPtr v,
               std::shared_ptr<KvCache> cache, float scale, bool causal, int window,
               TensorPtr out) {
  const int kv_width = cache->heads * cache->head_dim;
  require(q->width % kv_width == 0, "query heads are not a multiple of KV heads");
  require(window >= 0 && (causal || !window), "not a possible window");
  for (const auto& tensor : {q, out}) program.expect(tensor, q->width, Extent::kTokens);
  for (const auto& tensor : {k, v}) program.expect(tensor, kv_width, Extent::kTokens);
  Machine& machine = program.machine();
  const auto op = std::make_shared<Attention>(machine, q, k, v, cache, scale, causal, window, out);

  program.expect_pages(cache->pages, cache->table);
  program.add("attention", [op](const Batch& batch) { op->run(batch); });
}

}  // namespace kt
