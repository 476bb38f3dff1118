// Rows in pages of kPageTokens: MLA's latent and k_rope, an indexer's key, or a key and its value.
//
// Sparse attention gathers them one by one, so a row is contiguous.
#pragma once

#include "ops/segment.h"

namespace kt {

struct RowShape {
  Encoding encoding;  // f16 or int8.
  int first, second;  // The dimensions of a row's two vectors. The second may be 0.
  int heads = 1;      // Each has its own row.
  int stride = 1;     // Only the last of each so many tokens has rows.

  size_t row_bytes() const {
    return VectorFormat(encoding, first).bytes + VectorFormat(encoding, second).bytes;
  }
  int page_rows() const { return divide_up(kPageTokens, stride); }
  size_t page_bytes() const { return row_bytes() * heads * page_rows(); }
};

// Packs token(0) to token(count - 1) into pages in `room`. As many as `following` more are
// prefetched, and each is `bytes` long from its first key.
void gather_pages(Pool& pool, const PageFormat& format, int count, int following, auto token,
                  size_t bytes, uint8_t* room, Page* pages) {
  for (int done = 0; done < count; done += kPageTokens, room += format.bytes()) {
    Token tokens[kPageTokens];
    const int own = std::min(kPageTokens, count - done);
    for (int i = 0; i < own; ++i) tokens[i] = token(done + i);
    for (int i = done + own; i < std::min(count + following, done + own + kPageTokens); ++i) {
      const uint8_t* row = token(i).keys[0];
      for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch(row + line, 0, 2);
    }
    format.pack(*pages++ = format.page_at(room), tokens, own);
  }
  pool.note_read(count * bytes);
}

class RowCache : public Cache {
 public:
  RowCache(std::shared_ptr<Machine> machine, int pages, int table, const RowShape& shape);

  // Does nothing at a position that has no rows. `work` holds kMaxHeadDim floats.
  void store(const Kernels& kernels, const Span& span, int position, const float* x, const float* y,
             float* work) const;
  // The row as a key in two parts, whose first is also the value.
  Token token(const Span& span, int position, int head = 0) const {
    const uint8_t* row = at(span, position, head);
    return {{row, row + first.bytes}, row};
  }
  int position_of(int row) const { return (row + 1) * shape.stride - 1; }
  int rows_through(int position) const { return (position + 1) / shape.stride; }

  // As gather_pages, for the rows at position(0) and on.
  void gather(const PageFormat& format, const Span& span, int count, int following, auto position,
              uint8_t* room, Page* pages) const {
    gather_pages(
        pool(), format, count, following, [&](int i) { return token(span, position(i)); },
        row_bytes, room, pages);
  }

  const int table;
  const RowShape shape;
  const VectorFormat first, second;
  const size_t row_bytes;

 private:
  std::vector<std::span<uint8_t>> parts(int page) const override;
  size_t bytes_through(int page) const override { return (page + 1) * shape.page_bytes(); }

  uint8_t* at(const Span& span, int position, int head) const {
    const size_t page = span.page(table, position);
    const int slot =
        shape.stride == 1 ? position % kPageTokens : position % kPageTokens / shape.stride;
    return data() + ((page * shape.heads + head) * page_rows_ + slot) * row_bytes;
  }

  const int page_rows_;
};

// Appends the step that stores each token's x and y, which is null if the cache has no second
// vector.
void store_rows(Program& program, std::shared_ptr<RowCache> cache, TensorPtr x, TensorPtr y);

}  // namespace kt
