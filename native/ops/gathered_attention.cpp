// Attention over rows that each token gathers for itself: those that an indexer selected, or a
// window and the pooled rows before it.
#include "ops/attender.h"
#include "ops/ops.h"

namespace kt {
namespace {

constexpr int kTaskRows = 192, kFetchRows = 8;

// An indexer's few tokens must give many workers a segment each, and wide rows are slow to pack.
int segment_pages(const PageFormat& format) { return format.value.dim > 256 ? 1 : 2; }

class GatheredAttention : protected Attender {
 protected:
  GatheredAttention(Machine& machine, const PageFormat& format, int kv_heads, TensorPtr q,
                    float scale, Floats sinks, TensorPtr out, int stride = 0)
      : Attender(machine, format,
                 {q->width / format.value.dim / kv_heads, segment_pages(format) * kPageTokens, 0,
                  true, kTaskRows, kFetchRows, format.value.padded, format.value.padded, stride},
                 scale, segment_pages(format) * format.bytes(), sinks),
        q_(q),
        out_(out),
        group_(q->width / format.value.dim / kv_heads) {}

  void attend_groups(const Batch& batch) {
    if (groups_.empty()) return;
    batch_ = &batch;
    plan(groups_);
    attend();
    groups_.clear();
  }

  const Batch* batch_ = nullptr;
  std::vector<QueryGroup> groups_;

 private:
  float* head_in(const Tensor& tensor, const QueryGroup& group, int row) const {
    return tensor.row(group.row + row / group_) +
           size_t(group.head * group_ + row % group_) * format_.value.dim;
  }
  const float* query(const QueryGroup& group, int row, int) const override {
    return head_in(*q_, group, row);
  }
  float* output(const QueryGroup& group, int row) const override {
    return head_in(*out_, group, row);
  }

  const TensorPtr q_, out_;
  const int group_;
};

PageFormat page_format(const RowCache& cache) {
  return {cache.shape.encoding, cache.first.dim, 0, cache.first.dim};
}

class SparseAttention : GatheredAttention {
 public:
  SparseAttention(Machine& machine, TensorPtr q, const Selection& selection,
                  std::shared_ptr<RowCache> cache, float scale, TensorPtr out)
      : GatheredAttention(machine, page_format(*cache), cache->shape.heads, q, scale, {}, out),
        selection_(selection),
        cache_(cache) {}

  void run(const Batch& batch) {
    for (int head = 0; head < cache_->shape.heads; ++head) {
      for (int index = 0; const Span& span : batch.spans) {
        for (int at = 0, tokens; at < span.count; at += tokens) {
          tokens = selection_.alike(span.start + at, span.count - at);
          groups_.push_back({index, head, batch.first_rows[index] + at, tokens,
                             selection_.tokens(span.start + at), -1});
        }
        ++index;
      }
    }
    attend_groups(batch);
  }

 private:
  void fetch(const QueryGroup& group, int first, Visible tokens, int following, SegmentPages& pages,
             uint8_t* room, int) const override {
    const auto position = selection_.positions(group.row, batch_->positions[group.row], group.head);
    const auto token = [&](int i) -> Token {
      const Token row = cache_->token(batch_->spans[group.span], position(first + i), group.head);
      return {{row.keys[0]}, row.keys[1]};
    };
    gather_pages(machine_.pool, format_, tokens.end, following, token, cache_->row_bytes, room,
                 pages.pages);
  }

  const Selection selection_;
  const std::shared_ptr<RowCache> cache_;
};

// A token's keys are its window, oldest first, and then its pooled rows.
class PooledAttention : GatheredAttention {
 public:
  PooledAttention(Machine& machine, TensorPtr q, std::shared_ptr<RowCache> recent, int window,
                  std::shared_ptr<RowCache> older, TensorPtr selected, float scale, Floats sinks,
                  TensorPtr out)
      : GatheredAttention(machine, page_format(*recent), 1, q, scale, sinks, out,
                          older ? older->shape.stride : 0),
        recent_(recent),
        older_(older),
        window_(window),
        selection_{selected} {}

  void run(const Batch& batch) {
    for (int index = 0; const Span& span : batch.spans) {
      for (int at = 0; at < span.count; ++at) {
        const int position = span.start + at;
        const int keys = std::min(window_, position + 1) + selection_.kept(last_pooled(position));
        groups_.push_back({index, 0, batch.first_rows[index] + at, 1, keys, -1});
      }
      ++index;
    }
    attend_groups(batch);
  }

 private:
  int last_pooled(int position) const { return (older_ ? older_->rows_through(position) : 0) - 1; }

  void fetch(const QueryGroup& group, int first, Visible tokens, int following, SegmentPages& pages,
             uint8_t* room, int) const override {
    const Span& span = batch_->spans[group.span];
    const int position = batch_->positions[group.row], window = std::min(window_, position + 1);
    const auto pooled = selection_.positions(group.row, last_pooled(position), 0);
    const auto token = [&](int i) {
      const int past = first + i - window;
      return past < 0 ? recent_->token(span, position + 1 + past)
                      : older_->token(span, older_->position_of(pooled(past)));
    };
    gather_pages(machine_.pool, format_, tokens.end, following, token, recent_->row_bytes, room,
                 pages.pages);
  }

  const std::shared_ptr<RowCache> recent_, older_;
  const int window_;
  const Selection selection_;  // Among the pooled rows.
};

void expect_heads(Program& program, TensorPtr q, const RowCache& cache, TensorPtr chosen,
                  TensorPtr out) {
  require(q && q->width % (cache.shape.heads * cache.first.dim) == 0 && cache.shape.stride == 1,
          "the queries do not fit the cache");
  for (const auto& tensor : {q, out}) program.expect(tensor, q->width, Extent::kTokens);
  if (chosen) program.expect(chosen, chosen->width, Extent::kTokens);
}

}  // namespace

void sparse_attention(Program& program, TensorPtr q, TensorPtr k, TensorPtr v, Selection selection,
                      std::shared_ptr<RowCache> cache, float scale, TensorPtr out) {
  require(cache && cache->second.dim == cache->first.dim && selection.valid(),
          "an operand is missing");
  expect_heads(program, q, *cache, selection.chosen, out);
  store_rows(program, cache, k, v);
  const auto op =
      std::make_shared<SparseAttention>(program.machine(), q, selection, cache, scale, out);
  program.add("attention", [op](const Batch& batch) { op->run(batch); });
}

void pooled_attention(Program& program, TensorPtr q, TensorPtr kv, std::shared_ptr<RowCache> recent,
                      int window, TensorPtr pooled, std::shared_ptr<RowCache> older,
                      TensorPtr selected, float scale, Floats sinks, TensorPtr out) {
  require(recent && window > 0 && recent->shape.heads == 1, "an operand is missing");
  expect_heads(program, q, *recent, selected, out);
  require(int(sinks.size()) * recent->first.dim == q->width, "a head has no sink");
  store_rows(program, recent, kv, nullptr);
  if (older) {
    require(
        older->first.dim == recent->first.dim && older->shape.encoding == recent->shape.encoding,
        "the two caches differ");
    store_rows(program, older, pooled, nullptr);
  }
  const auto op = std::make_shared<PooledAttention>(program.machine(), q, recent, window, older,
                                                    selected, scale, sinks, out);
  program.add("attention", [op](const Batch& batch) { op->run(batch); });
}

}  // namespace kt
