// One row for each token, in pages of kPageTokens: MLA's latent and k_rope, or an indexer's key.
//
// All heads share such a row, and sparse attention gathers them one by one, so a row is contiguous.
#pragma once

#include "ops/segment.h"

namespace kt {

class RowCache : public Cache {
 public:
  // `encoding` is f16 or int8. The last `rope_dim` of the `width` are k_rope.
  RowCache(std::shared_ptr<Machine> machine, int pages, int table, int width, int rope_dim,
           Encoding encoding);

  static size_t page_bytes(int width, int rope_dim, Encoding encoding);

  // `work` holds kMaxHeadDim floats.
  void store(const Kernels& kernels, const Span& span, int position, const float* first,
             const float* k_rope, float* work) const;
  // The row as a key in two parts, whose first is also the value.
  Token token(const Span& span, int position) const {
    const uint8_t* row = at(span, position);
    return {{row, row + first.bytes}, row};
  }

  // Packs the rows at position(0) to position(count - 1) into pages in `room`. As many as
  // `following` more positions are prefetched.
  void gather(const PageFormat& format, const Span& span, int count, int following, auto position,
              uint8_t* room, Page* pages) const {
    for (int done = 0; done < count; done += kPageTokens, room += format.bytes()) {
      Token tokens[kPageTokens];
      const int own = std::min(kPageTokens, count - done);
      for (int i = 0; i < own; ++i) tokens[i] = token(span, position(done + i));
      for (int i = done + own; i < std::min(count + following, done + own + kPageTokens); ++i) {
        const uint8_t* row = at(span, position(i));
        for (size_t line = 0; line < row_bytes; line += 64) __builtin_prefetch(row + line, 0, 2);
      }
      format.pack(*pages++ = format.page_at(room), tokens, own);
    }
    pool().note_read(count * row_bytes);
  }

  const int table;
  const Encoding encoding;
  const VectorFormat first, rope;
  const size_t row_bytes;

 private:
  std::vector<std::span<uint8_t>> parts(int page) const override;
  size_t bytes_through(int page) const override { return (page + 1) * row_bytes * kPageTokens; }

  uint8_t* at(const Span& span, int position) const {
    const size_t page = span.page(table, position);
    return data() + (page * kPageTokens + position % kPageTokens) * row_bytes;
  }
};

}  // namespace kt
