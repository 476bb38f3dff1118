// Finds the positions of the highest scores in a long row, with little of the work in series.
//
// Each chunk gives the maxima of some disjoint sets of its scores. As many of those as are wanted
// reach a floor, so the wanted scores do too, and few others do. Each chunk then keeps only those.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/pool.h"

namespace kt {

class TopPositions {
 public:
  static constexpr int kLargestChunk = 256;

  static size_t bytes(int count);
  // `chunk` is a power of two, from 64 to kLargestChunk.
  TopPositions(int count, int wanted, int chunk, uint8_t* room);

  int chunks() const { return divide_up(count_, chunk_); }
  float* scores() const { return scores_; }  // Whole chunks of them.

  // In this order. Those that take a chunk may run in parallel, and ignore one that is past the
  // end.
  void summarize(int chunk) const;
  void find_floor();
  void sift(int chunk) const;
  // Writes the wanted positions in order; there must be more. A tie goes to the earlier. NaN has no
  // rank: as the largest it is selected, and what caused it shows in the attention.
  void pick(float* positions) const;

 private:
  bool idle(int chunk) const { return count_ <= wanted_ || chunk >= chunks(); }

  int count_, wanted_, chunk_;
  int sets_;  // In each chunk.
  int32_t floor_ = 0;
  float* scores_;
  int32_t *ranks_, *work_, *kept_;  // Ranks are integers in the order of the scores.
  uint8_t* offsets_;                // Within its chunk, of each rank that is kept.
};

// Calls body(part, worker) for each part of a pass over some scores. A few are not worth a barrier.
void run_parts(Pool& pool, int parts, size_t scores, const auto& body) {
  if (scores > 1536) return pool.run(parts, body);
  for (int part = 0; part < parts; ++part) body(part, 0);
}

}  // namespace kt
