// Cuts matrix products into tasks, and deals them to the workers.
#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "runtime/pool.h"

namespace kt {

// Some panels of one matrix or expert, for some rows.
struct Task {
  int32_t matrix, panel, panels, row, rows;
  bool operator==(const Task&) const = default;
};

// The most rows times outputs in one task, at a `sparsity` of 1.
constexpr int kMaxTaskOutputs = 256 * kMaxPanels * kPanelOutputs;

struct Product {
  Task whole;
  int64_t inputs;    // Of all the weights that one output meets.
  int bits;          // Of each weight.
  int sparsity = 1;  // Each weight meets one in so many of the rows.
  bool operator==(const Product&) const = default;
};

// Each node gets the same slice of every product's panels, the one that lives in its memory, so
// skewed routing cannot unbalance the nodes. Its workers get unbroken runs of equal cost.
class TaskList {
 public:
  void add(const Product& product) {
    if (product.whole.rows) products_.push_back(product);
  }

  // Turns the added products into tasks, and calls body(task, the task after it, worker).
  template <class Body>
  void run(Pool& pool, const Body& body) {
    // While decoding, each step has the products of the last.
    if (products_ != dealt_ || starts_.empty()) deal(pool);
    products_.clear();
    pool.run(starts_,
             [&body, tasks = tasks_.data(), last = int(tasks_.size()) - 1](int i, int worker) {
               body(tasks[i], tasks[i < last ? i + 1 : i], worker);
             });
  }

 private:
  void deal(const Pool& pool);
  void deal_node(int workers);

  std::vector<Product> products_, dealt_, slices_;
  std::vector<Task> tasks_;
  std::vector<int> starts_;
};

}  // namespace kt
