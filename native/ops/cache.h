// A layer's state, in numbered blocks: pages of tokens, or slots of sequences.
#pragma once

#include "ops/machine.h"
#include "runtime/placement.h"

namespace kt {

class Cache {
 public:
  Cache(std::shared_ptr<Machine> machine, int blocks);
  virtual ~Cache() = default;

  // Gives all of a block's bytes, for copying and export. No program may be running on this thread.
  std::vector<std::span<uint8_t>> views(int block);
  // Puts the blocks up to this one on their NUMA nodes, before anything else touches them.
  void place_through(int block);

  const int blocks;

 protected:
  void allocate(Slicing slicing);
  uint8_t* data() const { return memory_.as(); }
  Pool& pool() const { return machine_->pool; }

 private:
  virtual std::vector<std::span<uint8_t>> parts(int block) const = 0;
  // From the start of the memory to the end of a block.
  virtual size_t bytes_through(int block) const = 0;
  bool placed(int block) const { return pool().nodes() == 1 || bytes_through(block) <= placed_; }

  const std::shared_ptr<Machine> machine_;
  Memory memory_{Memory::kState};
  Slicing slicing_ = {};
  std::atomic<size_t> placed_ = 0;
};

}  // namespace kt
