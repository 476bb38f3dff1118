// Kernels, threads, and the working memory that operations use in turn.
#pragma once

#include <any>
#include <map>
#include <memory>
#include <typeindex>

#include "kernels/kernels.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace kt {

void require(bool condition, const char* what);

class Machine {
 public:
  // With a `simulation` there are no threads.
  Machine(const Kernels& kernels, std::vector<Affinity> affinities,
          std::shared_ptr<Simulation> simulation = nullptr);

  // Two regions for each worker: an operation's own, and the one that it lends to kernels.
  // Growing one discards its contents.
  enum Use { kOwn, kKernel };
  void reserve_scratch(Use use, size_t bytes);
  template <class T = uint8_t>
  T* scratch(Use use, int worker) const {
    return reinterpret_cast<T*>(scratch_[use].of_workers[worker]);
  }

  // Regions for all workers. Each holds what one operation hands from stage to stage.
  Memory& shared(int index) { return shared_[index]; }

  // The one T that all operations have in common.
  template <class T>
  T& common() {
    std::any& held = common_[typeid(T)];
    return held.has_value() ? std::any_cast<T&>(held) : held.emplace<T>();
  }

  const Kernels& kernels;
  Pool pool;
  std::mutex busy;  // Held while recording or running.

 private:
  struct Scratch {
    Memory memory;
    size_t bytes = 0;
    std::vector<uint8_t*> of_workers;
  };

  Scratch scratch_[2];
  std::map<int, Memory> shared_;
  std::map<std::type_index, std::any> common_;
};

}  // namespace kt
