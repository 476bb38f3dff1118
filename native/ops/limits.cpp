#include "ops/limits.h"

#include <chrono>

namespace kt {
namespace {

// `task(index)` returns the amount of work that it did.
double rate(Machine& machine, int tasks, auto task) {
  const std::lock_guard lock(machine.busy);
  std::atomic<int64_t> amount = 0;
  const auto start = std::chrono::steady_clock::now();
  machine.pool.run(tasks, [&](int index, int) { amount += task(index); });
  return amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

double read_rate(Machine& machine, const std::vector<std::span<const uint8_t>>& regions,
                 int streams, int prefetch_bytes) {
  require(streams > 0 && streams <= 64, "streams must be from 1 to 64");
  constexpr size_t kPieceBytes = 4 << 20;
  std::vector<std::span<const uint8_t>> pieces;
  for (const auto region : regions) {
    for (size_t at = 0; at < region.size(); at += kPieceBytes) {
      pieces.push_back(region.subspan(at, std::min(kPieceBytes, region.size() - at)));
    }
  }
  return rate(machine, int(pieces.size()), [&](int i) {
    // An odd length keeps the streams out of each other's cache sets.
    const size_t lines = pieces[i].size() / 64 / streams;
    const size_t bytes = (lines ? (lines - 1) | 1 : 0) * 64 * streams;
    machine.kernels.read_streams(pieces[i].data(), bytes, streams, prefetch_bytes);
    return int64_t(bytes);
  });
}

double int8_peak(Machine& machine) {
  return rate(machine, 64 * machine.pool.workers(),
              [&](int) { return machine.kernels.int8_peak(100'000); });
}

}  // namespace kt
