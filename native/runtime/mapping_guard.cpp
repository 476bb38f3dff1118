#include "runtime/mapping_guard.h"

#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <mutex>

namespace kt {

// A signal handler can take no lock, so ranges are reused and never freed.
struct MappingGuard::Range {
  std::atomic<uintptr_t> start, bytes;  // Unused while `bytes` is zero.
  std::atomic<bool> faulted;
  Range* next;
};

namespace {

std::atomic<MappingGuard::Range*> ranges;
std::mutex adding;
struct sigaction earlier_action;

void on_bus_error(int, siginfo_t* info, void*) {
  const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
  for (auto* range = ranges.load(); range && info->si_code > 0; range = range->next) {
    const uintptr_t bytes = range->bytes, start = range->start;
    if (address - start >= bytes) continue;
    range->faulted = true;
    constexpr int kFlags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (mmap(reinterpret_cast<void*>(start), bytes, PROT_READ, kFlags, -1, 0) != MAP_FAILED) return;
  }
  sigaction(SIGBUS, &earlier_action, nullptr);
  raise(SIGBUS);
}

}  // namespace

MappingGuard::MappingGuard(const void* start, size_t bytes) {
  const std::lock_guard lock(adding);
  if (!ranges) {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_action);
  }
  range_ = ranges;
  while (range_ && range_->bytes) range_ = range_->next;
  if (!range_) ranges = range_ = new Range{0, 0, false, ranges};
  range_->faulted = false;
  range_->start = reinterpret_cast<uintptr_t>(start);
  range_->bytes = bytes;
}

MappingGuard::~MappingGuard() { range_->bytes = 0; }

bool MappingGuard::faulted() const { return range_->faulted; }

}  // namespace kt
