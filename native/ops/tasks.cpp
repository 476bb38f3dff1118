#include "ops/tasks.h"

#include <algorithm>

namespace kt {
namespace {

// Rows for each weight in one task: enough to hide fetching it, few enough to stay in L2.
constexpr int kMinRows = 48, kMaxRows = 256;
// Fetching a byte takes about as long as multiplying this many rows by it.
constexpr int kFetchRows = 8;
constexpr int kTasksPerWorker = 4;
constexpr int kWidestTask = 64;

int rows_met(const Product& product) { return product.whole.rows / product.sparsity; }

int64_t panel_cost(const Product& product) {
  const int slowness = product.bits > 8 ? 4 : 1;  // Floats multiply at a quarter of the rate.
  return product.inputs * std::max(rows_met(product) * slowness, kFetchRows * product.bits / 8);
}

}  // namespace

void TaskList::deal(const Pool& pool) {
  int64_t calls = 0, panel_rows = 0;
  for (const auto& [whole, inputs, bits, sparsity] : products_) {
    calls += divide_up(whole.panels, kMaxPanels) * divide_up(whole.rows, kMinRows * sparsity);
    panel_rows += int64_t(whole.panels) * whole.rows;
  }
  // Tall tasks run fastest, but each worker needs a few.
  const int64_t spare = calls / (kTasksPerWorker * pool.workers());
  int height = int(std::clamp<int64_t>(kMinRows * spare, kMinRows, kMaxRows));
  // A product as narrow as a router's would otherwise leave most workers idle.
  if (calls * kMaxPanels < pool.workers()) {
    height = std::clamp(divide_up(int(panel_rows), pool.workers()), 2, kFetchRows);
  }

  tasks_.clear();
  starts_.assign(1, 0);
  for (int node = 0; node < pool.nodes(); ++node) {
    slices_.clear();
    for (const Product& product : products_) {
      const Task& whole = product.whole;
      const int first = pool.share_start(node, whole.panels);
      const int panels = pool.share_start(node + 1, whole.panels) - first;
      const int blocks = panels ? divide_up(whole.rows, height * product.sparsity) : 0;
      for (int block = 0, row = 0; block < blocks; ++block) {
        const int rows = divide_up(whole.rows - row, blocks - block);
        slices_.emplace_back(product).whole = {whole.matrix, first, panels, whole.row + row, rows};
        row += rows;
      }
    }
    deal_node(pool.first_worker(node + 1) - pool.first_worker(node));
  }
  dealt_ = products_;
}

// Where memory is the bound, a run starts with wide tasks, which read it in long stretches. Every
// run ends with narrow ones, which others can take to finish at the same moment.
void TaskList::deal_node(int workers) {
  int64_t left = 0;
  for (const Product& slice : slices_) left += slice.whole.panels * panel_cost(slice);

  auto slice = slices_.begin();
  for (; workers > 0; --workers) {
    for (int64_t share = (left + workers - 1) / workers; share > 0;) {
      Task& rest = slice->whole;
      const int64_t cost = panel_cost(*slice);
      const int wanted = int(std::min<int64_t>((share + cost - 1) / cost, 2 * kWidestTask));
      const int tapered =
          wanted > 2 * kMaxPanels ? wanted / 2 / kMaxPanels * kMaxPanels : (wanted + 1) / 2;
      const int widest = rows_met(*slice) > kFetchRows ? kMaxPanels : kWidestTask;
      const int panels = std::min({widest, tapered, rest.panels});
      tasks_.push_back({rest.matrix, rest.panel, panels, rest.row, rest.rows});
      share -= panels * cost, left -= panels * cost;
      rest.panel += panels, rest.panels -= panels;
      if (rest.panels == 0) ++slice;
    }
    starts_.push_back(int(tasks_.size()));
  }
}

}  // namespace kt
