#include "ops/top_positions.h"

#include <algorithm>
#include <bit>
#include <climits>

namespace kt {
namespace {

int32_t rank_of(float score) {
  const int32_t bits = std::bit_cast<int32_t>(score), size = bits & INT32_MAX;
  return size > 0x7f800000 ? INT32_MAX : bits < 0 ? -size : size;
}

struct Cut {
  int32_t rank;
  int ties;  // How many of that rank are wanted.
};

// Narrows in on the wanted-th highest by histograms, and overwrites the ranks. It may stop below
// that, at a rank which lets through at most `excess` too many.
Cut cut_at(int32_t* ranks, int count, int wanted, int excess) {
  constexpr int kBits = 9;
  for (;;) {
    int32_t lowest = INT32_MAX, highest = INT32_MIN;
    for (int i = 0; i < count; ++i) {
      lowest = std::min(lowest, ranks[i]), highest = std::max(highest, ranks[i]);
    }
    if (lowest == highest || count - wanted < excess) return {lowest, wanted};
    const int shift = std::max(0, int(std::bit_width(uint32_t(highest) - lowest)) - kBits);
    const auto bin_of = [=](int32_t rank) { return (uint32_t(rank) - lowest) >> shift; };
    int counts[1 << kBits] = {};
    for (int i = 0; i < count; ++i) ++counts[bin_of(ranks[i])];
    uint32_t bin = bin_of(highest);
    for (; counts[bin] < wanted; --bin) wanted -= counts[bin];
    if (counts[bin] - wanted < excess) return {int32_t(lowest + (bin << shift)), wanted};
    count = int(std::remove_if(ranks, ranks + count, [=](int32_t r) { return bin_of(r) != bin; }) -
                ranks);
  }
}

}  // namespace

size_t TopPositions::bytes(int count) {
  const size_t padded = round_up(count, kLargestChunk);
  return 13 * padded + round_up(padded / 64 * sizeof(int32_t), 64);
}

TopPositions::TopPositions(int count, int wanted, int chunk, uint8_t* room)
    : count_(count), wanted_(wanted), chunk_(chunk) {
  const size_t padded = round_up(count, kLargestChunk);
  const unsigned enough = divide_up(wanted + wanted / 2, std::max(1, count / chunk_));
  sets_ = std::clamp(int(std::bit_ceil(enough)), 4, chunk_);
  scores_ = reinterpret_cast<float*>(room);
  ranks_ = reinterpret_cast<int32_t*>(room) + padded, work_ = ranks_ + padded;
  offsets_ = room + 12 * padded, kept_ = reinterpret_cast<int32_t*>(offsets_ + padded);
}

// A set takes every sets_-th position, since high scores come in runs.
void TopPositions::summarize(int chunk) const {
  if (idle(chunk)) return;
  const int first = chunk * chunk_, own = std::min(chunk_, count_ - first);
  int32_t maxima[kLargestChunk];
  std::fill(std::transform(scores_ + first, scores_ + first + own, maxima, rank_of),
            maxima + chunk_, INT32_MIN);
  std::copy_n(maxima, chunk_, ranks_ + first);
  for (int half = chunk_ / 2; half >= sets_; half /= 2) {
    for (int i = 0; i < half; ++i) maxima[i] = std::max(maxima[i], maxima[half + i]);
  }
  std::copy_n(maxima, sets_, work_ + chunk * sets_);
}

void TopPositions::find_floor() {
  if (idle(0)) return;
  const int sets = (chunks() - 1) * sets_ + std::min(sets_, count_ - (chunks() - 1) * chunk_);
  // With a set for each score, finding a floor would take longer than it saves.
  floor_ = sets_ == chunk_ ? INT32_MIN + 1 : cut_at(work_, sets, wanted_, wanted_ / 8).rank;
}

void TopPositions::sift(int chunk) const {
  if (idle(chunk)) return;
  int32_t* ranks = ranks_ + chunk * chunk_;
  uint8_t* offsets = offsets_ + chunk * chunk_;
  int kept = 0;
  for (int i = 0, floor = floor_; i < chunk_; ++i) {
    const int32_t rank = ranks[i];
    ranks[kept] = rank, offsets[kept] = uint8_t(i);
    kept += rank >= floor;
  }
  kept_[chunk] = kept;
}

void TopPositions::pick(float* positions) const {
  int count = 0;
  for (int chunk = 0; chunk < chunks(); ++chunk) {
    __builtin_prefetch(offsets_ + chunk * chunk_);
    for (int i = 0; i < kept_[chunk]; ++i) work_[count++] = ranks_[chunk * chunk_ + i];
  }
  auto [lowest, ties] = cut_at(work_, count, wanted_, 0);
  int done = 0;
  for (int chunk = 0; chunk < chunks(); ++chunk) {
    const int first = chunk * chunk_;
    for (int i = first, end = first + kept_[chunk]; i < end && done < wanted_; ++i) {
      positions[done] = float(first + offsets_[i]);
      done += ranks_[i] == lowest ? ties-- > 0 : ranks_[i] > lowest;
    }
  }
}

}  // namespace kt
