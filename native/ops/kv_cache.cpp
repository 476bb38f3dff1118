#include "ops/kv_cache.h"

namespace kt {
namespace {

// Consecutive pages of a head lie in the order that attention reads them, so many at a stretch.
constexpr int kRunPages = 4 * kSegmentPages;

}  // namespace

KvCache::KvCache(std::shared_ptr<Machine> machine, int pages, int table, int heads, int head_dim,
                 Encoding encoding)
    : Cache(machine, pages), table(table), heads(heads), format(encoding, head_dim, 0, head_dim) {
  require(heads > 0 && head_dim > 0, "not a possible KV cache");
  allocate(node(0) < 0 ? kInterleaved : Slicing{kRunPages * format.bytes(), heads});
}

size_t KvCache::page_bytes(int heads, int head_dim, Encoding encoding) {
  return heads * PageFormat(encoding, head_dim, 0, head_dim).bytes();
}

size_t KvCache::bytes_through(int page) const {
  return round_up(page + 1, kRunPages) * heads * format.bytes();
}

int KvCache::node(int head) const {
  return heads % pool().nodes() ? -1 : pool().owner(head, heads);
}

Page KvCache::page(int page, int head) const {
  const size_t run = size_t(page / kRunPages) * heads + head;
  const int within = page % kSegmentPages;
  uint8_t* segment = data() + (run * kRunPages + page % kRunPages - within) * format.bytes();
  return {segment + within * format.key_bytes,
          segment + kSegmentPages * format.key_bytes + within * format.value_bytes};
}

std::vector<std::span<uint8_t>> KvCache::parts(int index) const {
  std::vector<std::span<uint8_t>> all;
  for (int head = 0; head < heads; ++head) {
    all.emplace_back(page(index, head).keys, format.key_bytes);
    all.emplace_back(page(index, head).values, format.value_bytes);
  }
  return all;
}

}  // namespace kt
