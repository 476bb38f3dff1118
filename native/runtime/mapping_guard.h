#pragma once

#include <cstddef>

namespace kt {

// Reading a mapped file past its end, or from a failing disk, raises SIGBUS. While a guard lives,
// its whole mapping turns into zeros instead, so that the step ends and its caller can report it.
class MappingGuard {
 public:
  MappingGuard(const void* start, size_t bytes);
  MappingGuard(const MappingGuard&) = delete;
  MappingGuard& operator=(const MappingGuard&) = delete;
  ~MappingGuard();

  bool faulted() const;

  struct Range;

 private:
  Range* range_;
};

}  // namespace kt
