#include "ops/segment.h"

#include "ops/floats.h"

namespace kt {
namespace {

constexpr size_t kHalfPanelBytes = kPanelOutputs * sizeof(uint16_t);

}  // namespace

Queries::Queries(const PageFormat& format, int capacity, Carver& room) : format_(format) {
  for (int part = 0; part < format.parts; ++part) {
    const size_t bytes = format.keys[part].padded * (format.integer ? 1 : sizeof(float));
    const size_t stride = bytes | 64;  // An odd number of lines spreads over the cache sets.
    parts_[part] = {room.take((capacity + kRowSlack) * stride), stride, room.take<float>(capacity),
                    room.take<int32_t>(capacity)};
  }
  work_ = room.take<float>(std::max(format.keys[0].padded, format.keys[1].padded));
}

void Queries::set(const Kernels& kernels, int row, int part, const float* x, float scale) const {
  const VectorFormat& format = format_.keys[part];
  const Part& own = parts_[part];
  uint8_t* to = own.data + row * own.stride;
  format.align(kernels, x, scale, format.integer ? work_ : reinterpret_cast<float*>(to));
  if (!format.integer) return;
  const RowScale found =
      kernels.quantize_query(work_, format.padded, reinterpret_cast<int8_t*>(to));
  own.scales[row] = found.scale, own.sums[row] = found.sum;
}

Input Queries::get(int part, int first_row, int rows) const {
  const Part& own = parts_[part];
  return {own.data + first_row * own.stride, own.stride, rows,
          format_.integer ? own.scales + first_row : nullptr, own.sums + first_row};
}

Segment::Segment(const Kernels& kernels, const PageFormat& format, const SegmentPages& pages,
                 Visible all)
    : kernels_(kernels), format_(format), pages_(pages) {
  select(all);
  if (!format.integer) return;
  for (int p = first_page_; p < end_page_; ++p) {
    const int at = p * kPageTokens;
    for (int part = 0; part < format.parts; ++part) {
      std::copy_n(format.key_scales(pages.pages[p], part), kPageTokens, key_scales_[part] + at);
    }
    if (!format.value.dim) {
      std::fill_n(log_scales_ + at, kPageTokens, 0.0f);
      continue;
    }
    const float* scales = format.value_scales(pages.pages[p]);
    std::copy_n(scales, kPageTokens, log_scales_ + at);
    std::copy_n(scales + kPageTokens, kPageTokens, inverse_scales_ + at);
  }
  // What an earlier sequence left there may not be finite.
  std::fill(inverse_scales_ + first_page_ * kPageTokens, inverse_scales_ + all.begin, 0.0f);
  std::fill(inverse_scales_ + all.end, inverse_scales_ + end_page_ * kPageTokens, 0.0f);
  for (const Page& page : pages.upcoming) {
    if (!page.keys) break;
    prefetch_floats(format.key_scales(page, 0), kPageTokens);
    prefetch_floats(format.value_scales(page), 2 * kPageTokens);
  }
}

void Segment::select(Visible tokens) {
  const std::pair pages(tokens.begin / kPageTokens, divide_up(tokens.end, kPageTokens));
  end_ = tokens.end;
  if (pages == std::pair(first_page_, end_page_)) return;
  std::tie(first_page_, end_page_) = pages;
  if (format_.integer) list_blocks();
}

void Segment::list_blocks() {
  constexpr int kBlockBytes = ByteProduct::kBlockBytes;
  int count = 0;
  for (int part = 0; part < format_.parts; ++part) {
    first_blocks_[part] = count;
    for (int p = first_page_; p < end_page_; ++p) {
      const uint8_t* codes = format_.key_codes(pages_.pages[p], part);
      for (int d = 0; d < format_.keys[part].padded / kTileInputs; ++d) {
        blocks_[count++] = codes + d * kBlockBytes;
      }
    }
  }
  first_blocks_[kKeyParts] = count;
  for (int d = 0; d < format_.value.padded / kTileInputs; ++d) {
    for (int p = first_page_; p < end_page_; ++p) {
      blocks_[count++] = pages_.pages[p].values + d * kBlockBytes;
    }
  }
  const int depth = format_.keys[0].padded / kTileInputs;
  for (int i = 0; i < ByteProduct::kLeadBlocks; ++i) {
    const uint8_t* keys = pages_.upcoming[i / depth].keys;
    blocks_[count + i] = keys ? keys + i % depth * kBlockBytes : blocks_[0];
  }
}

void Segment::score(const Queries& queries, int first_row, int rows, float* scores) const {
  const int first = first_page_ * kPageTokens;
  for (int part = 0; part < format_.parts; ++part) {
    const Input input = queries.get(part, first_row, rows);
    const int dim = format_.keys[part].padded;
    if (format_.integer) {
      kernels_.scores({input, blocks_ + first_blocks_[part], end_page_ - first_page_,
                       dim / kTileInputs, scores + first, kScoreStride, key_scales_[part] + first,
                       (part ? scores : log_scales_) + first, size_t(part ? kScoreStride : 0)});
      continue;
    }
    for (int p = first_page_; p < end_page_; ++p) {
      const uint8_t* upcoming = p + 1 < end_page_ ? format_.key_codes(pages_.pages[p + 1], part)
                                                  : pages_.pages[first_page_].values;
      kernels_.matmul[kF16](
          {{format_.key_codes(pages_.pages[p], part), kHalfPanelBytes,
            divide_up(tokens(p), kPanelOutputs), dim, nullptr, nullptr,
            kPageTokens * sizeof(uint16_t)},
           input,
           {scores + p * kPageTokens, kScoreStride, part ? kSameRow.data() : nullptr},
           {upcoming, nullptr},
           nullptr});
    }
  }
}

void Segment::mix(std::span<const Visible> rows, float* scores, uint8_t* shares,
                  float* partials) const {
  const int dim = format_.value.padded, count = int(rows.size());
  const int first = first_page_ * kPageTokens, end = end_page_ * kPageTokens;
  const Partial out = {partials, dim};
  for (int row = 0; row < count; ++row) {
    float* score = scores + row * kScoreStride;
    const auto [begin, seen] = rows[row];
    if (begin >= seen) {
      std::fill(score + first, score + end, 0.0f);
      continue;
    }
    const float hidden = format_.integer ? -INFINITY : 0;
    std::fill(score + first, score + begin, hidden);
    std::fill(score + seen, score + end, hidden);
    if (format_.integer) continue;
    const float largest = out.row(row).reference() = kernels_.maximum(score + begin, seen - begin);
    out.row(row).weight_sum() =
        kernels_.exp_sum(score + begin, largest, 1, seen - begin, score + begin);
  }
  if (format_.integer) {
    kernels_.weigh_shares({scores + first, kScoreStride, count, end - first,
                           inverse_scales_ + first, shares, kShareStride, out});
  }
  for (int row = 0; row < count; ++row) {
    if (rows[row].begin >= rows[row].end) out.row(row).weight_sum() = 0;
  }
  if (!format_.integer) return mix_floats(count, scores, partials);
  kernels_.mix_values({{shares, kShareStride, count, nullptr, nullptr},
                       blocks_ + first_blocks_[kKeyParts],
                       dim / kTileInputs,
                       end_page_ - first_page_,
                       partials,
                       Partial::stride(dim)});
}

void Segment::mix_floats(int rows, const float* scores, float* partials) const {
  const int dim = format_.value.padded, panels = dim / kPanelOutputs;
  for (int p = first_page_; p < end_page_; ++p) {
    const uint8_t* upcoming =
        p + 1 < end_page_ ? pages_.pages[p + 1].values : pages_.upcoming[0].keys;
    if (!upcoming) upcoming = pages_.pages[p].values;
    for (int panel = 0; panel < panels; panel += kMaxPanels) {
      kernels_.matmul[kF16]({{pages_.pages[p].values + panel * kHalfPanelBytes, kHalfPanelBytes,
                              std::min(kMaxPanels, panels - panel), tokens(p), nullptr, nullptr,
                              format_.value.code_bytes},
                             float_rows(scores + p * kPageTokens, kScoreStride, rows),
                             {partials + panel * kPanelOutputs, Partial::stride(dim),
                              p > first_page_ ? kSameRow.data() : nullptr},
                             {upcoming + panel * kPageTokens * kHalfPanelBytes, nullptr},
                             nullptr});
    }
  }
}

}  // namespace kt
