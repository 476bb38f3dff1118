// One layer's keys and values, in pages of kPageTokens.
//
// A head's page holds its keys as [head_dim][tokens] and its values as [tokens][head_dim], so both
// of attention's products are plain matmuls that read memory in order. The 8-bit form adds a scale
// for each key and each value.
#pragma once

#include "ops/program.h"

namespace kt {

// Attention reads this many pages of keys, and then their values.
constexpr int kSegmentPages = 4;

class KvCache : public Cache {
 public:
  // `encoding` is kF16 or kByte.
  KvCache(int pages, int table, int heads, int head_dim, Encoding encoding);

  static size_t page_bytes(int heads, int head_dim, Encoding encoding);
  std::vector<std::span<uint8_t>> views(int page) const override;

  // A head's query or key as the cache compares them, scaled, in `padded_dim` floats. The 8-bit
  // form rotates both, which spreads the few large dimensions that keys have.
  void align(const Kernels& kernels, const float* x, float scale, float* out) const;
  // `work` holds 2 * padded_dim floats.
  void store(const Kernels& kernels, int page, int slot, int head, const float* key,
             const float* value, float* work) const;

  Panels keys(int page, int head, int tokens) const;
  Panels values(int page, int head, int tokens, int first_panel) const;
  const float* value_scales(int page, int head) const;  // Null for kF16.

  const int pages, table, heads, head_dim, padded_dim;
  const Encoding encoding;

 private:
  enum Half { kKeys, kValues };
  uint8_t* block(int page, int head, Half half) const;
  float* scales(int page, int head, Half half) const {
    return reinterpret_cast<float*>(block(page, head, half) + code_bytes_);
  }

  size_t code_bytes_, block_bytes_;
  Memory memory_;
};

}  // namespace kt
