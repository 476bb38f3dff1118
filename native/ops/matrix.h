// A weight matrix in the mapping, or a stack of them, and the inputs that it takes.
#pragma once

#include <span>

#include "ops/program.h"

namespace kt {

struct Matrix {
  // Throws unless the parts have exactly the sizes that formats/SPEC.md gives.
  Matrix(Encoding encoding, int experts, int outputs, int inputs, int rotation,
         std::span<const uint8_t> codes, std::span<const uint8_t> scales,
         std::span<const uint8_t> subscales);

  bool tiled() const { return encoding == kInt8 || encoding == kInt4; }
  Panels slice(int expert, int first_panel, int count) const;
  // Writes the `padded_inputs` weights of one output as stored, so still rotated.
  void read_row(int output, float* out) const;

  Encoding encoding;
  int experts, outputs, inputs;
  int rotation;  // The Hadamard block, or 0.
  int panels, padded_inputs;
  size_t panel_bytes;
  const uint8_t* codes;
  const float* scales;
  const int8_t* subscales;
};

// Rows made ready for some matrices of one input width. Matrices that want the same form share it.
class PreparedRows {
 public:
  PreparedRows(Machine& machine, std::span<const Matrix> matrices, int capacity);

  // Prepares x once, and puts it in each of `slots`, weighted by weights[slot] if given.
  void put(const float* x, std::span<const int32_t> slots, const float* weights, int worker) const;
  Input get(int matrix, int first_slot, int rows) const;

 private:
  struct Form {
    bool quantized, with_offsets;
    int rotation, padded_inputs;
    size_t stride;
    const Memory* memory;  // Scales, then sums, then rows.
  };

  float* scales(const Form& form) const { return form.memory->as<float>(); }
  int32_t* sums(const Form& form) const { return form.memory->as<int32_t>() + capacity_; }
  uint8_t* row(const Form& form, int slot) const {
    return form.memory->as() + capacity_ * 8 + slot * form.stride;
  }

  Machine& machine_;
  int inputs_;
  size_t capacity_;
  std::vector<Form> forms_;
  std::vector<int> form_of_;
};

// The regions of Machine::shared(). Prepared rows take one for each form, from kPreparedRegion on.
enum Region { kHiddenRegion, kPartialsRegion, kPreparedRegion };

// One call's worth of work: some panels of one matrix or expert, for some rows.
struct Task {
  int32_t matrix, panel, panels, row, rows;
};

// Tasks in the order of the pool's nodes, each node with the panels that live in its memory.
class TaskList {
 public:
  // `each(add)` calls add(matrix, panels, first_row, rows) for each product. No task gets more
  // than `max_rows` rows, nor fewer than `min_rows` unless its product has fewer.
  template <class Each>
  void plan(const Pool& pool, int min_rows, int max_rows, Each each) {
    int calls = 0;
    each([&](int, int panels, int, int rows) {
      calls += divide_up(panels, kMaxPanels) * divide_up(rows, min_rows);
    });
    // Wide, tall tasks run fastest, but each worker needs a few. Height goes first.
    const int wanted = pool.workers() == 1 ? 1 : kTasksPerWorker * pool.workers();
    const int width = calls >= wanted ? kMaxPanels : 2 * calls >= wanted ? 2 : 1;
    const int height = int(std::clamp<int64_t>(int64_t(min_rows) * (calls / wanted), min_rows, max_rows));
    tasks_.clear();
    starts_.assign(1, 0);
    for (int node = 0; node < pool.nodes(); ++node) {
      each([&](int matrix, int panels, int first_row, int rows) {
        const int end = pool.share_start(node + 1, panels), blocks = divide_up(rows, height);
        for (int block = 0; block < blocks; ++block) {
          const int row = rows * block / blocks, count = rows * (block + 1) / blocks - row;
          for (int panel = pool.share_start(node, panels); panel < end; panel += width) {
            tasks_.push_back({matrix, panel, std::min(width, end - panel), first_row + row, count});
          }
        }
      });
      starts_.push_back(int(tasks_.size()));
    }
  }

  // Calls body(task, the task after it, worker).
  template <class Body>
  void run(Pool& pool, const Body& body) const {
    pool.run(starts_, [&](int index, int worker) {
      body(tasks_[index], tasks_[std::min<size_t>(index + 1, tasks_.size() - 1)], worker);
    });
  }

 private:
  static constexpr int kTasksPerWorker = 4;
  std::vector<Task> tasks_;
  std::vector<int> starts_;
};

void multiply(const Machine& machine, const Matrix& matrix, int expert, const Task& task,
              const Input& input, const Output& output, const Panels& upcoming, int worker);

// The pages of a matrix, each with the pool's node that multiplies most of it.
std::pair<std::vector<const void*>, std::vector<int>> page_owners(const Matrix& matrix,
                                                                  const Pool& pool);

}  // namespace kt
