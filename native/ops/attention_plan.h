// Cuts one step's attention into tasks, for any number of workers, in bounded memory.
//
// A context is cut into segments at absolute positions, and their partial softmaxes merge in a
// fixed tree of kBranches. A task takes some queries over one subtree. So the result is the same
// to the bit whichever subtrees are tasks, and only each task's root has to be parked.
#pragma once

#include "ops/segment.h"

namespace kt {

constexpr int kBranches = 4;

// What a kind of attention has in common from step to step.
struct AttentionShape {
  int heads;           // The queries that each token has in a group.
  int segment_tokens;  // Whole pages, up to kSegmentTokens.
  int window;          // 0 for none.
  bool causal;
  int max_rows;    // Of queries in a task.
  int fetch_rows;  // Getting a key and its value costs as much as attending to it from so many.
  int key_dim, value_dim;
  int stride = 0;  // Of pooled keys. Layers that differ in it would keep undoing a shared plan.

  bool operator==(const AttentionShape&) const = default;
};

// Consecutive tokens whose queries meet the same keys. Its rows go by token, and then by head.
struct QueryGroup {
  int span, head;
  int row, tokens;  // In the batch.
  int seen;         // How many positions there are up to the last that the first token sees.
  int node;         // Where its keys are, or -1. Groups are sorted by it.

  bool operator==(const QueryGroup&) const = default;
};

class AttentionPlan {
 public:
  struct Tile {
    int group, first_row, rows;
    Visible segments;
    int parked;  // Its first row among the parked ones, or -1 if it is a single task.
  };
  struct Task {
    int tile, first_segment, segments;  // A subtree, which may reach past the tile's segments.
  };

  explicit AttentionPlan(const AttentionShape& shape) : shape(shape) {}

  // Does nothing if the groups are those of the last call, as they are from layer to layer.
  void update(const Pool& pool, const std::vector<QueryGroup>& wanted);
  Visible visible(const QueryGroup& group, int row) const;
  // The parked row that holds a tile's first row for the subtree with this segment.
  size_t parked_row(const Tile& tile, int segment) const {
    return tile.parked + size_t(segment / subtree - tile.segments.begin / subtree) * tile.rows;
  }

  const AttentionShape shape;
  std::vector<QueryGroup> groups;
  std::vector<Tile> tiles;
  std::vector<Task> tasks;
  std::vector<int> starts;                  // Of each worker's run of tasks.
  std::vector<std::pair<int, int>> merges;  // A parked tile, and one of its rows.
  int height = 0, subtree = 1;              // The most rows and segments in a task.
  size_t parked_rows = 0;

 private:
  void cut(int rows);
  void for_tasks(int segments, auto body) const;
  double estimate(int workers, int segments) const;
  void choose(int workers);
  void deal(const Pool& pool);

  std::vector<std::pair<int, int>> chosen_for_;  // The rows and segments of each group.
  std::vector<double> costs_;
  std::vector<Tile> last_tiles_;
};

}  // namespace kt
