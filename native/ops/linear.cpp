// Several matrices times one input, prepared once, in one parallel stage.
#include "ops/ops.h"

namespace kt {

// Rows of one task: few enough to stay in L2 beside the weights, enough to hide fetching those.
constexpr int kMinRows = 48, kMaxRows = 256;

void linear(Program& program, const std::string& name, TensorPtr x, std::vector<Matrix> matrices,
            std::vector<TensorPtr> outs) {
  require(!matrices.empty() && matrices.size() == outs.size(), "each matrix needs an output");
  for (size_t i = 0; i < matrices.size(); ++i) {
    program.expect(x, matrices[i].inputs, x->extent);
    program.expect(outs[i], matrices[i].outputs, x->extent);
  }
  Machine& machine = program.machine();
  const PreparedRows prepared(machine, matrices, program.capacity());

  program.add_rows("prepare", x->extent, [=](const Batch&, int row, int worker) {
    prepared.put(x->row(row), {&row, 1}, nullptr, worker);
  });
  program.add(name, [=, &machine, tasks = TaskList()](const Batch& batch) mutable {
    tasks.plan(machine.pool, kMinRows, kMaxRows, [&](auto add) {
      for (int i = 0; i < int(matrices.size()); ++i) {
        add(i, matrices[i].panels, 0, row_count(batch, x->extent));
      }
    });
    tasks.run(machine.pool, [&](const Task& task, const Task& next, int worker) {
      const Tensor& out = *outs[task.matrix];
      multiply(machine, matrices[task.matrix], 0, task,
               prepared.get(task.matrix, task.row, task.rows),
               {out.row(task.row) + task.panel * kPanelOutputs, out.stride, nullptr},
               matrices[next.matrix].slice(0, next.panel, next.panels), worker);
    });
  });
}

}  // namespace kt
