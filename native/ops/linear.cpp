// Several matrices times one input, prepared once, in one parallel stage.
#include "ops/ops.h"

namespace kt {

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
    prepared.put(x->row(row), {&row, 1}, {}, nullptr, worker);
  });
  program.add(name, [=, &machine, tasks = TaskList()](const Batch& batch) mutable {
    for (int i = 0; i < int(matrices.size()); ++i) {
      tasks.add({{i, 0, matrices[i].panels, 0, row_count(batch, x->extent)},
                 matrices[i].inputs,
                 matrices[i].format().bits});
    }
    tasks.run(machine.pool, [&](const Task& task, const Task& next, int worker) {
      prepared.prefetch(task.row, task.rows);
      const Tensor& out = *outs[task.matrix];
      multiply(machine, matrices[task.matrix], 0, task,
               prepared.get(task.matrix, task.row, task.rows),
               {out.row(task.row) + task.panel * kPanelOutputs, out.stride, nullptr},
               matrices[next.matrix].slice(0, next.panel, next.panels), worker);
    });
  });
}

}  // namespace kt
