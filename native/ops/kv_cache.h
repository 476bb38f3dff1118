// One layer's keys and values: for each head, pages that attention multiplies as they lie.
#pragma once

#include "ops/segment.h"

namespace kt {

class KvCache : public Cache {
 public:
  // `encoding` is f16 or int8.
  KvCache(std::shared_ptr<Machine> machine, int pages, int table, int heads, int head_dim,
          Encoding encoding);

  static size_t page_bytes(int heads, int head_dim, Encoding encoding);

  Page page(int page, int head) const;
  // The node that holds a head, or -1 if all heads are spread over the nodes.
  int node(int head) const;

  const int table, heads;
  const PageFormat format;

 private:
  std::vector<std::span<uint8_t>> parts(int page) const override;
  size_t bytes_through(int page) const override;
};

}  // namespace kt
