#include "ops/kv_cache.h"

namespace kt {
namespace {

constexpr int kRunPages = 4 * kSegmentPages;

int padded(int head_dim) { return int(round_up(head_dim, kPanelOutputs)); }
size_t element_bytes(Encoding encoding) { return encoding == kF16 ? 2 : 1; }

}  // namespace

KvCache::KvCache(int pages, int table, int heads, int head_dim, Encoding encoding)
    : pages(pages),
      table(table),
      heads(heads),
      head_dim(head_dim),
      padded_dim(padded(head_dim)),
      encoding(encoding),
      code_bytes_(kPageTokens * padded_dim * element_bytes(encoding)),
      block_bytes_(page_bytes(1, head_dim, encoding) / 2) {
  require(pages > 0 && heads > 0 && head_dim > 0 && (encoding == kF16 || encoding == kByte),
          "not a possible KV cache");
  memory_.reserve(round_up(pages, kRunPages) * heads * 2 * block_bytes_);
}

size_t KvCache::page_bytes(int heads, int head_dim, Encoding encoding) {
  const size_t scale_bytes = encoding == kByte ? sizeof(float) : 0;
  return size_t(heads) * 2 * kPageTokens *
         (padded(head_dim) * element_bytes(encoding) + scale_bytes);
}

// Consecutive pages of a head lie in the order that attention reads them, kRunPages at a stretch.
uint8_t* KvCache::block(int page, int head, Half half) const {
  const size_t run = size_t(page / kRunPages) * heads + head;
  const int segment = page % kRunPages / kSegmentPages;
  const int within = (2 * segment + half) * kSegmentPages + page % kSegmentPages;
  return memory_.as() + (run * 2 * kRunPages + within) * block_bytes_;
}

std::vector<std::span<uint8_t>> KvCache::views(int page) const {
  require(page >= 0 && page < pages, "no such page");
  std::vector<std::span<uint8_t>> all;
  for (int head = 0; head < heads; ++head) {
    for (Half half : {kKeys, kValues}) all.emplace_back(block(page, head, half), block_bytes_);
  }
  return all;
}

void KvCache::align(const Kernels& kernels, const float* x, float scale, float* out) const {
  kernels.combine(x, scale, x, 0, head_dim, out);
  std::fill(out + head_dim, out + padded_dim, 0.0f);
  if (encoding == kByte && padded_dim % 64 == 0) {
    kernels.rotate(out, padded_dim, padded_dim % 128 ? 64 : 128, out);
  }
}

void KvCache::store(const Kernels& kernels, int page, int slot, int head, const float* key,
                    const float* value, float* work) const {
  const auto narrow = [&](Half half, void* to) {
    if (encoding == kF16) return kernels.to_f16(work, padded_dim, static_cast<uint16_t*>(to));
    const RowScale row = kernels.quantize(work, padded_dim, static_cast<int8_t*>(to));
    scales(page, head, half)[slot] = row.scale;
  };
  const auto scatter = [&](auto* keys) {
    const auto row = reinterpret_cast<decltype(keys)>(work + padded_dim);
    narrow(kKeys, row);
    for (int d = 0; d < padded_dim; ++d) keys[d * kPageTokens + slot] = row[d];
  };
  uint8_t* keys = block(page, head, kKeys);
  align(kernels, key, 1, work);
  encoding == kF16 ? scatter(reinterpret_cast<uint16_t*>(keys)) : scatter(keys);
  std::fill(std::copy_n(value, head_dim, work), work + padded_dim, 0.0f);
  narrow(kValues, block(page, head, kValues) + slot * padded_dim * element_bytes(encoding));
}

Panels KvCache::keys(int page, int head, int tokens) const {
  return {.data = block(page, head, kKeys),
          .stride = kPanelOutputs * element_bytes(encoding),
          .count = divide_up(tokens, kPanelOutputs),
          .inputs = padded_dim,
          .scales = encoding == kByte ? scales(page, head, kKeys) : nullptr,
          .subscales = nullptr,
          .input_stride = kPageTokens * element_bytes(encoding)};
}

Panels KvCache::values(int page, int head, int tokens, int first_panel) const {
  const size_t stride = kPanelOutputs * element_bytes(encoding);
  return {.data = block(page, head, kValues) + first_panel * stride,
          .stride = stride,
          .count = std::min(kMaxPanels, padded_dim / kPanelOutputs - first_panel),
          .inputs = tokens,
          .scales = nullptr,
          .subscales = nullptr,
          .input_stride = padded_dim * element_bytes(encoding)};
}

const float* KvCache::value_scales(int page, int head) const {
  return encoding == kByte ? scales(page, head, kValues) : nullptr;
}

}  // namespace kt
