#include "ops/attention_plan.h"

#include <array>
#include <cmath>

namespace kt {
namespace {

// Costs are in units of one query over one segment.
constexpr double kQueryCost = 0.3, kParkingCost = 0.5;
constexpr double kBarrierProducts = 5e5;  // The multiplications that a barrier is worth.
constexpr size_t kMaxParkedBytes = 256 << 20;

int covering_subtree(int segments) {
  int size = 1;
  while (size < segments) size *= kBranches;
  return size;
}

}  // namespace

Visible AttentionPlan::visible(const QueryGroup& group, int row) const {
  const int end = group.seen + (shape.causal ? row / shape.heads : 0);
  return {shape.window ? std::max(0, end - shape.window) : 0, end};
}

void AttentionPlan::cut(int rows) {
  tiles.clear();
  for (int index = 0; index < int(groups.size()); ++index) {
    const QueryGroup& group = groups[index];
    const int all = group.tokens * shape.heads;
    for (int row = 0, left = divide_up(all, rows); left > 0; --left) {
      const int own = divide_up(all - row, left);
      const Visible segments = {visible(group, row).begin / shape.segment_tokens,
                                divide_up(visible(group, row + own - 1).end, shape.segment_tokens)};
      tiles.push_back({index, row, own, segments, -1});
      row += own;
    }
  }
}

// Calls body(task, its cost, whether it parks) for the tiles' subtrees of this size.
void AttentionPlan::for_tasks(int segments, auto body) const {
  for (int index = 0; index < int(tiles.size()); ++index) {
    const Tile& tile = tiles[index];
    const auto [begin, end] = tile.segments;
    const bool parks = begin / segments != (end - 1) / segments;
    for (int first = begin / segments * segments; first < end; first += segments) {
      const int count = std::min(end, first + segments) - std::max(begin, first);
      body(Task{index, first, segments},
           count * double(tile.rows + shape.fetch_rows) +
               tile.rows * (kQueryCost + parks * kParkingCost),
           parks);
    }
  }
}

// How long the busiest worker would take.
double AttentionPlan::estimate(int workers, int segments) const {
  double total = 0, longest = 0;
  size_t count = 0, parked = 0;
  for_tasks(segments, [&](const Task& task, double cost, bool parks) {
    total += cost, longest = std::max(longest, cost), ++count;
    parked += parks * tiles[task.tile].rows;
  });
  if (parked * Partial::stride(shape.value_dim) * sizeof(float) > kMaxParkedBytes) return INFINITY;
  // Tasks count by their size, since a short one at a context's end fills a gap.
  const double rounds = std::ceil(total / longest / workers - 1e-9);
  const double alike = std::ceil(double(count) / workers) * total / count;
  const double busiest = std::min(rounds * longest, alike + (longest - total / count));
  const double products = double(shape.segment_tokens) * (shape.key_dim + shape.value_dim);
  return busiest + (parked ? kBarrierProducts / products : 0);
}

// Tries ever smaller tasks, until there are plenty.
void AttentionPlan::choose(int workers) {
  std::vector<std::pair<int, int>> sizes;
  int tallest = 0, most_segments = 0;
  for (const QueryGroup& group : groups) {
    const int rows = group.tokens * shape.heads;
    const int segments = divide_up(visible(group, rows - 1).end, shape.segment_tokens);
    tallest = std::max(tallest, rows), most_segments = std::max(most_segments, segments);
    sizes.emplace_back(rows, segments);
  }
  // While decoding, the sizes change only with each new segment.
  if (std::exchange(chosen_for_, sizes) == sizes) return;

  const size_t plenty = 16 * workers;
  const int whole = covering_subtree(most_segments);
  height = std::min(tallest, shape.max_rows), subtree = whole;
  double best = INFINITY;
  for (int rows = height, last = 0; workers > 1; rows = std::min(rows - 1, rows * 15 / 16)) {
    const int even = divide_up(tallest, divide_up(tallest, rows));
    if (std::exchange(last, even) != even) {
      cut(even);
      for (int segments = whole; segments > 0; segments /= kBranches) {
        if (const double time = estimate(workers, segments); time < 0.98 * best) {
          best = time, height = even, subtree = segments;
        }
        if (tiles.size() * divide_up(most_segments, segments) >= plenty) break;
      }
    }
    if (tiles.size() >= plenty || rows <= std::max(1, shape.fetch_rows / 2)) break;
  }
}

// Gives each worker an unbroken run of equal cost, from the tasks of its own node.
void AttentionPlan::deal(const Pool& pool) {
  const bool by_node = groups.front().node >= 0;
  starts.assign(1, 0);
  for (int node = 0, task = 0; node < (by_node ? pool.nodes() : 1); ++node) {
    int end = task;
    double total = 0;
    while (end < int(tasks.size()) && groups[tiles[tasks[end].tile].group].node <= node) {
      total += costs_[end++];
    }
    const int workers =
        by_node ? pool.first_worker(node + 1) - pool.first_worker(node) : pool.workers();
    for (int left = workers; left > 0; --left) {
      // A worker with no run would not wake, so each gets a task while there are any.
      const double share = total / left;
      double own = 0;
      while (task < end &&
             (own == 0 || left == 1 || (end - task >= left && own + costs_[task] / 2 <= share))) {
        own += costs_[task++];
      }
      total -= own;
      starts.push_back(task);
    }
  }
}

void AttentionPlan::update(const Pool& pool, const std::vector<QueryGroup>& wanted) {
  if (wanted == groups) return;
  const bool same_nodes =
      std::ranges::equal(wanted, groups, {}, &QueryGroup::node, &QueryGroup::node);
  const int last_subtree = subtree;
  groups = wanted;
  tiles.swap(last_tiles_);
  choose(pool.workers());
  cut(height);
  // While decoding, the tasks too change only with each new segment.
  const auto outline = [](const Tile& tile) {
    return std::array{tile.group, tile.first_row, tile.rows, tile.segments.begin,
                      tile.segments.end};
  };
  if (same_nodes && subtree == last_subtree &&
      std::ranges::equal(tiles, last_tiles_, {}, outline, outline)) {
    return tiles.swap(last_tiles_);
  }
  tasks.clear(), costs_.clear(), merges.clear(), parked_rows = 0;
  for_tasks(subtree, [&](const Task& task, double cost, bool parks) {
    tasks.push_back(task), costs_.push_back(cost);
    if (!parks) return;
    Tile& tile = tiles[task.tile];
    if (tile.parked < 0) {
      tile.parked = int(parked_rows);
      for (int row = 0; row < tile.rows; ++row) merges.emplace_back(task.tile, row);
    }
    parked_rows += tile.rows;
  });
  deal(pool);
}

}  // namespace kt
