#include "ops/cache.h"

namespace kt {

Cache::Cache(std::shared_ptr<Machine> machine, int blocks)
    : blocks(blocks), machine_(std::move(machine)) {
  require(machine_ && blocks > 0, "a cache needs a machine and a block");
}

void Cache::allocate(Slicing slicing) {
  slicing_ = slicing;
  memory_.reserve(bytes_through(blocks - 1));
}

std::vector<std::span<uint8_t>> Cache::views(int block) {
  require(block >= 0 && block < blocks, "no such block");
  if (!placed(block)) {  // An export must not wait for a running step.
    const std::lock_guard lock(machine_->busy);
    place_through(block);
  }
  return parts(block);
}

void Cache::place_through(int block) {
  if (placed(block)) return;
  const size_t end =
      std::min(round_up(bytes_through(block), kHugePageBytes), bytes_through(blocks - 1));
  first_touch(pool(), data(), placed_, end, slicing_, nullptr);
  placed_ = end;
}

}  // namespace kt
