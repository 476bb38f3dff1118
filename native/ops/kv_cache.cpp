#include "ops/kv_cache.h"

namespace kt {
namespace {

int padded(int head_dim) { return int(round_up(head_dim, kPanelOutputs)); }
size_t element_bytes(Encoding encoding) { return encoding == kF16 ? 2 : 1; }

template <class T>
void scatter_key(const T* key, int dim, int slot, uint8_t* keys) {
  T* column = reinterpret_cast<T*>(keys) + slot / 16 * dim * 16 + slot % 16;
  for (int d = 0; d < dim; ++d) column[d * 16] = key[d];
}

template <class T>
void scatter_value(const T* value, int dim, int slot, uint8_t* values) {
  T* row = reinterpret_cast<T*>(values) + slot * 16;
  for (int d = 0; d < dim; d += 16) std::copy_n(value + d, 16, row + d * kPageTokens);
}

}  // namespace

KvCache::KvCache(int pages, int heads, int head_dim, Encoding encoding)
    : pages(pages),
      heads(heads),
      head_dim(head_dim),
      padded_dim(padded(head_dim)),
      encoding(encoding),
      half_bytes_(kPageTokens * padded_dim * element_bytes(encoding)),
      block_bytes_(page_bytes(1, head_dim, encoding)) {
  require(pages > 0 && heads > 0 && head_dim > 0 && (encoding == kF16 || encoding == kByte),
          "not a possible KV cache");
  memory_.reserve(size_t(pages) * heads * block_bytes_);
}

size_t KvCache::page_bytes(int heads, int head_dim, Encoding encoding) {
  const size_t scale_bytes = encoding == kByte ? sizeof(float) : 0;
  return size_t(heads) * 2 * kPageTokens *
         (padded(head_dim) * element_bytes(encoding) + scale_bytes);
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
  const auto put = [&](int half, auto scatter) {
    uint8_t* to = block(page, head) + half * half_bytes_;
    if (encoding == kF16) {
      uint16_t* narrow = reinterpret_cast<uint16_t*>(work + padded_dim);
      kernels.to_f16(work, padded_dim, narrow);
      scatter(narrow, to);
    } else {
      int8_t* narrow = reinterpret_cast<int8_t*>(work + padded_dim);
      scales(page, head)[half * kPageTokens + slot] =
          kernels.quantize(work, padded_dim, narrow).scale;
      scatter(narrow, to);
    }
  };
  align(kernels, key, 1, work);
  put(0, [&](auto* narrow, uint8_t* to) { scatter_key(narrow, padded_dim, slot, to); });
  std::fill(std::copy_n(value, head_dim, work), work + padded_dim, 0.0f);
  put(1, [&](auto* narrow, uint8_t* to) { scatter_value(narrow, padded_dim, slot, to); });
}

Panels KvCache::keys(int page, int head, int tokens) const {
  return {block(page, head),
          half_bytes_ / (kPageTokens / kPanelOutputs),
          divide_up(tokens, kPanelOutputs),
          padded_dim,
          encoding == kByte ? scales(page, head) : nullptr,
          nullptr};
}

Panels KvCache::values(int page, int head, int tokens, int first_panel) const {
  const size_t stride = kPageTokens * kPanelOutputs * element_bytes(encoding);
  return {block(page, head) + half_bytes_ + first_panel * stride,
          stride,
          std::min(kMaxPanels, padded_dim / kPanelOutputs - first_panel),
          tokens,
          nullptr,
          nullptr};
}

const float* KvCache::value_scales(int page, int head) const {
  return encoding == kByte ? scales(page, head) + kPageTokens : nullptr;
}

}  // namespace kt
