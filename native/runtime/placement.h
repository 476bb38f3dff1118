// Puts memory on NUMA nodes by first touch. That needs no privilege, where move_pages and mbind are
// both refused in a default container.
#pragma once

#include "runtime/pool.h"

namespace kt {

// Memory as a repeating pattern of `units`, which the nodes share as Pool::share_start says.
struct Slicing {
  size_t unit_bytes;
  int units;  // 0 for one on each node.
};

constexpr Slicing kInterleaved = {kHugePageBytes, 0};

// Has each page of data[begin, end) touched by a worker of the node that owns its middle. The
// worker copies the same bytes of `source` into it, or without one leaves it zero.
void first_touch(Pool& pool, uint8_t* data, size_t begin, size_t end, Slicing slicing,
                 const uint8_t* source);

// Calls visit(offset, bytes) for the pages of data[begin, end) that `node` owns.
void for_own_pages(const Pool& pool, int node, size_t begin, size_t end, Slicing slicing,
                   const std::function<void(size_t, size_t)>& visit);

}  // namespace kt
