// Several matrices times one input, prepared once, in one parallel stage.
#include "ops/floats.h"
#include "ops/ops.h"
#include "ops/split_sums.h"

namespace kt {
namespace {

constexpr int kMaxSplitRows = 16;
constexpr int kNarrowPanels = 64;

// The inputs in each part that a sum may be cut into with no change to its bits, or 0.
// An int8 part's sum is exact in a float. A narrow float matrix, such as a router, always adds its
// parts in order, whether one worker computes them or many.
int part_inputs(const Matrix& matrix) {
  if (matrix.format().bits == 8) return 512;
  return !matrix.tiled() && matrix.panels <= kNarrowPanels ? 256 : 0;
}

// Only these need their inputs prepared. A float matrix reads them where they are.
std::vector<Matrix> tiled_ones(std::vector<Matrix> matrices) {
  std::erase_if(matrices, [](const Matrix& matrix) { return !matrix.tiled(); });
  return matrices;
}

class Linear {
 public:
  Linear(Program& program, TensorPtr x, std::vector<Matrix> matrices, bool grouped,
         std::vector<TensorPtr> outs)
      : machine_(program.machine()),
        x_(x),
        matrices_(std::move(matrices)),
        outs_(std::move(outs)),
        group_slots_(grouped ? program.capacity() : 0),
        prepared_(machine_, tiled_ones(matrices_),
                  program.capacity() * (grouped ? int(matrices_.size()) : 1)),
        split_(machine_.shared(kPartialsRegion)) {
    int panels = 0;
    for (const Matrix& matrix : matrices_) {
      const int inputs = std::min(part_inputs(matrix), matrix.padded_inputs);
      if (inputs) {
        parts_.push_back({matrix.panels, divide_up(matrix.padded_inputs, inputs),
                          int64_t(matrix.panel_bytes) / matrix.padded_inputs * inputs});
      }
      panels += matrix.panels;
    }
    splits_ = parts_.size() == matrices_.size() && SplitSums::pays(machine_.pool, panels);
  }

  void prepare(int group, int row, int worker) const {
    const int own = slot(group, row);
    prepared_.put(x_->row(row) + group * matrices_[0].inputs, {&own, 1}, {}, nullptr, worker);
  }

  void run(int rows) {
    if (splits_ && rows > 0 && rows <= kMaxSplitRows) return run_split(rows);
    for (int i = 0; const Matrix& matrix : matrices_) {
      tasks_.add({{i++, 0, matrix.panels, 0, rows}, matrix.inputs, matrix.format().bits});
    }
    tasks_.run(machine_.pool, [&](const Task& task, const Task& next, int worker) {
      prepared_.prefetch(slot(task.matrix, task.row), task.rows);
      const Matrix& matrix = matrices_[task.matrix];
      const Tensor& out = *outs_[task.matrix];
      float* to = out.row(task.row) + task.panel * kPanelOutputs;
      if (matrix.tiled() || !part_inputs(matrix)) {
        return multiply(machine_, matrix, 0, task, inputs(task.matrix, task.row, task.rows),
                        {to, out.stride, nullptr},
                        matrices_[next.matrix].slice(0, next.panel, next.panels), worker);
      }
      for (int done = 0; done < task.panels; done += kMaxPanels, to += kMaxPanels * kPanelOutputs) {
        const Task group = {task.matrix, task.panel + done,
                            std::min(kMaxPanels, task.panels - done), task.row, task.rows};
        for (int part = 0; part * part_inputs(matrix) < matrix.inputs; ++part) {
          multiply_part(group, part, {to, out.stride, part ? kSameRow.data() : nullptr});
        }
      }
    });
  }

 private:
  int form(int matrix) const {
    return int(std::ranges::count_if(std::span(matrices_).first(matrix), &Matrix::tiled));
  }
  int slot(int matrix, int row) const { return matrix * group_slots_ + row; }
  Input inputs(int matrix, int row, int rows) const {
    if (matrices_[matrix].tiled()) return prepared_.get(form(matrix), slot(matrix, row), rows);
    const float* own = x_->row(row) + (group_slots_ ? matrix * matrices_[0].inputs : 0);
    return {reinterpret_cast<const uint8_t*>(own), x_->stride * sizeof(float), rows, nullptr,
            nullptr};
  }

