// Cuts matrix products into tasks, and deals them to the workers.
#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "runtime/pool.h"

namespace kt {

// Some panels of one matrix or expert, for some rows.
struct Task {
  int32_t matrix, panel, panels, row, rows;
};

// The most rows times outputs in one task, at a `sparsity` of 1.
constexpr int kMaxTaskOutputs = 256 * kMaxPanels * kPanelOutputs;

// Each node gets the same slice of every product's panels, the one that lives in its memory, so
// skewed routing cannot unbalance the nodes. Its workers get unbroken runs of equal cost.
class TaskList {
 public:
  void add(const Task& product) {
    if (product.rows) products_.push_back(product);
  }

  // Turns the added products into tasks. Each weight meets one in `sparsity` of a task's rows.
  void deal(const Pool& pool, int sparsity = 1);

  // Calls body(task, the task after it, worker).
  template <class Body>
  void run(Pool& pool, const Body& body) const {
    pool.run(starts_,
             [&body, tasks = tasks_.data(), last = int(tasks_.size()) - 1](int i, int worker) {
               body(tasks[i], tasks[i < last ? i + 1 : i], worker);
             });
  }

 private:
  void deal_node(int workers, int sparsity);

  std::vector<Task> products_, slices_, tasks_;
  std::vector<int> starts_;
};

}  // namespace kt
