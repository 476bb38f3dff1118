#include "ops/split_sums.h"

#include <algorithm>

namespace kt {

bool SplitSums::pays(const Pool& pool, int panels) {
  constexpr int kLeastWorkers = 4;
  const int rounds = divide_up(panels, pool.workers());
  return pool.workers() >= kLeastWorkers && 10 * panels < 9 * rounds * pool.workers();
}

void SplitSums::deal(const Pool& pool, const std::vector<Product>& products) {
  dealt_ = products, tasks_.clear(), starts_.assign(1, 0), all_parts_ = 0;
  int counters = 0;
  for (int node = 0; node < pool.nodes(); ++node) {
    std::vector<Task> panels;
    int64_t bytes = 0;
    for (int index = 0; index < int(products.size()); ++index) {
      const auto [count, parts, part_bytes] = products[index];
      for (int panel = pool.share_start(node, count); panel < pool.share_start(node + 1, count);
           ++panel) {
        panels.push_back({index, panel, 0, parts, all_parts_, counters++});
        all_parts_ += parts, bytes += parts * part_bytes;
      }
    }
    auto rest = panels.begin();
    for (int workers = pool.first_worker(node + 1) - pool.first_worker(node); workers > 0;
         --workers) {
      // Each task takes half of what is left of a run, so that others can take its small last ones.
      for (int64_t share = (bytes + workers - 1) / workers; share > 0;) {
        const int64_t each = products[rest->product].part_bytes;
        const int parts = int(std::clamp<int64_t>(share / each / 2, 1, rest->parts));
        tasks_.emplace_back(*rest).parts = parts;
        share -= parts * each, bytes -= parts * each;
        rest->part += parts, rest->parts -= parts;
        if (rest->parts == 0) ++rest;
      }
      starts_.push_back(int(tasks_.size()));
    }
  }
  done_ = std::vector<Counter>(counters);
}

}  // namespace kt
