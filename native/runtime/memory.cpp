#include "runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <new>
#include <vector>

namespace kt {
namespace {

#ifdef __SANITIZE_ADDRESS__

// From the heap, so that AddressSanitizer knows the bounds.
void* allocate(size_t bytes) {
  return __builtin_memset(operator new(bytes, std::align_val_t(4096)), 0, bytes);
}

void deallocate(void* data, size_t) { operator delete(data, std::align_val_t(4096)); }

#else

size_t mapped_bytes(size_t bytes) {
  return bytes < kHugePageBytes ? bytes : round_up(bytes, kHugePageBytes);
}

void* allocate(size_t wanted) {
  const size_t bytes = mapped_bytes(wanted), slack = bytes < kHugePageBytes ? 0 : kHugePageBytes;
  void* mapping = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  const size_t before = slack ? -uintptr_t(mapping) % kHugePageBytes : 0;
  uint8_t* data = static_cast<uint8_t*>(mapping) + before;
  if (before) munmap(mapping, before);
  if (slack) munmap(data + bytes, slack - before);
  madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

void deallocate(void* data, size_t bytes) { munmap(data, mapped_bytes(bytes)); }

#endif

struct Registry {
  std::mutex mutex;
  std::map<void*, size_t> scratch;
};

// It is never destroyed, since Python may drop a buffer after this library's destructors have run.
Registry& registry = *new Registry;

}  // namespace

Memory::~Memory() { release(); }

void Memory::release() {
  if (!data_) return;
  const std::lock_guard lock(registry.mutex);
  registry.scratch.erase(data_);
  deallocate(data_, bytes_);
}

void Memory::reserve(size_t bytes) {
  if (bytes <= bytes_) return;
  void* larger = allocate(bytes);
  release();
  data_ = larger, bytes_ = bytes;
  const std::lock_guard lock(registry.mutex);
  if (use_ == kScratch) registry.scratch[data_] = bytes_;
}

size_t resident_scratch_bytes() {
  const std::lock_guard lock(registry.mutex);
  const size_t page_bytes = sysconf(_SC_PAGESIZE);
  size_t pages = 0;
  for (const auto& [data, bytes] : registry.scratch) {
    std::vector<unsigned char> flags(round_up(bytes, page_bytes) / page_bytes);
    mincore(data, bytes, flags.data());
    pages += std::ranges::count_if(flags, [](int flag) { return flag & 1; });
  }
  return pages * page_bytes;
}

}  // namespace kt
