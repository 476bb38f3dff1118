#pragma once

#include <cstddef>
#include <cstdint>

namespace kt {

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }
constexpr int divide_up(int value, int unit) { return (value + unit - 1) / unit; }

constexpr size_t kHugePageBytes = 2 << 20;

// Zeroed memory that costs nothing until it is touched. It is aligned to a page, and if it is large
// enough to a huge one.
class Memory {
 public:
  enum Use { kScratch, kState };
  explicit Memory(Use use = kScratch) : use_(use) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  // Growing discards the contents.
  void reserve(size_t bytes);

  template <class T = uint8_t>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void release();

  const Use use_;
  void* data_ = nullptr;
  size_t bytes_ = 0;
};

// How much of all scratch in this process is in memory.
size_t resident_scratch_bytes();

}  // namespace kt
