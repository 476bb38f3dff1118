// Attention for grouped heads, over a paged cache.
#include "ops/attender.h"
#include "ops/ops.h"

namespace kt {
namespace {

constexpr int kTaskRows = 192;  // Keys are then read too seldom for memory to be the bound.
constexpr int kFetchRows = 8;
constexpr size_t kSerialStores = 4;  // They take about as long as a barrier.

struct AttentionInputs {
  TensorPtr q, k, v;
  bool causal;
  int window;
  Floats sinks;
};

class Attention : Attender {
 public:
  Attention(Machine& machine, const AttentionInputs& in, std::shared_ptr<KvCache> cache, int group,
            float scale, TensorPtr out)
      : Attender(machine, cache->format,
                 {group, kSegmentTokens, in.window, in.causal, kTaskRows, kFetchRows,
                  cache->format.value.padded, cache->format.value.padded},
                 scale, store_bytes(cache->format), in.sinks),
        in_(in),
        out_(out),
        cache_(cache),
        group_(group),
        dim_(cache->format.value.dim) {
    machine.reserve_scratch(Machine::kOwn, store_bytes(format_));
  }

  void run(const Batch& batch) {
    if (batch.spans.empty()) return;
    batch_ = &batch;
    groups_.clear();
    for (int head = 0; head < cache_->heads; ++head) {
      for (int index = 0, node = cache_->node(head); index < int(batch.spans.size()); ++index) {
        const Span& span = batch.spans[index];
        groups_.push_back({index, head, batch.first_rows[index], span.count,
                           span.start + (in_.causal ? 1 : span.count), node});
      }
    }
    // Where a single task reads each new token, as in decoding, it stores that token too.
    tasks_store_ = plan(groups_).tiles.size() == groups_.size();
    if (!tasks_store_) store_all();
    attend();
  }

 private:
  static size_t store_bytes(const PageFormat& format) {
    return format.value.padded * sizeof(float) + 2 * format.value.bytes;
  }

  // A page's tokens share its cache lines, so one task stores them all.
  void store_all() {
    stores_.clear();
    for (int index = 0; index < int(groups_.size()); ++index) {
      const Span& span = batch_->spans[groups_[index].span];
      for (int page = span.start / kPageTokens; page * kPageTokens < span.start + span.count;
           ++page) {
        stores_.emplace_back(index, page * kPageTokens);
      }
    }
    const auto store_page = [this](int i, int worker) {
      const auto [index, first] = stores_[i];
      store(groups_[index], {first, first + kPageTokens}, machine_.scratch(Machine::kOwn, worker));
    };
    if (batch_->tokens.size() > 1 || stores_.size() > kSerialStores)
      return machine_.pool.run(int(stores_.size()), store_page);
    for (int i = 0; i < int(stores_.size()); ++i) store_page(i, 0);
  }

  // Stores those of the group's tokens that are at these positions.
  void store(const QueryGroup& group, Visible positions, uint8_t* room) const {
    const Span& span = batch_->spans[group.span];
    float* work = reinterpret_cast<float*>(room);
    uint8_t *key = room + format_.value.padded * sizeof(float), *value = key + format_.value.bytes;
    for (int at = std::max(positions.begin, span.start);
         at < std::min(positions.end, span.start + span.count); ++at) {
      const int row = group.row + at - span.start;
      format_.keys[0].encode(kernels_, in_.k->row(row) + group.head * dim_, work, key);
      format_.value.encode(kernels_, in_.v->row(row) + group.head * dim_, work, value);
      format_.put(cache_->page(span.page(cache_->table, at), group.head), at % kPageTokens,
                  {{key}, value});
    }
  }

  void begin(const QueryGroup& group, Visible positions, uint8_t* room) const override {
    if (tasks_store_) store(group, positions, room);
  }

  void fetch(const QueryGroup& group, int first, Visible tokens, int following, SegmentPages& pages,
             uint8_t*, int) const override {
    const int32_t* table = &batch_->spans[group.span].tables[cache_->table][first / kPageTokens];
    for (int p = tokens.begin / kPageTokens; p * kPageTokens < tokens.end; ++p) {
      pages.pages[p] = cache_->page(table[p], group.head);
      machine_.pool.note_read(format_.bytes());
    }
    for (int p = 0; p < kSegmentPages && p * kPageTokens < following; ++p) {
      pages.upcoming[p] = cache_->page(table[kSegmentPages + p], group.head);
    }
  }

  float* head_in(const Tensor& tensor, const QueryGroup& group, int row) const {
    return tensor.row(group.row + row / group_) + size_t(group.head * group_ + row % group_) * dim_;
  }
  const float* query(const QueryGroup& group, int row, int) const override {
    return head_in(*in_.q, group, row);
  }
  float* output(const QueryGroup& group, int row) const override {
    return head_in(*out_, group, row);
  }

  const AttentionInputs in_;
  const TensorPtr out_;
  const std::shared_ptr<KvCache> cache_;
  const int group_, dim_;

  const Batch* batch_ = nullptr;
  std::vector<QueryGroup> groups_;
  std::vector<std::pair<int, int>> stores_;  // A group, and the first position of a page.
  bool tasks_store_ = false;
};

}  // namespace

void attention(Program& program, TensorPtr q, TensorPtr k, TensorPtr v,
               std::shared_ptr<KvCache> cache, float scale, bool causal, int window, Floats sinks,
               TensorPtr out) {
  require(sinks.empty() || int(sinks.size()) * cache->format.value.dim == q->width,
          "a head has no sink");
  const int kv_width = cache->heads * cache->format.value.dim;
  require(q->width % kv_width == 0, "query heads are not a multiple of KV heads");
  require(window >= 0 && (causal || !window), "not a possible window");
  for (const auto& tensor : {q, out}) program.expect(tensor, q->width, Extent::kTokens);
  for (const auto& tensor : {k, v}) program.expect(tensor, kv_width, Extent::kTokens);
  const auto op = std::make_shared<Attention>(program.machine(),
                                              AttentionInputs{q, k, v, causal, window, sinks},
                                              cache, q->width / kv_width, scale, out);

  program.use_pages(cache, cache->table);
  program.add("attention", [op](const Batch& batch) { op->run(batch); });
}

}  // namespace kt
