// A forward pass, recorded once as a list of stages and replayed for every batch.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ops/cache.h"

namespace kt {

constexpr int kPageTokens = 64;

// Consecutive tokens of one sequence.
struct Span {
  int start;  // Position of the first.
  int count;
  int outputs;                               // How many of the last want logits.
  std::vector<std::vector<int32_t>> tables;  // Each cache group's pages, for positions from 0.
  int slot = 0;                              // Holds the states that the sequence keeps whole.
  // If all tokens but the first are drafts, the slots that get the state after each of them.
  std::vector<int32_t> draft_slots = {};

  int page(int table, int position) const { return tables[table][position / kPageTokens]; }
};

// The spans of one step, laid end to end as rows.
struct Batch {
  Batch(std::vector<int32_t> tokens, std::vector<Span> spans);

  const Span& span_of(int row) const {
    return spans[std::ranges::upper_bound(first_rows, row) - first_rows.begin() - 1];
  }

  std::vector<int32_t> tokens;
  std::vector<Span> spans;
  std::vector<int32_t> positions;   // Of each row.
  std::vector<int32_t> first_rows;  // Of each span.
  std::vector<int32_t> output_rows;
  std::vector<int32_t> last_pages;  // Of each table.
  int32_t last_slot = 0, last_token = 0;
};

// Whether a tensor has a row for each token of the batch, or for each that wants logits.
enum class Extent { kTokens, kOutputs };

// Rows of floats, which kernels may overwrite up to a whole panel.
struct Tensor {
  Tensor(int capacity, int width, Extent extent);

  float* row(int index) const { return memory.as<float>() + index * stride; }

  const int capacity, width;
  const size_t stride;
  const Extent extent;
  Memory memory;
};

using TensorPtr = std::shared_ptr<Tensor>;

class Program {
 public:
  using RowStep = std::function<void(const Batch&, int row, int worker)>;
  using ColumnStep = std::function<void(int row, int first, int count)>;
  using Step = std::function<void(const Batch&)>;

  // `capacity` is the most tokens that a batch may hold.
  Program(std::shared_ptr<Machine> machine, int capacity);

  // A step that touches one row alone. Neighbouring ones run together, row by row, so that a row
  // stays in L1 between them and they share one barrier.
  void add_rows(const std::string& name, Extent extent, RowStep step);
  // The same, where each `unit` columns of `out` need only the same columns of the inputs. Many
  // workers can then share a single row.
  void add_columns(const std::string& name, const Tensor& out, int unit, ColumnStep step);
  // The same, where the step takes those columns of each stream of `width`, and reads or writes
  // `streams` of them in all.
  void add_streams(const std::string& name, Extent extent, int width, int streams, ColumnStep step);
  void add(const std::string& name, Step step);
  // Runs before any stage, and throws if the batch would take an operation out of bounds.
  void add_check(Step check) { checks_.push_back(std::move(check)); }
  // Before any stage, checks that a batch's pages, or its slots, are in this cache, and places
  // them.
  void use_pages(std::shared_ptr<Cache> cache, int table);
  void use_slots(std::shared_ptr<Cache> cache);
  // For errors in the stages that have no place yet.
  void name_place(const std::string& place);

  void run(const Batch& batch);
  // Seconds by stage name since the last call, which also switches the timing on or off.
  std::map<std::string, double> take_profile(bool keep_timing);

  Machine& machine() const { return *machine_; }
  int capacity() const { return capacity_; }
  // Throws unless the tensor has this shape and room for a full batch.
  void expect(const TensorPtr& tensor, int width, Extent extent) const;

 private:
  // Neighbouring row steps that also go by columns.
  struct Columns {
    struct Step {
      ColumnStep step;
      int width, unit;
    };

    size_t first;  // Among the stage's row steps.
    std::vector<Step> steps = {};
    int columns = 0;       // All that they pass.
    int stream_width = 0;  // If one of them takes streams, every width is a multiple of this.
  };

  struct Stage {
    std::string name;
    Step step;
    Extent extent;
    std::vector<RowStep> row_steps;
    double seconds = 0;
    std::string place = {};
    std::vector<Columns> shared = {};
  };

  void add_shared(Columns::Step step, int columns, int stream_width);
  void run_columns(const Columns& shared, int rows) const;
  void run_rows(const Stage& stage, const Batch& batch) const;

  std::shared_ptr<Machine> machine_;
  int capacity_;
  std::vector<Stage> stages_;
  std::vector<Step> checks_;
  bool timing_ = false;
};

inline int row_count(const Batch& batch, Extent extent) {
  return int(extent == Extent::kTokens ? batch.tokens.size() : batch.output_rows.size());
}

// Calls body(row, worker) for each row; a few rows are not worth waking the pool for.
template <class Body>
void for_rows(Pool& pool, int rows, const Body& body) {
  const int block = std::clamp(rows / (4 * pool.workers()), rows > 4 ? 1 : 2, 16);
  pool.run(divide_up(rows, block), [&](int task, int worker) {
    for (int row = task * block; row < std::min(rows, (task + 1) * block); ++row) body(row, worker);
  });
}

}  // namespace kt
