// Which earlier tokens each token attends to.
#pragma once

#include "ops/program.h"

namespace kt {

// A token chooses among the whole blocks that end at least `lag` tokens before its own end, and
// also sees all that follows the last of those.
struct Selection {
  TensorPtr chosen;  // [blocks][heads] in each row, ascending. Null stands for all.
  int block = 1, lag = 0;
  int heads = 1;  // Each of so many KV heads has its own choice.

  bool valid() const { return block > 0 && lag >= 0 && heads > 0; }
  int candidates(int position) const { return std::max(0, position + 1 - lag) / block; }
  int kept(int position) const {
    return chosen ? std::min(candidates(position), chosen->width / heads) : candidates(position);
  }
  bool whole(int position) const { return kept(position) == candidates(position); }
  int tokens(int position) const {
    return position + 1 - (candidates(position) - kept(position)) * block;
  }

  // How many of a span's tokens from `position` on see the same keys, in the same order.
  int alike(int position, int most) const {
    int count = 1;
    while (count < most && whole(position + count)) ++count;
    return count;
  }

  // Gives the function from the index of a key that a token sees to its position.
  auto positions(int row, int position, int head) const {
    const int all = candidates(position), own = whole(position) ? 0 : kept(position);
    const int skipped = (all - kept(position)) * block;
    const float* blocks = own ? chosen->row(row) + head % heads : nullptr;
    return [=, size = block, step = heads](int index) {
      if (index >= own * size) return index + skipped;
      const float found = blocks[index / size * step];
      return (found >= 0 && found < all ? int(found) : 0) * size + index % size;
    };
  }
};

}  // namespace kt
