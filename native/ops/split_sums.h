// For a few rows, a matrix may have too few panels to go round. Then each panel's sum is cut into
// parts, workers get equal runs of parts, and whoever computes a panel's last adds them up.
#pragma once

#include "ops/machine.h"

namespace kt {

class SplitSums {
 public:
  struct Product {
    int panels, parts;
    int64_t part_bytes;
    bool operator==(const Product&) const = default;
  };

  // Whether dealing so many whole panels would leave the workers idle for over a tenth of the time.
  static bool pays(const Pool& pool, int panels);

  explicit SplitSums(Memory& memory) : memory_(memory) {}

  // compute(product, panel, part, out, worker) writes one part's [rows][kPanelOutputs].
  // finish(product, panel, parts) gets all of a panel's, in order.
  void run(Pool& pool, const std::vector<Product>& products, int rows, const auto& compute,
           const auto& finish) {
    if (products != dealt_) deal(pool, products);
    const size_t floats = size_t(rows) * kPanelOutputs;
    memory_.reserve(all_parts_ * floats * sizeof(float));
    pool.run(starts_, [&](int index, int worker) {
      const Task& task = tasks_[index];
      float* parts = memory_.as<float>() + task.panel_start * floats;
      for (int part = task.part; part < task.part + task.parts; ++part) {
        compute(task.product, task.panel, part, parts + part * floats, worker);
      }
      std::atomic<int>& done = done_[task.counter].parts;
      const int before = done.fetch_add(task.parts, std::memory_order_acq_rel);
      if (before + task.parts < dealt_[task.product].parts) return;
      done.store(0, std::memory_order_relaxed);
      finish(task.product, task.panel, parts);
    });
  }

 private:
  struct Task {
    int product, panel, part, parts;
    int panel_start, counter;  // Of its panel, among all parts and among all panels.
  };
  struct alignas(64) Counter {
    std::atomic<int> parts{0};
  };

  void deal(const Pool& pool, const std::vector<Product>& products);

  Memory& memory_;
  std::vector<Product> dealt_;
  std::vector<Task> tasks_;
  std::vector<int> starts_;
  std::vector<Counter> done_;
  int all_parts_ = 0;
};

}  // namespace kt
