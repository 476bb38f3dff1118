#include "ops/row_cache.h"

#include "ops/floats.h"

namespace kt {

RowCache::RowCache(int pages, int table, int width, Encoding encoding)
    : pages(pages),
      table(table),
      width(width),
      padded_width(int(round_up(width, kTileInputs))),
      encoding(encoding),
      row_bytes_(page_bytes(width, encoding) / kPageTokens) {
  require(pages > 0 && width > 0 && width <= kMaxInputs && (encoding == kF16 || encoding == kByte),
          "not a possible cache");
  memory_.reserve(pages * page_bytes(width, encoding));
}

size_t RowCache::page_bytes(int width, Encoding encoding) {
  const size_t n = round_up(width, kTileInputs);
  return kPageTokens * (encoding == kF16 ? 2 * n : n + n / kGroupInputs * sizeof(InputGroup));
}

std::vector<std::span<uint8_t>> RowCache::views(int page) const {
  require(page >= 0 && page < pages, "no such page");
  return {{memory_.as() + page * row_bytes_ * kPageTokens, row_bytes_ * kPageTokens}};
}

void RowCache::store(const Kernels& kernels, const Span& span, int position,
                     const float* row) const {
  uint8_t* to = at(span, position);
  if (encoding == kF16) return kernels.to_f16(row, padded_width, reinterpret_cast<uint16_t*>(to));
  kernels.quantize_groups(row, padded_width, reinterpret_cast<int8_t*>(to),
                          reinterpret_cast<InputGroup*>(to + padded_width));
}

void RowCache::load(const Kernels& kernels, const Span& span, int position, float* row) const {
  const uint8_t* from = at(span, position);
  if (encoding == kF16) {
    return kernels.from_f16(reinterpret_cast<const uint16_t*>(from), padded_width, row);
  }
  const auto* groups = reinterpret_cast<const InputGroup*>(from + padded_width);
  for (int first = 0; first < padded_width; first += kGroupInputs) {
    const float scale = groups++->scale;
    for (int i = first; i < first + kGroupInputs; ++i) row[i] = int8_t(from[i]) * scale;
  }
}

void RowCache::prefetch(const Span& span, int position) const {
  const uint8_t* from = at(span, position);
  for (size_t i = 0; i < row_bytes_; i += 64) __builtin_prefetch(from + i);
}

HeadQueries::HeadQueries(float* room, int width, int heads)
    : panels_(room), width_(width), heads_(heads) {
  if (heads % kPanelOutputs) {
    std::fill_n(room + size_t(heads / kPanelOutputs) * width * kPanelOutputs, width * kPanelOutputs,
                0.0f);
  }
}

void HeadQueries::set(int head, int first, int count, const float* values, float scale) const {
  float* to = panels_ + (size_t(head / kPanelOutputs) * width_ + first) * kPanelOutputs +
              head % kPanelOutputs;
  for (int i = 0; i < count; ++i) to[i * kPanelOutputs] = values[i] * scale;
}

void HeadQueries::multiply(const Kernels& kernels, const float* rows, size_t stride, int count,
                           float* scores) const {
  const auto* panels = reinterpret_cast<const uint8_t*>(panels_);
  constexpr size_t kLineBytes = kPanelOutputs * sizeof(float);
  kernels.matmul[kF32]({{panels, width_ * kLineBytes, divide_up(heads_, kPanelOutputs), width_,
                         nullptr, nullptr, kLineBytes},
                        float_rows(rows, stride, count),
                        {scores, kMaxHeads, nullptr},
                        {panels, nullptr},
                        nullptr});
}

}  // namespace kt
