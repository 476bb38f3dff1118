// Queries times a few pages of keys, and the softmax of those scores times their values.
#pragma once

#include "ops/kv_page.h"

namespace kt {

constexpr int kSegmentPages = 4;  // At most.
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int kScoreStride = kSegmentTokens + 16;

// Cuts a worker's scratch into arrays. With no base, it only counts their bytes.
struct Carver {
  uint8_t* base = nullptr;
  size_t used = 0;

  template <class T = uint8_t>
  T* take(size_t count) {
    const size_t at = std::exchange(used, used + round_up(count * sizeof(T), 64));
    return base ? reinterpret_cast<T*>(base + at) : nullptr;
  }
};

// Rows of queries, in the form that meets a PageFormat's keys.
class Queries {
 public:
  Queries(const PageFormat& format, int capacity, Carver& room);

  void set(const Kernels& kernels, int row, int part, const float* x, float scale) const;
  Input get(int part, int first_row, int rows) const;

 private:
  struct Part {
    uint8_t* data;
    size_t stride;
    float* scales;
    int32_t* sums;
  };

  const PageFormat& format_;
  Part parts_[kKeyParts] = {};
  float* work_;
};

struct SegmentPages {
  Page pages[kSegmentPages];
  Page upcoming[kSegmentPages];  // Only prefetched. Null where there is none.
};

// The tokens of a segment that one query sees.
struct Visible {
  int begin, end;
};

class Segment {
 public:
  // It has the tokens in `all`, counted from the start of the first page.
  Segment(const Kernels& kernels, const PageFormat& format, const SegmentPages& pages, Visible all);

  // Narrows the calls that follow to the pages of these tokens.
  void select(Visible tokens);
  // Writes scores[rows][kScoreStride]. In int8 they include the logarithm of each value's scale.
  void score(const Queries& queries, int first_row, int rows, float* scores) const;
  // Turns those into a Partial for each row. `shares` has kRowSlack more rows of kShareStride.
  void mix(std::span<const Visible> rows, float* scores, uint8_t* shares, float* partials) const;

  static constexpr int kShareStride = kSegmentTokens + 64;

 private:
  void list_blocks();
  void mix_floats(int rows, const float* scores, float* partials) const;
  int tokens(int page) const { return std::min(kPageTokens, end_ - page * kPageTokens); }

  const Kernels& kernels_;
  const PageFormat& format_;
  const SegmentPages& pages_;
  int first_page_ = 0, end_page_ = 0, end_ = 0;

  alignas(64) float key_scales_[kKeyParts][kSegmentTokens];
  alignas(64) float log_scales_[kSegmentTokens], inverse_scales_[kSegmentTokens];
  // In the order of their use: each part of the keys, the values, and the upcoming keys.
  const uint8_t* blocks_[(kKeyParts + 1) * kSegmentPages * kMaxHeadDim / kTileInputs +
                         ByteProduct::kLeadBlocks];
  int first_blocks_[kKeyParts + 1];
};

}  // namespace kt