  // Leaves out the scales.
  void multiply_part(const Task& task, int part, const Output& out) const {
    const Matrix& matrix = matrices_[task.matrix];
    const int first = part * part_inputs(matrix);
    Panels weights = matrix.slice(0, task.panel, task.panels);
    weights.data += first * weights.input_stride, weights.scales = nullptr;
    weights.inputs = std::min(part_inputs(matrix), matrix.padded_inputs - first);
    Input input = inputs(task.matrix, task.row, task.rows);
    input.data += first * (matrix.tiled() ? 1 : sizeof(float)), input.scales = nullptr;
    int32_t sums[kMaxSplitRows];
    for (int row = 0; matrix.tiled() && row < task.rows; ++row) {
      const auto* codes = reinterpret_cast<const int8_t*>(input.data + row * input.stride);
      sums[row] = std::accumulate(codes, codes + weights.inputs, 0);
    }
    input.sums = sums;
    const size_t bytes = weights.inputs * weights.input_stride;
    machine_.pool.note_read(task.panels * bytes);
    machine_.kernels.matmul[matrix.encoding](
        {weights, input, out, {weights.data + bytes, nullptr}, nullptr});
  }

  void run_split(int rows) {
    const auto compute = [&](int index, int panel, int part, float* out, int) {
      multiply_part({index, panel, 1, 0, rows}, part, {out, kPanelOutputs, nullptr});
    };
    const auto finish = [&](int index, int panel, const float* parts) {
      const float* scales = matrices_[index].slice(0, panel, 1).scales;
      for (int row = 0; row < rows; ++row) {
        const float* part = parts + row * kPanelOutputs;
        float* out = outs_[index]->row(row) + panel * kPanelOutputs;
        int32_t sums[kPanelOutputs] = {};
        for (int i = 0; i < parts_[index].parts; ++i, part += rows * kPanelOutputs) {
          for (int n = 0; scales && n < kPanelOutputs; ++n) sums[n] += int32_t(part[n]);
          for (int n = 0; !scales && n < kPanelOutputs; ++n)
            out[n] = i ? out[n] + part[n] : part[n];
        }
        const float input_scale = scales ? *inputs(index, row, 1).scales : 0;
        for (int n = 0; scales && n < kPanelOutputs; ++n)
          out[n] = sums[n] * (scales[n] * input_scale);
      }
    };
    split_.run(machine_.pool, parts_, rows, compute, finish);
  }

  Machine& machine_;
  const TensorPtr x_;
  const std::vector<Matrix> matrices_;
  const std::vector<TensorPtr> outs_;
  const int group_slots_;
  const PreparedRows prepared_;
  TaskList tasks_;
  SplitSums split_;
  std::vector<SplitSums::Product> parts_;
  bool splits_;
};

}  // namespace

void linear(Program& program, const std::string& name, TensorPtr x, std::vector<Matrix> matrices,
            bool grouped, std::vector<TensorPtr> outs) {
  const int groups = grouped ? int(matrices.size()) : 1;
  require(!matrices.empty() && matrices.size() == outs.size(), "each matrix needs an output");
  for (size_t i = 0; i < matrices.size(); ++i) {
    program.expect(x, groups * matrices[i].inputs, x->extent);
    program.expect(outs[i], matrices[i].outputs, x->extent);
    require(outs[i] != x, "an operand is used twice");
  }
  const auto op = std::make_shared<Linear>(program, x, matrices, grouped, outs);
  const bool prepares = std::ranges::any_of(matrices, &Matrix::tiled);
  if (prepares && grouped) {  // One row is too wide for one worker.
    program.add("prepare", [=, &pool = program.machine().pool](const Batch& batch) {
      for_rows(pool, groups * row_count(batch, x->extent),
               [&](int i, int worker) { op->prepare(i % groups, i / groups, worker); });
    });
  } else if (prepares) {
    program.add_rows("prepare", x->extent,
                     [=](const Batch&, int row, int worker) { op->prepare(0, row, worker); });
  }
  program.add(name, [=](const Batch& batch) { op->run(row_count(batch, x->extent)); });
}

}  // namespace kt
