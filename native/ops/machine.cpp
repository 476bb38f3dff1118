#include "ops/machine.h"

#include <stdexcept>

namespace kt {

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

Machine::Machine(const Kernels& kernels, std::vector<Affinity> affinities,
                 std::shared_ptr<Simulation> simulation)
    : kernels(kernels), pool(std::move(affinities), std::move(simulation)) {
  for (Scratch& scratch : scratch_) scratch.of_workers.resize(pool.workers());
}

// Each worker is the first to touch its region, and no huge page has regions of two nodes.
void Machine::reserve_scratch(Use use, size_t bytes) {
  Scratch& scratch = scratch_[use];
  if (bytes <= scratch.bytes) return;
  const size_t each = round_up(bytes, 4096);
  const auto node_bytes = [&](int node) {
    const size_t own = each * (pool.first_worker(node + 1) - pool.first_worker(node));
    return node + 1 < pool.nodes() ? round_up(own, kHugePageBytes) : own;
  };
  size_t total = 0;
  for (int node = 0; node < pool.nodes(); ++node) total += node_bytes(node);
  scratch.memory.reserve(total);
  scratch.bytes = each;
  uint8_t* start = scratch.memory.as();
  for (int node = 0; node < pool.nodes(); start += node_bytes(node++)) {
    for (int worker = pool.first_worker(node); worker < pool.first_worker(node + 1); ++worker) {
      scratch.of_workers[worker] = start + each * (worker - pool.first_worker(node));
    }
  }
}

}  // namespace kt
