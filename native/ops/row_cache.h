// One row of numbers for each token, in pages of kPageTokens: MLA's latent, or an indexer's keys.
//
// All heads share such a row, and sparse attention gathers them one by one, so a row is contiguous.
// The 8-bit form has a scale for each kGroupInputs.
#pragma once

#include "ops/program.h"

namespace kt {

class RowCache : public Cache {
 public:
  // `encoding` is kF16 or kByte.
  RowCache(int pages, int table, int width, Encoding encoding);

  static size_t page_bytes(int width, Encoding encoding);
  std::vector<std::span<uint8_t>> views(int page) const override;

  // Both take `padded_width` floats, of which those past `width` are zero.
  void store(const Kernels& kernels, const Span& span, int position, const float* row) const;
  void load(const Kernels& kernels, const Span& span, int position, float* row) const;
  void prefetch(const Span& span, int position) const;

  const int pages, table, width, padded_width;
  const Encoding encoding;

 private:
  uint8_t* at(const Span& span, int position) const {
    const size_t page = span.page(table, position);
    return memory_.as() + (page * kPageTokens + position % kPageTokens) * row_bytes_;
  }

  size_t row_bytes_;
  Memory memory_;
};

// Cached rows times the queries of some heads. The queries play the weights, as panels, so that the
// rows are used as they lie.
class HeadQueries {
 public:
  static constexpr int kMaxHeads = kMaxPanels * kPanelOutputs;
  static size_t floats(int width) { return size_t(width) * kMaxHeads; }

  HeadQueries(float* room, int width, int heads);
  // Gives `count` dimensions of a head, from `first` on.
  void set(int head, int first, int count, const float* values, float scale) const;
  // scores[row][kMaxHeads]
  void multiply(const Kernels& kernels, const float* rows, size_t stride, int count,
                float* scores) const;

 private:
  float* panels_;
  int width_, heads_;
};

}  // namespace kt
