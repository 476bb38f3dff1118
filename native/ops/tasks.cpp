#include "ops/tasks.h"

#include <algorithm>

namespace kt {
namespace {

// Rows for each weight in one task: enough to hide fetching it, few enough to stay in L2.
constexpr int kMinRows = 48, kMaxRows = 256;
// Fetching a panel takes about as long as multiplying this many rows by it.
constexpr int kFetchRows = 8;
constexpr int kTasksPerWorker = 4;
constexpr int kWidestTask = 64;

}  // namespace

void TaskList::deal(const Pool& pool, int sparsity) {
  int64_t calls = 0;
  for (const Task& product : products_) {
    calls += divide_up(product.panels, kMaxPanels) * divide_up(product.rows, kMinRows * sparsity);
  }
  // Tall tasks run fastest, but each worker needs a few.
  const int64_t spare = calls / (kTasksPerWorker * pool.workers());
  const int height = sparsity * int(std::clamp<int64_t>(kMinRows * spare, kMinRows, kMaxRows));

  tasks_.clear();
  starts_.assign(1, 0);
  for (int node = 0; node < pool.nodes(); ++node) {
    slices_.clear();
    for (const Task& product : products_) {
      const int first = pool.share_start(node, product.panels);
      const int panels = pool.share_start(node + 1, product.panels) - first;
      const int blocks = panels ? divide_up(product.rows, height) : 0;
      for (int block = 0, row = 0; block < blocks; ++block) {
        const int rows = divide_up(product.rows - row, blocks - block);
        slices_.push_back({product.matrix, first, panels, product.row + row, rows});
        row += rows;
      }
    }
    deal_node(pool.first_worker(node + 1) - pool.first_worker(node), sparsity);
  }
  products_.clear();
}

// Where memory is the bound, a run starts with wide tasks, which read it in long stretches, and
// ends with narrow ones, which others can take to finish at the same moment.
void TaskList::deal_node(int workers, int sparsity) {
  const auto panel_cost = [&](const Task& slice) {
    return std::max(slice.rows / sparsity, kFetchRows);
  };
  int64_t left = 0;
  for (const Task& slice : slices_) left += int64_t(slice.panels) * panel_cost(slice);

  auto slice = slices_.begin();
  for (; workers > 0; --workers) {
    for (int64_t share = (left + workers - 1) / workers; share > 0;) {
      const int cost = panel_cost(*slice);
      const int wanted = int(std::min<int64_t>((share + cost - 1) / cost, 2 * kWidestTask));
      const int tapered =
          wanted > 2 * kMaxPanels ? wanted / 2 / kMaxPanels * kMaxPanels : (wanted + 1) / 2;
      const int widest = cost > kFetchRows ? kMaxPanels : tapered;
      const int panels = std::min({widest, wanted, slice->panels});
      tasks_.push_back({slice->matrix, slice->panel, panels, slice->row, slice->rows});
      share -= panels * cost, left -= panels * cost;
      slice->panel += panels, slice->panels -= panels;
      if (slice->panels == 0) ++slice;
    }
    starts_.push_back(int(tasks_.size()));
  }
}

}  // namespace kt
