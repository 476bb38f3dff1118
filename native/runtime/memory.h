#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kt {

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }
constexpr int divide_up(int value, int unit) { return (value + unit - 1) / unit; }

// Zeroed, page-aligned memory that costs nothing until it is touched.
class Memory {
 public:
  Memory() = default;
  explicit Memory(size_t bytes) { reserve(bytes); }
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
  void* data_ = nullptr;
  size_t bytes_ = 0;
};

// Moves each page to its NUMA node, or with no `nodes` only looks. Returns where each page then
// is, or a negative errno for it.
std::vector<int> place_pages(const std::vector<const void*>& pages, const std::vector<int>& nodes);

}  // namespace kt
