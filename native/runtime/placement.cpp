#include "runtime/placement.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace kt {
namespace {

const size_t kPageBytes = sysconf(_SC_PAGESIZE);

}  // namespace

void for_own_pages(const Pool& pool, int node, size_t begin, size_t end, Slicing slicing,
                   const std::function<void(size_t, size_t)>& visit) {
  const auto start = [&](int of) {
    return slicing.unit_bytes * (slicing.units ? pool.share_start(of, slicing.units) : of);
  };
  const size_t period = start(pool.nodes()), from = start(node), to = start(node + 1);
  // The ends of the whole are not rounded, so that a last short page has an owner.
  const auto nearest_page = [&](size_t at) {
    return at >= end ? end
                     : std::clamp((at + kPageBytes / 2) / kPageBytes * kPageBytes, begin, end);
  };
  for (size_t at = begin / period * period; at < end; at += period) {
    const size_t first = nearest_page(at + from), last = nearest_page(at + to);
    if (first < last) visit(first, last - first);
  }
}

// A huge page lands whole on one node. So the stretches that nodes share are touched first, in
// small pages, and the others then get huge ones.
void first_touch(Pool& pool, uint8_t* data, size_t begin, size_t end, Slicing slicing,
                 const uint8_t* source) {
  const size_t skew = uintptr_t(data) % kHugePageBytes;
  for (const bool huge : {false, true}) {
    madvise(data + begin, end - begin, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    pool.run_on_nodes([&](int node, int part, int parts) {
      for (size_t block = (skew + begin) / kHugePageBytes + part;
           block * kHugePageBytes < skew + end; block += parts) {
        const size_t first = std::max(block * kHugePageBytes, skew + begin) - skew;
        const size_t last = std::min((block + 1) * kHugePageBytes - skew, end);
        for_own_pages(pool, node, first, last, slicing, [&](size_t at, size_t bytes) {
          if ((bytes == kHugePageBytes) != huge) return;
          if (source) return void(std::memcpy(data + at, source + at, bytes));
          for (size_t page = at; page < at + bytes; page += kPageBytes) data[page] = 0;
        });
      }
    });
  }
  madvise(data + begin, end - begin, MADV_NOHUGEPAGE);  // Or the kernel would join small pages.
}

}  // namespace kt
