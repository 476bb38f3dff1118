#include "runtime/memory.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <new>

namespace kt {

#ifdef __SANITIZE_ADDRESS__

// From the heap, so that AddressSanitizer knows the bounds.
static void* allocate(size_t bytes) {
  return __builtin_memset(operator new(bytes, std::align_val_t(64)), 0, bytes);
}

static void release(void* data, size_t) { operator delete(data, std::align_val_t(64)); }

#else

static void* allocate(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

static void release(void* data, size_t bytes) { munmap(data, bytes); }

#endif

Memory::~Memory() {
  if (data_) release(data_, bytes_);
}

void Memory::reserve(size_t bytes) {
  if (bytes <= bytes_) return;
  void* larger = allocate(bytes);
  if (data_) release(data_, bytes_);
  data_ = larger, bytes_ = bytes;
}

std::vector<int> place_pages(const std::vector<const void*>& pages, const std::vector<int>& nodes) {
  constexpr int kMoveOwnPages = 2;  // MPOL_MF_MOVE
  std::vector<int> found(pages.size(), -ENOENT);
  if (!nodes.empty()) {
    // Pages that cannot move stay usable, and the look below reports them.
    syscall(SYS_move_pages, 0, pages.size(), pages.data(), nodes.data(), found.data(),
            kMoveOwnPages);
  }
  if (syscall(SYS_move_pages, 0, pages.size(), pages.data(), nullptr, found.data(), 0) < 0) {
    found.assign(pages.size(), -errno);
  }
  return found;
}

}  // namespace kt
