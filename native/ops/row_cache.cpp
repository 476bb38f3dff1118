#include "ops/row_cache.h"

namespace kt {

RowCache::RowCache(std::shared_ptr<Machine> machine, int pages, int table, int width, int rope_dim,
                   Encoding encoding)
    : Cache(machine, pages),
      table(table),
      encoding(encoding),
      first(encoding, width - rope_dim),
      rope(encoding, rope_dim),
      row_bytes(first.bytes + rope.bytes) {
  require(first.dim > 0, "not a possible cache");
  allocate(kInterleaved);  // Workers of every node read each row.
}

size_t RowCache::page_bytes(int width, int rope_dim, Encoding encoding) {
  return kPageTokens *
         (VectorFormat(encoding, width - rope_dim).bytes + VectorFormat(encoding, rope_dim).bytes);
}

std::vector<std::span<uint8_t>> RowCache::parts(int page) const {
  return {{data() + page * row_bytes * kPageTokens, row_bytes * kPageTokens}};
}

void RowCache::store(const Kernels& kernels, const Span& span, int position, const float* x,
                     const float* k_rope, float* work) const {
  first.encode(kernels, x, work, at(span, position));
  if (rope.dim) rope.encode(kernels, k_rope, work, at(span, position) + first.bytes);
}

}  // namespace kt
